"""The baseline that learns nothing."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from envfactory.lab.learners.base import Learner, Turn
from envfactory.lab.learners.rollout import rollout_of


class Random(Learner, name="random"):
    """Sample the action space, or the legal moves where there is an action mask."""

    def setup(self, env: Any, seed: int | None) -> None:
        self._rollout, self._random = rollout_of(env), np.random.default_rng(seed)
        self._batched: dict[tuple[Any, int], Any] = {}

    def learn(self, env: Any, steps: int, progress: Callable[[int], None]) -> None:
        self._rollout.reset()
        taken = 0
        while taken < steps:
            taken += self._rollout.step(self.act).steps
            progress(taken)

    def act(self, turn: Turn) -> Any:
        space, count = self._rollout.groups[turn.agent].action_space, len(turn.starting)
        if turn.action_mask is not None and isinstance(space, spaces.Discrete):
            return space.start + np.where(turn.action_mask, self._random.random((count, space.n)), -1).argmax(axis=1)
        if (key := (turn.agent, count)) not in self._batched:
            self._batched[key] = batch_space(copy.deepcopy(space), count)
            self._batched[key].seed(int(self._random.integers(2**31)))
        return self._batched[key].sample()

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """It has none."""
