"""What the single-agent and the multi-agent vector adapters share."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from envfactory.envs.adapters.attachment import Attachment
from envfactory.errors import DataError
from envfactory.spaces.structure import Space


class VectorAdapter(VectorWrapper):
    env: Any

    def __init__(self, env: VectorEnv, attachment: Attachment, observation_space: Space, action_space: Space) -> None:
        super().__init__(env)
        self._attachment, self.pipeline = attachment, attachment.pipeline
        self._count, self._autoreset = env.num_envs, attachment.config.autoreset
        self._raw_info = attachment.config.raw_info
        self.resets_partly: bool = getattr(env, "resets_partly", True)
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self._done = np.zeros(self._count, bool)  # envs whose episode has ended and that are not yet reset

    # Made on first use: a batched Box holds bounds for every env, which for many images is gigabytes.
    @property
    def observation_space(self) -> Space:
        if self._observation_space is None:
            self._observation_space = batch_space(self.single_observation_space, self._count)
        return self._observation_space

    @observation_space.setter
    def observation_space(self, space: Space) -> None:
        self._observation_space = space

    @property
    def action_space(self) -> Space:
        if self._action_space is None:
            self._action_space = batch_space(self.single_action_space, self._count)
        return self._action_space

    @action_space.setter
    def action_space(self, space: Space) -> None:
        self._action_space = space

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute of each."""
        return self.env.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.env.get_attr(name)

    def set_attr(self, name: str, values: Any) -> None:
        self.env.set_attr(name, values)

    def _reset_envs(self, seed: Any, options: dict | None) -> tuple[Any, dict, np.ndarray]:
        """Reset all envs, or those in `options["reset_mask"]`. Also returns which were reset."""
        mask = np.ones(self._count, bool)
        if options and "reset_mask" in options:
            mask = np.array(options["reset_mask"])
            if mask.shape != (self._count,) or mask.dtype != bool or not mask.any():
                raise DataError(f"reset_mask is {mask!r}; give {self._count} booleans, at least one of them true")
            if not mask.all():
                self._attachment.require_reset()
            # A copy, since Gymnasium takes the mask out of the dict that it is given.
            options = {key: value for key, value in options.items() if key != "reset_mask"}
            options = options if mask.all() else options | {"reset_mask": mask.copy()}
        observations, info = self.env.reset(seed=self._attachment.seeds(seed), options=options or None)
        self._done = self._done & ~mask
        return observations, dict(info), mask

    def _check_ready(self) -> None:
        self._attachment.require_reset()
        if self._autoreset == "disabled" and self._done.any():
            raise gym.error.ResetNeeded(
                f"The episodes of envs {np.flatnonzero(self._done).tolist()} are over and autoreset is disabled. "
                'Call reset(options={"reset_mask": terminated | truncated}) first.'
            )
