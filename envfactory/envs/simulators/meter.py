"""Measuring the simulator's own return beneath other people's wrappers, which may change the reward."""

from typing import Any

import gymnasium as gym
import numpy as np

from envfactory.arrays import Tree
from envfactory.envs.simulators.layers import Transparent
from envfactory.envs.wrappers.memory import Remembering

SIMULATOR_RETURN = "simulator_return"  # in `info` at every step, since a wrapper further out may end the episode


def metered(env: Any, kind: str) -> Any:
    """A turn-based env comes back as it is, and the report then declines to compare its wrappers."""
    if kind == "single":
        return _Meter(env)
    if kind == "parallel":
        from envfactory.envs.simulators._parallel_meter import ParallelMeter

        return ParallelMeter(env, SIMULATOR_RETURN)
    return env


class _Meter(Remembering, Transparent):
    name_in_checkpoints = SIMULATOR_RETURN

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._return: Any = 0.0

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        self._return = 0.0
        return observation, {**info, SIMULATOR_RETURN: 0.0}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._return = self._return + (reward if type(reward) is float else np.float64(reward))  # may be a list
        return observation, reward, terminated, truncated, {**info, SIMULATOR_RETURN: self._return}

    def memory(self) -> dict[str, Tree]:
        return {"return": np.nan if np.ndim(self._return) else float(self._return)}  # a list is never scored

    def recall(self, memory: dict[str, Tree]) -> None:
        self._return = float(memory["return"])
