"""Image stages, with OpenCV's arithmetic."""

import math
from functools import partial
from typing import Literal

import numpy as np
from gymnasium import spaces

from envfactory import limits
from envfactory.arrays import Array, Arrays, Library, Tree
from envfactory.errors import ConfigError
from envfactory.spaces.structure import Space, box, rearranged
from envfactory.stages.base import BuiltIn, Context
from envfactory.stages.params import format_value, param
from envfactory.stages.rows import Rows
from envfactory.stages.selection import LeafMap, Leafwise, Selection

Channels = Literal["first", "last"] | None
Shape = tuple[int, ...]

_IMAGE_DTYPES = (np.uint8, np.float32, np.float64)
_RED, _GREEN, _BLUE = 9798, 19235, 3735  # out of 2**15


def _is_image(leaf: Space) -> bool:
    return isinstance(leaf, spaces.Box) and leaf.dtype in _IMAGE_DTYPES


def _may_be_rgb(leaf: Space) -> bool:
    return _is_image(leaf) and len(leaf.shape) >= 3 and 3 in (leaf.shape[-3], leaf.shape[-1])


def _blended(leaf: spaces.Box, shape: tuple[int, ...]) -> tuple[spaces.Box, float, float]:
    """The space of weighted means of this leaf's elements, and its bounds."""
    low, high = float(leaf.low.min()), float(leaf.high.max())
    return box(low, high, leaf.dtype, shape), low, high


