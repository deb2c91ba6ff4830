"""A linear policy for any nest of observations and actions."""

import itertools
import math

import numpy as np
from gymnasium import spaces

from envfactory.arrays import HOST, Array, Library, Tree
from envfactory.errors import ConfigError
from envfactory.imports import require
from envfactory.pipeline.plan import Group
from envfactory.spaces.flat import Flattener
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import ACTION_MASK, Space, bounds, describe, is_array

_ACTORS, _CRITICS = {"actor", "policy", "state"}, {"critic", "privileged_state"}  # as simulators name their views


class LinearPolicy:
    """Scores are `weights @ flatten(observation)`, without a critic's view that stands beside an actor's.

    A Box takes its scores, clipped. A Discrete takes the legal move with the highest, and a MultiBinary their signs.
    """

    def __init__(self, group: Group, reads_critics_view: bool = False) -> None:
        paths = nest_of(group.observation_space).paths
        if not reads_critics_view and any(path[:1] and path[0] in _ACTORS for path in paths):
            paths = [path for path in paths if path[0] not in _CRITICS]
        self._flatten, self._actions = Flattener(group.observation_space, paths), nest_of(group.action_space, "action")
        if not all(map(is_array, self._actions.leaves)):
            raise ConfigError(f"a linear policy can't act in {describe(group.action_space)}. Choose another learner.")
        self._observation_space, self._lone = group.observation_space, is_array(group.action_space)
        self._columns = Flattener(group.action_space).layout
        self.shape = (self._columns[-1].stop, self._flatten.width)

    def act(self, weights: Array, observations: Tree, mask: Array, library: Library = HOST) -> Tree:
        """`weights` is one matrix, or one for each env."""
        features = library.cast(self._flatten.apply(library, observations), "float64")
        scores = library.xp.matmul(weights, features[:, :, None])[:, :, 0]
        pairs = zip(self._actions.leaves, self._columns, strict=True)
        mask = mask if self._lone else None
        return self._actions.join(
            [_choose(library, leaf, scores[:, one.start : one.stop], mask) for leaf, one in pairs]
        )

    def as_onnx(self, weights: np.ndarray) -> bytes:
        require("ndonnx")
        from envfactory.pipeline.export.graphs import SYMBOLIC, Graph

        graph = Graph()
        observations = graph.inputs("observation", self._observation_space)
        mask = observations.get(ACTION_MASK) if isinstance(observations, dict) else None
        graph.outputs("action", self._actions, self.act(SYMBOLIC.constant(weights), observations, mask, SYMBOLIC))
        return graph.build().SerializeToString()


def _choose(library: Library, leaf: Space, scores: Array, mask: Array) -> Array:
    xp, (low, high) = library.xp, map(library.constant, bounds(leaf))
    if isinstance(leaf, spaces.Discrete):
        if mask is not None:
            scores = xp.where(mask != 0, scores, -math.inf)
        return low + xp.argmax(scores, axis=1)
    if isinstance(leaf, spaces.MultiDiscrete):
        blocks = itertools.pairwise([0, *np.cumsum(leaf.nvec).tolist()])
        best = xp.stack([xp.argmax(scores[:, start:stop], axis=1) for start, stop in blocks], axis=1)
        return low + xp.reshape(best, (-1, *leaf.shape))
    scores = xp.reshape(scores, (-1, *leaf.shape))
    if isinstance(leaf, spaces.MultiBinary):
        return library.cast(scores > 0, np.dtype(leaf.dtype).name)
    if leaf.dtype.kind != "f":
        scores = xp.round(scores)
    low, high = library.cast(low, "float64"), library.cast(high, "float64")
    return library.cast(xp.minimum(xp.maximum(scores, low), high), leaf.dtype.name)
