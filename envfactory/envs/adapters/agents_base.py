"""What the parallel and the turn-based adapters share."""

import copy
from collections.abc import Container, Hashable

import numpy as np

from envfactory.arrays import Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters import agents_step
from envfactory.envs.adapters.base import Adapter
from envfactory.pipeline import hand
from envfactory.pipeline.plan import Plan
from envfactory.spaces.structure import Space


class AgentsAdapter(Adapter):
    """Mixed into a PettingZoo wrapper. Each agent is one row."""

    def _attach(self, config: Config, plan: Plan, keeps_shown: bool = False) -> None:  # type: ignore[override]
        super()._attach(config, plan, keeps_shown)
        self._row_agents = self._runner.lineup.agents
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
        if runner := self._state_runner:
            return runner.lineup.parts[0].observations.first(runner.shown())
        return copy.deepcopy(self.env.state())

    def _advance_state(self, starting: bool, over: bool = False) -> None:
        if not (runner := self._state_runner):
            return
        try:
            state = self.env.state()
        except Exception:
            if over:  # some envs, such as Multiwalker, take their world apart in the last step
                return
            raise
        raw = runner.lineup.parts[0].raw_observations.read_one(state)
        runner.run(agents_step.show_state, raw, hand.YES if starting else hand.NO, hand.YES)

    def _mask_moves(self, infos: dict[Hashable, dict]) -> None:
        for agent in self._masked.keys() & infos.keys():
            self._masked[agent].mask_moves(infos[agent])

    def _mask(self, agents: Container[Hashable]) -> np.ndarray:
        return np.array([agent in agents for agent in self._row_agents])
