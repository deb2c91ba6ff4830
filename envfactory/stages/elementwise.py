"""Observation stages that change each number on its own."""

from functools import partial
from typing import Literal

import numpy as np

from envfactory.arrays import HOST, Array, Arrays, Library, Tree
from envfactory.errors import ConfigError
from envfactory.spaces.affine import Affine, clipper
from envfactory.spaces.structure import Space, box, is_float_box
from envfactory.stages.base import BuiltIn, Context
from envfactory.stages.images import Channels, channel_axis
from envfactory.stages.params import param
from envfactory.stages.rows import Rows
from envfactory.stages.selection import LeafMap, Leafwise, Selection

Numbers = float | tuple[float, ...]


def check_interval(low: float, high: float) -> None:
    if low > high:
        raise ConfigError(f"low is {low:g}, above high, {high:g}. Swap them.")


def along_last_axis(name: str, numbers: Numbers, leaf: Space) -> np.ndarray:
    """One number for all, or one for each place on the leaf's last axis, in the leaf's shape."""
    if isinstance(numbers, tuple) and len(numbers) != (size := (1, *leaf.shape)[-1]):
        raise ConfigError(f"{name} has {len(numbers)} numbers, but the last axis has {size}. Give {size}, or just one.")
    return np.broadcast_to(numbers, (1, *leaf.shape))[0]


def _float_dtype(leaf: Space) -> str:
    return leaf.dtype.name if is_float_box(leaf) else "float32"


class Scale(Leafwise, family="observation", name="scale"):
    """Emit `factor * x + offset`. Whole numbers become float32.

    A list runs along the last axis, or along an image's channels if it has their length and they come first.
    """

    factor: Numbers = param("multiplies each value", default=1.0)
    offset: Numbers = param("is added after that", default=0.0)
    channels: Channels = param("where an image's channels are; null tells it from the shape", default=None)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        factor, offset = self._spread("factor", self.factor, leaf), self._spread("offset", self.offset, leaf)
        convert = Affine(_float_dtype(leaf), scale=factor, offset=offset)
        return convert.image(leaf), convert.apply

    def _spread(self, name: str, numbers: Numbers, leaf: Space) -> np.ndarray:
        if isinstance(numbers, tuple) and len(leaf.shape) >= 3:
            fits_last_axis = len(numbers) == leaf.shape[-1] and not self.channels
            if not fits_last_axis and channel_axis(leaf.shape, self.channels) == -3:
                if len(numbers) != (size := leaf.shape[-3]):
                    raise ConfigError(
                        f"{name} has {len(numbers)} numbers for {size} channels. Give {size}, or just one."
                    )
                return np.reshape(numbers, (-1, 1, 1))
        return along_last_axis(name, numbers, leaf)


class Symlog(Leafwise, family="observation", name="symlog"):
    """Emit `sign(x) * log(1 + |x|)`, which shrinks large values and leaves small ones nearly alone."""

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        convert = partial(_symlog, _float_dtype(leaf))
        low, high = convert(HOST, np.stack([leaf.low, leaf.high]))
        return box(low, high, _float_dtype(leaf)), convert


def _symlog(dtype: str, library: Library, batch: Array) -> Array:
    xp, x = library.xp, library.cast(batch, "float64")
    return library.cast(xp.sign(x) * xp.log(1 + xp.abs(x)), dtype)


class Noise(BuiltIn, family="observation", name="noise"):
    """Add random noise to each float, as a sensor would. Unless `when` says otherwise, it runs only in training."""

    std: Numbers = param("the deviation of normal noise; a list runs along the last axis", default=0.0, least=0)
    uniform: Numbers = param("also add noise that is even in `[-uniform, uniform]`", default=0.0, least=0)

    default_when = "training"
    selects_keys = draws_random = True

    def setup(self, space: Space, context: Context) -> Space:
        self.selection = Selection(space, context.keys, is_float_box, "a Box of floats")
        stds = self.selection.each(partial(along_last_axis, "std", self.std))
        widths = self.selection.each(partial(along_last_axis, "uniform", self.uniform))
        self._sizes = [
            [np.array(size, np.float32) if size.any() else None for size in pair]
            for pair in zip(stds, widths, strict=True)
        ]
        reaches = [np.where(std > 0, np.inf, width.astype(np.float32)) for std, width in zip(stds, widths, strict=True)]
        pairs = zip(self.selection.leaves, reaches, strict=True)
        return self.selection.space(box(leaf.low - reach, leaf.high + reach, leaf.dtype) for leaf, reach in pairs)

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        library, noisy = rows.library, []
        for leaf, x, (std, width) in zip(self.selection.leaves, self.selection.pick(values), self._sizes, strict=True):
            if std is not None:
                x = x + library.cast(rows.normal(leaf.shape) * rows.constant(std), leaf.dtype.name)
            if width is not None:
                x = x + library.cast((2 * rows.uniform(leaf.shape) - 1) * rows.constant(width), leaf.dtype.name)
            noisy.append(x)
        return self.selection.replace(values, noisy), state


class Rescale(Leafwise, family="observation", name="rescale"):
    """Map the declared bounds onto `[low, high]`, as float32.

    `low + (x - old_low) * (high - low) / (old_high - old_low)`, clipped. An entry of zero width gives `low`, and one
    that lacks a bound keeps its value.
    """

    low: float = param("where the lower bound goes", default=0.0)
    high: float = param("where the upper bound goes", default=1.0)

    def __post_init__(self) -> None:
        check_interval(self.low, self.high)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        with np.errstate(over="ignore"):
            width = leaf.high.astype(np.float64) - leaf.low.astype(np.float64)
        # Envs often write the largest float32 where they mean no bound.
        bounded = width < np.finfo(np.float32).max
        if bounded.size and not bounded.any():
            raise ConfigError("needs finite bounds. Put a clip stage before it, or use mean_std.")
        pick = partial(np.where, bounded)
        scale = pick(np.divide(self.high - self.low, width, out=np.zeros_like(width), where=width > 0), 1)
        held = pick(self.low, -np.inf), pick(self.high, np.inf)
        convert = Affine(np.float32, *held, shift=pick(leaf.low, 0), scale=scale, offset=pick(self.low, 0))
        ends = pick(np.float64(self.low), leaf.low), pick(np.float64(self.high), leaf.high)
        return box(*ends, np.float32), convert.apply


class Cast(Leafwise, family="observation", name="cast"):
    """Change the dtype. Toward an integer type, values are cut toward zero and held within its range."""

    dtype: Literal[
        "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"
    ] = param("the new dtype")

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        convert = clipper(leaf.dtype, self.dtype, refuses_nan=np.dtype(self.dtype).kind != "f")
        return convert.image(leaf), convert.apply


class Clip(Leafwise, family="observation", name="clip"):
    """Hold every number within `[low, high]`, keeping its dtype."""

    low: float = param("the least value", default=-np.inf, infinite=True)
    high: float = param("the greatest value", default=np.inf, infinite=True)

    def __post_init__(self) -> None:
        if (self.low, self.high) == (-np.inf, np.inf):
            raise ConfigError("has no bound. Set low, high or both.")
        check_interval(self.low, self.high)
        self.interval = self.low, self.high

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        low, high = self.interval
        if leaf.dtype.kind != "f":
            low, high = np.ceil(low), np.floor(high)
        if low > high:
            raise ConfigError(f"no whole number lies between {self.low:g} and {self.high:g}. Put a cast before it.")
        convert = clipper(leaf.dtype, leaf.dtype, low, high)
        return convert.image(leaf), convert.apply
