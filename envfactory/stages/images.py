"""Image stages, with OpenCV's arithmetic."""

import math
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory import limits
from envfactory.errors import ConfigError
from envfactory.jit import kernel
from envfactory.spaces.structure import Space, box, rearranged
from envfactory.stages.params import format_value, param
from envfactory.stages.selection import LeafMap, Leafwise

_IMAGE_DTYPES = (np.uint8, np.float32, np.float64)


def _is_image(leaf: Space) -> bool:
    return isinstance(leaf, spaces.Box) and leaf.dtype in _IMAGE_DTYPES


def _blended(leaf: spaces.Box, shape: tuple[int, ...]) -> tuple[spaces.Box, float, float]:
    """The space of weighted means of this leaf's elements, and its bounds."""
    low, high = float(leaf.low.min()), float(leaf.high.max())
    return box(low, high, leaf.dtype, shape), low, high


class Grayscale(Leafwise, family="observation", name="grayscale"):
    """Turn RGB images to gray.

    `0.299 R + 0.587 G + 0.114 B` over the last axis; for uint8, in OpenCV's 15-bit fixed point.
    """

    keep_dim: bool = param("keep a channel axis of size 1", default=False)

    needs = "a uint8 or float image of shape (height, width, 3)"

    def accepts(self, leaf: Space) -> bool:
        return _is_image(leaf) and len(leaf.shape) >= 3 and leaf.shape[-1] == 3

    def plan(self, leaf: Any) -> tuple[Space, LeafMap]:
        space, low, high = _blended(leaf, leaf.shape[:-1] + (1,) * self.keep_dim)
        return space, partial(_gray, space.shape, low, high)


def _gray(shape: tuple[int, ...], low: float, high: float, batch: np.ndarray) -> np.ndarray:
    out = np.empty((len(batch), *shape), batch.dtype)
    if batch.itemsize == 1:
        _gray_bytes(batch.ravel(), out.ravel())
    else:
        _gray_floats(batch.ravel(), low, high, out.ravel())
    return out


class Resize(Leafwise, family="observation", name="resize"):
    """Resize images by area, as OpenCV's `INTER_AREA` does.

    Each new pixel is the mean of the old ones it covers, weighted by overlap.
    """

    shape: tuple[int, ...] = param("the new height and width", least=1)

    needs = "a uint8 or float image of shape (height, width) or (height, width, channels)"

    def __post_init__(self) -> None:
        if len(self.shape) != 2:
            raise ConfigError(f"shape is {format_value(self.shape)}; give a height and a width, such as [84,84].")

    def accepts(self, leaf: Space) -> bool:
        return _is_image(leaf) and len(leaf.shape) in (2, 3)

    def plan(self, leaf: Any) -> tuple[Space, LeafMap]:
        height, width, channels = (*leaf.shape, 1)[:3]
        if channels > max(height, 4):
            raise ConfigError("its channels seem to come first. Put resize before frame_stack and transpose.")
        limits.check_observation_size(
            math.prod(self.shape) * channels, f"Choose a shape below {format_value(self.shape)}."
        )
        space, low, high = _blended(leaf, self.shape + leaf.shape[2:])
        shrinks = self.shape[0] <= height and self.shape[1] <= width
        precision = np.result_type(leaf.dtype, np.float32)
        rows, row_weights = _taps(height, self.shape[0], shrinks)
        columns, column_weights = _taps(width, self.shape[1], shrinks)
        # Within a line, the channels of a pixel are neighbouring columns.
        columns = (columns[:, :, None] * channels + np.arange(channels)).reshape(len(columns), -1)
        column_weights = column_weights.repeat(channels, axis=1)
        tables = rows, row_weights.astype(precision), columns.astype(np.uint32), column_weights.astype(precision)
        rounding = precision.type(0.5 if leaf.dtype == np.uint8 else 0)
        return space, partial(_resize, space.shape, (*tables, precision.type(low), precision.type(high), rounding))


def _resize(shape: tuple[int, ...], settings: tuple[Any, ...], batch: np.ndarray) -> np.ndarray:
    out = np.empty((len(batch), *shape), batch.dtype)
    images, resized = batch.reshape(*batch.shape[:2], -1), out.reshape(*out.shape[:2], -1)
    line, narrow = (np.empty(one.shape[2], settings[1].dtype) for one in (images, resized))
    _resample(images, *settings, line, narrow, resized)
    return out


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

    def plan(self, leaf: Any) -> tuple[Space, LeafMap]:
        order = (0, *(axis % len(self.axes) + 1 for axis in self.axes))
        return rearranged(leaf, lambda bound: bound.transpose(self.axes)), partial(_transpose, order)


def _transpose(order: tuple[int, ...], batch: np.ndarray) -> np.ndarray:
    return batch.transpose(order).copy()


@kernel
def _gray_bytes(rgb: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        red, green, blue = np.int32(rgb[3 * i]), np.int32(rgb[3 * i + 1]), np.int32(rgb[3 * i + 2])
        out[i] = np.int32(red * 9798 + green * 19235 + blue * 3735 + 16384) >> 15


@kernel
def _gray_floats(rgb: np.ndarray, low: float, high: float, out: np.ndarray) -> None:
    for i in range(len(out)):
        gray = 0.299 * rgb[3 * i] + 0.587 * rgb[3 * i + 1] + 0.114 * rgb[3 * i + 2]
        out[i] = low if gray < low else high if gray > high else gray


@kernel
def _resample(
    images: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    low: float,
    high: float,
    rounding: float,
    line: np.ndarray,
    narrow: np.ndarray,
    out: np.ndarray,
) -> None:
    for image in range(out.shape[0]):
        for y in range(out.shape[1]):
            line[:] = 0
            for tap in range(len(rows)):
                source, weight = images[image, rows[tap, y]], row_weights[tap, y]
                for x in range(len(line)):
                    line[x] += weight * source[x]
            narrow[:] = 0
            for tap in range(len(columns)):
                places, weights = columns[tap], column_weights[tap]
                for x in range(len(narrow)):
                    narrow[x] += weights[x] * line[places[x]]
            target = out[image, y]
            for x in range(len(narrow)):
                value = narrow[x] + rounding
                target[x] = low if value < low else high if value > high else value
