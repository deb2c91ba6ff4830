"""Stages that choose and lay out the parts of an observation."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
from gymnasium import spaces

from envfactory.arrays import Array, Arrays, Library, Tree
from envfactory.errors import ConfigError
from envfactory.spaces.flat import Flattener
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import (
    Path,
    Space,
    bounds,
    describe,
    dict_space,
    is_array,
    paths_as_declared,
    rearranged,
    with_bounds,
)
from envfactory.stages.base import BuiltIn, Context
from envfactory.stages.params import format_value, param
from envfactory.stages.rows import Rows
from envfactory.stages.selection import LeafMap, Leafwise, find_keys


class Flatten(BuiltIn, family="observation", name="flatten"):
    """Turn any nest into one float32 vector.

    Box and MultiBinary leaves are laid out in C order. A Discrete value `v` becomes a one-hot at `v - start`,
    and a MultiDiscrete one such block for each element.
    """

    drop: tuple[str, ...] = param("Dict entries to leave out", default=())
    key_order: Literal["sorted", "space"] | tuple[str, ...] = param(
        "`space` gives Gymnasium's layout, and a list of the Dict's keys gives that order", default="sorted"
    )

    def setup(self, space: Space, context: Context) -> Space:
        self._flatten = Flattener(space, self._paths(space))
        if not self._flatten.width:
            raise ConfigError(f"nothing is left of {describe(space)} with drop={format_value(self.drop)}. Drop less.")
        self.layout = tuple(self._flatten.layout)
        self.idle = isinstance(space, spaces.Box) and len(space.shape) == 1 and space.dtype == np.float32
        return self._flatten.space

    def _paths(self, space: Space) -> list[Path]:
        dropped = find_keys(space, self.drop, "drop") if self.drop else ()
        paths = paths_as_declared(space) if self.key_order == "space" else nest_of(space).paths
        paths = [path for path in paths if not path or path[0] not in dropped]
        if isinstance(self.key_order, str):
            return paths
        kept = list(dict.fromkeys(str(path[0]) for path in paths)) if isinstance(space, spaces.Dict) else []
        if not kept or sorted(self.key_order) != sorted(kept):
            listing = f", or list each of {format_value(kept)} once" if kept else "; a list is for a Dict's keys"
            raise ConfigError(f"key_order is {format_value(self.key_order)}. Set it to sorted or space{listing}.")
        return sorted(paths, key=lambda path: self.key_order.index(str(path[0])))

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        return self._flatten.apply(rows.library, values), state


class Select(BuiltIn, family="observation", name="select"):
    """Keep or drop entries of a Dict.

    `keep: image`, a name and not a list, unwraps that entry.
    """

    keep: str | tuple[str, ...] | None = param("entries to keep", default=None)
    drop: tuple[str, ...] | None = param("entries to drop", default=None)

    def __post_init__(self) -> None:
        if (self.keep is None) == (self.drop is None):
            raise ConfigError(
                f"keep is {format_value(self.keep)} and drop is {format_value(self.drop)}. Set exactly one of them."
            )

    def setup(self, space: Space, context: Context) -> Space:
        if isinstance(self.keep, str):
            self._keys = find_keys(space, [self.keep], "keep")
            return space[self._keys[0]]
        keeping = self.keep is not None
        named = find_keys(space, self.keep or self.drop or (), "keep" if keeping else "drop")
        self._keys = [key for key in space.spaces if (key in named) == keeping]
        if not self._keys:
            raise ConfigError(f"nothing is left of {describe(space)}. Keep at least one entry.")
        return dict_space({key: space[key] for key in self._keys})

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        if isinstance(self.keep, str):
            return values[self._keys[0]], state
        return {key: values[key] for key in self._keys}, state

    def keeping_mask(self, path: str, other_keys: Sequence[str]) -> str:
        return "Keep action_mask in the selection"


class Views(BuiltIn, family="observation", name="views"):
    """Give a Dict with a copy of the observation under each name, so that later stages with `keys` treat them apart."""

    names: tuple[str, ...] = param("the Dict's keys", default=("actor", "critic"))

    def __post_init__(self) -> None:
        if not self.names or len(set(self.names)) < len(self.names):
            raise ConfigError(f"names is {format_value(self.names)}. Give one name or more, each once.")

    def setup(self, space: Space, context: Context) -> Space:
        self._nest = nest_of(space)
        return dict_space(dict.fromkeys(self.names, space))

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        return {name: self._nest.map(rows.library.copy, values) for name in self.names}, state


class Reshape(Leafwise, family="observation", name="reshape"):
    """Lay out the same numbers in another shape, in C order."""

    shape: tuple[int, ...] = param("the new shape; one size may be -1, for whatever is left", least=-1)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        try:
            space = rearranged(leaf, lambda bound: bound.reshape(self.shape))
        except ValueError:
            raise ConfigError(
                f"shape is {format_value(self.shape)}, but there are {leaf.low.size} numbers. "
                "Give sizes with that product."
            ) from None
        return space, partial(_reshape, (-1, *space.shape))


def _reshape(shape: tuple[int, ...], library: Library, batch: Array) -> Array:
    return library.xp.reshape(batch, shape)


class _OnElements(BuiltIn):
    indices: tuple[int, ...] = param("positions; negative ones count from the end")

    def find_columns(self, space: Space) -> None:
        if not is_array(space) or len(space.shape) != 1:
            raise ConfigError(f"needs a vector, but the space here is {describe(space)}. Put flatten before it.")
        size = space.shape[0]
        if not self.indices or not all(-size <= index < size for index in self.indices):
            raise ConfigError(f"indices is {format_value(self.indices)}; give one or more from 0 to {size - 1}.")
        self.columns = np.array(self.indices) % size


class Take(_OnElements, family="observation", name="take"):
    """Keep some elements of a vector, in the order given."""

    def setup(self, space: Space, context: Context) -> Space:
        self.find_columns(space)
        return rearranged(space, lambda bound: bound[self.columns])

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        return rows.xp.take(values, rows.constant(self.columns), axis=1), state


class Zero(_OnElements, family="observation", name="zero"):
    """Hide some elements of a vector by setting them to 0, so that it keeps its shape."""

    def setup(self, space: Space, context: Context) -> Space:
        self.find_columns(space)
        self._hidden = np.isin(np.arange(space.shape[0]), self.columns)
        low, high = (bound.copy() for bound in bounds(space))
        low[self.columns], high[self.columns] = low[self.columns].clip(max=0), high[self.columns].clip(min=0)
        return with_bounds(space, low, high)

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        return rows.xp.where(rows.constant(self._hidden), rows.xp.zeros_like(values), values), state
