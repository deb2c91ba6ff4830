"""The arithmetic behind every stage that shifts, scales or clips."""

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike

from envfactory.arrays import HOST, Array, Library
from envfactory.spaces.structure import box

_SCALE, _LOW = 1, 3  # among shift, scale, offset, low and high
_NEUTRAL = 0, 1, 0, -np.inf, np.inf


class Affine:
    """`clip((x - shift) * scale + offset, low, high)`, in float64, and then in the target dtype.

    A NaN passes through, unless it is refused.
    """

    def __init__(
        self,
        target: DTypeLike,
        low: ArrayLike = -np.inf,
        high: ArrayLike = np.inf,
        *,
        shift: ArrayLike = 0,
        scale: ArrayLike = 1,
        offset: ArrayLike = 0,
        refuses_nan: bool = False,
    ) -> None:
        self._dtype, self._refuses_nan = np.dtype(np.dtype(target).type), refuses_nan
        self._dtype_name = self._dtype.name
        terms = np.array(np.broadcast_arrays(shift, scale, offset, low, high), np.float64)
        if self._dtype.kind in "iu":
            terms[_LOW:] = terms[_LOW:].clip(*_float_range(self._dtype))
        table = terms.reshape(5, -1)
        if (table == table[:, :1]).all():  # one column stands for all when they agree, as an image's do
            terms = table[:, :1].ravel()
        # A term that changes nothing is left out, since on a GPU each costs a launch.
        self._terms = [
            None if (term == neutral).all() else np.array(term) for term, neutral in zip(terms, _NEUTRAL, strict=True)
        ]
        self._zero_scale = np.array(terms[_SCALE] == 0) if (terms[_SCALE] == 0).any() else None

    def image(self, leaf: spaces.Box) -> spaces.Box:
        """The space of the outputs."""
        with np.errstate(all="ignore"):
            ends = self.apply(Library(live=False), np.stack([leaf.low, leaf.high]))
        return box(ends.min(axis=0), ends.max(axis=0), self._dtype)

    def apply(self, library: Library, batch: Array) -> Array:
        if self._refuses_nan and library.checks:
            library.refuse(batch != batch, lambda *_: "is NaN")
        xp, y = library.xp, library.cast(batch, "float64")
        shift, scale, offset, low, high = [None if term is None else library.constant(term) for term in self._terms]
        if shift is not None:
            y = y - shift
        if self._zero_scale is not None:  # infinity times 0 would be NaN
            y = xp.where(library.constant(self._zero_scale), xp.zeros_like(y), y)
        if scale is not None:
            y = y * scale
        if offset is not None:
            y = y + offset
        if low is not None:
            y = xp.maximum(y, low)
        if high is not None:
            y = xp.minimum(y, high)
        return library.cast(y, self._dtype_name)


class WholeClip:
    """`clip(x, low, high) + offset` from one integer dtype to another, with no float on the way to lose digits."""

    def __init__(
        self, source: DTypeLike, target: DTypeLike, low: ArrayLike, high: ArrayLike, offset: ArrayLike = 0
    ) -> None:
        self._dtype_name, given = np.dtype(target).name, np.iinfo(np.dtype(source).name)
        self._low, self._high = (_within(bound, given.min, given.max).astype(source) for bound in (low, high))
        self._offset = np.array(offset).astype(target) if np.any(offset) else None

    def image(self, leaf: spaces.Box) -> spaces.Box:
        low, high = self.apply(HOST, np.stack([leaf.low, leaf.high]))
        return box(low, high, self._dtype_name)

    def apply(self, library: Library, batch: Array) -> Array:
        xp = library.xp
        held = xp.minimum(xp.maximum(batch, library.constant(self._low)), library.constant(self._high))
        held = library.cast(held, self._dtype_name)
        if self._offset is None:
            return held
        return held + library.constant(self._offset)


def clipper(
    source: DTypeLike,
    target: DTypeLike,
    low: ArrayLike = -np.inf,
    high: ArrayLike = np.inf,
    refuses_nan: bool = False,
) -> Affine | WholeClip:
    """Holds values within `[low, high]` and the range of the target dtype."""
    if np.dtype(source).kind in "iu" and np.dtype(target).kind in "iu":
        fits = np.iinfo(np.dtype(target).name)
        return WholeClip(source, target, _within(low, fits.min, fits.max), _within(high, fits.min, fits.max))
    return Affine(target, low, high, refuses_nan=refuses_nan)


def _within(bound: ArrayLike, least: int, greatest: int) -> np.ndarray:
    """As Python's numbers, which compare exactly whatever their size."""
    values = np.asarray(bound)
    if values.size and (values == values.flat[0]).all():
        values = values.reshape(-1)[:1].reshape(())
    return np.array(np.clip(values.astype(object), least, greatest), object)


def _float_range(dtype: np.dtype) -> tuple[float, float]:
    """The widest floats that convert to this integer dtype without overflow."""
    info = np.iinfo(dtype)
    high = float(info.max)
    if int(high) > info.max:
        high = float(np.nextafter(high, 0))
    return float(info.min), high
