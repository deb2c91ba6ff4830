"""Which rows there are, and which stages they go through. Rows are laid out by group, then by agent, then by env."""

import copy
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from envfactory.arrays import HOST, Arrays, Library, Tree
from envfactory.compiler import trees
from envfactory.pipeline.metrics import Metrics, empty
from envfactory.pipeline.plan import BoundStage, Group, Plan
from envfactory.pipeline.statistics import Statistics
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import bounds, is_array
from envfactory.stages import random
from envfactory.stages.base import BuiltIn
from envfactory.stages.rows import Rows
from envfactory.stages.spec import Spec

# All that rows remember. A stage has its path as a key, and beside it those with these endings.
State = dict[str, Arrays]
RANDOM, STATISTICS, ADDED, SKIPPED = ".random", ".statistics", ".added", ".skipped"
LAST = "last"  # a group's last actions, by the names of `Nest.names`, and its last raw rewards
SHOWN = "shown"  # a group's last observations, for an adapter that must show them again
EPISODES = "episodes"  # raw `returns`, `lengths`, the metrics' tally, who is `over`, and who is `resuming` their game
ADAPTER = "adapter"  # whatever else an adapter must remember about its rows

Look = Callable[[Tree, np.ndarray], None]  # is given a copy of the values of some rows, and which they are
Taps = Mapping[tuple[Group, str, int], Look]  # by stack, and by how many of its stages lie before


class _Tap(BuiltIn):
    look: Look

    pure = False

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        def show(values: Tree, present: np.ndarray | bool) -> tuple[()]:
            index = everyone if present is True else np.asarray(present).ravel().nonzero()[0]
            if len(index):
                self.look(values if len(index) == len(everyone) else trees.mapped(lambda x: x[index], values), index)
            return ()

        everyone = np.arange(len(rows.agents))
        rows.library.call_python(show, values, rows.present)
        return values, state


class Part:
    """The rows of one group: its agent `a` in env `e` is its row `a * num_envs + e`."""

    def __init__(self, lineup: "Lineup", group: Group, start: int, prefix: str) -> None:
        self.group, self.agents, self.prefix = group, list(lineup.members[group]), prefix
        self.count = len(self.agents) * lineup.num_envs
        self.span = slice(start, start + self.count)  # among the rows of all groups
        self.places = np.repeat([lineup.plan.places.get(agent, 0) for agent in self.agents], lineup.num_envs)
        self.ahead = ahead = lineup.ahead.get(group, 0)
        self.raw_observations = nest_of(group.observations[ahead - 1].after if ahead else group.raw_observation_space)
        self.observations = nest_of(group.observation_space)
        self.raw_actions = nest_of(group.raw_action_space, "action")
        self.actions = nest_of(group.action_space, "action")
        self.observing = lineup.running(group, "observations", ahead)
        self.rewarding, self.acting = lineup.running(group, "rewards"), lineup.running(group, "actions")
        self.stages = [*self.observing, *self.rewarding, *self.acting]
        self.keeps_last = any(bound.stage.sees_last_step for bound in self.observing)
        # One row's share of the state, as its episode starts.
        self.initial = {prefix + bound.path: own for bound in self.stages if (own := bound.stage.initial_state())}
        if self.keeps_last:
            self.initial[prefix + LAST] = self.initial_last()

    def initial_last(self) -> dict[str, np.ndarray]:
        """A category must be one that the space has."""
        last = {"reward": np.array(0.0)}
        for name, leaf in zip(self.actions.names, self.actions.leaves, strict=True):
            last[name] = np.asarray(np.clip(0, *bounds(leaf)) if hasattr(leaf, "start") else 0, leaf.dtype)
            last[name] = np.array(np.broadcast_to(last[name], leaf.shape if is_array(leaf) else ()))
        return last


