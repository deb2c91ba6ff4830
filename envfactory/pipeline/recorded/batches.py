"""A stage on any number of recorded steps. Pieces of episodes stand in for envs, so that many are stepped at once."""

import dataclasses
import math
import zlib
from collections.abc import Callable
from functools import partial
from operator import itemgetter, methodcaller

import numpy as np

from envfactory.arrays import Array, Arrays, Tree
from envfactory.compiler import trees
from envfactory.pipeline import step
from envfactory.pipeline.lineup import LAST, RANDOM, Lineup, State
from envfactory.pipeline.plan import REWARDS, BoundStage
from envfactory.pipeline.runner import Runner
from envfactory.spaces.nest import Nest, nest_of
from envfactory.spaces.structure import is_array, row_bytes
from envfactory.stages import random

_PIECE = 16  # steps; a stage with a short memory is given an episode in pieces, each after the steps before it
_FEWEST_PIECES = 256  # in a smaller batch, a call costs more than its arithmetic, so pieces are cut shorter
_WIDTHS = 1, 16, 256, 4096  # rows in a call; there are few, since each is compiled
_MOST_BYTES = 2**20  # in a call, so that its values stay in the cache


class Batches:
    """One observation stage or reward stage, of a lineup of one row."""

    def __init__(self, one_row: Lineup, bound: BoundStage, new_seed: Callable[[], int] | None = None) -> None:
        self._one_row, self._bound, self._new_seed, self._memory = one_row, bound, new_seed, bound.stage.memory()
        rewarding = bound.spec.stack == "rewards"
        self._source, self._target = (REWARDS if rewarding else nest_of(one) for one in (bound.before, bound.after))
        if one_row.learn and bound.statistics and bound.stage.initial_state():
            self._memory = math.inf  # its state feeds its statistics
        size = max(row_bytes(self._source.space), row_bytes(self._target.space))
        self._widths = [width for width in _WIDTHS if width == 1 or width * size <= _MOST_BYTES]
        self._runners: dict[int, Runner] = {}
        self._places: list[Array] = [()]  # of the steps in the present call, for errors
        self._advance = partial(_advance, self._source)

    def run(self, values: Tree, starts: Array = None, last: Arrays | None = None, info: Arrays | None = None) -> Tree:
        """`starts` are the places of the episodes' first steps. `last` and `info` have an entry for each step."""
        count, given = len(self._source.split(values)[0]), (values, last, info)
        pieces = _pieces(starts, count, self._memory) if self._memory else None
        lanes, out, keys = len(pieces[0]) if pieces else count, self._target.zeros(count), None
        width = next((one for one in self._widths if 4 * one >= lanes), self._widths[-1])
        if self._bound.stage.draws_random:  # by the digest, other data gets other random numbers, and no state changes
            seed = (
                self._new_seed() if self._new_seed else (self._one_row.plan.seed or 0) + _digest(self._source, values)
            )
            keys = random.streams([seed], np.arange(lanes + width), self._bound.path)
        with self._one_row.plan.lock:
            runner = self._runner(width)
            for start in range(0, lanes, width):
                begin = start if pieces else max(min(start, count - width), 0)  # the last call overlaps, to be full
                if keys is not None:
                    runner.write({self._bound.path + RANDOM: {"key": keys[begin : begin + width], "draws": 0}})
                if pieces:
                    self._run_pieces(runner, given, out, *(one[start : start + width] for one in pieces))
                else:
                    self._run_steps(runner, given, out, begin, range(start, min(start + width, count)))
        return out

    def _run_steps(self, runner: Runner, given: Tree, out: Tree, begin: int, wanted: range) -> None:
        width, own = runner.lineup.count, slice(wanted.start - begin, wanted.stop - begin)
        self._places[0], present = range(begin, begin + width), np.zeros(width, bool)
        index = slice(begin, begin + width) if own.stop == width else np.arange(width).clip(max=own.stop - 1)
        present[own] = True
        result = runner.run(self._advance, present, present, *trees.mapped(itemgetter(index), given))
        self._target.put(out, slice(wanted.start, wanted.stop), self._target.take(result, own))

    def _run_pieces(self, runner: Runner, given: Tree, out: Tree, *pieces: Array) -> None:
        begins, kept_from, stops = padded = np.zeros((3, runner.lineup.count), int)
        padded[:, : len(pieces[0])] = pieces
        for time in range(stops[0] - begins[0]):
            places = self._places[0] = begins + time
            batch = trees.mapped(methodcaller("take", places, 0, mode="clip"), given)
            result = runner.run(self._advance, np.full(len(places), not time), present := places < stops, *batch)
            kept = (present & (places >= kept_from)).nonzero()[0]
            if len(kept) < len(places):
                places, result = places[kept], self._target.map(methodcaller("take", kept, 0), result)
            self._target.put(out, places, result)

    def _runner(self, width: int) -> Runner:
        if width not in self._runners:
            changes = {"num_envs": width, "only": [self._bound], "name_row": partial(_step_name, self._places)}
            self._runners[width] = Runner(dataclasses.replace(self._one_row, **changes))  # type: ignore[arg-type]
        return self._runners[width]


def _advance(
    source: Nest, lineup: Lineup, state: State, first: Array, present: Array, values: Tree, last: Arrays, info: Arrays
) -> tuple[State, Tree]:
    state, values = step.restart(lineup, state, first) | {LAST: last}, source.conform(lineup.library, values)
    values = step.run_stages(lineup, lineup.parts[0], lineup.stages, state, values, present, info)
    del state[LAST]
    return state, values


def _step_name(places: list[Array], row: int) -> str:
    return f"row 0, step {places[0][row]}"


def _pieces(starts: np.ndarray, count: int, memory: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each begins, where its outputs start to count, and where it stops. The longest comes first."""
    kept_from = begins = starts = np.unique(starts[starts < count])
    if memory < math.inf:
        length = max(min(_PIECE, count // _FEWEST_PIECES), 2 * int(memory))
        kept_from = np.union1d(starts, np.arange(0, count, length))
        episodes = starts[np.searchsorted(starts, kept_from, side="right") - 1]
        begins = np.maximum(kept_from - int(memory), episodes)
    stops = np.append(kept_from[1:], count)
    order = np.argsort(begins - stops, kind="stable")
    return begins[order], kept_from[order], stops[order]


def _digest(nest: Nest, values: Tree) -> int:
    pairs = zip(nest.leaves, nest.split(values), strict=True)
    return zlib.crc32(b"".join(batch[:_PIECE].tobytes() for leaf, batch in pairs if is_array(leaf)))
