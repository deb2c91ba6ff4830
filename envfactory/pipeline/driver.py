"""The one reading of episode boundaries: rows are restarted here, and returns summed."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from envfactory.arrays import Array, Library, NamedArrays, Tree
from envfactory.pipeline.chain import State
from envfactory.pipeline.row_layout import GroupRows, RowLayout

_NO_INFO: NamedArrays = {}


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


class Episodes:
    """Raw returns and lengths of the games under way."""

    def __init__(self, library: Library, count: int) -> None:
        self._library = library
        self.returns = library.from_numpy(np.zeros(count))
        # A row's length is `clock - starts`, so that a step in which all rows move costs nothing for each.
        self.clock, self.starts = 0, library.from_numpy(np.zeros(count, np.int64))
        self.over: Array = library.from_numpy(np.ones(count, bool))  # rows between episodes; None if there is none
        self.resuming: Array = None  # of those, the rows whose next episode is of the same game

    @property
    def lengths(self) -> Array:
        return self.clock - self.starts

    def begin(self, first: Array) -> None:
        self.clear(_without(first, self.resuming))
        self.over, self.resuming = self._narrowed(self.over, first), self._narrowed(self.resuming, first)

    def clear(self, rows: Array) -> None:
        if self._library.host:
            self.returns[rows], self.starts[rows] = 0.0, self.clock
        else:
            self.returns = self._library.zero_unless(~rows, self.returns)
            self.starts = self._library.xp.where(rows, self.clock, self.starts)

    def add(self, rewards: Array, paid: Array, still: Array) -> None:
        self.clock += 1
        if still is None:
            self.returns += rewards
        else:
            self.returns += self._library.zero_unless(paid, rewards)
            self.starts += still

    def end(self, last: Array, goes_on: Array) -> Ended | None:
        library, ended = self._library, _without(last, goes_on)
        self.over = _either(self.over, last)
        if goes_on is not None:
            self.resuming = _either(self.resuming, last & goes_on)
            if library.host and not library.any(ended):
                return None
        return Ended(ended, library.zero_unless(ended, self.returns), self.lengths * ended)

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
        self.state = state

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

    def observe(self, observations: Sequence[Tree], hidden: Array = None) -> list[Tree]:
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
        layout, still, paid, ended = self.layout, None, None, None
        if boundaries is not None:
            if boundaries.first is not None:
                self.restart(boundaries.first)
            if (still := _either(_either(boundaries.first, boundaries.waiting), boundaries.absent)) is not None:
                paid = ~still
            if boundaries.waiting is not None:
                paid = paid | (boundaries.waiting & (rewards != 0))
        if self._counts:
            self.episodes.add(rewards, paid, still)
            if boundaries is not None and boundaries.last is not None:
                ended = self.episodes.end(boundaries.last, boundaries.goes_on)
        for rows in layout.keeping_last:
            self._keep_last(rows, {"reward": rewards[rows.span]}, _part(paid, rows.span))
        if info is None:
            return rewards * np.nan, ended
        if len(layout.rewarding) == 1 == len(self.groups):
            return layout.rewarding[0][0].run(rewards, self.state, paid, info), ended
        rewards = layout.library.copy(rewards) if paid is None else layout.library.zero_unless(paid, rewards)
        for chain, span in layout.rewarding:
            own_info = {key: _part(values, span) for key, values in info.items()}
            rewards[span] = chain.run(rewards[span], self.state, _part(paid, span), own_info)
        return rewards, ended

    def restart(self, first: Array) -> None:
        """These rows start an episode with their next observation."""
        layout, library, state = self.layout, self.layout.library, self.state
        for rows in self.groups:
            mine = first if len(self.groups) == 1 else first[rows.span]
            for key, initial in rows.initial.items():
                if library.host:
                    for name, value in initial.items():
                        state[key][name][mine] = value
                else:
                    state[key] = {
                        name: library.where(mine, library.constant(initial[name])[None, ...], old)
                        for name, old in state[key].items()
                    }
            for link in rows.numpy_links:
                link.stage.restart(state[link.key]["state"], mine.nonzero()[0])
        if self._counts:
            self.episodes.begin(first)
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
