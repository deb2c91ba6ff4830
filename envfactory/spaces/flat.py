"""Any nest as one float32 vector."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import zeros

from envfactory import limits
from envfactory.errors import ConfigError, RowError
from envfactory.jit import Pinned, kernel
from envfactory.spaces.nest import FLOAT16, FLOAT32, nest_of
from envfactory.spaces.structure import Space, bounds, box, describe, dotted, is_array, kind_name, paths_as_declared


@dataclass(frozen=True)
class Columns:
    """Where one part of an observation lies in the flat vector."""

    name: str
    start: int
    stop: int
    kind: str  # "values", "one-hot", "mask", "image", "agent id" or "padding"


def content_kind(name: str, leaf: Space) -> str:
    if isinstance(leaf, Flattener.ONE_HOT):
        return "one-hot"
    if "mask" in name:
        return "mask"
    return "image" if leaf.dtype == np.uint8 and len(leaf.shape) >= 2 else "values"


class Flattener:
    """Flattens batches of one space, leaving `spare` columns at the end for the caller to fill."""

    ONE_HOT = (spaces.Discrete, spaces.MultiDiscrete)

    def __init__(self, space: Space, drop: Collection[Any] = (), sort_keys: bool = True, spare: int = 0) -> None:
        self._nest = nest = nest_of(space)
        self.layout: list[Columns] = []
        self._dense: list[tuple[int, int, Pinned]] = []
        self._categorical: list[tuple[int, np.ndarray, np.ndarray, Columns, Pinned]] = []
        lows, highs = [np.empty(0)], [np.empty(0)]
        start = 0
        for path in nest.paths if sort_keys else paths_as_declared(space):
            if path and path[0] in drop:
                continue
            place, name = nest.paths.index(path), dotted(path) or "observation"
            leaf = nest.leaves[place]
            if not is_array(leaf):
                raise ConfigError(
                    f"{name} is a {kind_name(leaf)}, which has no fixed size in numbers. "
                    f"Remove it first with a select stage, such as connectors.select.drop=[{name.split('.')[0]}]."
                )
            low, high = (np.ravel(bound) for bound in bounds(leaf))
            one_hot = isinstance(leaf, self.ONE_HOT)
            sizes = high.astype(np.int64) - low.astype(np.int64) + 1 if one_hot else np.array([low.size])
            columns = Columns(name, start, start + sum(sizes.tolist()), content_kind(name, leaf))
            limits.check_observation_size(columns.stop, f"Leave {name} out with select.")
            if one_hot:
                self._categorical.append((place, low.astype(np.int64), sizes, columns, Pinned(_one_hot)))
                low, high = np.zeros(columns.stop - start), np.ones(columns.stop - start)
            else:
                self._dense.append((place, start, Pinned(_place)))
            self.layout.append(columns)
            lows.append(low)
            highs.append(high)
            start = columns.stop
        self.width, self._full_width = start, start + spare
        self.space = box(np.concatenate(lows), np.concatenate(highs), np.float32)

    def __call__(self, batch: Any) -> np.ndarray:
        """A new array."""
        found = self._nest.split(batch)
        out = zeros((len(found[0]), self._full_width), FLOAT32)
        for place, start, copy in self._dense:
            leaf = found[place]
            copy.call(leaf.astype(FLOAT32) if leaf.dtype == FLOAT16 else leaf, out, start)
        for place, first, sizes, columns, encode in self._categorical:
            row = encode.call(found[place], first, sizes, out, columns.start)
            if row >= 0:
                raise RowError(
                    row,
                    f"has {columns.name} = {found[place][row]}, which is outside "
                    f"{describe(self._nest.leaves[place])} and has no one-hot encoding",
                )
        return out


def flatten(value: Any, space: Space) -> np.ndarray:
    """One value, or a batch of them, as the `flatten` stage gives it."""
    flattener, nest = Flattener(space), nest_of(space, "value")
    found = [np.asarray(item) for item in nest.split(value)]
    lead = found[0].shape[: max(found[0].ndim - len(nest.leaves[0].shape), 0)]
    rows = math.prod(lead)
    merged = nest.join([item.reshape(rows, *item.shape[len(lead) :]) for item in found])
    return flattener(nest.read(merged, rows)).reshape(*lead, flattener.width)


@kernel
def _place(values: np.ndarray, out: np.ndarray, start: int) -> None:
    flat, width = values.reshape(values.size), values.size // max(len(out), 1)
    for row in range(len(out)):
        source, target = flat[row * width :], out[row, start:]
        for column in range(width):
            target[column] = source[column]


@kernel
def _one_hot(values: np.ndarray, first: np.ndarray, sizes: np.ndarray, out: np.ndarray, start: int) -> int:
    """Returns the first row with a value out of range, or -1."""
    flat = values.reshape(values.size)
    for row in range(len(out)):
        offset = start
        for column in range(len(sizes)):
            category = np.int64(flat[row * len(sizes) + column]) - first[column]
            if not 0 <= category < sizes[column]:
                return row
            out[row, offset + category] = 1
            offset += sizes[column]
    return -1
