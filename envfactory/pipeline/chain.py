"""Runs stages in order on a batch, handing each its state and its statistics."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from envfactory.arrays import Array, NamedArrays, Tree
from envfactory.errors import DataError, RowError
from envfactory.pipeline.groups import BoundStage
from envfactory.pipeline.statistics import Statistics, updated
from envfactory.spaces.nest import Nest
from envfactory.stages.rows import Rows
from envfactory.stages.selection import Stateless
from envfactory.stages.user import NumpyStage

# All that rows remember, by stage. Beside a stage's own key stand those that end in the next three.
State = dict[str, NamedArrays]
RANDOM, STATISTICS, SKIPPED = ".random", ".statistics", ".skipped"
LAST = "last"  # the last action, by the names of `Nest.names`, and the last raw reward

_NOTHING: NamedArrays = {}


class Link:
    """A stage in a chain, with what a step must know about it."""

    __slots__ = ("bound", "convert", "entry", "has_kernel", "initial", "key", "needs_only_state", "stage", "statistics")

    def __init__(self, bound: BoundStage, prefix: str, host: bool) -> None:
        self.bound, self.stage, self.key = bound, bound.stage, prefix + bound.path
        stage = bound.stage
        self.initial = stage.initial_state()
        self.entry, self.statistics = bound.entry, cast(Statistics, bound.statistics)
        self.convert = stage.convert if isinstance(stage, Stateless) and bound.entry is None else None
        self.has_kernel = host and stage.has_kernel and bound.entry is None
        needs = bound.statistics, stage.draws_random, stage.sees_last_step, stage.info_keys, stage.numpy_only
        self.needs_only_state = not any(needs) and bound.entry is None

    def new_state(self, count: int) -> State:
        """As NumPy arrays. Random streams are not yet seeded."""
        state = {self.key: repeated(self.initial, count)} if self.initial else {}
        if self.stage.draws_random:
            state[self.key + RANDOM] = repeated(dict.fromkeys(("key", "draws"), np.zeros((), np.int32)), count)
        if isinstance(self.stage, NumpyStage):
            state[self.key] = {"state": self.stage.stage.new_state(count)}
        return state


def repeated(one_row: dict[str, np.ndarray], count: int) -> NamedArrays:
    return {name: np.repeat(array[None], count, axis=0) for name, array in one_row.items()}


class Chain:
    """`run` returns a batch that the caller owns.

    Args:
        stages: Those that run, in order.
        source: The nest of the input.
        target: The nest of the output.
        rows: All the rows that there are.
        prefix: Of this chain's keys in the state.
        name_row: For errors.
        actions: The nest of the policy's actions, for stages that see the last one.
    """

    def __init__(
        self,
        stages: Sequence[BoundStage],
        source: Nest,
        target: Nest,
        rows: Rows,
        prefix: str = "",
        name_row: Callable[[int], str] = "row {}".format,
        actions: Nest | None = None,
    ) -> None:
        self.links = [Link(bound, prefix, rows.library.host) for bound in stages if not bound.stage.idle]
        self.source, self.target, self.rows, self.library = source, target, rows, rows.library
        self._prefix, self._name_row, self._actions = prefix, name_row, actions
        self.learn: bool | None = None  # None leaves it to each stage
        last = self.links[-1] if self.links else None
        self._copy: Callable[[Tree], Tree] | None = None  # for an output that may be the input, or part of the state
        fresh = last and last.stage.fresh and last.entry is None
        if self.library.host and not fresh:
            self._copy = target.copy
        elif last and not fresh:  # on a device, what no stage touches is passed on as it is
            self._copy = functools.partial(target.map, self.library.copy)
        # The host leaves absent rows out. Elsewhere shapes are fixed, so they are worked on and then ignored.
        self._gathers = self.library.host and not any(link.stage.spans_agents for link in self.links)

    def run(
        self,
        values: Tree,
        state: State,
        present: Array = None,
        info: NamedArrays = _NOTHING,
        index: np.ndarray | None = None,
    ) -> Tree:
        """Rows that are not `present` keep their state, and give zeros. Given `index`, `values` has only those rows."""
        rows, library = self.rows, self.library
        if present is not None or index is not None:
            if present is not None and self._gathers:
                return self._run_gathered(values, state, present, info)
            rows = Rows(library, rows.index if index is None else index, rows.all_agents, rows.num_envs, present)
        try:
            for link in self.links:
                if convert := link.convert:
                    values = convert(library, values)
                    continue
                if link.has_kernel and library.kernels and not (statistics := link.statistics).on_device:
                    learn = link.bound.learning if self.learn is None else self.learn
                    own = state.get(link.key, _NOTHING)
                    statistics.lock.acquire()  # at half the cost of `with`
                    try:
                        out = link.stage.run_in_place(values, own, statistics.blocks, learn, rows)
                    finally:
                        statistics.lock.release()
                    if out is not None:
                        values = out
                        continue
                if link.needs_only_state and rows is self.rows:
                    values, new = link.stage.forward(values, state.get(link.key, _NOTHING), _NOTHING, rows)
                    if new:
                        state[link.key] = new
                elif link.entry is None:
                    values = self._define(link, values, state, rows, index, info)
                else:
                    values = values | {link.entry: self._define(link, values[link.entry], state, rows, index, info)}
        except RowError as error:
            row = self._name_row(int(rows.index[error.entry]))
            raise DataError(f"{link.bound.spec.path}: {row} {error.problem}") from None
        except Exception as error:
            error.add_note(f"This was in {link.bound.spec.path}.")
            raise
        if present is not None:
            return self.target.map(functools.partial(library.zero_unless, present), values)
        if copy := self._copy:
            return copy(values)
        return values

    def _run_gathered(self, values: Tree, state: State, present: np.ndarray, info: NamedArrays) -> Tree:
        index, out = present.nonzero()[0], self.target.zeros(len(present))
        if len(index):
            self.target.put(out, index, self.run(self.source.take(values, index), state, None, info, index))
        return out

    def _define(
        self, link: Link, values: Tree, state: State, given: Rows, index: np.ndarray | None, info: NamedArrays
    ) -> Tree:
        """A stage by its definition, in any array library."""
        learn = link.bound.learning if self.learn is None else self.learn
        if link.stage.numpy_only:
            return link.stage.run_in_place(values, state[link.key], None, learn, given)
        stage, own = link.stage, _taken(state.get(link.key, _NOTHING), index)
        rows = Rows(self.library, given.index, given.all_agents, given.num_envs, given.present)
        if stage.sees_last_step and self._actions:
            last = _taken(state[self._prefix + LAST], index)
            rows.action, rows.reward = self._actions.join([last[name] for name in self._actions.names]), last["reward"]
        if stage.info_keys:
            rows.info = _taken(info, index)
        statistics = self._statistics(link, values, own, state, rows, learn)
        if stage.draws_random:
            rows.stream = _taken(state[link.key + RANDOM], index)
        values, new = stage.forward(values, own, statistics, rows)
        if link.initial:
            self._keep(state, link.key, new, index, rows.present)
        if rows.stream:
            self._keep(state, link.key + RANDOM, rows.stream, index, given.present)
        return values

    def _statistics(
        self, link: Link, values: Tree, own: NamedArrays, state: State, rows: Rows, learn: bool
    ) -> NamedArrays:
        """The stage's statistics, with this batch in them if it learns. Narrows `rows.present` to the usable rows."""
        library, statistics, offered = self.library, link.bound.statistics, rows.present
        if statistics is None:
            return _NOTHING
        if learn or own or library.host:  # a NaN in the state would reach the statistics later
            usable = link.stage.usable(values, rows)
            rows.present = usable if offered is None else offered & usable
        if library.live:
            if learn:
                statistics.learn(values, own, rows)
            return statistics.current(library)
        if learn:
            key = link.key
            state[key + STATISTICS] = updated(link.stage, values, own, state[key + STATISTICS], rows)
            skipped = ~rows.present if offered is None else offered != rows.present
            state[key + SKIPPED] = {"rows": state[key + SKIPPED]["rows"] + rows.xp.count_nonzero(skipped)}
        return state[link.key + STATISTICS]

    def _keep(self, state: State, key: str, new: NamedArrays, index: np.ndarray | None, present: Array) -> None:
        if index is not None:
            for name, array in new.items():
                state[key][name][index] = array
        elif present is not None:
            state[key] = {name: self.library.where(present, new[name], old) for name, old in state[key].items()}
        else:
            state[key] = new


def _taken(arrays: NamedArrays, index: np.ndarray | None) -> NamedArrays:
    if index is None:
        return arrays
    return {name: array if array is None else array[index] for name, array in arrays.items()}
