"""A stand-in for a NumPy array, which has a shape and a dtype but no values, and notes what is done to it."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from envfactory.compiler import graph, scalars, trees
from envfactory.compiler.graph import Node, Position, Shape, Untraceable

Operand: TypeAlias = "Traced | ArrayLike"
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}  # NumPy's, and ours for each; `functions` fills it

_METHODS = {"all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"}
_METHODS |= {"astype", "clip", "copy", "ravel", "squeeze", "take"}


class Traced(NDArrayOperatorsMixin):
    """The mixin turns operators into NumPy's ufuncs, and NumPy hands those and its other functions back to us."""

    __slots__ = ("dtype", "graph", "ndim", "node", "shape")
    device = "cpu"

    def __init__(self, node: Node) -> None:
        self.node, self.graph = node, graph.current.get()
        self.shape, self.ndim, self.dtype = node.shape, len(node.shape), node.dtype

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, out: Any = None, **options: Any) -> "Traced":
        if method != "__call__" or options or (out and (out[0] is not self or given[0] is not self)):
            raise Untraceable(f"{ufunc.__name__} can be compiled only as a plain call, with no options")
        result = FUNCTIONS[ufunc](*given) if ufunc in FUNCTIONS else elementwise(ufunc, *given)
        return cast(result, self.dtype) if out else result  # `x += y` makes a new array, as in JAX

    def __array_function__(self, function: Any, types: object, given: Sequence[Any], options: dict[str, Any]) -> Any:
        if function not in FUNCTIONS:
            raise Untraceable(f"the compiler has no {function.__name__}")
        try:
            return FUNCTIONS[function](*given, **options)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            raise Untraceable(f"the compiler's {function.__name__} does not take these arguments ({error})") from None

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *given, **options: getattr(np, name)(self, *given, **options)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise Untraceable(f"the compiler has no {name}")

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def T(self) -> "Traced":
        return FUNCTIONS[np.transpose](self)

    def reshape(self, *shape: Any) -> "Traced":
        return FUNCTIONS[np.reshape](self, shape[0] if len(shape) == 1 else shape)

    def __pow__(self, power: Any) -> Any:
        return np.square(self) if type(power) is int and power == 2 else np.power(self, power)  # as an array does

    def __len__(self) -> int:
        return len(hollow(self))

    def __iter__(self) -> Iterator["Traced"]:
        return (self[place] for place in range(len(self)))

    def __getitem__(self, key: Any) -> "Traced":
        keys = list(key) if isinstance(key, tuple) else [key]
        if not all(one is None or one is ... or isinstance(one, slice) or _is_whole(one) for one in keys):
            raise Untraceable("only numbers and slices can be compiled as an index; use take or where")
        shape = hollow(self)[key].shape
        rest = next((place for place, one in enumerate(keys) if one is ...), len(keys))
        keys[rest : rest + 1] = [slice(None)] * (self.ndim - sum(one is not None and one is not ... for one in keys))
        positions: list[Position] = []
        axis = 0
        for one in keys:
            if isinstance(one, slice):
                start, _, step = one.indices(self.shape[len(positions)])
                positions.append((start, step, axis))
            elif one is not None:
                positions.append((operator.index(one) % self.shape[len(positions)], 0, None))
            axis += not _is_whole(one)
        return view(self, shape, positions)

    def _has_no_values(self, *_: object, **__: object) -> NoReturn:
        raise Untraceable(
            "compiled code can't branch on a value, or turn one into a number or a NumPy array; use where"
        )

    __bool__ = __int__ = __float__ = __index__ = __array__ = _has_no_values

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise Untraceable("compiled code can't write into an array; use where or concat")

    def __repr__(self) -> str:
        return f"Traced({self.dtype}{list(self.shape)})"


def _is_whole(key: object) -> bool:
    return isinstance(key, int | np.integer) and not isinstance(key, bool)


def hollow(x: Traced) -> np.ndarray:
    """An array of that shape and dtype in next to no memory, so that NumPy can check an operation's arguments."""
    return np.ndarray(x.shape, bool, b"\0", strides=(0,) * x.ndim)


def record(kind: type[Node], shape: Sequence[int], dtype: DTypeLike, operands: Sequence[Traced], *more: Any) -> Traced:
    now = graph.current.get(None)
    if now is None or any(one.graph is not now for one in operands):
        raise Untraceable("this array was kept from an earlier call; compiled code can keep only what it returns")
    return Traced(now.add(kind, tuple(shape), np.dtype(dtype), tuple([one.node for one in operands]), *more))


