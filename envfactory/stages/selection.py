"""Running a stage on part of a nest, while the rest passes through."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.arrays import Array, Arrays, Library, Tree
from envfactory.errors import ConfigError, located, suggest
from envfactory.spaces.affine import clipper
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import (
    ACTION_MASK,
    Space,
    bounds,
    compose,
    describe,
    dotted,
    is_array,
    leaves,
    with_bounds,
)
from envfactory.stages.base import BuiltIn, Context
from envfactory.stages.rows import Rows


def find_keys(space: Space, names: Iterable[str], parameter: str) -> list[Any]:
    """The Dict keys that `names` spell."""
    if not isinstance(space, spaces.Dict):
        raise ConfigError(f"{parameter} names Dict entries, but the space here is {describe(space)}. Remove it.")
    keys = {str(key): key for key in space.spaces}
    for name in names:
        if name not in keys:
            raise ConfigError(f"{parameter} names {name}, which is not an entry. {suggest(name, keys)}")
    return [keys[name] for name in dict.fromkeys(names)]


class Selection:
    """The leaves that a stage works on: those it accepts, under `keys` if given.

    An `action_mask` describes the present step exactly, so it is left alone unless `keys` asks for it.
    """

    def __init__(self, space: Space, keys: Sequence[str] | None, accepts: Callable[[Space], bool], needs: str) -> None:
        self.nest = nest = nest_of(space)
        named = None if keys is None else find_keys(space, keys, "keys")
        self.places = [
            place
            for place, (path, leaf) in enumerate(zip(nest.paths, nest.leaves, strict=True))
            if (named is None or path[0] in named) and (ACTION_MASK not in path or (named and len(path) == 1))
            if is_array(leaf) and accepts(leaf)
        ]
        self.paths = [nest.paths[place] for place in self.places]
        self.leaves = [nest.leaves[place] for place in self.places]
        self.whole = len(self.places) == len(nest.leaves)
        self.lone = is_array(space)
        for key in named or ():
            if not any(path[0] == key for path in self.paths):
                raise ConfigError(f"needs {needs}, but the entry {key} is {describe(space[key])}. Take it out of keys.")
        if not self.places:
            readable = all(map(is_array, leaves(space)))
            fix = "Remove the stage, or move it in the stack." if readable else "Pick other entries with select."
            raise ConfigError(f"needs {needs}, but the space here is {describe(space)}. {fix}")

    def pick(self, batch: Tree) -> list[Array]:
        if self.lone:
            return [batch]
        found = self.nest.split(batch)
        return [found[place] for place in self.places]

    def replace(self, batch: Tree, new: Iterable[Tree]) -> Tree:
        if self.lone:
            return next(iter(new))
        return self._fill(self.nest.split(batch), new)

    def space(self, new: Iterable[Space]) -> Space:
        return compose(self._fill(list(self.nest.leaves), new))

    def alone(self, new: Iterable[Tree]) -> Tree:
        """`new` nested as the space is. Other Dict entries are left out, and other Tuple elements are None."""
        return _without_none(self._fill([None] * len(self.nest.leaves), new))

    def each(self, plan: Callable[[Space], Any]) -> list[Any]:
        """`plan` of each leaf, naming the leaf in a refusal."""
        planned = []
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            with located(dotted(path) or describe(leaf)):
                planned.append(plan(leaf))
        return planned

    def _fill(self, found: list[Any], new: Iterable[Tree]) -> Tree:
        for place, item in zip(self.places, new, strict=True):
            found[place] = item
        return self.nest.join(found)


def _without_none(nest: Tree) -> Tree:
    if isinstance(nest, dict):
        entries = {key: _without_none(entry) for key, entry in nest.items()}
        return {key: entry for key, entry in entries.items() if entry is not None} or None
    return tuple(map(_without_none, nest)) if isinstance(nest, tuple) else nest


LeafMap = Callable[[Library, Array], Array]


class Leafwise(BuiltIn):
    """A stage with no state that maps each leaf it accepts on its own."""

    selects_keys = True
    needs = "a Box"

    def accepts(self, leaf: Space) -> bool:
        return isinstance(leaf, spaces.Box)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        """The leaf's new space, and the function that maps its batch."""
        raise NotImplementedError

    def setup(self, space: Space, context: Context) -> Space:
        self.selection = Selection(space, context.keys, self.accepts, self.needs)
        new_leaves, self._maps = zip(*self.selection.each(self.plan), strict=True)
        return self.selection.space(new_leaves)

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        pairs = zip(self._maps, self.selection.pick(values), strict=True)
        return self.selection.replace(values, [mapping(rows.library, leaf) for mapping, leaf in pairs]), state


class HoldWithin(BuiltIn):
    """Follows a stage that does not always run, so that the declared space is the same with it and without."""

    def setup(self, space: Space, context: Context) -> Space:
        self._nest = nest_of(space)
        self._clips = {
            place: clipper(leaf.dtype, leaf.dtype, *bounds(leaf))
            for place, leaf in enumerate(self._nest.leaves)
            if is_array(leaf)
        }
        return space

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        found = self._nest.split(values)
        for place, clip in self._clips.items():
            found[place] = clip.apply(rows.library, found[place])
        return self._nest.join(found), state

    def invert(self, values: Tree, statistics: Arrays) -> Tree:
        return values


class WidenMask(BuiltIn):
    """Gives an action mask a 0 for each move that the policy is offered and the env lacks."""

    moves: int

    def setup(self, space: Space, context: Context) -> Space:
        self._places = np.arange(self.moves).clip(max=space.shape[0] - 1)
        self._is_own = np.arange(self.moves) < space.shape[0]
        return with_bounds(space, np.zeros(self.moves, space.dtype), np.ones(self.moves, space.dtype))

    def forward(self, values: Array, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Array, Arrays]:
        wide = rows.xp.take(values, rows.constant(self._places), axis=1)
        return rows.xp.where(rows.constant(self._is_own), wide, rows.xp.zeros_like(wide)), state
