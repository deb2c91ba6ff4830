"""The arithmetic behind every stage that shifts, scales or clips."""

from typing import Any

import numpy as np
from numpy import empty

from envfactory.errors import RowError
from envfactory.jit import Pinned, kernel
from envfactory.spaces.nest import FLOAT16, FLOAT32, as_matrix
from envfactory.spaces.structure import Space, box


class Affine:
    """`clip((x - shift) * scale + offset, low, high)`, in float64, on the batches of one leaf.

    A NaN passes through, unless it is refused.
    """

    def __init__(
        self,
        dtype: Any,
        low: Any = -np.inf,
        high: Any = np.inf,
        *,
        shift: Any = 0,
        scale: Any = 1,
        offset: Any = 0,
        refuses_nan: bool = False,
    ) -> None:
        self._dtype, self._refuses_nan = np.dtype(np.dtype(dtype).type), refuses_nan
        self._kernel_dtype = FLOAT32 if self._dtype is FLOAT16 else self._dtype
        self._kernel = Pinned(_affine)
        table = np.array(np.broadcast_arrays(shift, scale, offset, low, high), np.float64).reshape(5, -1)
        if self._dtype.kind in "iu":
            table[3:] = table[3:].clip(*float_range(self._dtype))
        # One column stands for all when they agree, as an image's do.
        self._table = table[:, :1].copy() if (table == table[:, :1]).all() else np.ascontiguousarray(table)

    def image(self, leaf: Space) -> Space:
        """The space of the outputs, worked out without the kernel because planning must not load Numba."""
        ends = np.stack([leaf.low, leaf.high]).reshape(2, -1).astype(np.float64)
        shift, scale, offset, low, high = self._table
        with np.errstate(invalid="ignore"):
            ends = np.where(scale == 0, offset, (ends - shift) * scale + offset).clip(low, high)
        return box(ends.min(axis=0).reshape(leaf.shape), ends.max(axis=0).reshape(leaf.shape), self._dtype)

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """A new array. Every batch that one `Affine` is given must have the same dtype and rank."""
        if batch.dtype == FLOAT16:
            batch = batch.astype(FLOAT32)
        out = empty(batch.shape, self._kernel_dtype)
        if self._kernel.call(batch, self._table, out) and self._refuses_nan:
            raise RowError(int(np.isnan(as_matrix(batch)).any(axis=1).argmax()), "is NaN")
        return out if self._kernel_dtype is self._dtype else out.astype(self._dtype)


def float_range(dtype: Any) -> tuple[float, float]:
    """The widest floats that convert to this integer dtype without overflow."""
    info = np.iinfo(dtype)
    high = float(info.max)
    return float(info.min), high if int(high) == info.max else float(np.nextafter(high, 0))


@kernel
def _affine(values: np.ndarray, table: np.ndarray, out: np.ndarray) -> bool:
    """Returns whether it met a NaN."""
    source, target, width = values.reshape(out.size), out.reshape(out.size), table.shape[1]
    met_nan = False
    if width == 1:
        shift, scale, offset, low, high = table[0, 0], table[1, 0], table[2, 0], table[3, 0], table[4, 0]
        for i in range(len(source)):
            met_nan |= source[i] != source[i]
            target[i] = _map(source[i], shift, scale, offset, low, high)
        return met_nan
    for row in range(len(values)):
        for i in range(width):
            x = source[row * width + i]
            met_nan |= x != x
            target[row * width + i] = _map(x, table[0, i], table[1, i], table[2, i], table[3, i], table[4, i])
    return met_nan


@kernel
def _map(x: float, shift: float, scale: float, offset: float, low: float, high: float) -> float:
    y = offset if scale == 0 else (x - shift) * scale + offset  # infinity times 0 would be NaN
    y = low if y < low else y
    return high if y > high else y
