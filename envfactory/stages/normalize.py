"""Stages that keep a running mean and variance."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from gymnasium import spaces

from envfactory.arrays import Array, Arrays, Library, Mask, Tree
from envfactory.errors import ConfigError
from envfactory.spaces.structure import ACTION_MASK, Space, box
from envfactory.stages.base import BuiltIn, Context
from envfactory.stages.columns import Moments, OnColumns, as_matrix, merged_moments, possible_moments
from envfactory.stages.params import param
from envfactory.stages.rows import Rows
from envfactory.stages.selection import Selection

REST = ".rest"  # in float32, each statistic has one of these beside it, for what its last bit could not hold
_LARGEST = 1e150


def increased(statistics: Arrays, name: str, more: Array, less: Array = None) -> Arrays:
    """One statistic with `less` taken off and then `more` added. Kahan's rest lets even a tiny term count."""
    total, rest = statistics[name], statistics.get(name + REST)
    if rest is None:
        return {name: (total if less is None else total - less) + more}
    for term in (more,) if less is None else (-less, more):
        before, total = total, total + (term + rest)
        rest = (term + rest) - (total - before)
    return {name: total, name + REST: rest}


def is_finite(library: Library, values: Array) -> Array:
    """A number whose square would overflow counts as infinite."""
    xp = library.xp
    if values.dtype == xp.float32 and library.real != xp.float32:
        return xp.abs(values) < math.inf
    return xp.abs(library.cast(values, "float64")) < (1e18 if library.real == xp.float32 else _LARGEST)


def finite_rows(batches: Sequence[Array], rows: Rows, fix: str | None) -> Mask:
    """Which rows hold only finite numbers. With a `fix` to offer, a library that checks refuses any other."""
    x = as_matrix(rows.library, batches)
    finite = is_finite(rows.library, x)
    if not (fix and rows.library.checks):
        return rows.xp.all(finite, axis=1)
    unchanged = f"The statistics are unchanged. {fix}"
    rows.library.refuse(~finite, lambda row, column: f"holds {x[row, column]} in column {column}. {unchanged}")
    return np.ones(x.shape[0], bool)


class Statistical(BuiltIn):
    clip: float | None = param(
        "the largest magnitude to emit; null does not clip", default=10.0, least=0, infinite=True
    )
    epsilon: float = param("added to the variance", default=1e-8, least=0)
    shared: bool = param("pool the agents of a group; false gives each agent its own statistics", default=True)

    def open_moments(self, context: Context, shape: tuple[int, ...], prior_count: float) -> None:
        if self.clip == 0:
            raise ConfigError(
                f"clip is 0, which would make every output 0. For no clipping, set {context.path}.clip=null."
            )
        self._path, self._clip = context.path, math.inf if self.clip is None else self.clip
        self._prior = {"count": np.array(prior_count), "mean": np.zeros(shape), "var": np.ones(shape)}

    def initial_statistics(self) -> Moments:
        return self._prior

    def add(self, x: Array, present: Array, moments: Arrays, library: Library) -> Arrays:
        """Squares are taken about the new mean, which keeps them small however far the data lies from 0."""
        xp, mean, zero = library.xp, moments["mean"], library.constant(_ZERO)
        gaps, samples = xp.where(present, x - mean, zero), library.count(present)
        counted = increased(moments, "count", samples)
        divisor = xp.maximum(counted["count"], library.constant(_TINY))
        move = xp.sum(gaps, axis=0) / divisor
        gaps = xp.where(present, gaps - move, zero)
        spread = (move * move * moments["count"] + xp.sum(gaps * gaps, axis=0)) / divisor
        diluted = moments["var"] * (samples / divisor)
        return counted | increased(moments, "mean", move) | increased(moments, "var", spread, diluted)

    def deviation(self, moments: Arrays, library: Library) -> Array:
        deviation = self.widened(library.xp.sqrt(moments["var"] + self.epsilon), moments, library)
        if self.epsilon < _TINY_FLOAT:
            deviation = library.xp.where(deviation > 0, deviation, library.xp.ones_like(deviation))
        return deviation

    def widened(self, deviation: Array, moments: Arrays, library: Library) -> Array:
        return deviation

    def held(self, y: Array, library: Library) -> Array:
        if self._clip == math.inf:
            return y
        return library.xp.clip(y, -self._clip, self._clip)

    def merge(self, one: Moments, other: Moments) -> Moments:
        return merged_moments(one, other)

    def subtract(self, whole: Moments, part: Moments) -> Moments:
        rest = self.merge(whole, part | {"count": -part["count"]})
        return {"mean": rest["mean"], "var": np.maximum(rest["var"], 0)}

    def are_possible(self, statistics: Moments) -> bool:
        return possible_moments(statistics)


_TINY_FLOAT = 1e-30  # above 0 even in float32
_ZERO, _ONE, _TINY = np.array(0.0), np.array(1.0), np.array(_TINY_FLOAT)


