"""The shape of a space: its containers, its leaves and their bounds."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tree
from gymnasium import spaces

Space: TypeAlias = Any  # Gymnasium's generics say nothing useful about a space chosen by a config
Path: TypeAlias = tuple[Any, ...]

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
ACTION_MASK = "action_mask"


def is_composite(space: spaces.Space) -> bool:
    """Whether the space is a Dict or a Tuple.

    Args:
        space: Any space.

    Examples:
        >>> envfactory.spaces.is_composite(gymnasium.spaces.Discrete(2))
        False
    """
    return isinstance(space, spaces.Dict | spaces.Tuple)


def struct(space: spaces.Space) -> Any:
    """The space as plain dicts and tuples of leaf spaces.

    Args:
        space: Any nest of spaces.

    Examples:
        >>> envfactory.spaces.struct(gymnasium.spaces.Dict(a=gymnasium.spaces.Discrete(3)))
        {'a': Discrete(3)}
    """
    if isinstance(space, spaces.Dict):
        return {key: struct(entry) for key, entry in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(struct(entry) for entry in space.spaces)
    return space


def leaves(space: spaces.Space) -> list[Space]:
    """The leaf spaces in dm-tree's order: Dict keys sorted, Tuples as they are.

    Args:
        space: Any nest of spaces.

    Examples:
        >>> two, three = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(3)
        >>> envfactory.spaces.leaves(gymnasium.spaces.Dict(b=two, a=three))
        [Discrete(3), Discrete(2)]
    """
    return tree.flatten(struct(space))


def is_array(leaf: Space) -> bool:
    return isinstance(leaf, ARRAY_SPACES)


def is_float_box(leaf: Space) -> bool:
    return isinstance(leaf, spaces.Box) and np.dtype(leaf.dtype).kind == "f"


def paths_as_declared(space: Space, path: Path = ()) -> list[Path]:
    """Paths to the leaves in the space's own key order."""
    if not is_composite(space):
        return [path]
    entries = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return [found for key, entry in entries for found in paths_as_declared(entry, (*path, key))]


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def dict_space(entries: dict[Any, Space]) -> spaces.Dict:
    """A Dict space in the order given; Gymnasium would sort a mapping."""
    return spaces.Dict(list(entries.items()))


def compose(nest: Any) -> Space:
    """The inverse of `struct`."""
    if isinstance(nest, dict):
        return dict_space({key: compose(entry) for key, entry in nest.items()})
    if isinstance(nest, tuple):
        return spaces.Tuple([compose(entry) for entry in nest])
    return nest


def box(low: Any, high: Any, dtype: Any, shape: tuple[int, ...] | None = None) -> spaces.Box:
    """A Box whose bounds are rounded to `dtype` just as its values are."""
    shape = np.broadcast(low, high).shape if shape is None else shape
    with np.errstate(over="ignore"):
        low, high = (np.broadcast_to(bound, shape).astype(dtype) for bound in (low, high))
    return spaces.Box(low, high, shape, dtype)


def bounds(leaf: Space) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of an array leaf."""
    if isinstance(leaf, spaces.Box):
        return leaf.low, leaf.high
    if isinstance(leaf, spaces.MultiBinary):
        return np.zeros(leaf.shape, np.int8), np.ones(leaf.shape, np.int8)
    sizes = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return np.asarray(leaf.start), np.asarray(leaf.start + (sizes - 1))


def with_bounds(leaf: Space, low: np.ndarray, high: np.ndarray) -> Space:
    """A leaf of the same family and dtype as `leaf`, with these bounds and their shape."""
    if isinstance(leaf, spaces.Box):
        return box(low, high, leaf.dtype)
    if isinstance(leaf, spaces.MultiBinary) and low.size and low.ndim and low.min() >= 0 and high.max() <= 1:
        return spaces.MultiBinary(low.shape if low.ndim > 1 else len(low))
    if low.ndim == 0:
        return spaces.Discrete(int(high) - int(low) + 1, start=int(low), dtype=leaf.dtype)
    return spaces.MultiDiscrete(high - low + 1, dtype=leaf.dtype, start=low)


def rearranged(leaf: Space, move: Callable[[np.ndarray], np.ndarray]) -> Space:
    """The space of `move(value)`, for a function that only moves, repeats or drops elements."""
    low, high = bounds(leaf)
    return with_bounds(leaf, np.asarray(move(low)), np.asarray(move(high)))


def row_bytes(space: Space) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves(space) if is_array(leaf))


def describe(space: Space) -> str:
    """A short description for people, such as `float32[17] in [-10, 10]`."""
    if isinstance(space, spaces.Dict):
        return "{" + ", ".join(f"{key}: {describe(entry)}" for key, entry in space.spaces.items()) + "}"
    if isinstance(space, spaces.Tuple):
        return "(" + ", ".join(describe(entry) for entry in space.spaces) + ")"
    if not isinstance(space, spaces.Box):
        return repr(space) if is_array(space) else kind_name(space)
    text = f"{space.dtype}[{', '.join(map(str, space.shape))}]"
    low, high = (float(space.low.min()), float(space.high.max())) if space.low.size else (-np.inf, np.inf)
    return text if (low, high) == (-np.inf, np.inf) else f"{text} in [{low:.4g}, {high:.4g}]"


class Opaque(spaces.Space[Any]):
    """Stands in, after loading, for a leaf that a file can't describe."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, spaces.Space) and kind_name(other) == self.name

    def __repr__(self) -> str:
        return f"Opaque({self.name})"


def kind_name(leaf: Space) -> str:
    return leaf.name if isinstance(leaf, Opaque) else type(leaf).__name__
