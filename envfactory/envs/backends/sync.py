"""The vector envs that step many single envs: `sync` here, `async` in `workers`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from envfactory.config.settings import Config
from envfactory.envs.backends.workers import SupervisedVectorEnv


def autoreset_mode(config: Config) -> AutoresetMode:
    return AutoresetMode[config.autoreset.upper()]


def vectorize(config: Config, first: gym.Env, make: Callable[[int], gym.Env]) -> VectorEnv:
    """`first` is env 0, already made. `make` makes the env of any index."""
    mode = autoreset_mode(config)
    makers: list[Any] = [partial(make, index) for index in range(config.num_envs or 1)]
    if config.backend == "async":
        space = first.observation_space
        first.close()
        return SupervisedVectorEnv(makers, space, mode, config.start_method, config.worker_timeout)
    # The pipeline makes the copies that callers own.
    envs = SyncVectorEnv([lambda: first, *makers[1:]], copy=False, autoreset_mode=mode)
    if mode is AutoresetMode.SAME_STEP:
        envs.envs = [_KeepFinal(env) for env in envs.envs]
    return envs


class _KeepFinal(gym.Wrapper):
    """Gymnasium resets before it copies the final observation, which an env that reuses its buffer overwrites."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info
