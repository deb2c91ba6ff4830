"""Steps that were recorded one action at a time, as `wrappers.chunk` would have run them from each step on."""

import math

import numpy as np

from envfactory.arrays import Array, Tree
from envfactory.errors import DataError
from envfactory.pipeline.recorded.layouts import Steps
from envfactory.spaces.nest import Nest
from envfactory.stages.spec import Spec


class Chunks:
    """A chunk follows the one that began `size` steps earlier. So each episode makes `size` episodes of chunks.

    Attributes:
        is_pad: For each step, which of its chunk's actions lie past the end of the episode.
        places: Where each step stands among those that `of` gives.
    """

    def __init__(self, steps: Steps, size: int) -> None:
        own = np.arange(steps.count)
        episodes = np.searchsorted(steps.starts, own, side="right") - 1
        firsts, lasts = steps.starts[episodes], steps.stops[episodes]
        ahead = own[:, None] + np.arange(size)
        self._order = np.lexsort(((own - firsts) % size, episodes))
        self._covered, self._ends = np.minimum(ahead, lasts[:, None]), own + size > lasts
        self.is_pad, self.places = ahead > lasts[:, None], self._order.argsort()

    def of(self, steps: Steps, raw: Nest, actions: Nest) -> Steps:
        """`steps` has each action repeated along the axis of a chunk."""
        order, following = self._order, steps.following
        if steps.has_last:
            following = raw.take(steps.observations, slice(1, None))
        return Steps(
            steps.count,
            raw.take(steps.observations, order),
            False,
            _taken(raw, following, self._covered[order, -1]),
            _taken(actions, steps.actions, (self._covered[order], 0)),
            None if steps.rewards is None else self.summed(steps.rewards)[order],
            self._ends[order],
            {key: self.summed(column)[order] for key, column in steps.info.items()},
        )

    def summed(self, column: np.ndarray) -> np.ndarray:
        """Over each step's chunk, in the order in which an env adds them."""
        return np.where(self.is_pad, 0, column[self._covered]).cumsum(axis=1)[:, -1]


def repeated_actions(actions: Nest, given: Tree, chunk: Spec) -> Tree:
    """Each single action as a whole chunk, so that it is read, and fitted to, as the env's actions are."""
    found = [*map(np.asarray, actions.split(given))]
    for place, (leaf, single) in enumerate(zip(actions.leaves, found, strict=True)):
        if single.size != len(np.atleast_1d(single)) * math.prod(leaf.shape[1:]):
            raise DataError(
                f"the {actions.names[place]}s have the shape {single.shape}, where each step needs {leaf.shape[1:]}. "
                f"If they were recorded with {chunk.path} on, pass wrapped=True."
            )
        found[place] = single.reshape(-1, 1, *leaf.shape[1:]).repeat(leaf.shape[0], axis=1)
    return actions.join(found)


def _taken(nest: Nest, values: Tree, index: Array) -> Tree:
    return None if values is None else nest.take(values, index)
