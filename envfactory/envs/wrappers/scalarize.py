"""One reward from a vector of objectives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from envfactory.errors import ConfigError
from envfactory.stages.params import param
from envfactory.stages.wrapper import Site, Wrapper


class Scalarize(Wrapper, family="wrapper", name="scalarize"):
    """Pay the weighted sum of a vector reward, and put its parts in `info` as `reward_0`, `reward_1`, ..."""

    weights: tuple[float, ...] = param("a weight for each part of the reward")

    alters_steps = True
    live = ("weights",)

    def __post_init__(self) -> None:
        if not self.weights:
            raise ConfigError("weights is []. Give a weight for each part of the reward.")
        self._vector, self._names = np.array(self.weights), [f"reward_{part}" for part in range(len(self.weights))]

    def wrap(self, env: gym.Env, site: Site) -> Any:
        self._check(env)
        return _Weighed(env, self.weigh)

    def wrap_parallel(self, env: Any, site: Site) -> Any:
        from envfactory.envs.wrappers._parallel import ParallelWeighed

        return ParallelWeighed(env, self.weigh)

    def prepare(self, layer: Any) -> Callable[[], None]:
        if (shape := layer._weigh.__self__._vector.shape) != self._vector.shape:
            raise ConfigError(self._misfit(shape))
        return partial(setattr, layer, "_weigh", self.weigh)

    def _check(self, env: Any) -> None:
        """Before any step, if the env declares its reward as MO-Gymnasium's do."""
        declared = isinstance(env, gym.Env) and env.has_wrapper_attr("reward_space")
        if declared and (shape := env.get_wrapper_attr("reward_space").shape) != self._vector.shape:
            raise ConfigError(self._misfit(shape))

    def weigh(self, reward: Any, info: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        parts = np.array(reward, np.float64, ndmin=1)
        if parts.shape != self._vector.shape:
            raise ConfigError(f"wrappers.scalarize: {self._misfit(parts.shape)}")
        return float(self._vector @ parts), {**info, **dict(zip(self._names, parts.tolist(), strict=True))}

    def _misfit(self, shape: tuple[int, ...]) -> str:
        found = f"length {shape[0]}" if len(shape) == 1 else f"shape {shape}"
        return f"weights has length {len(self.weights)}, but the reward has {found}. Give a weight for each part."


class _Weighed(gym.Wrapper):
    def __init__(self, env: gym.Env, weigh: Callable[..., Any]) -> None:
        super().__init__(env)
        self._weigh = weigh

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward, info = self._weigh(reward, info)
        return observation, reward, terminated, truncated, info
