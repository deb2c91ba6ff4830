"""Stages that keep running statistics."""

import math
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy import empty

from envfactory.errors import ConfigError, RowError
from envfactory.jit import Pinned
from envfactory.spaces.nest import FLOAT32, as_matrix
from envfactory.spaces.structure import ACTION_MASK, Space, box
from envfactory.stages import moments
from envfactory.stages.base import Context, Rows, Stage
from envfactory.stages.moments import LARGEST, Moments, split_block, workspace
from envfactory.stages.params import param
from envfactory.stages.selection import Selection


class Statistical(Stage):
    clip: float | None = param(
        "the largest magnitude to emit; null does not clip", default=10.0, least=0, infinite=True
    )
    epsilon: float = param("added to the variance", default=1e-8, least=0)
    shared: bool = param("pool the agents of a group; false gives each agent its own statistics", default=True)

    learning = True

    def open_moments(self, width: int, prior_count: float) -> None:
        if self.clip == 0:
            raise ConfigError(
                f"clip is 0, which would make every output 0. For no clipping, set {self.path}.clip=null."
            )
        self.moments = Moments(width, prior_count)
        self._clip = math.inf if self.clip is None else self.clip

    def shaped(self, columns: np.ndarray) -> Any:
        """One number per column, nested as this stage's input is."""
        raise NotImplementedError

    def statistics(self) -> dict[str, Any]:
        count, mean, variance = split_block(self.moments.snapshot()[0])
        return {"count": count, "mean": self.shaped(mean), "var": self.shaped(variance)}


def _refusal(values: np.ndarray, fix: str) -> RowError:
    entry, column = np.argwhere(_unusable(values))[0]
    return RowError(entry, f"holds {values[entry, column]} in column {column}. The statistics are unchanged. {fix}")


def _unusable(values: np.ndarray) -> np.ndarray:
    return ~(np.abs(values.astype(np.float64)) < LARGEST)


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
        self.selection = Selection(space, context.keys, lambda leaf: isinstance(leaf, spaces.Box), "a Box")
        self._shapes = [leaf.shape for leaf in self.selection.leaves]
        stops = np.cumsum([math.prod(shape) for shape in self._shapes]).tolist()
        self._columns = list(map(slice, [0, *stops], stops))
        self.open_moments(stops[-1], self.prior_count)
        self.round_inputs(False)
        self._kernel = Pinned(moments.standardize)
        self.fresh = self.selection.whole
        self._is_vector = self.selection.lone and len(space.shape) == 1 and space.dtype != np.float16
        return self.selection.space(box(-self._clip, self._clip, np.float32, shape) for shape in self._shapes)

    def round_inputs(self, rounds: bool) -> None:
        """Take each value as the nearest float32, and so save the stage before from making a copy that does."""
        self._rounds = rounds
        self._work = workspace(self.moments.width, self.center, self.scale, self.epsilon, self._clip, rounds)

    def apply(self, values: Any, rows: Rows, state: Any) -> Any:
        if self._is_vector:
            x = values
        else:  # all leaves as one matrix, so that a row is counted whole or not at all
            matrices = [as_matrix(leaf) for leaf in self.selection.pick(values)]
            x = matrices[0] if len(matrices) == 1 else np.concatenate(matrices, axis=1, dtype=np.float64)
        learn = self.learning if rows.learn is None else rows.learn
        out = empty(x.shape, FLOAT32)
        if not self._kernel.call(x, self.moments.live, learn, self._work, out):
            self._skip_unusable(x, learn, out)
        if self._is_vector:
            return out
        parts = zip(self._columns, self._shapes, strict=True)
        return self.selection.replace(
            values, [np.ascontiguousarray(out[:, columns]).reshape(len(out), *shape) for columns, shape in parts]
        )

    def _skip_unusable(self, x: np.ndarray, learn: bool, out: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            x = x.astype(FLOAT32) if self._rounds else x
        if self.nonfinite == "error":
            raise _refusal(x, f"Mend the env, or set {self.path}.nonfinite=skip.")
        unusable = _unusable(x)
        if learn and len(whole := x[~unusable.any(axis=1)]):
            moments.standardize(whole, self.moments.live, True, self._work, out)
        moments.standardize(x, self.moments.live, False, self._work, out)
        out[unusable] = 0

    def shaped(self, columns: np.ndarray) -> Any:
        parts = zip(self._columns, self._shapes, strict=True)
        return self.selection.alone(columns[part].reshape(shape) for part, shape in parts)


class NormalizeReward(Statistical, family="reward", name="normalize"):
    """Scale rewards by the running deviation of the discounted return.

    `G = gamma * G + r`; update the moments with `G`; emit `r / sqrt(var + epsilon)`. `G` starts from 0 in every
    episode, however the last one ended.
    """

    gamma: float = param("the discount", default=0.99, least=0, most=1)
    prior_count: float = param("weight of a starting guess of mean 0 and variance 1", default=1e-4, least=0)

    fresh = True

    def setup(self, space: Space, context: Context) -> Space:
        self.open_moments(1, self.prior_count)
        self._work, self._kernel = workspace(1, self.gamma, self.epsilon, self._clip), Pinned(moments.scale_rewards)
        return box(-self._clip, self._clip, np.float64, ())

    def new_state(self, rows: int) -> Any:
        return np.zeros(rows)

    def needs_history(self) -> bool:
        return False  # the return only feeds the statistics

    def apply(self, values: Any, rows: Rows, state: Any) -> Any:
        learn = self.learning if rows.learn is None else rows.learn
        out = empty(len(values))
        if not self._kernel.call(values, rows.index, state, self.moments.live, learn, self._work, out):
            raise _refusal(values[:, None], "Mend the env's reward.")
        return out

    def shaped(self, columns: np.ndarray) -> Any:
        return columns.reshape(())
