"""Running a stage on part of a nest, while the rest passes through."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.errors import ConfigError, located, suggest
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import ACTION_MASK, Space, compose, describe, dict_space, dotted, is_array, leaves
from envfactory.stages.base import Context, Rows, Stage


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

    def pick(self, batch: Any) -> list[np.ndarray]:
        found = self.nest.split(batch)
        return [found[place] for place in self.places]

    def replace(self, batch: Any, new: Iterable[Any]) -> Any:
        return self._fill(self.nest.split(batch), new)

    def space(self, new: Iterable[Space]) -> Space:
        return compose(self._fill(list(self.nest.leaves), new))

    def alone(self, new: Iterable[Any]) -> Any:
        """`new` nested as the space is. Other Dict entries are left out, and other Tuple elements are None."""
        return _without_none(self._fill([None] * len(self.nest.leaves), new))

    def each(self, plan: Callable[[Space], Any]) -> list[Any]:
        """`plan` of each leaf, naming the leaf in a refusal."""
        planned = []
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            with located(dotted(path) or describe(leaf)):
                planned.append(plan(leaf))
        return planned

    def _fill(self, found: list[Any], new: Iterable[Any]) -> Any:
        for place, item in zip(self.places, new, strict=True):
            found[place] = item
        return self.nest.join(found)


def _without_none(nest: Any) -> Any:
    if isinstance(nest, dict):
        entries = {key: _without_none(entry) for key, entry in nest.items()}
        return {key: entry for key, entry in entries.items() if entry is not None} or None
    return tuple(map(_without_none, nest)) if isinstance(nest, tuple) else nest


LeafMap = Callable[[np.ndarray], np.ndarray]


class Leafwise(Stage):
    """A stage with no state that maps each leaf it accepts on its own."""

    selects_keys = True
    needs = "a Box"

    def accepts(self, leaf: Space) -> bool:
        return isinstance(leaf, spaces.Box)

    def plan(self, leaf: Any) -> tuple[Space, LeafMap]:
        """The leaf's new space, and a function from its batch to a new array."""
        raise NotImplementedError

    def setup(self, space: Space, context: Context) -> Space:
        self.selection = Selection(space, context.keys, self.accepts, self.needs)
        new_leaves, self._maps = zip(*self.selection.each(self.plan), strict=True)
        self.fresh = self.selection.whole
        # Calling an object costs three times what calling its method does.
        self._only = self._maps[0].__call__ if self.selection.lone else None
        return self.selection.space(new_leaves)

    def apply(self, values: Any, rows: Rows, state: Any) -> Any:
        if self._only is not None:
            return self._only(values)
        pairs = zip(self._maps, self.selection.pick(values), strict=True)
        return self.selection.replace(values, [convert(leaf) for convert, leaf in pairs])


class PerEntry(Stage):
    """Gives `keys` to a stage that takes a whole value, by running one copy of it on each entry."""

    create: Callable[[], Stage]

    def setup(self, space: Space, context: Context) -> Space:
        entries = dict(space.spaces) if isinstance(space, spaces.Dict) else {}
        self.by_key = {key: self.create() for key in find_keys(space, context.keys or (), "keys")}
        for key, stage in self.by_key.items():
            peers = tuple(peer[key] for peer in context.peers if isinstance(peer, spaces.Dict) and key in peer.spaces)
            stage.path = self.path
            with located(key):
                entries[key] = stage.setup(entries[key], dataclasses.replace(context, keys=None, peers=peers))
        self.remembers = any(stage.remembers for stage in self.by_key.values())
        return dict_space(entries)

    def apply(self, values: Any, rows: Rows, state: Any) -> Any:
        return values | {
            key: stage.apply(values[key], rows, state and state[key]) for key, stage in self.by_key.items()
        }

    def invert(self, values: Any) -> Any:
        return values | {key: stage.invert(values[key]) for key, stage in self.by_key.items()}

    def new_state(self, rows: int) -> Any:
        states = {key: stage.new_state(rows) for key, stage in self.by_key.items()}
        return states if any(state is not None for state in states.values()) else None

    def restart(self, state: Any, index: np.ndarray) -> None:
        for key, stage in self.by_key.items():
            if state[key] is not None:
                stage.restart(state[key], index)

    def parts(self) -> Sequence[Stage]:
        return list(self.by_key.values())
