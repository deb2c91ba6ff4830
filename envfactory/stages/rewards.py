"""Reward stages with no state."""

import numpy as np

from envfactory.arrays import Array, Library
from envfactory.errors import ConfigError
from envfactory.spaces.affine import Affine
from envfactory.spaces.structure import Space, box
from envfactory.stages.base import Context
from envfactory.stages.elementwise import check_interval
from envfactory.stages.params import param
from envfactory.stages.selection import LeafMap, Leafwise, Stateless


class Sign(Stateless, family="reward", name="sign"):
    """Emit -1, 0 or 1, by the reward's sign."""

    fresh = True

    def setup(self, space: Space, context: Context) -> Space:
        return box(-1, 1, np.float64, ())

    def convert(self, library: Library, values: Array) -> Array:
        return library.xp.sign(values)


class ClipReward(Leafwise, family="reward", name="clip"):
    """Hold rewards within `[-limit, limit]`, or within `[low, high]`."""

    limit: float | None = param("the largest magnitude", default=None, least=0, infinite=True)
    low: float | None = param("the least reward", default=None, infinite=True)
    high: float | None = param("the greatest reward", default=None, infinite=True)

    def __post_init__(self) -> None:
        if (self.limit is None) == (self.low is None and self.high is None):
            raise ConfigError("set either limit, or low and high. To unset one, give it null.")
        check_interval(*self.interval)

    @property
    def interval(self) -> tuple[float, float]:
        if self.limit is not None:
            return -self.limit, self.limit
        return -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        convert = Affine(np.float64, np.float64, *self.interval)
        return convert.image(leaf), convert.apply


class Scale(Leafwise, family="reward", name="scale"):
    """Emit `factor * r + offset`."""

    factor: float = param("multiplies the reward", default=1.0)
    offset: float = param("is added after that", default=0.0)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        convert = Affine(np.float64, np.float64, scale=self.factor, offset=self.offset)
        return convert.image(leaf), convert.apply
