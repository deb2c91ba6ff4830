"""Which agents run as one batch, and which share statistics."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envfactory.errors import ConfigError, located
from envfactory.pipeline.statistics import Statistics
from envfactory.spaces.encoding import digest
from envfactory.spaces.structure import ACTION_MASK, Space
from envfactory.stages.base import BuiltIn
from envfactory.stages.spec import Spec, match_agents
from envfactory.stages.stack import Stacks

SOLE_AGENT = None  # stands for the agent of a single-agent env
STATE = "state"
AGENT_STACKS = ("connectors", "filters", "rewards", "actions")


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


@dataclass(eq=False)
class BoundStage:
    """A stage that is set up. For an action stage, `before` is on the env's side and `after` on the policy's."""

    spec: Spec
    stage: BuiltIn
    before: Space
    after: Space
    entry: Hashable | None = None  # the one Dict entry that it is given, if not the whole value
    statistics: Statistics | None = None

    @property
    def path(self) -> str:
        return self.spec.path if self.entry is None else f"{self.spec.path}.{self.entry}"

    def require_fit(self) -> None:
        if self.statistics and not self.statistics.is_fitted:
            raise ConfigError(
                f"{self.path} takes its units from recorded actions, and has seen none. Call pipeline.fit(episodes) "
                "before acting, or set restore to a pipeline that was saved after that."
            )


@dataclass(eq=False)
class Group:
    """Agents with equal spaces and equal stages, which run as one batch."""

    agents: list[Any]
    raw_observation_space: Space
    raw_action_space: Space
    specs: list[Spec]
    name: str = ""
    number: int = 0  # the same for groups that differ only in stages which don't always run
    pool: int = 0  # the same for groups that share statistics, in the stages that are `shared`
    observations: list[BoundStage] = field(default_factory=list)
    rewards: list[BoundStage] = field(default_factory=list)
    actions: list[BoundStage] = field(default_factory=list)  # in run order, from the policy toward the env
    info_mask: np.ndarray | None = None  # if the policy is offered moves that the env lacks: which are the env's

    @property
    def observation_space(self) -> Space:
        return self.observations[-1].after if self.observations else self.raw_observation_space

    @property
    def action_space(self) -> Space:
        return self.actions[0].after if self.actions else self.raw_action_space

    def mask_moves(self, info: dict[str, Any], envs: tuple[int, ...] = ()) -> None:
        """Put `info_mask` into an agent's info, with what the env's own mask there forbids."""
        if self.info_mask is not None:
            mask = np.tile(self.info_mask, (*envs, 1))
            if ACTION_MASK in info:
                mask[..., self.info_mask != 0] = info[ACTION_MASK]
            info[ACTION_MASK] = mask

    @property
    def stages(self) -> list[BoundStage]:
        return [*self.observations, *self.rewards, *self.actions]

    @property
    def statistics(self) -> dict[str, Statistics]:
        return {bound.path: bound.statistics for bound in self.stages if bound.statistics}


def is_shared(spec: Spec) -> bool:
    return not (spec.type and spec.params.get("shared") is False)


def group_agents(blueprint: Blueprint) -> list[Group]:
    """With no stage set up yet. A stage with `shared: false` makes each of its agents a group."""
    specs = [spec for stack in AGENT_STACKS for spec in blueprint.stacks[stack]]
    covered: dict[Any, list[Spec]] = {agent: [] for agent in blueprint.spaces}
    for spec in specs:
        with located(spec.path):
            for agent in match_agents(spec.agents, blueprint.agents) or [SOLE_AGENT]:
                covered[agent].append(spec)

    def likeness(agent: Any) -> Hashable:
        return *map(digest, blueprint.spaces[agent]), *(spec.path for spec in covered[agent] if spec.when == "always")

    def apart(agent: Any, specs: Iterable[Spec]) -> Hashable:
        return all(map(is_shared, specs)) or (agent,)

    def apart_always(agent: Any) -> Hashable:
        return apart(agent, (spec for spec in covered[agent] if spec.when == "always"))

    def all_stages(agent: Any) -> Hashable:
        return apart(agent, covered[agent]), *(spec.path for spec in covered[agent])

    pools = _split(list(blueprint.spaces), likeness)
    numbered = [(pool, agents) for pool, alike in enumerate(pools) for agents in _split(alike, apart_always)]
    groups = [
        Group(agents, *blueprint.spaces[agents[0]], covered[agents[0]], number=number, pool=pool)
        for number, (pool, together) in enumerate(numbered)
        for agents in _split(together, all_stages)
    ]
    _name(groups)
    return groups


def _split(agents: Sequence[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    parts: dict[Hashable, list[Any]] = {}
    for agent in agents:
        parts.setdefault(key(agent), []).append(agent)
    return list(parts.values())


def _name(groups: Sequence[Group]) -> None:
    """`adversary` for adversary_0 and adversary_1, unless that is ambiguous."""
    stems = [{re.sub(r"_?\d+$", "", str(agent)) for agent in group.agents} for group in groups]
    users = Counter(stem for own in stems for stem in own)
    for group, own in zip(groups, stems, strict=True):
        if group.agents == [SOLE_AGENT]:
            group.name = "agent"
        elif len(own) == 1 and own != {""} and users[min(own)] == 1:
            group.name = min(own)
        else:
            group.name = "+".join(map(str, group.agents))


def statistics_key(group: Group, number: int, bound: BoundStage) -> str:
    return f"{number if bound.spec.when == 'always' else group.name}/{bound.path}"


def with_statistics(groups: Sequence[Group]) -> dict[str, tuple[BoundStage, Statistics]]:
    """Each stage that has statistics, under a key that is the same in every plan that may exchange them."""
    numbers = {number: place for place, number in enumerate(dict.fromkeys(group.number for group in groups))}
    return {
        statistics_key(group, numbers[group.number], bound): (bound, bound.statistics)
        for group in groups
        for bound in group.stages
        if bound.statistics
    }