class MeanStd(Statistical, OnColumns, family="observation", name="mean_std"):
    """Standardise with a running mean and variance.

    Update the float64 population moments, then emit `(x - mean) / (sqrt(var + epsilon) + std_offset)` as float32.
    Only Box leaves are touched, and never an `action_mask`.
    """

    center: bool = param("subtract the mean", default=True)
    scale: bool = param("divide by the standard deviation", default=True)
    prior_count: float = param(
        "weight of a starting guess of mean 0 and variance 1; SB3 and Gymnasium use 1e-4", default=0.0, least=0
    )
    nonfinite: Literal["error", "skip"] = param(
        "`skip` leaves rows with a NaN or infinity out of the statistics, and emits 0 for those values",
        default="error",
    )
    std_offset: float = param("added to the standard deviation; rsl_rl and FastTD3 use 0.01", default=0.0, least=0)
    until: int | None = param(
        "stop learning after the batch that brings the samples to this many; null never stops", default=None, least=1
    )

    def setup(self, space: Space, context: Context) -> Space:
        if ACTION_MASK in (context.keys or ()):
            raise ConfigError(f"an {ACTION_MASK} must stay zeros and ones. Take it out of keys.")
        width = self.open_columns(Selection(space, context.keys, _has_values, "a Box"))
        self.open_moments(context, (width,), self.prior_count)
        return self.selection.space(box(-self._clip, self._clip, np.float32, shape) for shape in self._shapes)

    def usable(self, values: Tree, rows: Rows) -> Array:
        fix = f"Mend the env, or set {self._path}.nonfinite=skip." if self.nonfinite == "error" else None
        return finite_rows(self.selection.pick(values), rows, fix)

    def update(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> Arrays:
        present = rows.present
        if self.until:  # half a sample less, since a count that holds the prior is rounded
            present = present & (statistics["count"] < self.prior_count + self.until - 0.5)
        x = _floats(as_matrix(rows.library, self.selection.pick(values)), rows.library)
        return self.add(x, present[:, None], statistics, rows.library)

    def widened(self, deviation: Array, moments: Arrays, library: Library) -> Array:
        return deviation + self.std_offset if self.std_offset else deviation

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        """Leaf by leaf, so that in a graph an actor's entries don't depend on a critic's."""
        library, xp, shown = rows.library, rows.xp, []
        factor = library.constant(_ONE) / self.deviation(statistics, library)
        means, factors = (self.as_leaves(columns, library) for columns in (statistics["mean"], factor))
        for batch, mean, factor in zip(self.selection.pick(values), means, factors, strict=True):
            y = x = _floats(batch, library)
            if self.center:
                y = y - mean
            if self.scale:
                y = y * factor  # few divisions
            y = self.held(y, library)
            if self.nonfinite == "skip":
                y = xp.where(is_finite(library, x), y, xp.zeros_like(y))
            shown.append(xp.astype(y, xp.float32))
        return self.selection.replace(values, shown), state


def _floats(x: Array, library: Library) -> Array:
    return x if x.dtype == library.xp.float32 else library.cast(x, "float64")  # float32 is widened as it is used


def _has_values(leaf: Space) -> bool:
    return isinstance(leaf, spaces.Box) and leaf.low.size > 0


class NormalizeReward(Statistical, family="reward", name="normalize"):
    """Scale rewards by the running deviation of the discounted return.

    `G = gamma * G + r`; update the moments with `G`; emit `r / sqrt(var + epsilon)`. `G` starts from 0 in every
    episode, however the last one ended.
    """

    gamma: float = param("the discount", default=0.99, least=0, most=1)
    prior_count: float = param("weight of a starting guess of mean 0 and variance 1", default=1e-4, least=0)
    max_return: float | None = param(
        "divide by at least the largest magnitude of `G` so far, over this; FastTD3 uses 10", default=None, least=1e-9
    )

    def setup(self, space: Space, context: Context) -> Space:
        self.open_moments(context, (), self.prior_count)
        if self.max_return:
            self._prior["largest"] = np.array(0.0)
        return box(-self._clip, self._clip, np.float64, ())

    def initial_state(self) -> dict[str, np.ndarray]:
        return {"discounted": np.array(0.0)}  # gamma * G

    def memory(self) -> float:
        return 0  # the return only feeds the statistics

    def usable(self, values: Array, rows: Rows) -> Array:
        if rows.library.checks:
            return finite_rows([values], rows, "Mend the env's reward.")
        return is_finite(rows.library, values)

    def update(self, values: Array, state: Arrays, statistics: Arrays, rows: Rows) -> Arrays:
        xp, returns = rows.xp, state["discounted"] + values
        new = self.add(returns, rows.present, statistics, rows.library)
        if self.max_return:
            largest = xp.max(rows.library.zero_unless(rows.present, xp.abs(returns)))
            new["largest"] = xp.maximum(statistics["largest"], largest)
        return new

    def merge(self, one: Moments, other: Moments) -> Moments:
        largest = {"largest": np.maximum(one["largest"], other["largest"])} if self.max_return else {}
        return super().merge(one, other) | largest

    def subtract(self, whole: Moments, part: Moments) -> Moments:
        """The whole's largest return stands for the rest's, since a maximum does not mind being counted twice."""
        return whole | super().subtract(whole, part)

    def widened(self, deviation: Array, moments: Arrays, library: Library) -> Array:
        return library.xp.maximum(deviation, moments["largest"] / self.max_return) if self.max_return else deviation

    def forward(self, values: Array, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Array, Arrays]:
        scaled = self.held(values / self.deviation(statistics, rows.library), rows.library)
        return scaled, {"discounted": self.gamma * (state["discounted"] + values)}
