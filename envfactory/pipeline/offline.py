"""Recorded episodes and replay batches through a pipeline, a whole episode in each call."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from envfactory.errors import ConfigError, DataError
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.replay import Replay

FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")


def is_episode(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "observations")


def refuse_unmatched_wrappers(plan: Plan) -> None:
    if altering := [
        spec.path for spec in plan.blueprint.stacks["wrappers"] if spec.alters_steps and spec.when == "always"
    ]:
        raise ConfigError(
            f"the dynamics were changed by {', '.join(altering)}, which can't be applied to recorded steps. "
            "If the data was recorded with those wrappers on, pass wrapped=True."
        )


def run_episode(replay: Replay, episode: Any, with_actions: bool) -> dict[str, Any]:
    """The episode as the policy would have seen it."""
    fields, rows = _fields(episode), replay.rows
    rewards = np.array(fields["rewards"], np.float64).reshape(-1)
    steps = len(rewards)
    flags = {name: np.array(fields[name], bool).reshape(-1) for name in ("terminations", "truncations")}
    for name, flag in flags.items():
        if len(flag) != steps:
            raise DataError(f"the episode has {steps} rewards but {len(flag)} {name}; they must be equally many")
        if flag[:-1].any():
            raise DataError(f"{name} is true at step {flag.argmax()} of {steps}. Split the data into single episodes.")
    try:
        observations = rows.raw_observations.read(fields["observations"], steps + 1)
    except DataError as error:
        raise DataError(f"{error}. An episode of {steps} steps has {steps + 1} raw observations.") from None
    actions = None
    if with_actions or rows.keeps_last:
        actions = replay.invert(rows.raw_actions.read(fields["actions"], steps)) if steps else rows.actions.zeros(0)
    starts = np.zeros(1, np.int64)
    return {
        **fields,
        "observations": rows.observations.export(replay.observe(observations, starts, actions, rewards)),
        "actions": actions,
        "rewards": replay.reward(rewards, starts),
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


def run_transitions(replay: Replay, observations: Any, rewards: Any) -> tuple[Any, Any]:
    """Unrelated raw transitions, with no history."""
    if needy := replay.needing_history():
        raise ConfigError(
            f"normalize works on single transitions, but {', '.join(needy)} needs the episode's history. "
            "Store whole episodes, and use transform."
        )
    nest, shown = replay.rows.raw_observations, replay.rows.observations
    first = nest.split(observations)[0]
    if not hasattr(first, "__len__") or np.ndim(first) == len(nest.leaves[0].shape or ()):
        raise DataError("normalize takes a batch: give the observations a leading axis, even for one transition")
    raw = np.array(rewards, np.float64)
    if raw.size != len(first):
        raise DataError(f"normalize was given {len(first)} observations but {raw.size} rewards")
    if not raw.size:
        return shown.zeros(0), raw
    starts = np.arange(len(first))
    seen = shown.export(replay.observe(nest.read(observations, len(first)), starts))
    return seen, replay.reward(raw.reshape(-1), starts).reshape(raw.shape)
