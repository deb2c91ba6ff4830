"""NumPy's functions, other than its ufuncs, for traced arrays. Each has NumPy's name and gives NumPy's result."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from envfactory.compiler import graph
from envfactory.compiler.graph import Position, Shape, Untraceable
from envfactory.compiler.tracer import (
    FUNCTIONS,
    Operand,
    Traced,
    broadcast,
    cast,
    elementwise,
    hollow,
    lift,
    mapped,
    record,
    require,
    stretched,
    view,
)

Axes = int | tuple[int, ...] | None
Function = TypeVar("Function", bound=Callable[..., Any])


def _asarray(value: Operand, dtype: DTypeLike | None = None, **options: Any) -> Any:
    return lift(value, dtype) if isinstance(value, Traced) else np.asarray(value, dtype, **options)


def _take_from_any(x: Operand, indices: Operand, axis: int | None = None) -> Any:
    return np.take(lift(x) if isinstance(indices, Traced) else x, indices, axis=axis)  # type: ignore[arg-type]


# NumPy itself, but for the two functions that would not hand a traced argument back to us.
xp: Any = ModuleType("traced numpy")
xp.asarray, xp.take, xp.__getattr__ = _asarray, _take_from_any, partial(getattr, np)


def numpys(function: Function) -> Function:
    FUNCTIONS[getattr(np, function.__name__.removeprefix("_"))] = function
    return function


FUNCTIONS |= {
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: lambda x: x.size,
    np.copy: lambda x: x,
    np.result_type: lambda *given: np.result_type(*(getattr(one, "dtype", one) for one in given)),
    np.astype: lambda x, dtype, copy=True: cast(x, dtype),
    np.full_like: lambda x, fill_value, dtype=None: broadcast(lift(fill_value, dtype or x.dtype), x.shape),
    np.zeros_like: lambda x, dtype=None: broadcast(lift(0, dtype or x.dtype), x.shape),
    np.ones_like: lambda x, dtype=None: broadcast(lift(1, dtype or x.dtype), x.shape),
    np.broadcast_to: lambda x, shape: broadcast(x, np.broadcast_shapes(shape)),
    np.ravel: lambda x: _reshape(x, -1),
    np.expand_dims: lambda x, axis=0: _reshape(x, np.expand_dims(hollow(x), axis).shape),
    np.squeeze: lambda x, axis=None: _reshape(x, np.squeeze(hollow(x), axis).shape),
}

# Each element


@numpys
def _where(condition: Operand, chosen: Operand, otherwise: Operand) -> Traced:
    dtype = np.result_type(*(one if type(one) in (int, float) else lift(one).dtype for one in (chosen, otherwise)))
    return mapped("where", dtype, lift(condition, bool), lift(chosen, dtype), lift(otherwise, dtype))


@numpys
def _clip(x: Operand, min: "Operand | None" = None, max: "Operand | None" = None) -> Traced:
    y = lift(x)
    if y.dtype.kind in "iu":  # a bound that the dtype can't hold has no effect
        min = None if type(min) is int and min <= np.iinfo(y.dtype).min else min
        max = None if type(max) is int and max >= np.iinfo(y.dtype).max else max
    y = y if min is None else elementwise(np.maximum, y, min)
    return y if max is None else elementwise(np.minimum, y, max)


@numpys
def _round(x: Traced) -> Traced:
    return elementwise(np.rint, x) if x.dtype.kind == "f" else x


# Moving elements


@numpys
def _reshape(x: Traced, shape: int | Sequence[int]) -> Traced:
    new = hollow(x).reshape(shape).shape
    if [size for size in new if size != 1] != [size for size in x.shape if size != 1]:
        return record(graph.Reshape, new, x.dtype, [x])
    axes = (axis for axis, size in enumerate(new) if size != 1)
    return (
        x if new == x.shape else view(x, new, [(0, 0, None) if size == 1 else (0, 1, next(axes)) for size in x.shape])
    )


@numpys
def _transpose(x: Traced, axes: Sequence[int] | None = None) -> Traced:
    shape = hollow(x).transpose(axes).shape
    order = normalize_axis_tuple(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    return view(x, shape, [(0, 1, order.index(axis)) for axis in range(x.ndim)])


@numpys
def _flip(x: Traced, axis: Axes = None) -> Traced:
    return x[tuple(slice(None, None, -1 if one in _axes(x, axis) else 1) for one in range(x.ndim))]


@numpys
def _concatenate(arrays: Sequence[Operand], axis: int = 0) -> Traced:
    parts = [lift(one) for one in arrays]
    axis, dtype = normalize_axis_index(axis, parts[0].ndim), np.result_type(*{one.dtype for one in parts})
    if len({(one.ndim, one.shape[:axis], one.shape[axis + 1 :]) for one in parts}) > 1:
        raise ValueError(f"arrays of the shapes {[one.shape for one in parts]} can't be joined along axis {axis}")
    if len(parts) == 1:
        return parts[0]
    shape = _resized(parts[0].shape, axis, sum(one.shape[axis] for one in parts))
    return record(graph.Concat, shape, dtype, [cast(one, dtype) for one in parts], axis)


@numpys
def _stack(arrays: Sequence[Operand], axis: int = 0) -> Traced:
    return _concatenate([FUNCTIONS[np.expand_dims](lift(one), axis) for one in arrays], axis)


@numpys
def _take(x: Operand, indices: Operand, axis: int | None = None) -> Traced:
    source = _reshape(lift(x), -1) if axis is None else lift(x)
    axis = normalize_axis_index(axis or 0, source.ndim)
    index = _in_bounds(indices, source.shape[axis])
    before, after = source.shape[:axis], source.shape[axis + 1 :]
    positions: list[Position] = [(0, 1, one + (one > axis) * (index.ndim - 1)) for one in range(source.ndim)]
    return _gather(source, index[(..., *[None] * len(after))], before + index.shape + after, positions, axis)


@numpys
def _take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Traced:
    source = lift(x)
    axis = normalize_axis_index(axis, source.ndim)
    if (index := _in_bounds(indices, source.shape[axis])).ndim != source.ndim:
        raise ValueError("take_along_axis needs indices with as many axes as the array")
    shape = np.broadcast_shapes(_resized(source.shape, axis, 1), index.shape)
    return _gather(source, index, shape, stretched(source.shape, shape), axis)


def _in_bounds(indices: Operand, size: int) -> Traced:
    """The only addresses that depend on a value are made from these."""
    index: Any = indices if isinstance(indices, Traced) else np.asarray(indices)
    if index.dtype.kind not in "iu":
        raise Untraceable(f"indices must be integers, and these are {index.dtype}")
    inside = np.all((index >= -size) & (index < size))
    if index.size and not (size and (isinstance(inside, Traced) or inside)):
        raise IndexError(f"an index is out of bounds for an axis of size {size}")
    if isinstance(inside, Traced):
        require(inside)
    index = index.astype(np.int64)
    return lift(np.where(index < 0, index + size, index))


def _gather(source: Traced, index: Traced, shape: Shape, positions: list[Position], axis: int) -> Traced:
    positions[axis] = (0, 0, None)
    return record(graph.Gather, shape, source.dtype, [source, broadcast(index, shape)], tuple(positions), axis)


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


# Reductions


def _axes(x: Traced, axis: Axes) -> tuple[int, ...]:
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def _reduce(name: str, start: object, x: Traced, axis: Axes, keepdims: bool) -> Traced:
    axes = _axes(x, axis)
    kept = tuple(1 if one in axes else size for one, size in enumerate(x.shape))
    if kept != x.shape:
        x = record(graph.Reduce, kept, x.dtype, [x], name, lift(start, x.dtype).node)  # type: ignore[arg-type]
    return x if keepdims else _reshape(x, [size for one, size in enumerate(kept) if one not in axes])


def _accumulate(name: str, x: Traced, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    """NumPy adds pairwise and we add in order, so float32 is added up as float64 to be as accurate."""
    x = cast(x, dtype or np.sum(np.zeros(0, x.dtype)).dtype)
    wide = cast(x, np.float64) if x.dtype.kind == "f" else x
    return cast(_reduce(name, name == "multiply", wide, axis, keepdims), x.dtype)


def _extreme(name: str, x: Traced, axis: Axes = None, *, keepdims: bool = False) -> Traced:
    if not all(x.shape[one] for one in _axes(x, axis)):
        raise ValueError(f"an empty axis has no {name}")
    ends: Any = (False, True) if x.dtype == bool else (-np.inf, np.inf)
    if x.dtype.kind in "iu":
        ends = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return _reduce(name, ends[name == "minimum"], x, axis, keepdims)


def _place_of(name: str, x: Traced, axis: int | None = None, *, keepdims: bool = False) -> Traced:
    """The first place that holds the extreme, or a NaN."""
    best = _extreme(name, x, axis, keepdims=True)
    shape = [size if one in _axes(x, axis) else 1 for one, size in enumerate(x.shape)]
    places = np.arange(math.prod(shape)).reshape(shape)
    return _extreme("minimum", _where((x == best) | (x != x), places, places.size), axis, keepdims=keepdims)


FUNCTIONS |= {
    np.sum: partial(_accumulate, "add"),
    np.prod: partial(_accumulate, "multiply"),
    np.max: partial(_extreme, "maximum"),
    np.min: partial(_extreme, "minimum"),
    np.argmax: partial(_place_of, "maximum"),
    np.argmin: partial(_place_of, "minimum"),
    np.all: lambda x, axis=None, *, keepdims=False: _reduce("logical_and", True, cast(x, bool), axis, keepdims),
    np.any: lambda x, axis=None, *, keepdims=False: _reduce("logical_or", False, cast(x, bool), axis, keepdims),
    np.count_nonzero: lambda x, axis=None, *, keepdims=False: _accumulate("add", x != 0, axis, keepdims=keepdims),
    np.std: lambda x, axis=None, **options: np.sqrt(_var(x, axis, **options)),
}


@numpys
def _mean(x: Traced, axis: Axes = None, *, keepdims: bool = False) -> Traced:
    total = _accumulate("add", x, axis, None if x.dtype.kind == "f" else np.float64, keepdims=keepdims)
    return total / math.prod(x.shape[one] for one in _axes(x, axis))


@numpys
def _var(x: Traced, axis: Axes = None, *, ddof: float = 0, correction: float = 0, keepdims: bool = False) -> Traced:
    gaps, count = x - _mean(x, axis, keepdims=True), math.prod(x.shape[one] for one in _axes(x, axis))
    return _accumulate("add", gaps * gaps, axis, keepdims=keepdims) / max(count - ddof - correction, 0)


@numpys
def _matmul(one: Operand, other: Operand) -> Traced:
    left, right = lift(one), lift(other)
    if not (left.ndim and right.ndim) or left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        raise ValueError(f"arrays of the shapes {left.shape} and {right.shape} have no matrix product")
    if right.ndim > 1:
        left, right = left[..., None], right[..., None, :, :] if left.ndim > 1 else right
    products = left * right
    return _accumulate("add", products, -min(lift(other).ndim, 2), products.dtype)
