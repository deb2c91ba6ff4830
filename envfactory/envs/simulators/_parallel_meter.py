"""The meter for many agents. Imported on demand, since PettingZoo is optional."""

from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper

from envfactory.envs.simulators.meter import SIMULATOR_RETURN


class ParallelMeter(BaseParallelWrapper):
    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        self._returns: dict[Any, float] = {}
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: dict) -> Any:
        observations, rewards, terminations, truncations, infos = self.env.step(actions)
        infos = {**infos}
        for agent, reward in rewards.items():
            total = self._returns[agent] = self._returns.get(agent, 0.0) + reward
            infos[agent] = {**infos.get(agent, {}), SIMULATOR_RETURN: total}
        return observations, rewards, terminations, truncations, infos
