"""Raw returns and lengths of the episodes under way, for many rows."""

from typing import Any

import numpy as np

from envfactory.jit import kernel


class Tally:
    def __init__(self, rows: int) -> None:
        self._totals = np.zeros((2, rows))

    def add(
        self, rewards: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, idle: np.ndarray, done: np.ndarray
    ) -> bool:
        """Count a step for each row that is not `idle`. Fills `done`, and returns whether any row is."""
        return _add(self._totals, rewards, terminated, truncated, idle, done)

    def pay(self, index: np.ndarray, rewards: np.ndarray) -> None:
        """Add rewards that came with no step."""
        self._totals[0, index] += rewards

    def finish(self, ended: np.ndarray) -> np.ndarray:
        """The returns and the lengths of the rows that ended, 0 for the others. Those rows start again from 0."""
        totals = np.where(ended, self._totals, 0)
        self._totals[:, ended] = 0
        return totals


def episode_info(totals: np.ndarray, ended: np.ndarray) -> dict[str, Any]:
    """In the layout of Gymnasium's vector envs."""
    episode = {"r": totals[0].copy(), "l": totals[1].astype(np.int64), "_r": ended.copy(), "_l": ended.copy()}
    return {"episode": episode, "_episode": ended.copy()}


@kernel
def _add(
    totals: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    idle: np.ndarray,
    done: np.ndarray,
) -> bool:
    any_done = False
    for row in range(len(done)):
        totals[0, row] += 0.0 if idle[row] else rewards[row]
        totals[1, row] += 0.0 if idle[row] else 1.0
        done[row] = (terminated[row] | truncated[row]) & (not idle[row])
        any_done |= done[row]
    return any_done
