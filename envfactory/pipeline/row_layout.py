"""Which rows a driver has, and the chains that they go through.

Rows are laid out by group, then by agent, then by env.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from envfactory.arrays import Library, NamedArrays, Tree
from envfactory.errors import ConfigError
from envfactory.pipeline.chain import LAST, RANDOM, Chain, Link, State, repeated
from envfactory.pipeline.plan import REWARD_SPACE, BoundStage, Group, Plan
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import bounds, is_array
from envfactory.stages import random
from envfactory.stages.base import BuiltIn
from envfactory.stages.rows import Rows
from envfactory.stages.spec import Spec

REWARDS = nest_of(REWARD_SPACE, "reward")
Look = Callable[[Tree, Rows], None]


class _Tap(BuiltIn):
    look: Look

    def forward(
        self, values: Tree, state: NamedArrays, statistics: NamedArrays, rows: Rows
    ) -> tuple[Tree, NamedArrays]:
        self.look(values, rows)
        return values, state


class GroupRows:
    """The rows of one group: agent `a` of it in env `e` is its row `a * num_envs + e`."""

    def __init__(self, plan: Plan, group: Group, agents: Sequence[Any], num_envs: int, start: int, prefix: str) -> None:
        self.group, self.agents, self.num_envs, self.prefix = group, list(agents), num_envs, prefix
        self.count = len(agents) * num_envs
        self.span = slice(start, start + self.count)  # among the rows of all groups
        everyone = () if group is plan.state else plan.blueprint.agents
        self._has_agents = bool(everyone)
        self.places = np.repeat([everyone.index(agent) if everyone else 0 for agent in agents], num_envs)
        self.raw_observations = nest_of(group.raw_observation_space)
        self.observations = nest_of(group.observation_space)
        self.raw_actions = nest_of(group.raw_action_space, "action")
        self.actions = nest_of(group.action_space, "action")
        self.ahead = 0  # observation stages that have run before a batch gets here
        self.taps: dict[tuple[str, int], Look] = {}
        self.initial: dict[str, dict[str, np.ndarray]] = {}  # one row's part of the state, as an episode starts
        self.numpy_links: list[Link] = []

    def link(self, library: Library, runs: Callable[[BoundStage], bool]) -> None:
        self._runs = runs
        observing = self.running("observations")
        rows = Rows(library, np.arange(self.count), self.places, self.num_envs)
        self.observing = Chain(
            observing, self.raw_observations, self.observations, rows, self.prefix, self.name_row, self.actions
        )
        self.acting = Chain(self.running("actions"), self.actions, self.raw_actions, rows, self.prefix, self.name_row)
        self.keeps_last = any(bound.stage.sees_last_step for bound in observing)
        self.last = self.prefix + LAST

    def running(self, stack: str) -> list[BoundStage]:
        stages: list[BoundStage] = getattr(self.group, stack)
        found = []
        for place in range(self.ahead if stack == "observations" else 0, len(stages) + 1):
            if look := self.taps.get((stack, place)):
                found.append(BoundStage(Spec(stack, "tap", None, None, {}), _Tap(look=look), None, None))
            found += filter(self._runs, stages[place : place + 1])
        return found

    def reward_chain(self, stages: Sequence[BoundStage]) -> Chain:
        return Chain(stages, REWARDS, REWARDS, self.observing.rows, self.prefix, self.name_row)

    def name_row(self, row: int) -> str:
        if not self._has_agents:
            return f"row {row}"
        return f"row {row} (agent {self.agents[row // self.num_envs]}, env {row % self.num_envs})"

    def initial_last(self) -> dict[str, np.ndarray]:
        """A category must be one that the space has."""
        last = {"reward": np.array(0.0)}
        for name, leaf in zip(self.actions.names, self.actions.leaves, strict=True):
            last[name] = np.asarray(np.clip(0, *bounds(leaf)) if hasattr(leaf, "start") else 0, leaf.dtype)
            last[name] = np.array(np.broadcast_to(last[name], leaf.shape if is_array(leaf) else ()))
        return last


class RowLayout:
    """Static: a driver adds the state.

    Args:
        plan: Whose stages run.
        members: Each group that has rows, with those of its agents that do.
        num_envs: Rows for each agent.
        library: Of the batches.
        evaluation: Which stages run, if not those that the plan says.
        with_rewards: Whether the reward stages run.
    """

    def __init__(
        self,
        plan: Plan,
        members: Mapping[Group, Sequence[Any]],
        num_envs: int = 1,
        library: Library | None = None,
        evaluation: bool | None = None,
        with_rewards: bool = True,
    ) -> None:
        self.plan, self.num_envs, self.count = plan, num_envs, 0
        self._evaluation = plan.evaluation if evaluation is None else evaluation
        self._with_rewards = with_rewards
        self.groups: list[GroupRows] = []
        for number, (group, agents) in enumerate(members.items()):
            prefix = f"{number}/" if len(members) > 1 else ""
            self.groups.append(GroupRows(plan, group, agents, num_envs, self.count, prefix))
            self.count = self.groups[-1].span.stop
        self.agents = [agent for rows in self.groups for agent in rows.agents]
        self.learn: bool | None = None
        self.link(library or Library())

    def runs(self, bound: BoundStage) -> bool:
        if bound.spec.stack == "rewards" and not self._with_rewards:
            return False
        if self.plan.follows and bound.spec.stack == "rewards":
            return bound.spec.when == "evaluation"
        return bound.spec.runs(self._evaluation)

    def link(self, library: Library, learn: bool | None = None) -> None:
        """Make the chains. `learn` overrides whether the pipeline is frozen."""
        self.library, self.learn = library, learn
        for rows in self.groups:
            rows.link(library, self.runs)
        self.rewarding = self._reward_chains()
        self.only_reward_chain = self.rewarding[0][0] if len(self.rewarding) == 1 == len(self.groups) else None
        self.chains = [chain for rows in self.groups for chain in (rows.observing, rows.acting)]
        self.chains += [chain for chain, _ in self.rewarding]
        self.links: list[Link] = [link for chain in self.chains for link in chain.links]
        for chain in self.chains:
            chain.learn = learn
        self.numpy_links = [link for link in self.links if link.stage.numpy_only]
        for rows in self.groups:
            own = [link for chain in self.chains if chain.rows is rows.observing.rows for link in chain.links]
            rows.initial = {link.key: link.initial for link in own if link.initial}
            rows.initial |= {rows.last: rows.initial_last()} if rows.keeps_last else {}
            rows.numpy_links = [link for link in own if link.stage.numpy_only]
        self.keeping_last = [rows for rows in self.groups if rows.keeps_last]
        self.info_keys = tuple(dict.fromkeys(key for link in self.links for key in link.stage.info_keys))
        self.spans_agents = any(link.stage.spans_agents for link in self.links)
        if self.numpy_links and not library.host:
            raise ConfigError(
                f"{self.numpy_links[0].bound.spec.path} has an apply method, which only a live pipeline of NumPy "
                "arrays can run. Write it with forward and rows.xp."
            )

    def tap(self, rows: GroupRows, stack: str, place: int, look: Look) -> None:
        """Show `look` each batch as it is after that many of a group's `observations` or `rewards` stages."""
        rows.taps[stack, place] = look
        self.link(self.library, self.learn)

    def start_after(self, rows: GroupRows, stages: int) -> None:
        """A group's observations will come with that many of its stages done, and no tap can stand before those."""
        rows.ahead, rows.raw_observations = stages, nest_of(rows.group.observations[stages - 1].after)
        self.link(self.library, self.learn)

    def _reward_chains(self) -> list[tuple[Chain, slice | np.ndarray]]:
        """In run order, each with its rows. A stage that spans agents is a chain of its own, over all its groups."""
        chains: list[tuple[Chain, slice | np.ndarray]] = []
        left = {rows: rows.running("rewards") for rows in self.groups}
        for spec in self.plan.blueprint.stacks["rewards"]:
            spanning = {
                rows: bound for rows in left for bound in left[rows] if bound.spec is spec and bound.stage.spans_agents
            }
            for rows, bound in spanning.items():
                place = left[rows].index(bound)
                chains.append((rows.reward_chain(left[rows][:place]), rows.span))
                left[rows] = left[rows][place + 1 :]
            if spanning:
                index = np.concatenate([np.arange(self.count)[rows.span] for rows in spanning])
                places = np.concatenate([rows.places for rows in spanning])
                together = Rows(self.library, np.arange(len(index)), places, self.num_envs)
                chains.append((Chain([next(iter(spanning.values()))], REWARDS, REWARDS, together), index))
        chains += [(rows.reward_chain(stages), rows.span) for rows, stages in left.items()]
        return [(chain, span) for chain, span in chains if chain.links]

    def new_state(self, count: int | None = None) -> State:
        """NumPy arrays for these rows, or for `count` rows of the one group."""
        state: State = {}
        for chain in self.chains:
            for link in chain.links:
                state |= link.new_state(count or len(chain.rows.index))
        return state | {rows.last: repeated(rows.initial_last(), count or rows.count) for rows in self.keeping_last}

    def seed(self, state: State, seeds: Sequence[int | None]) -> None:
        """Start the random streams of each env that has a seed."""
        for chain in self.chains:
            for link in (link for link in chain.links if link.stage.draws_random):
                stream = state[link.key + RANDOM]
                count = stream["key"].shape[0]
                by_row = list(seeds) * (count // len(seeds))
                chosen = self.library.from_numpy(np.array([seed is not None for seed in by_row]))
                keys = random.streams([int(seed or 0) for seed in by_row], chain.rows.all_agents, link.bound.path)
                state[link.key + RANDOM] = {
                    "key": self.library.where(chosen, self.library.from_numpy(keys), stream["key"]),
                    "draws": self.library.zero_unless(~chosen, stream["draws"]),
                }
