"""The operations that a traced function did, in order. All array code comes down to these few kinds."""

import math
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

Shape = tuple[int, ...]
# For one axis of a source: the position `start + step * i`, where `i` runs along this axis of the result, or is 0.
Position = tuple[int, int, int | None]

DTYPES = frozenset(map(np.dtype, "?bBhHiIqQfd"))  # bool, the integers, float32 and float64


class Untraceable(TypeError):
    """The function did something that can't be compiled."""


class UntraceableDtype(Untraceable):
    """It worked on objects, float16 or another dtype that is not in `DTYPES`."""


@dataclass(eq=False, slots=True)
class Node:
    shape: Shape
    dtype: np.dtype
    operands: tuple["Node", ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False, slots=True)
class Input(Node):
    path: tuple[Hashable, ...]  # the keys that lead to it from the arguments


@dataclass(eq=False, slots=True)
class Constant(Node):
    data: bytes


@dataclass(eq=False, slots=True)
class Literal(Node):
    """The same number everywhere, which needs no memory."""

    data: bytes


@dataclass(eq=False, slots=True)
class Map(Node):
    """An operation of `scalars` on each element. The operands have the node's shape."""

    name: str


@dataclass(eq=False, slots=True)
class View(Node):
    """A slice, a transposition or a broadcast of its operand."""

    positions: tuple[Position, ...]


@dataclass(eq=False, slots=True)
class Gather(Node):
    """A view of the first operand, but with the position on `axis` read from the second, which is in bounds."""

    positions: tuple[Position, ...]
    axis: int


@dataclass(eq=False, slots=True)
class Reshape(Node):
    """Its operand's memory in another shape."""


@dataclass(eq=False, slots=True)
class Concat(Node):
    axis: int


@dataclass(eq=False, slots=True)
class Reduce(Node):
    """Folds the operand with an operation of `scalars`, from `start`, over the axes where the node's size is 1."""

    name: str
    start: Literal


@dataclass(eq=False, slots=True)
class Ufunc(Node):
    """NumPy's own inner loop, as for `log`, so that the bits are NumPy's. An operand has the node's size, or is 0-d."""

    ufunc: np.ufunc


@dataclass(eq=False, slots=True)
class Require(Node):
    """Stops the program unless its operand, one flag, is true."""


@dataclass(eq=False, slots=True)
class CallPython(Node):
    """Calls `function` with its operands as NumPy arrays. It returns one array for each `Returned`, in order."""

    function: Callable[..., list[np.ndarray]]


@dataclass(eq=False, slots=True)
class Returned(Node):
    place: int


Kind = TypeVar("Kind", bound=Node)


class Graph:
    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Any] = {}

    @property
    def nodes(self) -> list[Node]:
        return list(self._known.values())

    def add(self, kind: type[Kind], shape: Shape, dtype: np.dtype, operands: tuple[Node, ...], *more: Any) -> Kind:
        """An operation that was done before gives the same node, and so is worked out once."""
        key = (kind, shape, dtype, operands, more)
        if (node := self._known.get(key)) is None:
            node = self._known[key] = kind(shape, dtype, operands, *more)
        return node


current: ContextVar[Graph] = ContextVar("the graph that is being traced")
