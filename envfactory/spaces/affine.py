"""The arithmetic behind every stage that shifts, scales or clips."""

from collections.abc import Callable
from typing import Any

import numpy as np

from envfactory.errors import DataError
from envfactory.jit import kernel
from envfactory.spaces.nest import as_matrix
from envfactory.spaces.structure import Space, box


class Affine:
    """`clip((x - shift) * scale + offset, low, high)`, in float64, on the batches of one leaf."""

    def __init__(
        self, dtype: Any, low: Any = -np.inf, high: Any = np.inf, *, shift: Any = 0, scale: Any = 1, offset: Any = 0
    ) -> None:
        self._dtype = np.dtype(dtype)
        self._kernel_dtype = np.dtype(np.float32) if self._dtype == np.float16 else self._dtype
        table = np.array(np.broadcast_arrays(shift, scale, offset, low, high), np.float64).reshape(5, -1)
        if self._dtype.kind in "iu":
            table[3:] = table[3:].clip(*float_range(self._dtype))
        # One column stands for all when they agree, as an image's do.
        self._table = table[:, :1].copy() if (table == table[:, :1]).all() else table

    def image(self, leaf: Space) -> Space:
        """The space of the outputs, worked out without the kernel because planning must not load Numba."""
        ends = np.stack([leaf.low, leaf.high]).reshape(2, -1).astype(np.float64)
        shift, scale, offset, low, high = self._table
        with np.errstate(invalid="ignore"):
            ends = np.where(scale == 0, offset, (ends - shift) * scale + offset).clip(low, high)
        return box(ends.min(axis=0).reshape(leaf.shape), ends.max(axis=0).reshape(leaf.shape), self._dtype)

    def __call__(self, batch: np.ndarray, where: Callable[[int], str] | None = None) -> np.ndarray:
        """A new array. A NaN passes through, or is an error if `where` is given to name its row."""
        values = as_matrix(batch)
        out = np.empty(values.shape, self._kernel_dtype)
        if _affine(values, self._table, out) and where is not None:
            raise DataError(f"{where(int(np.isnan(values).any(axis=1).argmax()))} is NaN")
        if self._kernel_dtype is not self._dtype:
            out = out.astype(self._dtype)
        return out if values is batch else out.reshape(batch.shape)


def float_range(dtype: Any) -> tuple[float, float]:
    """The widest floats that convert to this integer dtype without overflow."""
    info = np.iinfo(dtype)
    high = float(info.max)
    return float(info.min), high if int(high) == info.max else float(np.nextafter(high, 0))


@kernel
def _affine(values: np.ndarray, table: np.ndarray, out: np.ndarray) -> bool:
    """Returns whether it met a NaN."""
    met_nan = False
    if table.shape[1] == 1:
        shift, scale, offset, low, high = table[:, 0]
        source, target = values.ravel(), out.ravel()
        for i in range(len(source)):
            met_nan |= source[i] != source[i]
            target[i] = _map(source[i], shift, scale, offset, low, high)
        return met_nan
    for row in range(values.shape[0]):
        for i in range(values.shape[1]):
            met_nan |= values[row, i] != values[row, i]
            out[row, i] = _map(values[row, i], table[0, i], table[1, i], table[2, i], table[3, i], table[4, i])
    return met_nan


@kernel
def _map(x: float, shift: float, scale: float, offset: float, low: float, high: float) -> float:
    y = offset if scale == 0 else (x - shift) * scale + offset  # infinity times 0 would be NaN
    y = low if y < low else y
    return high if y > high else y
