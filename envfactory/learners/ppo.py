"""Stable-Baselines3's PPO."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.errors import ConfigError
from envfactory.imports import require
from envfactory.interop import to_sb3
from envfactory.learners.base import Learner, Turn
from envfactory.spaces.flat import content_kind
from envfactory.spaces.structure import ACTION_MASK
from envfactory.stages.params import param, read_arguments

_SET_BY_US = ("policy", "env", "seed")
_SMALLEST_CNN_SIDE = 36


class Ppo(Learner, name="ppo"):
    """Stable-Baselines3's PPO, through `to_sb3`, scored on its most likely actions. Needs the extra `sb3`.

    It trains on whole rollouts, so it may take up to one more than `steps` asks for.
    """

    policy: str | None = param("null picks MlpPolicy, CnnPolicy or MultiInputPolicy by the space", default=None)
    kwargs: dict[str, Any] | None = param("PPO's own arguments, as in `learner.kwargs.n_steps=256`", default=None)

    _resets_each_env = True

    def setup(self, env: Any, seed: int | None) -> None:
        ppo, rows = require("stable_baselines3").PPO, to_sb3(env)
        space = rows.observation_space
        if isinstance(space, spaces.Dict) and ACTION_MASK in space.spaces:
            raise ConfigError(f"learner=ppo would ignore the {ACTION_MASK} and make illegal moves. Use learner=ars.")
        arguments = read_arguments(ppo, self.kwargs or {}, "learner.kwargs")
        if taken := [name for name in _SET_BY_US if name in arguments]:
            raise ConfigError(f"learner.kwargs.{taken[0]} is set from the config. Set seed, env or learner.policy.")
        is_image = isinstance(space, spaces.Box) and len(space.shape) == 3 and content_kind("", space) == "image"
        is_image = is_image and sorted(space.shape)[1] >= _SMALLEST_CNN_SIDE
        fitting = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy" if is_image else "MlpPolicy"
        policy = self.policy or fitting
        # A GPU only slows a small network down.
        device = "auto" if is_image else "cpu"
        try:
            self._model = ppo(policy, rows, seed=seed, **{"device": device} | arguments)
        except (AssertionError, ValueError, TypeError, NotImplementedError, RuntimeError) as error:
            raise ConfigError(f"learner: PPO refused this env or learner.kwargs={arguments}: {error}") from error

    def learn(self, env: Any, steps: int, progress: Callable[[int], None]) -> None:
        def after_step(*_: Any) -> bool:
            progress(self._model.num_timesteps)
            return True

        self._model.learn(steps, after_step)

    def act(self, turn: Turn) -> Any:
        return self._model.predict(turn.observations, deterministic=True)[0]

    def weights(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy() for name, tensor in self._model.policy.state_dict().items()}
