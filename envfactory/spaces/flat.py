"""Any nest as one float32 vector."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from envfactory import limits
from envfactory.arrays import HOST, Array, Library, Tree
from envfactory.errors import ConfigError
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Path, Space, bounds, box, describe, dotted, is_array, kind_name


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


class _Part:
    """One leaf's place in the flat vector."""

    def __init__(self, place: int, leaf: Space, name: str, start: int) -> None:
        self.place, self.leaf, self.one_hot = place, leaf, isinstance(leaf, Flattener.ONE_HOT)
        self.low, self.high = (np.ravel(bound) for bound in bounds(leaf))
        self.size = width = self.low.size
        if self.one_hot:
            self.first = self.low.astype(np.int64)
            self.sizes = self.high.astype(np.int64) - self.first + 1
            width = sum(self.sizes.tolist())
        limits.check_observation_size(start + width, f"Leave {name} out with select.")
        self.columns = Columns(name, start, start + width, content_kind(name, leaf))
        if self.one_hot:
            # For each column: the element that it speaks of, and the value that sets it.
            self.elements = np.repeat(np.arange(self.size), self.sizes)
            self.categories = np.arange(width) + (self.first - self.sizes.cumsum() + self.sizes)[self.elements]
            self.low, self.high = np.zeros(width), np.ones(width)

    def flat(self, library: Library, batch: Array) -> Array:
        xp = library.xp
        if not self.size:
            return xp.zeros((batch.shape[0], 0), dtype=xp.float32, device=library.device)
        flat = xp.reshape(batch, (-1, self.size))
        if self.one_hot:
            flat = library.cast(flat, "int64")
            if library.checks:
                outside = (flat < self.first) | (flat >= self.first + self.sizes)
                library.refuse(outside, lambda row, _: self._outside(batch[row]))
            flat = xp.take(flat, library.constant(self.elements), axis=1) == library.constant(self.categories)
        return library.cast(flat, "float32")

    def _outside(self, value: Array) -> str:
        return f"has {self.columns.name} = {value}, which is outside {describe(self.leaf)} and has no one-hot encoding"


class Flattener:
    """Flattens batches of one space. A category outside it is refused on the host, and is all zeros elsewhere."""

    ONE_HOT = (spaces.Discrete, spaces.MultiDiscrete)

    def __init__(self, space: Space, paths: Sequence[Path] | None = None) -> None:
        """`paths` are the leaves to lay out, in order. Without them it is all, sorted."""
        self._nest = nest = nest_of(space)
        self._parts: list[_Part] = []
        self.width, places = 0, {path: place for place, path in enumerate(nest.paths)}
        for path in nest.paths if paths is None else paths:
            place, name = places[path], dotted(path) or "observation"
            if not is_array(leaf := nest.leaves[place]):
                raise ConfigError(
                    f"{name} is a {kind_name(leaf)}, which has no fixed size in numbers. "
                    f"Remove it first with a select stage, such as connectors.select.drop=[{name.split('.')[0]}]."
                )
            self._parts.append(_Part(place, leaf, name, self.width))
            self.width = self._parts[-1].columns.stop
        self.layout = [part.columns for part in self._parts]
        lows, highs = [part.low for part in self._parts], [part.high for part in self._parts]
        self.space = box(np.concatenate([[], *lows]), np.concatenate([[], *highs]), np.float32)

    def __call__(self, batch: Tree) -> np.ndarray:
        """For a batch of NumPy arrays that has the space's dtypes."""
        return self.apply(HOST, batch).copy()

    def apply(self, library: Library, batch: Tree) -> Array:
        found = self._nest.split(batch)
        parts = [part.flat(library, found[part.place]) for part in self._parts]
        return parts[0] if len(parts) == 1 else library.xp.concat(parts, axis=1)


def flatten(value: Tree, space: spaces.Space) -> np.ndarray:
    """One float32 vector, as the `flatten` stage gives it.

    Args:
        value: A value of the space, or a batch of them with any leading axes.
        space: Any nest of spaces.

    Examples:
        >>> envfactory.spaces.flatten(1, gymnasium.spaces.Discrete(3))
        array([0., 1., 0.], dtype=float32)
    """
    flattener, nest = Flattener(space), nest_of(space, "value")
    found = [np.asarray(item) for item in nest.split(value)]
    lead = found[0].shape[: max(found[0].ndim - len(nest.leaves[0].shape), 0)]
    rows = math.prod(lead)
    merged = nest.join([item.reshape(rows, *item.shape[len(lead) :]) for item in found])
    return flattener(nest.read(merged, rows)).reshape(*lead, flattener.width)
