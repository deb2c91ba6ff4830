"""The meter for many agents. Imported on demand, since PettingZoo is optional."""

from typing import Any

import numpy as np
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from envfactory.arrays import Tree
from envfactory.envs.wrappers.memory import Remembering


class ParallelMeter(Remembering, BaseParallelWrapper):
    def __init__(self, env: ParallelEnv, key: str) -> None:
        super().__init__(env)
        self._key = self.name_in_checkpoints = key
        self._returns: dict[Any, float] = {}

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        self._returns = {}
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: dict) -> Any:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        infos = {**infos}
        for agent, reward in rewards.items():
            total = self._returns[agent] = self._returns.get(agent, 0.0) + reward
            infos[agent] = {**infos.get(agent, {}), self._key: total}
        return observations, rewards, terminations, truncations, infos

    def memory(self) -> dict[str, Tree]:
        return {"returns": np.array([float(self._returns.get(agent, 0.0)) for agent in self.possible_agents])}

    def recall(self, memory: dict[str, Tree]) -> None:
        self._returns = dict(zip(self.possible_agents, memory["returns"].tolist(), strict=True))
