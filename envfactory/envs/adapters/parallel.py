"""A pipeline on a PettingZoo parallel env."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from envfactory.envs.adapters.agents_base import AgentsAdapter
from envfactory.envs.adapters.attachment import Attachment
from envfactory.errors import DataError
from envfactory.pipeline.runner import Row, Runner
from envfactory.stages import Rows

_MOST_ROSTERS = 256


class ParallelAgentsEnv(AgentsAdapter, BaseParallelWrapper):
    def __init__(self, env: ParallelEnv, attachment: Attachment) -> None:
        BaseParallelWrapper.__init__(self, env)
        self._attach(attachment)
        self._rosters: dict[tuple[Any, ...], list[tuple[Runner, list[Any], Rows]]] = {}
        self._returns: dict[Any, float] = {}  # of the agents whose episode is under way
        self._started: dict[Any, int] = {}
        self._steps = 0

    @property
    def agents(self) -> list[Any]:
        return self.env.agents

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        observations, infos = self.env.reset(seed=self._attachment.seeds(seed), options=options)
        self._returns, self._steps = {}, 0
        self._welcome(observations)
        infos = {agent: {**infos.get(agent, {})} for agent in self._returns}
        if self._raw_info:
            for agent, info in infos.items():
                info["raw_obs"] = copy.deepcopy(observations[agent])
        self._advance_state(starting=True)
        return self._observe(observations), infos

    def step(self, actions: dict) -> Any:
        self._attachment.require_reset()
        observations, rewards, terminations, truncations, infos = self.env.step(self._act(actions))
        self._steps += 1
        returns = self._returns
        newcomers = () if observations.keys() <= returns.keys() else self._welcome(observations)
        try:
            raw_rewards = {agent: float(rewards[agent]) for agent in returns}
        except (KeyError, TypeError):
            raw_rewards = {agent: Row.read_reward(rewards.get(agent, 0.0)) for agent in returns}
        for agent, reward in raw_rewards.items():
            returns[agent] += reward
        infos = {agent: {**infos[agent]} if agent in infos else {} for agent in returns}
        if self._raw_info:
            for agent, info in infos.items():
                info["raw_obs"], info["raw_reward"] = copy.deepcopy(observations.get(agent)), raw_rewards[agent]

        # Appearing is no transition, so a newcomer's reward counts only if there is one.
        paid = [agent for agent in returns if agent not in newcomers or raw_rewards[agent]] if newcomers else returns
        for runner, agents, rows in self._roster(paid):
            if runner.needs_rewards:
                batch = np.array([raw_rewards[agent] for agent in agents])
                raw_rewards.update(zip(agents, runner.reward(batch, rows).tolist(), strict=True))
        seen = self._observe(observations)
        if self._state_row:
            self._advance_state(starting=False)
        if any(terminations.values()) or any(truncations.values()) or len(self.env.agents) < len(returns):
            self._report_episodes(terminations, truncations, infos)
        return seen, raw_rewards, {**terminations}, {**truncations}, infos

    def _roster(self, present: Iterable[Any]) -> list[tuple[Runner, list[Any], Rows]]:
        """For each group with an agent present: its runner, those agents, and their rows."""
        key = tuple(present)
        if (roster := self._rosters.get(key)) is None:
            if len(self._rosters) >= _MOST_ROSTERS:
                self._rosters.clear()
            roster = self._rosters[key] = []
            wanted = set(key)
            for runner in self._attachment.runners:
                if index := [row for row, agent in enumerate(runner.agents) if agent in wanted]:
                    roster.append((runner, [runner.agents[row] for row in index], runner.rows(np.array(index))))
        return roster

    def _act(self, actions: dict) -> dict:
        """Only agents that are present act."""
        env_actions: dict = {}
        if not actions.keys() <= self._returns.keys():
            if strangers := [agent for agent in actions if agent not in self.action_spaces]:
                raise DataError(f"there is an action for {strangers[0]!r}, which is not in possible_agents")
            actions = {agent: action for agent, action in actions.items() if agent in self.env.agents}
        for runner, agents, rows in self._roster(actions):
            batch = runner.act(runner.actions.read_rows([actions[agent] for agent in agents]), rows)
            env_actions.update(zip(agents, runner.raw_actions.rows(batch, len(agents)), strict=True))
        return env_actions

    def _welcome(self, observations: dict) -> list[Any]:
        """Start an episode for each agent that has just appeared."""
        newcomers = [agent for agent in self.env.agents if agent in observations and agent not in self._returns]
        for runner, _, rows in self._roster(newcomers):
            runner.restart(rows.index)
        self._returns |= dict.fromkeys(newcomers, 0.0)
        self._started |= dict.fromkeys(newcomers, self._steps)
        return newcomers

    def _observe(self, observations: dict) -> dict:
        if observations.keys() == self._returns.keys():
            seen, present = {**observations}, observations
        else:  # entries for agents that have left are dropped; others, such as "common", are not ours to change
            present = {agent: None for agent in observations if agent in self._returns}
            seen = {
                key: value for key, value in observations.items() if key in present or key not in self.action_spaces
            }
        for runner, agents, rows in self._roster(present):
            batch = runner.observe(runner.raw_observations.read_rows([observations[agent] for agent in agents]), rows)
            seen.update(zip(agents, runner.observations.rows(batch, len(agents)), strict=True))
        return seen

    def _report_episodes(self, terminations: dict, truncations: dict, infos: dict) -> None:
        staying = set(self.env.agents)
        for agent in list(self._returns):
            if terminations.get(agent) or truncations.get(agent) or agent not in staying:
                infos[agent]["episode"] = {"r": self._returns.pop(agent), "l": self._steps - self._started[agent]}
