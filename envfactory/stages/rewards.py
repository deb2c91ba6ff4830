"""Reward stages with no state."""

from functools import partial
from typing import Literal

import numpy as np

from envfactory.arrays import Array, Arrays
from envfactory.errors import ConfigError, suggest
from envfactory.spaces.affine import Affine
from envfactory.spaces.structure import Space, box
from envfactory.stages.base import BuiltIn, Context
from envfactory.stages.elementwise import Symlog, check_interval
from envfactory.stages.features import count_agents
from envfactory.stages.params import param
from envfactory.stages.rows import Rows
from envfactory.stages.selection import LeafMap, Leafwise


class Sign(BuiltIn, family="reward", name="sign"):
    """Emit -1, 0 or 1, by the reward's sign."""

    def setup(self, space: Space, context: Context) -> Space:
        return box(-1, 1, np.float64, ())

    def forward(self, values: Array, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Array, Arrays]:
        return rows.xp.sign(values), state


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
        convert = Affine(np.float64, *self.interval)
        return convert.image(leaf), convert.apply


class Scale(Leafwise, family="reward", name="scale"):
    """Emit `factor * r + offset`."""

    factor: float = param("multiplies the reward", default=1.0)
    offset: float = param("is added after that", default=0.0)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        convert = Affine(np.float64, scale=self.factor, offset=self.offset)
        return convert.image(leaf), convert.apply


class SymlogReward(Symlog, family="reward", name="symlog"):
    """Emit `sign(r) * log(1 + |r|)`."""


class AddInfo(BuiltIn, family="reward", name="add_info"):
    """Add `weight * info[key]` for each of the `weights`. The episode's reported return stays the raw one."""

    weights: dict[str, float] = param("a weight for each key of the env's `info`")
    default: float | None = param("stands in where `info` lacks a key; null makes that an error", default=None)

    def __post_init__(self) -> None:
        if not self.weights:
            raise ConfigError("weights is empty. Give a weight for a key of info, as in {cost: -0.1}.")
        self.info_keys = tuple(self.weights)

    def setup(self, space: Space, context: Context) -> Space:
        return box(-np.inf, np.inf, np.float64, ())

    def forward(self, values: Array, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Array, Arrays]:
        for key, weight in self.weights.items():
            term = rows.info[key]
            lacking = rows.xp.isnan(term)
            if self.default is not None:
                term = rows.where(lacking, rows.xp.full_like(term, self.default), term)
            elif rows.library.checks:
                rows.library.refuse(lacking, partial(self._lacking, key, rows.info))
            values = values + weight * term
        return values, state

    def _lacking(self, key: str, info: Arrays, row: int) -> str:
        known = suggest(key, (other for other in info if other not in self.weights))
        fix = "If the env gives it only at times, set the stage's default."
        return f"has no number under {key} in its info. {known} {fix}"


class Team(BuiltIn, family="reward", name="team"):
    """Give each agent the mean or the sum of the rewards of its team.

    The team is the agents that this stage covers and that are present in the same env.
    """

    reduce: Literal["mean", "sum"] = param("how the rewards are pooled", default="mean")
    absent: bool = param("go on paying agents that have left, for as long as others of the team play", default=False)

    spans_agents = True

    def setup(self, space: Space, context: Context) -> Space:
        count_agents(context)
        return box(-np.inf, np.inf, np.float64, ())

    def forward(self, values: Array, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Array, Arrays]:
        xp, by_env = rows.xp, (-1, rows.num_envs)
        values, counted = (rows.library.zero_unless(rows.present, one) for one in (values, xp.ones_like(values)))
        values = xp.reshape(values, by_env)
        pooled = xp.sum(values, axis=0)
        if self.reduce == "mean":
            pooled = pooled / xp.clip(xp.sum(xp.reshape(counted, by_env), axis=0), 1.0, None)
        return xp.reshape(xp.zeros_like(values) + pooled, (-1,)), state
