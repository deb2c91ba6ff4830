"""Holds a state, and runs pure functions of it: compiled for NumPy, and in the library's own way on a device."""

import dataclasses
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import Any

import numpy as np

from envfactory.arrays import TRACED, Array, Library, Tree, to_numpy
from envfactory.compiler import Program, Programs, no_program, trees
from envfactory.pipeline.lineup import ADAPTER, ADDED, EPISODES, SHOWN, STATISTICS, Lineup, State, seeds_from
from envfactory.pipeline.statistics import Lock

Function = Callable[..., tuple[State, Tree]]  # of a lineup, a state and any trees of arrays
Reader = Callable[[Any], Tree]

ALL_RUNNERS: "weakref.WeakSet[Runner]" = weakref.WeakSet()  # an update has those of its plan compile anew


class Runner:
    """The dicts of `state` stay the same objects, and those of the statistics are the pipeline's own.

    Attributes:
        readers: For a function, what converts each of its first arguments, unless they fit its program as they come.
    """

    def __init__(self, lineup: Lineup, keeps_shown: bool = False, state: State | None = None, gil: bool = True) -> None:
        self._gil = gil  # without it, other threads run during the loops, at a cost of some microseconds
        self.state = lineup.new_state() if state is None else state
        self.readers: dict[Function, Sequence[Reader]] = {}
        self._set_up(lineup)
        if state is None:
            self.seed(seeds_from(lineup.plan.seed, lineup.num_envs))
        for part in lineup.parts if keeps_shown else ():
            nest = part.observations
            self.state[part.prefix + SHOWN] = dict(zip(nest.names, nest.split(nest.zeros(part.count)), strict=True))

    def _set_up(self, lineup: Lineup) -> None:
        self.lineup, self._plan, self._frozen = lineup, lineup.plan, lineup.plan.frozen
        ALL_RUNNERS.add(self)
        self._lock = lineup.plan.lock if lineup.statistics else Lock()
        self._compiled: dict[tuple[Function, frozenset], Any] = {}
        self._latest: dict[Function, Program] = {}
        self._rows: dict[tuple[Any, bool], Runner] = {}
        for statistics, key in lineup.statistics.items():
            self.state |= {key + STATISTICS: statistics.total, key + ADDED: statistics.added}

    def __getstate__(self) -> tuple[object, ...]:
        return self.lineup, self.own_state(), self.readers, self._gil

    def __setstate__(self, pickled: tuple[Any, ...]) -> None:
        lineup, self.state, self.readers, self._gil = pickled
        for arrays in self.state.values():
            arrays |= trees.mapped(lineup.library.copy, arrays)  # they may have come in read-only memory
        self._set_up(lineup)

    def own_state(self) -> State:
        return {key: arrays for key, arrays in self.state.items() if not key.endswith((STATISTICS, ADDED))}

    def change(self, **changes: Any) -> None:
        """Go on with other settings of the lineup."""
        self._set_up(lineup := dataclasses.replace(self.lineup, **changes))
        if "library" in changes:
            for arrays in self.own_state().values():
                arrays |= {name: lineup.library.from_numpy(array) for name, array in arrays.items()}

    def run(self, function: Function, *arguments: Tree) -> Any:
        """Its result, which the caller owns. If it raises, the state is as it was."""
        with self._lock:
            if self._frozen is self._plan.frozen:
                result = self._latest.get(function, no_program)((self.state, *arguments))
                if result is not None:
                    return result
            return self._read_and_run(function, arguments)

    def _read_and_run(self, function: Function, arguments: tuple[Tree, ...]) -> Tree:
        lineup, state = self.lineup, self.state
        if self._frozen is not self._plan.frozen:
            self._frozen, self._latest = self._plan.frozen, {}
        if readers := self.readers.get(function):
            arguments = (*map(call, readers, arguments), *arguments[len(readers) :])
            if (result := self._latest.get(function, no_program)((state, *arguments))) is not None:
                return result
        for statistics in lineup.statistics:
            statistics.move_to(lineup.library)
        if (compiled := self._compiled.get((function, self._frozen))) is None:
            compiled = self._compiled[function, self._frozen] = _compile(function, lineup, self._gil)
        if not lineup.library.host:
            new, result = compiled(state, *arguments)
            return self._keep_on_device(new, arguments, result)
        if isinstance(compiled, Programs):
            arguments = trees.mapped(_in_c_order, arguments)
            self._latest[function] = program = compiled.fitting(state, *arguments)
            if (result := program((state, *arguments))) is not None:
                return result
        with np.errstate(all="ignore"):  # as in compiled code; absent rows may hold anything
            new, result = function(lineup, state, *arguments)  # if a program refused a value, this says why
        result = trees.mapped(partial(np.array, order="C"), result)
        self.write(new)
        return result

    def write(self, new: State) -> None:
        """On the host it writes into the state's arrays, of which the runners of single rows have views."""
        changed = self._changed(new)
        if not self.lineup.library.host:
            for arrays, name, array in changed:
                arrays[name] = array
            return
        copies = [np.array(array) for _, _, array in changed]  # first, since one may be a view of what is overwritten
        for (arrays, name, _), array in zip(changed, copies, strict=True):
            arrays[name][...] = array

    def _changed(self, new: State) -> list[tuple[dict[str, Array], str, Array]]:
        state = self.state
        return [
            (state[key], name, array)
            for key, arrays in new.items()
            if arrays is not state[key]
            for name, array in arrays.items()
            if array is not state[key][name]
        ]

    def _keep_on_device(self, new: State, arguments: Tree, result: Tree) -> Tree:
        """A tensor of the state or of the result is copied if anyone else may write to it."""
        self.write(new)
        if self.lineup.library.is_torch:
            theirs = {_memory_of(leaf) for _, leaf in trees.leaves(arguments)} - {None}
            result = trees.mapped(lambda leaf: leaf.clone() if _memory_of(leaf) in theirs else leaf, result)
            theirs |= {_memory_of(leaf) for _, leaf in trees.leaves(result)} - {None}
            for arrays in self.state.values():
                arrays |= {name: array.clone() for name, array in arrays.items() if _memory_of(array) in theirs}
        return result

    def seed(self, seeds: Sequence[int | None]) -> None:
        """Start the random streams of each env that has a seed."""
        library, given = self.lineup.library, np.array([seed is not None for seed in seeds])
        for key, keys in self.lineup.streams([int(seed or 0) for seed in seeds]).items():
            old, chosen = self.state[key], library.from_numpy(np.resize(given, len(keys)))
            keys, draws = library.from_numpy(keys), library.zero_unless(~chosen, old["draws"])
            self.write({key: {"key": library.where(chosen, keys, old["key"]), "draws": draws}})

    def shown(self) -> Tree:
        """A copy of the observations that its lone group showed last."""
        part = self.lineup.parts[0]
        return part.observations.join([*map(self.lineup.library.copy, self.state[part.prefix + SHOWN].values())])

    def over(self) -> np.ndarray:
        """Which rows are between episodes. Don't write to it."""
        return to_numpy(self.state[EPISODES]["over"])

    def of_agent(self, agent: Any, learns: bool = True) -> "Runner":
        """In a lone env, one that steps only this agent's row of the same state. If it `learns`, it has the taps."""
        if (agent, learns) not in self._rows:
            whole = self.lineup
            part = next(part for part in whole.parts if agent in part.agents)
            own, row = part.agents.index(agent), whole.agents.index(agent)
            on_restart = whole.on_restart and partial(whole.on_restart, start=row)  # type: ignore[call-arg]
            watching: Any = {"taps": whole.taps, "on_restart": on_restart} if learns else {"learn": False}
            lineup = Lineup(whole.plan, {part.group: [agent]}, metrics=whole.metrics, **watching)
            state = {EPISODES: trees.mapped(lambda x: x[row : row + 1], self.state[EPISODES])}
            for key, arrays in self.own_state().items():
                if key.startswith(part.prefix) and key not in (EPISODES, ADAPTER):
                    state[key.removeprefix(part.prefix)] = trees.mapped(lambda x: x[own : own + 1], arrays)
            self._rows[agent, learns] = runner = Runner(lineup, state=state)
            if own and not (lineup.on_restart or any(bound.stage.depends_on_agent for bound in lineup.stages)):
                runner._compiled = self.of_agent(part.agents[0], learns)._compiled
        return self._rows[agent, learns]


def _compile(function: Function, lineup: Lineup, gil: bool) -> Any:
    library, wanted = lineup.library, lineup.plan.compile
    if library.host:
        return wanted and Programs(partial(function, lineup.on(TRACED)), gil)
    if not lineup.on_restart and all(bound.stage.pure for bound in lineup.stages):
        if library.is_jax and wanted:
            return sys.modules["jax"].jit(partial(function, lineup.on(Library(library.xp, live=False))))
        if library.is_torch and wanted is True:

            def bound(*arguments: Tree) -> tuple[State, Tree]:
                return function(lineup, *arguments)

            bound.__code__ = bound.__code__.replace()  # torch compiles one code object 8 times, and then no more
            return sys.modules["torch"].compile(bound, dynamic=False)
    return partial(function, lineup)


def _in_c_order(leaf: Tree) -> Tree:
    return np.require(leaf, requirements=["C", "ALIGNED", "ENSUREARRAY"]) if isinstance(leaf, np.ndarray) else leaf


def _memory_of(leaf: Array) -> int | None:
    return leaf.untyped_storage().data_ptr() if hasattr(leaf, "detach") else None
