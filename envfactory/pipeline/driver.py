"""The one reading of episode boundaries: rows are restarted here, and returns summed."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import empty

from envfactory.arrays import Array, Library, NamedArrays, Tree
from envfactory.jit import Kernel
from envfactory.pipeline.chain import State
from envfactory.pipeline.row_layout import GroupRows, RowLayout
from envfactory.spaces.nest import BOOL

_NO_INFO: NamedArrays = {}
_LENGTH, _ZERO = np.dtype(np.int64), np.array(0.0)


@dataclass(slots=True)
class Boundaries:
    """Where each row is in its episode, as a flag for each. None is no row, and a row with no flag is in the middle."""

    first: Array = None  # this observation starts an episode, so its reward is no transition
    last: Array = None
    goes_on: Array = None  # of the last rows, those whose game is not over, as after a lost life
    absent: Array = None  # takes no part in this step
    waiting: Array = None  # took no action, so its reward counts only if there is one, and not as a step
    unseen: Array = None  # has a reward, but no observation


class Ended(NamedTuple):
    """The games that a step ended. Other rows hold 0."""

    rows: Array
    returns: Array
    lengths: Array

    def part(self, span: slice) -> "Ended":
        return Ended(self.rows[span], self.returns[span], self.lengths[span])


class Episodes:
    """Raw returns and lengths of the games under way."""

    def __init__(self, library: Library, count: int) -> None:
        self._library = library
        self.returns = library.from_numpy(np.zeros(count))
        # A row's length is `clock - starts`, so that a step in which all rows move costs nothing for each.
        self.clock, self.starts = 0, library.from_numpy(np.zeros(count, np.int64))
        self.over: Array = library.from_numpy(np.ones(count, bool))  # rows between episodes; None if there is none
        self.resuming: Array = None  # of those, the rows whose next episode is of the same game
        self._nobody, self._kernel = np.zeros(count, bool), Kernel(_count)
        self.add = Kernel(_add)

    @property
    def lengths(self) -> Array:
        return self.clock - self.starts

    def begin(self, first: Array) -> None:
        rows, library = _without(first, self.resuming), self._library
        self.returns = library.xp.where(rows, library.constant(_ZERO), self.returns)
        self.starts = library.xp.where(rows, self.clock, self.starts)
        self.over, self.resuming = self._narrowed(self.over, first), self._narrowed(self.resuming, first)

    def count(self, rewards: Array, at: Boundaries, paid: Array) -> Ended | None:
        """One step. Only the rewards of rows that are `paid` count."""
        plain = at.absent is None and at.waiting is None and at.goes_on is None and self.resuming is None
        if plain and len(rewards) > 1 and self._library.kernels:  # a lone env can do without Numba
            return self._count_with_kernel(rewards, at.first, at.last)
        library, still = self._library, _either(_either(at.first, at.waiting), at.absent)
        self.clock += 1
        if still is None:
            self.returns += rewards
        elif plain:  # first rows start from nothing in any case, so their step need not be masked
            self.returns += rewards
            self.begin(at.first)
        else:
            self.starts += still
            if at.first is not None:
                self.begin(at.first)
            self.returns += library.zero_unless(paid, rewards)
        if at.last is None:
            return None
        self.over, ended = _either(self.over, at.last), _without(at.last, at.goes_on)
        if at.goes_on is not None:
            self.resuming = _either(self.resuming, self._narrowed(at.last, ended))
            if library.host and not library.any(ended):
                return None
        return Ended(ended, library.zero_unless(ended, self.returns), self.lengths * ended)

    def _count_with_kernel(self, rewards: Array, first: Array, last: Array) -> Ended | None:
        count, nobody, ends = len(rewards), self._nobody, last is not None
        returns, lengths, over = empty(count), empty(count, _LENGTH), empty(count, BOOL)
        self.clock += 1
        anyone_over = self._kernel.call(
            rewards,
            nobody if first is None else first,
            last if ends else nobody,
            nobody if self.over is None else self.over,
            self.clock,
            self.returns,
            self.starts,
            over,
            returns,
            lengths,
        )
        self.over = over if anyone_over else None
        return Ended(last, returns, lengths) if ends else None

    def abandon(self, rows: Array, keep_games: Array = None) -> None:
        """These rows are being reset. Of those whose game goes on, only `keep_games` keep their totals."""
        self.over = _either(self.over, rows)
        self.resuming = self._narrowed(self.resuming, _without(rows, keep_games))

    def _narrowed(self, rows: Array, gone: Array) -> Array:
        if rows is None:
            return None
        left = rows & ~gone
        return None if self._library.host and not self._library.any(left) else left

    def as_arrays(self) -> dict[str, np.ndarray]:
        nobody = np.zeros(len(self.returns), bool)
        named = {"returns": self.returns, "lengths": self.lengths, "over": self.over, "resuming": self.resuming}
        return {name: nobody if one is None else self._library.to_numpy(one) for name, one in named.items()}

    def move_to(self, library: Library) -> None:
        arrays, self._library = self.as_arrays(), library
        self.restore(arrays)

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        load = self._library.from_numpy
        self.returns, self.clock, self.starts = load(arrays["returns"]), 0, load(-arrays["lengths"])
        self.over, self.resuming = (load(arrays[name]) if arrays[name].any() else None for name in ("over", "resuming"))


class Driver:
    """Takes rows through their episodes. Observations and actions are by group, and rewards and flags for all rows.

    Given a `state`, it only runs stages on it. Otherwise it makes its own, and also keeps `episodes`.
    """

    def __init__(self, layout: RowLayout, state: State | None = None) -> None:
        self.layout, self.groups = layout, layout.groups
        self._counts = state is None
        self.shown: list[Tree] | None = None  # the last observations, for an adapter that must show them again
        self._buffers: list[tuple[weakref.ref[np.ndarray], np.ndarray, slice]] = []
        if state is None:
            self.episodes = Episodes(layout.library, layout.count)
            state = layout.new_state()
            layout.seed(state, np.random.SeedSequence(layout.plan.seed).generate_state(layout.num_envs).tolist())
        self.state, self._reward = state, np.zeros(1)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_buffers": [(held(), *rest) for held, *rest in self._buffers if held() is not None]}

    def __setstate__(self, state: dict[str, Tree]) -> None:
        vars(self).update(state, _buffers=[(weakref.ref(buffer), *rest) for buffer, *rest in state["_buffers"]])

    def move_to(self, library: Library) -> None:
        """From the host to a device."""
        self.layout.link(library)
        self.state = {key: {name: library.from_numpy(x) for name, x in one.items()} for key, one in self.state.items()}
        self.episodes.move_to(library)

    def keep_buffer(self, buffer: np.ndarray, initial: np.ndarray, first_row: int) -> None:
        self._buffers.append((weakref.ref(buffer), initial, slice(first_row, first_row + len(buffer))))

    def act(self, rows: GroupRows, actions: Tree, present: Array = None) -> Tree:
        sent = rows.acting.run(actions, self.state, present)
        if rows.keeps_last:
            self._keep_last(rows, dict(zip(rows.actions.names, rows.actions.split(actions), strict=True)), present)
        return sent

    def act_in_row(self, rows: GroupRows, action: Tree, row: int) -> Tree:
        """`act` on the host, for a batch of only that row of the group."""
        sent = rows.acting.run(action, self.state, index=np.array([row]))
        for name, value in zip(rows.actions.names, rows.actions.split(action), strict=True) if rows.keeps_last else ():
            self.state[rows.last][name][row] = value[0]
        return sent

    def step(
        self,
        observations: Sequence[Tree],
        rewards: Array,
        boundaries: Boundaries | None = None,
        info: NamedArrays | None = _NO_INFO,
    ) -> tuple[list[Tree], Array, Ended | None]:
        """Rewards go first, since an observation may show them. Rows that have none of either get zeros."""
        rewards, ended = self.pay(rewards, boundaries, info)
        hidden = None if boundaries is None else _either(boundaries.absent, boundaries.unseen)
        return self.observe(observations, hidden), rewards, ended

    def step_all(self, observations: Tree, rewards: np.ndarray) -> tuple[Tree, np.ndarray]:
        """`step` for one group on the host, all in the middle of their episodes. Most steps of a vector env are."""
        episodes, layout = self.episodes, self.layout
        episodes.clock += 1
        if layout.library.kernels:
            episodes.add.call(episodes.returns, rewards)
        else:
            episodes.returns += rewards
        if (chain := layout.only_reward_chain) and not layout.keeping_last:
            rewards = chain.run(rewards, self.state)
        else:
            rewards = self._reward_stages(rewards, None, _NO_INFO)
        return self.groups[0].observing.run(observations, self.state), rewards

    def step_one(self, observation: Tree, reward: float) -> tuple[Tree, float]:
        """`step` for a lone row in the middle of its episode, whose reward need not be an array unless a stage asks."""
        episodes, layout = self.episodes, self.layout
        episodes.clock += 1
        episodes.returns[0] = episodes.returns.item() + reward
        if (chain := layout.only_reward_chain) and not layout.keeping_last:
            self._reward[0] = reward
            reward = chain.run(self._reward, self.state).item()
        elif layout.rewarding or layout.keeping_last:
            self._reward[0] = reward
            reward = self._reward_stages(self._reward, None, _NO_INFO).item()
        return self.groups[0].observing.run(observation, self.state), reward

    def observe(self, observations: Sequence[Tree], hidden: Array = None) -> list[Tree]:
        if hidden is None and len(observations) == 1:
            return [self.groups[0].observing.run(observations[0], self.state)]
        shown = []
        for place, rows in enumerate(self.groups):
            present = None if hidden is None else ~hidden[rows.span]
            shown.append(rows.observing.run(observations[place], self.state, present))
        return shown

    def start(self, observations: Sequence[Tree], first: Array = None, unseen: Array = None) -> list[Tree]:
        """A reset, of all rows or of those that are `first`. The others are left alone, and give zeros."""
        if first is None:
            self.restart(self.layout.library.constant(np.ones(self.layout.count, bool)))
            return self.observe(observations, unseen)
        self.restart(first)
        return self.observe(observations, _either(unseen, ~first))

    def pay(
        self, rewards: Array, boundaries: Boundaries | None, info: NamedArrays | None = _NO_INFO
    ) -> tuple[Array, Ended | None]:
        """All of a step but its observations. With None for `info`, the reward stages can't run, and it gives NaN."""
        if boundaries is None:
            if self._counts:
                self.episodes.clock += 1
                self.episodes.returns += rewards
            return self._reward_stages(rewards, None, info), None
        paid, first, waiting, ended = None, boundaries.first, boundaries.waiting, None
        if first is not None:
            self._restart_stages(first)
        if (still := _either(_either(first, waiting), boundaries.absent)) is not None:
            paid = ~still
        if waiting is not None:
            paid = paid | (waiting & (rewards != 0))
        if self._counts:
            ended = self.episodes.count(rewards, boundaries, paid)
        return self._reward_stages(rewards, paid, info), ended

    def _reward_stages(self, rewards: Array, paid: Array, info: NamedArrays | None) -> Array:
        layout = self.layout
        for rows in layout.keeping_last:
            self._keep_last(rows, {"reward": rewards[rows.span]}, _part(paid, rows.span))
        if info is None:
            return rewards * np.nan
        if layout.only_reward_chain:
            return layout.only_reward_chain.run(rewards, self.state, paid, info)
        rewards = layout.library.copy(rewards) if paid is None else layout.library.zero_unless(paid, rewards)
        for chain, span in layout.rewarding:
            own_info = {key: _part(values, span) for key, values in info.items()}
            rewards[span] = chain.run(rewards[span], self.state, _part(paid, span), own_info)
        return rewards

    def restart(self, first: Array) -> None:
        """These rows start an episode with their next observation."""
        self._restart_stages(first)
        if self._counts:
            self.episodes.begin(first)

    def _restart_stages(self, first: Array) -> None:
        layout, library, state = self.layout, self.layout.library, self.state
        for rows in self.groups:
            mine = first if len(self.groups) == 1 else first[rows.span]
            for key, initial in rows.initial.items():
                if library.host:
                    for name, value in initial.items():
                        state[key][name][mine] = value
                else:
                    state[key] = {
                        name: library.where(mine, library.constant(initial[name]), old)
                        for name, old in state[key].items()
                    }
            for link in rows.numpy_links:
                link.stage.restart(state[link.key]["state"], mine.nonzero()[0])
        if self._buffers:
            self._restart_buffers(layout.library.to_numpy(first))

    def _restart_buffers(self, first: np.ndarray) -> None:
        self._buffers = [kept for kept in self._buffers if kept[0]() is not None]
        for held, initial, span in self._buffers:
            if (buffer := held()) is not None:
                buffer[first[span]] = initial

    def _keep_last(self, rows: GroupRows, new: NamedArrays, present: Array) -> None:
        library, last = self.layout.library, self.state[rows.last]
        if present is None:
            self.state[rows.last] = last | {name: library.copy(array) for name, array in new.items()}
        else:
            self.state[rows.last] = last | {name: library.where(present, new[name], last[name]) for name in new}


