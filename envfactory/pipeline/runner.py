"""Runs one group's stages on its rows, and holds what they remember."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from envfactory.errors import DataError, RowError
from envfactory.pipeline.plan import BoundStage, Group, Plan
from envfactory.spaces.nest import Nest, nest_of
from envfactory.stages import Rows, Stage

# Stages that only look, by how many of a chain's steps come before them.
Taps = Mapping[int, Stage]
# Gives a group's taps for its observations and for its rewards.
Watcher = Callable[[Group], tuple[Taps, Taps]]


class Chain:
    """Stages in order, each with its state."""

    def __init__(self, steps: Sequence[BoundStage], rows: int, copy_output: Callable[[Any], Any], taps: Taps) -> None:
        stages = [step.stage for step in steps]
        for place in sorted(taps, reverse=True):
            stages.insert(place, taps[place])
        self._stages = [stage for stage in stages if not (stage.idle or stage.merged)]
        self._copy = None if any(stage.fresh for stage in self._stages) else copy_output
        self._hold([stage.new_state(rows) for stage in self._stages])

    def _hold(self, states: list[Any]) -> None:
        pairs = list(zip(self._stages, states, strict=True))
        self._calls = [(stage.apply, state) for stage, state in pairs]
        self._stateful = [(stage, state) for stage, state in pairs if state is not None]

    def run(self, values: Any, rows: Rows) -> Any:
        try:
            for apply, state in self._calls:
                values = apply(values, rows, state)
        except RowError as error:
            stage = apply.__self__  # type: ignore[attr-defined]
            raise DataError(f"{stage.path}: {rows.name(error.entry)} {error.problem}") from None
        return values if self._copy is None else self._copy(values)

    def restart(self, index: np.ndarray) -> None:
        for stage, state in self._stateful:
            stage.restart(state, index)

    def fork(self) -> "Chain":
        """The same stages with a copy of their state."""
        other = copy.copy(self)
        other._hold(copy.deepcopy([state for _, state in self._calls]))
        return other


class Runner:
    """Rows are laid out by agent, then by env: agent `a` in env `e` is row `a * num_envs + e`.

    `observe`, `reward` and `act` take a checked batch and its `Rows`, and return a batch that the caller owns.
    """

    def __init__(
        self,
        plan: Plan,
        group: Group,
        num_envs: int = 1,
        agents: Sequence[Any] | None = None,
        learn: bool | None = None,
        watcher: Watcher | None = None,
    ) -> None:
        self.group, self.num_envs = group, num_envs
        self.agents = list(group.agents if agents is None else agents)
        self.count = count = len(self.agents) * num_envs
        everyone = plan.blueprint.agents if group is not plan.state else ()
        places = [everyone.index(agent) if everyone else 0 for agent in self.agents]
        self._row_agents, self._labels, self._learn = np.repeat(places, num_envs), [*map(str, everyone)], learn
        self.all = self.rows(np.arange(count))
        self._buffers: list[tuple[np.ndarray, np.ndarray, int]] = []
        observation_taps, reward_taps = watcher(group) if watcher else ({}, {})

        self.raw_observations, self.observations = (
            nest_of(group.raw_observation_space),
            nest_of(group.observation_space),
        )
        self.raw_actions, self.actions = (
            nest_of(group.raw_action_space, "action"),
            nest_of(group.action_space, "action"),
        )
        self.changes_rewards = bool(group.rewards) and not plan.evaluating
        self.observing = Chain(group.observations, count, self.observations.copy, observation_taps)
        self._rewarding = Chain(group.rewards if self.changes_rewards else [], count, np.ndarray.copy, reward_taps)
        self._acting = Chain(group.actions, count, self.raw_actions.copy, {})

        self._remembers = any(step.stage.remembers for step in group.observations)
        if self._remembers:
            self._last_actions, self._last_rewards = self.actions.zeros(count), np.zeros(count)
        self.observe = self._observe if self._remembers else self.observing.run
        self.reward = self._reward if self._remembers else self._rewarding.run
        self.act = self._act if self._remembers else self._acting.run
        self.needs_rewards = self.changes_rewards or self._remembers

    def rows(self, index: np.ndarray) -> Rows:
        return Rows(index, self._row_agents, self._labels, self._learn)

    def restart(self, index: np.ndarray) -> None:
        """These rows start an episode with their next observation."""
        self.observing.restart(index)
        self._rewarding.restart(index)
        self._acting.restart(index)
        if self._remembers:
            self._last_rewards[index] = 0
        for buffer, initial, first in self._buffers:
            buffer[index[(index >= first) & (index < first + len(buffer))] - first] = initial

    def keep_buffer(self, buffer: np.ndarray, initial: np.ndarray, first_row: int) -> None:
        self._buffers.append((buffer, initial, first_row))

    def peek(self, values: Any, index: np.ndarray, starting: bool) -> Any:
        """What `observe` would give with today's statistics, changing nothing."""
        chain, rows = self.observing.fork(), Rows(index, self._row_agents, self._labels, learn=False)
        if starting:
            chain.restart(index)
        return chain.run(values, self._with_past(rows))

    def _with_past(self, rows: Rows) -> Rows:
        if self._remembers:
            rows.action, rows.reward = self.actions.take(self._last_actions, rows.index), self._last_rewards[rows.index]
        return rows

    def _observe(self, values: Any, rows: Rows) -> Any:
        return self.observing.run(values, self._with_past(rows))

    def _reward(self, values: Any, rows: Rows) -> Any:
        self._last_rewards[rows.index] = values
        return self._rewarding.run(values, rows)

    def _act(self, values: Any, rows: Rows) -> Any:
        self.actions.put(self._last_actions, rows.index, values)
        return self._acting.run(values, rows)


class Row:
    """One row of a runner, taking and giving single values."""

    def __init__(self, runner: Runner, index: int = 0) -> None:
        self._runner, self._rows = runner, runner.rows(np.array([index]))
        self._reward, self._needs_rewards, self._pay = np.zeros(1), runner.needs_rewards, runner.reward
        self.observe = _on_one_row(runner.raw_observations, runner.observe, runner.observations, self._rows)
        self.act = _on_one_row(runner.actions, runner.act, runner.raw_actions, self._rows)

    def restart(self) -> None:
        self._runner.restart(self._rows.index)

    def start(self, observation: Any) -> Any:
        self.restart()
        return self.observe(observation)

    def peek(self, observation: Any, starting: bool) -> Any:
        runner = self._runner
        seen = runner.peek(runner.raw_observations.read_one(observation), self._rows.index, starting)
        return runner.observations.first(seen)

    @staticmethod
    def read_reward(reward: Any) -> float:
        try:
            return float(reward)
        except TypeError:
            if np.size(reward) != 1 or reward is None:
                raise DataError(f"the reward is {reward!r:.60}; it must be one number for each agent") from None
            return float(np.ravel(reward)[0])

    def reward(self, reward: float) -> float:
        if not self._needs_rewards:
            return reward
        self._reward[0] = reward
        return self._pay(self._reward, self._rows).item()


def _on_one_row(source: Nest, run: Callable[[Any, Rows], Any], target: Nest, rows: Rows) -> Callable[[Any], Any]:
    return functools.partial(_run_one_row, source.read_one, run, target.first, rows)


def _run_one_row(
    read: Callable[..., Any], run: Callable[..., Any], first: Callable[..., Any], rows: Rows, value: Any
) -> Any:
    return first(run(read(value), rows))
