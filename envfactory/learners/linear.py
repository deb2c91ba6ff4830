"""A linear policy for any nest of observations and actions."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.errors import ConfigError
from envfactory.learners.base import Turn
from envfactory.pipeline.plan import Group
from envfactory.spaces.flat import Flattener
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, bounds, describe, is_array


class LinearPolicy:
    """Scores are `weights @ flatten(observation)`.

    A Box takes its scores, clipped. A Discrete takes the legal move with the highest, and a MultiBinary their signs.
    """

    def __init__(self, group: Group) -> None:
        self._flatten, self._actions = Flattener(group.observation_space), nest_of(group.action_space, "action")
        if not all(map(is_array, self._actions.leaves)):
            raise ConfigError(f"a linear policy can't act in {describe(group.action_space)}. Choose another learner.")
        self._lone = is_array(group.action_space)
        self._columns = Flattener(group.action_space).layout
        self.shape = (self._columns[-1].stop, self._flatten.width)

    def act(self, weights: np.ndarray, turn: Turn) -> Any:
        """`weights` is one matrix, or one for each env."""
        scores = (weights @ self._flatten(turn.observations)[:, :, None])[:, :, 0]
        mask = turn.action_mask if self._lone else None
        pairs = zip(self._actions.leaves, self._columns, strict=True)
        return self._actions.join([_choose(leaf, scores[:, part.start : part.stop], mask) for leaf, part in pairs])


def _choose(leaf: Space, scores: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    if isinstance(leaf, spaces.Discrete):
        return leaf.start + (scores if mask is None else np.where(mask, scores, -math.inf)).argmax(axis=1)
    if isinstance(leaf, spaces.MultiDiscrete):
        blocks = np.split(scores, np.cumsum(leaf.nvec)[:-1], axis=1)
        return leaf.start + np.stack([block.argmax(axis=1) for block in blocks], axis=1).reshape(-1, *leaf.shape)
    scores = scores.reshape(-1, *leaf.shape)
    if isinstance(leaf, spaces.MultiBinary):
        return (scores > 0).astype(leaf.dtype)
    low, high = bounds(leaf)
    return np.minimum(np.maximum(scores if leaf.dtype.kind == "f" else scores.round(), low), high).astype(leaf.dtype)
