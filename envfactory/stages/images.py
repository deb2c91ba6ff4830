"""Image stages, with OpenCV's arithmetic."""

import math
from functools import partial
from typing import Literal

import numpy as np
from gymnasium import spaces

from envfactory import limits
from envfactory.arrays import Array, Library
from envfactory.errors import ConfigError
from envfactory.spaces.structure import Space, box, rearranged
from envfactory.stages.params import format_value, param
from envfactory.stages.selection import LeafMap, Leafwise

_IMAGE_DTYPES = (np.uint8, np.float32, np.float64)
_RED, _GREEN, _BLUE = 9798, 19235, 3735  # out of 2**15


def _is_image(leaf: Space) -> bool:
    return isinstance(leaf, spaces.Box) and leaf.dtype in _IMAGE_DTYPES


def _blended(leaf: spaces.Box, shape: tuple[int, ...]) -> tuple[spaces.Box, float, float]:
    """The space of weighted means of this leaf's elements, and its bounds."""
    low, high = float(leaf.low.min()), float(leaf.high.max())
    return box(low, high, leaf.dtype, shape), low, high


def _check_height_and_width(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ConfigError(f"shape is {format_value(shape)}; give a height and a width, such as [84,84].")


def _count_channels(leaf: Space) -> int:
    height, _, channels = (*leaf.shape, 1)[:3]
    if channels > max(height, 4):
        raise ConfigError("its channels seem to come first. Put this stage before frame_stack and transpose.")
    return channels


class Grayscale(Leafwise, family="observation", name="grayscale"):
    """Turn RGB images to gray.

    `0.299 R + 0.587 G + 0.114 B` over the last axis; for uint8, in OpenCV's 15-bit fixed point.
    """

    keep_dim: bool = param("keep a channel axis of size 1", default=False)

    needs = "a uint8 or float image of shape (height, width, 3)"

    def accepts(self, leaf: Space) -> bool:
        return _is_image(leaf) and len(leaf.shape) >= 3 and leaf.shape[-1] == 3

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        space, low, high = _blended(leaf, leaf.shape[:-1] + (1,) * self.keep_dim)
        if leaf.dtype == np.uint8:
            return space, partial(_gray_of_bytes, space.shape)
        return space, partial(_gray_of_floats, space.shape, low, high, leaf.dtype.name)


def _gray_of_bytes(shape: tuple[int, ...], library: Library, batch: Array) -> Array:
    rgb = library.cast(batch, "int32")
    gray = (rgb[..., 0] * _RED + rgb[..., 1] * _GREEN + rgb[..., 2] * _BLUE + 2**14) >> 15
    return library.xp.reshape(library.cast(gray, "uint8"), (-1, *shape))


def _gray_of_floats(
    shape: tuple[int, ...], low: float, high: float, dtype: str, library: Library, batch: Array
) -> Array:
    rgb = library.cast(batch, "float64")
    gray = library.xp.clip(0.299 * rgb[..., 0] + 0.587 * rgb[..., 1] + 0.114 * rgb[..., 2], low, high)
    return library.xp.reshape(library.cast(gray, dtype), (-1, *shape))


class Resize(Leafwise, family="observation", name="resize"):
    """Resize images by area, as OpenCV's `INTER_AREA` does.

    Each new pixel is the mean of the old ones it covers, weighted by overlap.
    """

    shape: tuple[int, ...] = param("the new height and width", least=1)

    needs = "a uint8 or float image of shape (height, width) or (height, width, channels)"

    def __post_init__(self) -> None:
        _check_height_and_width(self.shape)

    def accepts(self, leaf: Space) -> bool:
        return _is_image(leaf) and len(leaf.shape) in (2, 3)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        size = math.prod(self.shape) * _count_channels(leaf)
        limits.check_observation_size(size, f"Choose a shape below {format_value(self.shape)}.")
        resampler = _Resampler(leaf, self.shape)
        return resampler.space, resampler.apply


class _Resampler:
    """Blends the lines of an image, and then the columns of the result."""

    def __init__(self, leaf: Space, shape: tuple[int, ...]) -> None:
        height, width, channels = (*leaf.shape, 1)[:3]
        self.space, self._low, self._high = _blended(leaf, shape + leaf.shape[2:])
        self._lines, self._shape = (-1, height, width * channels), self.space.shape
        self._dtype, self._precision = leaf.dtype.name, np.result_type(leaf.dtype, np.float32).name
        self._rounding = 0.5 if leaf.dtype == np.uint8 else 0.0
        shrinks = shape[0] <= height and shape[1] <= width
        self._rows, row_weights = _taps(height, shape[0], shrinks)
        columns, column_weights = _taps(width, shape[1], shrinks)
        # Within a line, the channels of a pixel are neighbouring columns.
        self._columns = (columns[:, :, None] * channels + np.arange(channels)).reshape(len(columns), -1)
        self._row_weights = row_weights.astype(self._precision)
        self._column_weights = column_weights.repeat(channels, axis=1).astype(self._precision)

    def apply(self, library: Library, batch: Array) -> Array:
        xp = library.xp
        images = xp.reshape(batch, self._lines)
        lines = self._blend(library, images, self._rows, self._row_weights[:, :, None], axis=1)
        blended = self._blend(library, lines, self._columns, self._column_weights, axis=2)
        held = xp.clip(blended + self._rounding, self._low, self._high)
        return xp.reshape(library.cast(held, self._dtype), (-1, *self._shape))

    def _blend(self, library: Library, images: Array, places: np.ndarray, weights: np.ndarray, axis: int) -> Array:
        total = 0.0
        for tap in range(places.shape[0]):
            source = library.xp.take(images, library.constant(places[tap]), axis=axis)
            total = total + library.cast(source, self._precision) * library.constant(weights[tap])
        return total


def _taps(old: int, new: int, shrinks: bool) -> tuple[np.ndarray, np.ndarray]:
    """The old positions that each new one draws on, and their weights. Both are (taps, new)."""
    position, scale = np.arange(new), old / new
    first = position * old // new
    if shrinks:
        source = first + np.arange((-(-(position + 1) * old // new) - first).max())[:, None]
        overlap = np.minimum(source + 1, (position + 1) * scale) - np.maximum(source, position * scale)
        weights = overlap.clip(0) / scale
    else:  # if either axis grows, OpenCV blends two neighbours along both
        inverse = new / old
        first = np.floor(position * (1 / inverse)).astype(int)
        share = (position + 1 - (first + 1) * inverse).clip(0) % 1
        source, weights = np.stack([first, first + 1]), np.stack([1 - share, share])
    return source.clip(0, old - 1), weights


class Crop(Leafwise, family="observation", name="crop"):
    """Cut a rectangle out of each image."""

    shape: tuple[int, ...] = param("its height and width", least=1)
    corner: Literal["center"] | tuple[int, ...] = param("its `[top, left]`, or `center`", default="center", least=0)

    needs = "an image of shape (height, width) or (height, width, channels)"

    def __post_init__(self) -> None:
        _check_height_and_width(self.shape)
        if self.corner != "center" and len(self.corner) != 2:
            raise ConfigError(f"corner is {format_value(self.corner)}; give a top and a left, such as [34,0].")

    def accepts(self, leaf: Space) -> bool:
        return isinstance(leaf, spaces.Box) and len(leaf.shape) in (2, 3)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        _count_channels(leaf)
        spare = np.subtract(leaf.shape[:2], self.shape)
        corner = spare // 2 if self.corner == "center" else np.array(self.corner)
        if (corner > spare).any() or (spare < 0).any():
            raise ConfigError(
                f"a rectangle of {format_value(self.shape)} at {format_value(self.corner)} does not fit in "
                f"{format_value(leaf.shape[:2])}. Make shape smaller, or move corner."
            )
        part = tuple(slice(start, start + size) for start, size in zip(corner.tolist(), self.shape, strict=True))
        return rearranged(leaf, lambda bound: bound[part]), partial(_crop, (slice(None), *part, ...))


def _crop(part: tuple[object, ...], library: Library, batch: Array) -> Array:
    return batch[part]


class Transpose(Leafwise, family="observation", name="transpose"):
    """Reorder the axes; `[2,0,1]` puts an image's channels first."""

    axes: tuple[int, ...] = param("the old axes in their new order")

    def __post_init__(self) -> None:
        count = len(self.axes)
        self.needs = f"a Box with {count} axes"
        if not count or sorted(axis + count * (axis < 0) for axis in self.axes) != list(range(count)):
            raise ConfigError(f"axes is {format_value(self.axes)}; name each axis once, such as [2,0,1].")

    def accepts(self, leaf: Space) -> bool:
        return isinstance(leaf, spaces.Box) and len(leaf.shape) == len(self.axes)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        order = (0, *(axis % len(self.axes) + 1 for axis in self.axes))
        return rearranged(leaf, lambda bound: bound.transpose(self.axes)), partial(_transpose, order)


def _transpose(order: tuple[int, ...], library: Library, batch: Array) -> Array:
    return library.xp.permute_dims(batch, order)
