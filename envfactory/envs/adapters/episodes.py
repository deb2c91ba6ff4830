"""Raw returns and lengths of the episodes under way, for many rows."""

from typing import Any

import numpy as np
from numpy import empty

from envfactory.jit import Pinned, kernel
from envfactory.spaces.nest import BOOL

_LENGTH = np.dtype(np.int64)


TERMINATED, TRUNCATED, IDLE, IDLE_AGAIN, DONE = range(5)


class Tally:
    def __init__(self, rows: int) -> None:
        self._rows, self._totals, self._flags_shape = rows, np.zeros((2, rows)), (5, rows)
        self._add, self._finish = Pinned(_add), Pinned(_finish)

    def add(
        self, rewards: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, idle: np.ndarray
    ) -> tuple[bool, np.ndarray]:
        """Count a step for each row that is not `idle`. Returns whether one of those is done, and the step's flags.

        The flags are copies for the caller to give away, as lines of one array: one allocation costs less than five.
        """
        flags = empty(self._flags_shape, BOOL)
        return self._add.call(self._totals, rewards, terminated, truncated, idle, flags), flags

    def pay(self, index: np.ndarray, rewards: np.ndarray) -> None:
        """Add rewards that came with no step."""
        self._totals[0, index] += rewards

    def finish(self, ended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The returns and the lengths of the rows that ended, 0 for the others. Those rows start again from 0."""
        returns, lengths = empty(self._rows), empty(self._rows, _LENGTH)
        self._finish.call(self._totals, ended, returns, lengths)
        return returns, lengths


def episode_info(returns: np.ndarray, lengths: np.ndarray, ended: np.ndarray) -> dict[str, Any]:
    """In the layout of Gymnasium's vector envs."""
    episode = {"r": returns.copy(), "l": lengths.copy(), "_r": ended.copy(), "_l": ended.copy()}
    return {"episode": episode, "_episode": ended.copy()}


@kernel
def _add(
    totals: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    idle: np.ndarray,
    flags: np.ndarray,
) -> bool:
    returns, lengths, done, any_done = totals[0], totals[1], flags[DONE], False
    for row in range(len(idle)):
        reward = rewards[row]
        returns[row] += 0.0 if idle[row] else reward
        lengths[row] += 0.0 if idle[row] else 1.0
    for row in range(len(idle)):
        done[row] = over = (terminated[row] | truncated[row]) & (not idle[row])
        any_done |= over
    _copy(terminated, flags[TERMINATED])
    _copy(truncated, flags[TRUNCATED])
    _copy(idle, flags[IDLE])
    _copy(idle, flags[IDLE_AGAIN])
    return any_done


@kernel
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for row in range(len(source)):
        target[row] = source[row]


@kernel
def _finish(totals: np.ndarray, ended: np.ndarray, returns: np.ndarray, lengths: np.ndarray) -> None:
    for row in range(len(ended)):
        returns[row], lengths[row] = (totals[0, row], totals[1, row]) if ended[row] else (0.0, 0.0)
        if ended[row]:
            totals[0, row] = totals[1, row] = 0.0
