"""A stage on any number of recorded steps. Pieces of episodes stand in for envs, so that many are stepped at once."""

import dataclasses
import math
import zlib
from functools import partial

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

    def __init__(self, one_row: Lineup, bound: BoundStage) -> None:
        self._one_row, self._bound, self._memory = one_row, bound, bound.stage.memory()
        rewarding = bound.spec.stack == "rewards"
        self._source, self._target = (REWARDS if rewarding else nest_of(one) for one in (bound.before, bound.after))
        if one_row.learn and bound.statistics and bound.stage.initial_state():
            self._memory = math.inf  # its state feeds its statistics
        size = max(row_bytes(self._source.space), row_bytes(self._target.space))
        self._widths = [width for width in _WIDTHS if width == 1 or width * size <= _MOST_BYTES]
        self._runners: dict[int, Runner] = {}
        self._places = [np.arange(0)]  # of the steps in the present call, for errors

    def run(self, values: Tree, starts: Array = None, last: Arrays | None = None, info: Arrays | None = None) -> Tree:
        """`starts` are the places of the episodes' first steps. `last` and `info` have an entry for each step."""
        source, target, bound, count = self._source, self._target, self._bound, len(self._source.split(values)[0])
        given = source.read(values, count), last or {}, info or {}
        begins, kept_from, stops = _pieces(starts, count, self._memory)
        width = next((one for one in self._widths if 4 * one >= len(begins)), self._widths[-1])
        with self._one_row.plan.lock:
            runner, out = self._runner(width), target.zeros(count)
            if bound.stage.draws_random:  # other data gets other random numbers, and yet no state changes
                seed = (self._one_row.plan.seed or 0) + _digest(source, values)
                keys = random.streams([seed], np.arange(len(begins) + width), bound.path)
            for start in range(0, len(begins), width):
                lanes = slice(start, start + width)
                if bound.stage.draws_random:
                    runner.write({bound.path + RANDOM: {"key": keys[lanes], "draws": 0}})
                if not self._memory and start + width <= count:  # the commonest case needs no gathering
                    self._places[0], all_rows = begins[lanes], np.ones(width, bool)
                    batch = trees.mapped(lambda x, lanes=lanes: x[lanes], given)  # type: ignore[misc]
                    target.put(out, lanes, runner.run(_advance, all_rows, all_rows, *batch))
                else:
                    self._run_pieces(runner, given, out, begins[lanes], kept_from[lanes], stops[lanes])
        return out

    def _run_pieces(
        self, runner: Runner, given: Tree, out: Tree, begins: Array, kept_from: Array, stops: Array
    ) -> None:
        width = runner.lineup.count
        begins, kept_from, stops = (np.append(x, np.zeros(width - len(x), int)) for x in (begins, kept_from, stops))
        for time in range(stops[0] - begins[0]):
            places = self._places[0] = begins + time
            batch = trees.mapped(partial(np.take, indices=places, axis=0, mode="clip"), given)
            result = runner.run(_advance, np.full(width, not time), present := places < stops, *batch)
            if not (kept := present & (places >= kept_from)).all():
                places, result = places[kept], self._target.take(result, kept)
            self._target.put(out, places, result)

    def _runner(self, width: int) -> Runner:
        if width not in self._runners:
            changes = {"num_envs": width, "only": [self._bound], "name_row": partial(_step_name, self._places)}
            self._runners[width] = Runner(dataclasses.replace(self._one_row, **changes))  # type: ignore[arg-type]
        return self._runners[width]


def _advance(
    lineup: Lineup, state: State, first: Array, present: Array, values: Tree, last: Arrays, info: Arrays
) -> tuple[State, Tree]:
    state = step.restart(lineup, state, first) | {LAST: last}
    values = step.run_stages(lineup, lineup.parts[0], lineup.stages, state, values, present, info)
    del state[LAST]
    return state, values


def _step_name(places: list[np.ndarray], row: int) -> str:
    return f"row 0, step {places[0][row]}"


def _pieces(starts: np.ndarray, count: int, memory: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each begins, where its outputs start to count, and where it stops. The longest comes first."""
    if not memory:
        places = np.arange(count + 1)
        return places[:-1], places[:-1], places[1:]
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