def _check_height_and_width(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ConfigError(f"shape is {format_value(shape)}; give a height and a width, such as [84,84].")


def channel_axis(shape: tuple[int, ...], channels: Channels) -> int:
    """-3 or -1, for a shape of three axes or more. Any axes before the last three are those of a stack."""
    first, middle, last = shape[-3:]
    if channels:
        return -3 if channels == "first" else -1
    if last <= 4 or _are_channels(last, first, middle):
        return -1
    if _are_channels(first, middle, last):
        return -3
    raise ConfigError(f"in {format_value(shape)}, the channels could come first or last. Set channels to one of them.")


def _are_channels(size: int, height: int, width: int) -> bool:
    """Being the shortest axis is not enough, since a small grid may have many channels."""
    return size < min(height, width) and (size <= 3 or height == width or 3 * size <= min(height, width))


class _OnImages(BuiltIn):
    channels: Channels = param("where the channels are; null tells it from the shape, if that is plain", default=None)

    def parted(self, leaf: Space) -> tuple[Shape, Shape, Shape]:
        """The axes before the height, the height and the width, and the axes after."""
        shape = leaf.shape
        try:
            height = len(shape) - (3 if len(shape) > 2 and channel_axis(shape, self.channels) == -1 else 2)
        except ConfigError as error:
            if not isinstance(self, Resize | Crop) or shape[-1] > shape[0]:
                raise
            self.objection, height = str(error), 0  # a file of release 0.1.0 means channels that come last
        return shape[:height], shape[height : height + 2], shape[height + 2 :]


class Grayscale(_OnImages, Leafwise, family="observation", name="grayscale"):
    """Turn RGB images to gray.

    `0.299 R + 0.587 G + 0.114 B` over the channels; for uint8, in OpenCV's 15-bit fixed point.
    """

    keep_dim: bool = param("keep a channel axis of size 1", default=False)

    needs = "a uint8 or float image of shape (height, width, 3) or (3, height, width)"

    def setup(self, space: Space, context: Context) -> Space:
        found = Selection(space, context.keys, _may_be_rgb, self.needs).leaves
        if not self.channels and len({leaf.shape[-1] == 3 for leaf in found}) > 1:
            self.channels = "last"  # as a file of release 0.1.0 means it
            self.objection = (
                "some entries have 3 channels first, and some last. Choose among them with keys or channels."
            )
        return super().setup(space, context)

    def accepts(self, leaf: Space) -> bool:
        return _may_be_rgb(leaf) and leaf.shape[channel_axis(leaf.shape, self.channels)] == 3

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        axis, shape = channel_axis(leaf.shape, self.channels), list(leaf.shape)
        shape[axis] = 1
        if not self.keep_dim:
            del shape[axis]
        space, low, high = _blended(leaf, tuple(shape))
        return space, partial(_gray, axis, space.shape, low, high, leaf.dtype.name)


def _gray(
    axis: int, shape: tuple[int, ...], low: float, high: float, dtype: str, library: Library, batch: Array
) -> Array:
    rgb = library.cast(batch, "int32" if dtype == "uint8" else "float64")
    red, green, blue = [rgb[..., place] if axis == -1 else rgb[..., place, :, :] for place in range(3)]
    if dtype == "uint8":
        gray = (red * _RED + green * _GREEN + blue * _BLUE + 2**14) >> 15
    else:
        gray = library.xp.clip(0.299 * red + 0.587 * green + 0.114 * blue, low, high)
    return library.xp.reshape(library.cast(gray, dtype), (-1, *shape))


class Resize(_OnImages, Leafwise, family="observation", name="resize"):
    """Resize images by area, as OpenCV's `INTER_AREA` does.

    Each new pixel is the mean of the old ones it covers, weighted by overlap.
    """

    shape: tuple[int, ...] = param("the new height and width", least=1)

    needs = "a uint8 or float image of shape (height, width), with or without an axis of channels"

    def __post_init__(self) -> None:
        _check_height_and_width(self.shape)

    def accepts(self, leaf: Space) -> bool:
        return _is_image(leaf) and len(leaf.shape) in (2, 3)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        before, old, after = self.parted(leaf)
        size = math.prod(before + self.shape + after)
        limits.check_observation_size(size, f"Choose a shape below {format_value(self.shape)}.")
        resampler = _Resampler(leaf, old, self.shape, before, after)
        return resampler.space, resampler.apply


class _Resampler:
    """Blends the lines of an image, and then the columns of the result."""

    def __init__(self, leaf: Space, old: Shape, shape: Shape, before: Shape, after: Shape) -> None:
        (height, width), channels = old, math.prod(after)  # channels that come first are images of their own
        self.space, self._low, self._high = _blended(leaf, before + shape + after)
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


class Crop(_OnImages, Leafwise, family="observation", name="crop"):
    """Cut a rectangle out of each image."""

    shape: tuple[int, ...] = param("its height and width", least=1)
    corner: Literal["center"] | tuple[int, ...] = param("its `[top, left]`, or `center`", default="center", least=0)

    needs = "an image of shape (height, width), with or without an axis of channels"

    def __post_init__(self) -> None:
        _check_height_and_width(self.shape)
        if self.corner != "center" and len(self.corner) != 2:
            raise ConfigError(f"corner is {format_value(self.corner)}; give a top and a left, such as [34,0].")

    def accepts(self, leaf: Space) -> bool:
        return isinstance(leaf, spaces.Box) and len(leaf.shape) in (2, 3)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        before, old, _ = self.parted(leaf)
        spare = np.subtract(old, self.shape)
        corner = spare // 2 if self.corner == "center" else np.array(self.corner)
        if (corner > spare).any() or (spare < 0).any():
            raise ConfigError(
                f"a rectangle of {format_value(self.shape)} at {format_value(self.corner)} does not fit in "
                f"{format_value(old)}. Make shape smaller, or move corner."
            )
        part = tuple(slice(start, start + size) for start, size in zip(corner.tolist(), self.shape, strict=True))
        part = (slice(None),) * len(before) + part
        return rearranged(leaf, lambda bound: bound[part]), partial(_crop, (slice(None), *part, ...))


def _crop(part: tuple[object, ...], library: Library, batch: Array) -> Array:
    return batch[part]


class Shift(_OnImages, family="observation", name="shift"):
    """Pad images with their edge and crop them at a random offset. Unless `when` says otherwise, only in training.

    Each observation draws one offset, which holds for all its frames and images. In a nest, floats with two axes are
    taken for an image only if `keys` names them.
    """

    pad: int = param("the most pixels by which an image moves, along each axis", default=4, least=0, most=2**20)

    default_when = "training"
    selects_keys = draws_random = True

    def setup(self, space: Space, context: Context) -> Space:
        def accepts(leaf: Space) -> bool:  # a matrix of floats among other entries is more often a stack of vectors
            return _is_image(leaf) and len(leaf.shape) >= (
                2 if leaf is space or context.keys or leaf.dtype == np.uint8 else 3
            )

        self.selection = Selection(space, context.keys, accepts, "a uint8 or float image, or a stack of them")
        self._parts, moved = self.selection.each(self.parted), []
        for leaf, (before, _, _) in zip(self.selection.leaves, self._parts, strict=True):
            axes = len(before), len(before) + 1
            low, high = leaf.low.min(axes, keepdims=True), leaf.high.max(axes, keepdims=True)
            moved.append(box(low, high, leaf.dtype, leaf.shape))
        return self.selection.space(moved)

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        xp, shifted = rows.xp, []
        offsets = rows.library.cast(rows.uniform((2,)) * (2 * self.pad + 1), "int64") - self.pad
        for batch, (before, sizes, after) in zip(self.selection.pick(values), self._parts, strict=True):
            images = xp.reshape(batch, (-1, math.prod(before), *sizes, math.prod(after)))
            for axis, size in enumerate(sizes):
                sources = xp.clip(offsets[:, axis, None] + rows.constant(np.arange(size)), 0, size - 1)
                sources = xp.reshape(sources, (-1, 1, 1, size, 1) if axis else (-1, 1, size, 1, 1))
                if images.shape[0] is None:  # a graph, whose gather does not broadcast
                    sources = xp.broadcast_arrays(sources, images)[0]
                images = xp.take_along_axis(images, sources, axis=2 + axis)
            shifted.append(xp.reshape(images, (-1, *before, *sizes, *after)))
        return self.selection.replace(values, shifted), state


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
