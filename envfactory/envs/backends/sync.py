"""`backend=sync`: one block of envs, in this process."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym

from envfactory.config.settings import Config
from envfactory.envs.backends.base import BlockVectorEnv, Call, Reset
from envfactory.envs.backends.block import Block, new_outputs
from envfactory.envs.backends.infos import Columns


class SyncEnv(BlockVectorEnv):
    def __init__(self, config: Config, first: gym.Env, make: Callable[[int], gym.Env]) -> None:
        super().__init__(config, first, make)
        self._outputs = new_outputs(first.observation_space, self.num_envs)
        self._block = Block(range(self.num_envs), self._layout, self._outputs)
        self.envs.append(first)
        try:
            self._block.fill(make)
        except BaseException:
            del self.envs[0]  # whoever made it closes it
            self.close()
            raise

    @property
    def envs(self) -> list[gym.Env]:
        return self._block.envs

    @envs.setter
    def envs(self, envs: list[gym.Env]) -> None:
        self._block.envs = envs

    def step(self, actions: Any) -> Any:
        return self._stepped([self._block.step(self._actions.read(actions, self.num_envs))])

    def _reset(self, requests: list[Reset]) -> Sequence[Columns]:
        return [self._block.reset(requests)]

    def _apply(self, calls: list[Call], harmless: type[Exception]) -> list[Any]:
        return self._block.apply(calls)

    def close_extras(self, **_: Any) -> None:
        self._block.close()
