"""From stacks and spaces to groups of agents with their stages set up."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory import limits
from envfactory.errors import ConfigError, located
from envfactory.spaces.encoding import digest
from envfactory.spaces.structure import ACTION_MASK, Space, box, row_bytes
from envfactory.stages import Context, Stage
from envfactory.stages.normalize import MeanStd, Statistical
from envfactory.stages.spec import Spec, match_agents
from envfactory.stages.stack import Stacks
from envfactory.stages.structure import Flatten

SOLE_AGENT = None  # stands for the agent of a single-agent env
STATE = "state"
AGENT_STACKS = ("connectors", "filters", "rewards", "actions")
REWARD_SPACE = box(-np.inf, np.inf, np.float64, ())


@dataclass(frozen=True)
class Blueprint:
    """All that a pipeline is built from. Spaces are the env's, after its wrappers."""

    stacks: Stacks
    spaces: dict[Any, tuple[Space, Space]]  # each agent's observation and action space
    state_space: Space = None
    max_steps: int | None = None

    @property
    def agents(self) -> tuple[Any, ...]:
        return () if SOLE_AGENT in self.spaces else tuple(self.spaces)


@dataclass(frozen=True)
class BoundStage:
    """A stage that is set up. For an action stage, `before` is on the env's side and `after` on the policy's."""

    spec: Spec
    stage: Stage
    before: Space
    after: Space


@dataclass
class Group:
    """Agents with equal spaces and equal stages, which run as one batch."""

    agents: list[Any]
    raw_observation_space: Space
    raw_action_space: Space
    specs: list[Spec]
    name: str = ""
    observations: list[BoundStage] = field(default_factory=list)
    rewards: list[BoundStage] = field(default_factory=list)
    actions: list[BoundStage] = field(default_factory=list)  # in run order, from the policy toward the env

    @property
    def observation_space(self) -> Space:
        return self.observations[-1].after if self.observations else self.raw_observation_space

    @property
    def action_space(self) -> Space:
        return self.actions[0].after if self.actions else self.raw_action_space

    @property
    def statistical(self) -> dict[str, Statistical]:
        stages = (step.stage for step in [*self.observations, *self.rewards])
        return {stage.path: stage for stage in stages if isinstance(stage, Statistical)}


