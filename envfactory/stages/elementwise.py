"""Observation stages that change each number on its own."""

from typing import Literal

import numpy as np

from envfactory.errors import ConfigError
from envfactory.spaces.affine import Affine, clipper
from envfactory.spaces.structure import Space, box
from envfactory.stages.params import param
from envfactory.stages.selection import LeafMap, Leafwise


def check_interval(low: float, high: float) -> None:
    if low > high:
        raise ConfigError(f"low is {low:g}, above high, {high:g}. Swap them.")


class Rescale(Leafwise, family="observation", name="rescale"):
    """Map the declared bounds onto `[low, high]`, as float32.

    `low + (x - old_low) * (high - low) / (old_high - old_low)`, clipped. A dimension of zero width gives `low`.
    """

    low: float = param("where the lower bound goes", default=0.0)
    high: float = param("where the upper bound goes", default=1.0)

    def __post_init__(self) -> None:
        check_interval(self.low, self.high)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        with np.errstate(over="ignore"):
            width = leaf.high.astype(np.float64) - leaf.low.astype(np.float64)
        # Envs often write the largest float32 where they mean no bound.
        if not (width < np.finfo(np.float32).max).all():
            raise ConfigError("needs finite bounds. Put a clip stage before it, or use mean_std.")
        scale = np.divide(self.high - self.low, width, out=np.zeros_like(width), where=width > 0)
        convert = Affine(leaf.dtype, np.float32, self.low, self.high, shift=leaf.low, scale=scale, offset=self.low)
        return box(self.low, self.high, np.float32, leaf.shape), convert.apply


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
