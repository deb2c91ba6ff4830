"""The tally for many agents. Imported on demand, since PettingZoo is optional."""

from typing import Any

from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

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
            for agent in acting:
                self.tallies.setdefault(agent, Tally(self._wanted)).add(result[4].get(agent, {}))
        return result


class ParallelSums(BaseParallelWrapper):
    def __init__(self, env: ParallelEnv, frames: ParallelFrames) -> None:
        super().__init__(env)
        self._beneath = frames

    def step(self, actions: dict) -> Any:
        tallies = self._beneath.tallies = {}
        *outcome, infos = self.env.step(actions)
        self._beneath.tallies = None
        return *outcome, {**infos, **{agent: one.put_into(infos.get(agent, {})) for agent, one in tallies.items()}}
