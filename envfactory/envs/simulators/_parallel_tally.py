"""The tally for many agents. Imported on demand, since PettingZoo is optional."""

from typing import Any

from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from envfactory.envs.shared_info import shared_info
from envfactory.envs.simulators.tally import Tally, Wanted


class ParallelFrames(BaseParallelWrapper):
    def __init__(self, env: ParallelEnv, wanted: Wanted) -> None:
        super().__init__(env)
        self._wanted = wanted
        self.tallies: dict[Any, Tally] | None = None  # only during a step of the wrapper above

    def step(self, actions: dict) -> Any:
        acting = list(self.env.agents)
        result = self.env.step(actions)
        if self.tallies is not None:
            shared = shared_info(result[4], set(self.possible_agents))
            for agent in acting:
                self.tallies.setdefault(agent, Tally(self._wanted)).add({**shared, **result[4].get(agent, {})})
        return result


class ParallelSums(BaseParallelWrapper):
    def __init__(self, env: ParallelEnv, frames: ParallelFrames) -> None:
        super().__init__(env)
        self._beneath = frames

    def step(self, actions: dict) -> Any:
        tallies = self._beneath.tallies = {}
        *outcome, infos = self.env.step(actions)
        self._beneath.tallies = None
        shared, infos = shared_info(infos, set(self.possible_agents)), {**infos}
        for agent, tally in tallies.items():
            own = infos.get(agent, {})
            infos[agent] = {**own, **tally.sums({**shared, **own})}
        return *outcome, infos
