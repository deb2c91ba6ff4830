"""What the parallel and the turn-based adapters share."""

import copy
from collections.abc import Container, Hashable

import numpy as np

from envfactory.arrays import Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters.base import Adapter
from envfactory.pipeline.plan import Plan
from envfactory.spaces.structure import Space


class AgentsAdapter(Adapter):
    """Mixed into a PettingZoo wrapper. Each agent is one row."""

    def _attach(self, config: Config, plan: Plan) -> None:
        super()._attach(config, plan)
        self._row_agents = self._driver.layout.agents
        groups = {agent: plan.group_of(agent) for agent in plan.blueprint.agents}
        self._masked = {agent: group for agent, group in groups.items() if group.info_mask is not None}
        # Each agent has space objects of its own, since seeding one must not seed another's.
        self.observation_spaces = {agent: copy.deepcopy(group.observation_space) for agent, group in groups.items()}
        self.action_spaces = {agent: copy.deepcopy(group.action_space) for agent, group in groups.items()}
        if plan.state:
            self.state_space = plan.state.observation_space
        elif plan.blueprint.state_space is not None:
            self.state_space = plan.blueprint.state_space

    def observation_space(self, agent: Hashable) -> Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: Hashable) -> Space:
        return self.action_spaces[agent]

    def state(self) -> Tree:
        """The global state after `state_filters`. It is counted once for each step, however often it is read."""
        self._require_reset()
        if (driver := self._state_driver) and driver.shown:
            return copy.deepcopy(driver.groups[0].observations.first(driver.shown[0]))
        return copy.deepcopy(self.env.state())

    def _advance_state(self, starting: bool, over: bool = False) -> None:
        if not (driver := self._state_driver):
            return
        try:
            state = self.env.state()
        except Exception:
            if over:  # some envs, such as Multiwalker, take their world apart in the last step
                return
            raise
        raw = [driver.groups[0].raw_observations.read_one(state)]
        driver.shown = driver.start(raw) if starting else driver.step(raw, np.zeros(1))[0]

    def _mask_moves(self, infos: dict[Hashable, dict]) -> None:
        for agent in self._masked.keys() & infos.keys():
            self._masked[agent].mask_moves(infos[agent])

    def _mask(self, agents: Container[Hashable]) -> np.ndarray:
        return np.array([agent in agents for agent in self._row_agents])