def lift(value: Operand, dtype: DTypeLike | None = None) -> Traced:
    """Anything that NumPy takes as an array."""
    if isinstance(value, Traced):
        return value if dtype is None else cast(value, dtype)
    array = np.asarray(value, dtype)
    data = array.tobytes()
    if (first := data[: array.itemsize]) * array.size == data:
        return record(graph.Literal, array.shape, array.dtype, (), first or bytes(array.itemsize))
    return record(graph.Constant, array.shape, array.dtype, (), data)


def cast(x: Traced, dtype: DTypeLike) -> Traced:
    return x if x.dtype == dtype else record(graph.Map, x.shape, dtype, [x], "cast")


def view(x: Traced, shape: Shape, positions: Sequence[Position]) -> Traced:
    if shape == x.shape and all(position == (0, 1, axis) for axis, position in enumerate(positions)):
        return x
    if isinstance(x.node, graph.Literal):
        return record(graph.Literal, shape, x.dtype, (), x.node.data)
    return record(graph.View, shape, x.dtype, [x], tuple(positions))


def broadcast(x: Traced, shape: Shape) -> Traced:
    if x.shape == shape:
        return x
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"an array of shape {x.shape} can't be broadcast to {shape}")
    return view(x, shape, stretched(x.shape, shape))


def stretched(source: Shape, shape: Shape) -> list[Position]:
    first = len(shape) - len(source)
    return [(0, 0, None) if size == 1 else (0, 1, first + axis) for axis, size in enumerate(source)]


def mapped(name: str, dtype: DTypeLike, *operands: Traced) -> Traced:
    shapes = {one.shape for one in operands}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return record(graph.Map, shape, dtype, [broadcast(one, shape) for one in operands], name)


def elementwise(ufunc: np.ufunc, *given: Operand) -> Traced:
    """NumPy says which dtypes the operation is done in."""
    name = ufunc.__name__
    if getattr(np, name, None) is not ufunc or ufunc.signature or ufunc.nout > 1 or ufunc.nin > 2:
        raise Untraceable(f"the compiler has no {name}")
    given = tuple(one if isinstance(one, Traced) or type(one) in (int, float) else np.asarray(one) for one in given)
    *dtypes, result = ufunc.resolve_dtypes((*(getattr(one, "dtype", type(one)) for one in given), None))
    if name in scalars.COMPARISONS and any(type(one) is int and not _holds(dtypes[0], one) for one in given):
        answer = ufunc(*(one if type(one) is int else np.zeros((), dtypes[0]) for one in given))
        return lift(np.broadcast_to(answer, np.broadcast_shapes(*map(np.shape, given))))
    operands = [lift(one, dtype) for one, dtype in zip(given, dtypes, strict=True)]
    if name.startswith("logical_"):
        return mapped(name, result, *(cast(one, bool) for one in operands))
    if len(set(dtypes)) == 1 and scalars.has(name, dtypes[0]):
        return mapped(name, result, *operands)
    if name == "power" and result.kind == "i":
        require(np.all(operands[1] >= 0))  # NumPy's loop would raise
    shape = np.broadcast_shapes(*(one.shape for one in operands))
    operands = [broadcast(one, shape) if one.shape else one for one in operands]
    return record(graph.Ufunc, shape, result, operands, ufunc)


def _holds(dtype: np.dtype, number: int) -> bool:
    return dtype.kind not in "iu" or np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def require(condition: Operand) -> None:
    """Make the program give up, with nothing changed, if this one flag is false."""
    flag = lift(condition, bool)
    if math.prod(flag.shape) != 1:
        raise ValueError(f"require takes one flag, and not an array of shape {flag.shape}")
    record(graph.Require, (), bool, [flag])


def call_python(function: Callable[..., trees.Tree], arguments: tuple[trees.Tree, ...], like: trees.Tree) -> trees.Tree:
    """Have the program call `function(*arguments)` each time that it runs, with copies of the real arrays.

    It must return arrays of the shapes and dtypes of those in `like`, nested alike.
    """
    found, wanted = [leaf for _, leaf in trees.leaves(arguments)], trees.leaves(like)
    traced = {place: leaf for place, leaf in enumerate(found) if isinstance(leaf, Traced)}
    places, paths = list(traced), [path for path, leaf in wanted if leaf is not None]
    # The program outlives the graph, and so keeps no traced array.
    fixed = [None if place in traced else leaf for place, leaf in enumerate(found)]
    refill = trees.refiller(arguments)

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        real = fixed.copy()
        for place, array in enumerate(arrays):
            real[places[place]] = array
        result = function(*refill(real))
        return [trees.at(result, path) for path in paths]

    made = record(graph.CallPython, (), bool, list(traced.values()), call)
    numbers = iter(range(len(paths)))
    return trees.refilled(
        like, (x if x is None else record(graph.Returned, x.shape, x.dtype, [made], next(numbers)) for _, x in wanted)
    )
