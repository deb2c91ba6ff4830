"""Recorded episodes and replay batches through a pipeline, a whole episode in each call."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from envfactory.errors import ConfigError, DataError
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.runner import Runner

FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")


def is_episode(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "observations")


def refuse_unmatched_wrappers(plan: Plan) -> None:
    if altering := [spec.path for spec in plan.blueprint.stacks["wrappers"] if spec.alters_steps]:
        raise ConfigError(
            f"the dynamics were changed by {', '.join(altering)}, which can't be applied to recorded steps. "
            "If the data was recorded with those wrappers on, pass wrapped=True."
        )


def run_episode(runner: Runner, episode: Any, with_actions: bool) -> dict[str, Any]:
    """The episode as the policy would have seen it. `runner` has one row, which stands for every step."""
    fields = _fields(episode)
    rewards = np.array(fields["rewards"], np.float64).reshape(-1)
    steps = len(rewards)
    flags = {name: np.array(fields[name], bool).reshape(-1) for name in ("terminations", "truncations")}
    for name, flag in flags.items():
        if len(flag) != steps:
            raise DataError(f"the episode has {steps} rewards but {len(flag)} {name}; they must be equally many")
        if flag[:-1].any():
            raise DataError(f"{name} is true at step {flag.argmax()} of {steps}. Split the data into single episodes.")
    try:
        observations = runner.raw_observations.read(fields["observations"], steps + 1)
    except DataError as error:
        raise DataError(f"{error}. An episode of {steps} steps has {steps + 1} raw observations.") from None
    seen, taken = runner.rows(np.zeros(steps + 1, np.int64)), runner.rows(np.zeros(steps, np.int64))
    runner.restart(runner.all.index)

    remembers = any(step.stage.remembers for step in runner.group.observations)
    actions = _policy_actions(runner, fields["actions"], steps) if with_actions or remembers else None
    if remembers:
        seen.action = runner.actions.concatenate([runner.actions.zeros(1), actions])
        seen.reward = np.concatenate([[0.0], rewards])
    return {
        **fields,
        "observations": runner.observations.export(runner.observing.run(observations, seen)),
        "actions": actions,
        "rewards": runner.reward(rewards, taken) if steps else rewards,
        **flags,
    }


def _fields(episode: Any) -> dict[str, Any]:
    if isinstance(episode, Mapping):
        fields = dict(episode)
    elif dataclasses.is_dataclass(episode):  # Minari's EpisodeData
        fields = {field.name: getattr(episode, field.name) for field in dataclasses.fields(episode)}
    else:
        fields = {name: getattr(episode, name) for name in FIELDS if hasattr(episode, name)}
    if missing := [name for name in FIELDS if name not in fields]:
        raise DataError(f"the episode lacks {', '.join(missing)}. It needs {', '.join(FIELDS)}.")
    return fields


def _policy_actions(runner: Runner, recorded: Any, steps: int) -> Any:
    if not steps:
        return runner.actions.zeros(0)
    actions = runner.raw_actions.read(recorded, steps)
    for step in reversed(runner.group.actions):
        actions = actions if step.stage.idle else step.stage.invert(actions)
    return runner.actions.copy(actions)


def run_transitions(runner: Runner, observations: Any, rewards: Any) -> tuple[Any, Any]:
    """Unrelated raw transitions, with no history."""
    group = runner.group
    if needy := [step.spec.path for step in [*group.observations, *group.rewards] if step.stage.needs_history()]:
        raise ConfigError(
            f"normalize works on single transitions, but {', '.join(needy)} needs the episode's history. "
            "Store whole episodes, and use transform."
        )
    nest = runner.raw_observations
    first = nest.split(observations)[0]
    if not hasattr(first, "__len__") or np.ndim(first) == len(nest.leaves[0].shape or ()):
        raise DataError("normalize takes a batch: give the observations a leading axis, even for one transition")
    rows = runner.rows(np.zeros(len(first), np.int64))
    raw = np.array(rewards, np.float64)
    if raw.size != len(first):
        raise DataError(f"normalize was given {len(first)} observations but {raw.size} rewards")
    if not raw.size:
        return runner.observations.zeros(0), raw
    seen = runner.observations.export(runner.observe(nest.read(observations, len(first)), rows))
    return seen, runner.reward(raw.reshape(-1), rows).reshape(raw.shape)
