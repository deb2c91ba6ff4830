"""Stages that keep a running mean and variance."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from gymnasium import spaces

from envfactory.arrays import Array, Arrays, Library, Mask, Tree
from envfactory.compiler import trees
from envfactory.errors import ConfigError
from envfactory.spaces.structure import ACTION_MASK, Space, box
from envfactory.stages.base import BuiltIn, Context
from envfactory.stages.params import param
from envfactory.stages.rows import Rows
from envfactory.stages.selection import Selection

Moments = dict[str, np.ndarray]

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


def as_matrix(library: Library, batches: Sequence[Array]) -> Array:
    """The leaves side by side, so that a row is counted whole or not at all."""
    xp = library.xp
    if len(batches) == 1 and batches[0].ndim == 2:
        return batches[0]
    sizes = [math.prod(batch.shape[1:]) for batch in batches]
    matrices = [xp.reshape(batch, (-1, size)) for batch, size in zip(batches, sizes, strict=True) if size]
    if len(matrices) == 1:
        return matrices[0]
    return xp.concat([library.cast(matrix, "float64") for matrix in matrices], axis=1)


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
        deviation = library.xp.sqrt(moments["var"] + self.epsilon)
        if self.epsilon < _TINY_FLOAT:
            deviation = library.xp.where(deviation > 0, deviation, library.xp.ones_like(deviation))
        return deviation

    def held(self, y: Array, library: Library) -> Array:
        if self._clip == math.inf:
            return y
        return library.xp.clip(y, -self._clip, self._clip)

    def merge(self, one: Moments, other: Moments) -> Moments:
        """Chan, Golub and LeVeque's pairwise update."""
        count, gap = one["count"] + other["count"], other["mean"] - one["mean"]
        old, new = one["count"] / count, other["count"] / count
        return {"mean": one["mean"] + gap * new, "var": one["var"] * old + other["var"] * new + gap * gap * (old * new)}

    def subtract(self, whole: Moments, part: Moments) -> Moments:
        rest = self.merge(whole, part | {"count": -part["count"]})
        return {"mean": rest["mean"], "var": np.maximum(rest["var"], 0)}

    def are_possible(self, statistics: Moments) -> bool:
        return all(np.isfinite(array).all() for array in statistics.values()) and not (statistics["var"] < 0).any()


_TINY_FLOAT = 1e-30  # above 0 even in float32
_ZERO, _ONE, _TINY = np.array(0.0), np.array(1.0), np.array(_TINY_FLOAT)


class MeanStd(Statistical, family="observation", name="mean_std"):
    """Standardise with a running mean and variance.

    Update the float64 population moments, then emit `(x - mean) / sqrt(var + epsilon)` as float32. Only Box
    leaves are touched, and never an `action_mask`.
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

    selects_keys = True

    def setup(self, space: Space, context: Context) -> Space:
        if ACTION_MASK in (context.keys or ()):
            raise ConfigError(f"an {ACTION_MASK} must stay zeros and ones. Take it out of keys.")
        self.selection = Selection(space, context.keys, _has_values, "a Box")
        self._shapes = [leaf.shape for leaf in self.selection.leaves]
        stops = np.cumsum([math.prod(shape) for shape in self._shapes]).tolist()
        self._columns = list(zip([0, *stops], stops, strict=False))
        self.open_moments(context, (stops[-1],), self.prior_count)
        self._is_vector = self.selection.lone and len(space.shape) == 1
        return self.selection.space(box(-self._clip, self._clip, np.float32, shape) for shape in self._shapes)

    def usable(self, values: Tree, rows: Rows) -> Array:
        fix = f"Mend the env, or set {self._path}.nonfinite=skip." if self.nonfinite == "error" else None
        return finite_rows(self.selection.pick(values), rows, fix)

    def update(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> Arrays:
        return self.add(self._floats(values, rows.library), rows.present[:, None], statistics, rows.library)

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        library = rows.library
        y = x = self._floats(values, library)
        if self.center:
            y = y - statistics["mean"]
        if self.scale:
            y = y * (library.constant(_ONE) / self.deviation(statistics, library))  # few divisions
        y = self.held(y, library)
        if self.nonfinite == "skip":
            y = library.xp.where(is_finite(library, x), y, library.xp.zeros_like(y))
        return self._unpack(values, library.xp.astype(y, library.xp.float32), library), state

    def _floats(self, values: Tree, library: Library) -> Array:
        x = as_matrix(library, self.selection.pick(values))
        return x if x.dtype == library.xp.float32 else library.cast(x, "float64")  # float32 is widened as it is used

    def _unpack(self, values: Tree, matrix: Array, library: Library) -> Tree:
        if self._is_vector:
            return matrix
        parts = zip(self._columns, self._shapes, strict=True)
        leaves = [library.xp.reshape(matrix[:, start:stop], (-1, *shape)) for (start, stop), shape in parts]
        return self.selection.replace(values, leaves)

    def show_statistics(self, statistics: Moments) -> dict[str, Tree]:
        parts = list(zip(self._columns, self._shapes, strict=True))
        return {
            name: self.selection.alone(columns[start:stop].reshape(shape) for (start, stop), shape in parts)
            for name, columns in statistics.items()
        }

    def read_statistics(self, shown: dict[str, Tree]) -> dict[str, Tree]:
        flat = {}
        for name, nest in shown.items():
            found = [np.asarray(trees.at(nest, path), np.float64) for path in self.selection.paths]
            if (shapes := [one.shape for one in found]) != self._shapes:
                raise ValueError(f"{name} has the shapes {shapes}, where {self._shapes} are needed")
            flat[name] = np.concatenate([one.ravel() for one in found])
        return flat


def _has_values(leaf: Space) -> bool:
    return isinstance(leaf, spaces.Box) and leaf.low.size > 0


class NormalizeReward(Statistical, family="reward", name="normalize"):
    """Scale rewards by the running deviation of the discounted return.

    `G = gamma * G + r`; update the moments with `G`; emit `r / sqrt(var + epsilon)`. `G` starts from 0 in every
    episode, however the last one ended.
    """

    gamma: float = param("the discount", default=0.99, least=0, most=1)
    prior_count: float = param("weight of a starting guess of mean 0 and variance 1", default=1e-4, least=0)

    def setup(self, space: Space, context: Context) -> Space:
        self.open_moments(context, (), self.prior_count)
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
        return self.add(state["discounted"] + values, rows.present, statistics, rows.library)

    def forward(self, values: Array, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Array, Arrays]:
        scaled = self.held(values / self.deviation(statistics, rows.library), rows.library)
        return scaled, {"discounted": self.gamma * (state["discounted"] + values)}