@dataclass(eq=False)
class Lineup:
    """All that a step must know and that never changes."""

    plan: Plan
    members: Mapping[Group, Sequence[Any]]  # each group that has rows, with those of its agents that do
    num_envs: int = 1
    library: Library = HOST
    learn: bool | None = None  # None leaves it to whether the pipeline is frozen
    only: Container[BoundStage] | None = None  # the stages that run, if not those that the plan says
    ahead: Mapping[Group, int] = field(default_factory=dict)  # observation stages that have run before a batch comes
    taps: Taps = field(default_factory=dict)
    on_restart: Callable[[np.ndarray], tuple[()]] | None = None  # is told which rows start an episode
    name_row: Callable[[int], str] | None = None  # for errors, in place of its number and its agent
    metrics: Metrics = field(default_factory=dict)
    axis_name: Hashable | None = None  # a mapped axis of JAX, all of whose rows the statistics learn from

    def __post_init__(self) -> None:
        self.parts: list[Part] = []
        self.count = 0
        for number, group in enumerate(self.members):
            self.parts.append(Part(self, group, self.count, f"{number}/" if len(self.members) > 1 else ""))
            self.count = self.parts[-1].span.stop
        self.agents = [agent for part in self.parts for agent in part.agents]
        self.stages = [bound for part in self.parts for bound in part.stages]
        paid_for = [key for bound in self.stages for key in bound.stage.info_keys]
        skips = self.metrics and any(spec.create().may_skip for spec in self.plan.blueprint.stacks["wrappers"])
        self.info_keys = tuple(dict.fromkeys([*paid_for, *self.metrics, *(empty(self.metrics) if skips else ())]))
        self.spans_agents = any(bound.stage.spans_agents for bound in self.stages)
        self.rewarding = self._reward_order()
        self.statistics: dict[Statistics, str] = {}  # groups that pool theirs have them under one key
        for part in self.parts:
            for bound in part.stages:
                if bound.statistics:
                    self.statistics.setdefault(bound.statistics, part.prefix + bound.path)

    def on(self, library: Library) -> "Lineup":
        moved = copy.copy(self)
        moved.library = library
        return moved

    def running(self, group: Group, stack: str, start: int = 0) -> list[BoundStage]:
        stages, found = getattr(group, stack), []
        for place in range(start, len(stages) + 1):
            if self.library.checks and (look := self.taps.get((group, stack, place))):
                found.append(BoundStage(Spec(stack, "tap", None, None, {}), _Tap(look=look), None, None))
            for bound in stages[place : place + 1]:
                if not bound.stage.idle and (self.plan.runs(bound) if self.only is None else bound in self.only):
                    found.append(bound)
        return found

    def _reward_order(self) -> list[tuple[list[Part], list[BoundStage]]]:
        """Some stages, and whose rewards go through them together. One that spans agents takes all its groups."""
        order: list[tuple[list[Part], list[BoundStage]]] = []
        left = {part: part.rewarding for part in self.parts}
        for spec in self.plan.blueprint.stacks["rewards"] if self.spans_agents else ():
            spanning = {part: one for part in left for one in left[part] if one.spec is spec and one.stage.spans_agents}
            for part, bound in spanning.items():
                place = left[part].index(bound)
                order.append(([part], left[part][:place]))
                left[part] = left[part][place + 1 :]
            order.append((list(spanning), list(spanning.values())[:1]))
        return [turn for turn in (*order, *(([part], stages) for part, stages in left.items())) if turn[1]]

    def row_name(self, part: Part, row: int) -> str:
        if self.name_row:
            return self.name_row(row)
        if part.agents[0] not in self.plan.places:
            return f"row {row}"
        return f"row {row} (agent {part.agents[row // self.num_envs]}, env {row % self.num_envs})"

    def new_state(self, count: int | None = None) -> State:
        """As NumPy arrays, with no statistics and no seeds. `count` is a number of rows for the one group."""
        totals = {"returns": np.array(0.0), "lengths": np.array(0), "over": np.array(True), "resuming": np.array(False)}
        state = {EPISODES: repeated(totals | empty(self.metrics), count or self.count)}
        stream = dict.fromkeys(("key", "draws"), np.zeros((), np.int32))
        for part in self.parts:
            one_row = part.initial | {part.prefix + bound.path + RANDOM: stream for bound in _drawing(part.stages)}
            state |= {key: repeated(arrays, count or part.count) for key, arrays in one_row.items()}
        return state

    def streams(self, seeds: Sequence[int]) -> dict[str, np.ndarray]:
        """The key of each row's random stream in each stage, given a seed for each env."""
        return {
            part.prefix + bound.path + RANDOM: random.streams([*seeds] * len(part.agents), part.places, bound.path)
            for part in self.parts
            for bound in _drawing(part.stages)
        }


def repeated(one_row: Mapping[str, np.ndarray], count: int) -> Arrays:
    return {name: np.repeat(array[None], count, axis=0) for name, array in one_row.items()}


def seeds_from(seed: int | None, count: int) -> list[int]:
    return np.random.SeedSequence(seed).generate_state(count).tolist()


def _drawing(stages: Iterable[BoundStage]) -> list[BoundStage]:
    return [bound for bound in stages if bound.stage.draws_random]