def _either(one: Array, other: Array) -> Array:
    if one is None:
        return other
    return one if other is None else one | other


def _without(rows: Array, excepted: Array) -> Array:
    return rows if excepted is None else rows & ~excepted


def _part(values: Array, span: slice | np.ndarray) -> Array:
    return None if values is None else values[span]


def _add(returns: np.ndarray, rewards: np.ndarray) -> None:
    for row in range(len(rewards)):
        returns[row] += rewards[row]


def _count(
    rewards: np.ndarray,
    first: np.ndarray,
    last: np.ndarray,
    was_over: np.ndarray,
    clock: int,
    returns: np.ndarray,
    starts: np.ndarray,
    over: np.ndarray,
    final_returns: np.ndarray,
    final_lengths: np.ndarray,
) -> bool:
    """The kernel of `Episodes.count`. It fills the last three, and returns whether any row is over."""
    anyone_over = False
    for row in range(len(rewards)):
        returns[row] = 0.0 if first[row] else returns[row] + rewards[row]
        starts[row] = clock if first[row] else starts[row]
        final_returns[row] = returns[row] if last[row] else 0.0
        final_lengths[row] = clock - starts[row] if last[row] else 0
        over[row] = last[row] or (was_over[row] and not first[row])
        anyone_over |= over[row]
    return anyone_over
