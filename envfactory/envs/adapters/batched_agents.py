"""A pipeline on a simulator that steps many games by itself, as VMAS and JaxMARL do."""

from typing import Any

import numpy as np

from envfactory.arrays import Array, Tree, to_numpy
from envfactory.compiler import trees
from envfactory.envs.adapters.agents_layout import Info
from envfactory.envs.adapters.base import Seeds
from envfactory.envs.adapters.in_batch import InBatch
from envfactory.envs.adapters.parallel_vector import MultiAgentVectorEnv
from envfactory.envs.backends.agents import INFOS, REPORT


class BatchedAgentsEnv(InBatch, MultiAgentVectorEnv):
    """Its observations always carry the global state, and its `final_obs` is a whole batch."""

    def reset(self, *, seed: Seeds = None, options: dict | None = None) -> tuple[Tree, Info]:
        return self._give(super().reset(seed=seed, options=self.env.read_options(options)))

    def step(self, actions: Tree) -> tuple[Tree, Tree, Tree, Tree, Info]:
        shown, rewards, *rest = super().step(actions)
        rewards = trees.mapped(lambda paid: self._library.like_float(paid, self._last_report), rewards)
        return self._give((shown, rewards, *rest))

    def playing(self) -> Tree:
        return self._give(super().playing())

    def state(self) -> Tree:
        self._require_reset()
        return self._give(self._state_in(self._observations))

    def _reset_envs(self, seed: Seeds, options: dict | None) -> tuple[Tree, dict, np.ndarray]:
        observations, info, envs = super()._reset_envs(seed, options)
        self._meet(observations)
        self._observations, info = self._take((observations, info))
        return self._observations, info, envs

    def _simulate(self, actions: Tree) -> Any:
        result = self._take(super()._simulate(actions))
        self._observations, self._last_report = result[0], result[4][REPORT]
        if self._info_keys and not self._library.checks:
            infos = result[4][INFOS]
            self._require_info_keys({key for agent in self.possible_agents for key in infos.get(agent, ())} | {*infos})
        return result

    def _take(self, value: Tree) -> Tree:
        """The inverse of `_give`."""
        return trees.mapped(to_numpy, value) if self._library.host else value

    def _leaves(self, observations: Tree) -> list[Array]:
        return self._tuples.split(observations)

    def _last_observations(self, observations: Tree, info: Info, over: Array) -> Tree:
        return info["final_obs"]