class Plan:
    """The groups of a blueprint, and with them its statistics."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.evaluating = False
        teams = _teams(blueprint)
        self.groups = [group for team in teams for group in team]
        _name(self.groups)
        for group in self.groups:
            _set_up_actions_and_rewards(group, blueprint)
        for spec in blueprint.stacks["connectors"] + blueprint.stacks["filters"]:
            _set_up_observations(spec, [group for group in self.groups if spec in group.specs], blueprint)
        for group in self.groups:
            _merge_casts(group.observations)
        for first, *rest in teams:
            for group in rest:
                for path, stage in group.statistical.items():
                    if stage.shared:
                        stage.moments = first.statistical[path].moments
        self.state = _state_group(blueprint)

    @property
    def all_groups(self) -> list[Group]:
        return self.groups + ([self.state] if self.state else [])

    def group_of(self, agent: Any) -> Group:
        return next(group for group in self.groups if agent in group.agents)

    def follow(self, training: "Plan") -> None:
        """Apply the statistics of `training`, as they change, and never add to them."""
        theirs = statistical(training.all_groups)
        for key, stage in statistical(self.all_groups).items():
            stage.moments, stage.learning = theirs[key].moments, False
        self.evaluating = True

    def check_memory(self, num_envs: int) -> None:
        costs = [(row_bytes(group.raw_observation_space) * len(group.agents), "the env") for group in self.all_groups]
        costs += [
            ((row_bytes(step.after) + sum(part.state_bytes() for part in step.stage.parts())) * len(group.agents), path)
            for group in self.all_groups
            for step in group.observations
            for path in [step.spec.path]
        ]
        if (total := num_envs * sum(cost for cost, _ in costs)) > limits.STACK_BYTES:
            raise ConfigError(
                f"with num_envs={num_envs}, observations need {total / 2**30:,.1f} GiB, past the limit of "
                f"{limits.STACK_BYTES // 2**30} GiB. The largest are those of {max(costs)[1]}. "
                "Make them smaller, or use fewer envs."
            )


def statistical(groups: Sequence[Group]) -> dict[str, Statistical]:
    """Each stage with statistics, under a key that is the same in every plan of one blueprint."""
    return {
        f"{number}/{path}": stage for number, group in enumerate(groups) for path, stage in group.statistical.items()
    }


def _teams(blueprint: Blueprint) -> list[list[Group]]:
    """Agents that are alike, as one group, or as one group each if a stage has `shared: false`."""
    specs = [spec for stack in AGENT_STACKS for spec in blueprint.stacks[stack]]
    chosen = {}
    for spec in specs:
        with located(spec.path):
            chosen[spec.path] = match_agents(spec.agents, blueprint.agents) or [SOLE_AGENT]
    alike: dict[tuple[str, ...], Group] = {}
    for agent, (observation_space, action_space) in blueprint.spaces.items():
        own = [spec for spec in specs if agent in chosen[spec.path]]
        likeness = digest(observation_space), digest(action_space), *(spec.path for spec in own)
        alike.setdefault(likeness, Group([], observation_space, action_space, own)).agents.append(agent)
    return [
        [Group([agent], group.raw_observation_space, group.raw_action_space, group.specs) for agent in group.agents]
        if any(spec.type and spec.params.get("shared") is False for spec in group.specs)
        else [group]
        for group in alike.values()
    ]


def _name(groups: Sequence[Group]) -> None:
    """`adversary` for adversary_0 and adversary_1, unless that leaves a doubt."""
    stems = [{re.sub(r"_?\d+$", "", str(agent)) for agent in group.agents} for group in groups]
    for group, own in zip(groups, stems, strict=True):
        clear = len(own) == 1 and own != {""} and sum(bool(own & other) for other in stems) == 1
        group.name = (
            "agent" if group.agents == [SOLE_AGENT] else min(own) if clear else "+".join(map(str, group.agents))
        )


def _set_up(spec: Spec, space: Space, group: Group, blueprint: Blueprint, **context: Any) -> BoundStage:
    agents = blueprint.agents if group.raw_action_space is not None else ()
    with located(f"{spec.path} (for {group.name})" if agents else spec.path):
        stage = spec.create()
        after = stage.setup(
            space, Context(spec.path, spec.keys, max_steps=blueprint.max_steps, agents=agents, **context)
        )
        if agents and spec.stack in ("connectors", "filters"):
            _check_mask_survives(spec, space, after)
    return BoundStage(spec, stage, space, after)


def _set_up_actions_and_rewards(group: Group, blueprint: Blueprint) -> None:
    for spec in reversed([spec for spec in group.specs if spec.stack == "actions"]):
        group.actions.insert(0, _set_up(spec, group.action_space, group, blueprint))
    for spec in (spec for spec in group.specs if spec.stack == "rewards"):
        group.rewards.append(
            _set_up(spec, group.rewards[-1].after if group.rewards else REWARD_SPACE, group, blueprint)
        )


def _set_up_observations(spec: Spec, groups: Sequence[Group], blueprint: Blueprint) -> None:
    """One stage in all its groups at once, so that `pad` can see the widest."""
    peers = tuple(group.observation_space for group in groups)
    for group, space in zip(groups, peers, strict=True):
        group.observations.append(_set_up(spec, space, group, blueprint, action_space=group.action_space, peers=peers))


def _merge_casts(steps: Sequence[BoundStage]) -> None:
    """`flatten` then `mean_std` of a float64 vector is the commonest stack, and one pass gives the same bits."""
    for step, following in itertools.pairwise(steps):
        casts = isinstance(step.stage, Flatten) and step.stage.only_casts and step.before.dtype == np.float64
        if casts and isinstance(following.stage, MeanStd):
            step.stage.merged = True
            following.stage.round_inputs(True)


def _check_mask_survives(spec: Spec, before: Space, after: Space) -> None:
    if not (isinstance(before, spaces.Dict) and ACTION_MASK in before.spaces):
        return
    kept = isinstance(after, spaces.Dict) and ACTION_MASK in after.spaces
    if not (kept and digest(before[ACTION_MASK]) == digest(after[ACTION_MASK])) or ACTION_MASK in (spec.keys or ()):
        others = ",".join(str(key) for key in before.spaces if key != ACTION_MASK)
        fix = f"Keep {ACTION_MASK} in the selection" if spec.type == "select" else f"Set {spec.path}.keys=[{others}]"
        raise ConfigError(f"would lose the {ACTION_MASK}, and with it the legal moves. {fix}.")


def _state_group(blueprint: Blueprint) -> Group | None:
    specs = list(blueprint.stacks["state_filters"])
    if not specs:
        return None
    if blueprint.state_space is None:
        raise ConfigError(f"{specs[0].path}: this env has no state_space for a central critic. Remove state_filters.")
    group = Group([STATE], blueprint.state_space, None, specs, STATE)
    for spec in specs:
        _set_up_observations(spec, [group], blueprint)
    return group
