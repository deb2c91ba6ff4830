"""A pipeline on a PettingZoo parallel env."""

import copy
from collections.abc import Hashable
from time import time_ns
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from envfactory.arrays import Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters.agents_base import AgentsAdapter
from envfactory.envs.adapters.episode_report import add_report
from envfactory.envs.backends.infos import owned
from envfactory.envs.simulators import answers
from envfactory.errors import DataError
from envfactory.pipeline.driver import Boundaries
from envfactory.pipeline.hand import info_columns
from envfactory.pipeline.plan import Plan
from envfactory.spaces.nest import Nest
from envfactory.stages.wrappers.base import still_playing

ByAgent = dict[Any, Any]


class ParallelAgentsEnv(AgentsAdapter, BaseParallelWrapper):
    def __init__(self, env: ParallelEnv, config: Config, plan: Plan) -> None:
        BaseParallelWrapper.__init__(self, env)
        self._attach(config, plan)
        self._everyone = frozenset(self._row_agents)
        self._left: set[Hashable] = set()  # agents whose episode is over, though the env may go on listing them

    @property
    def agents(self) -> list[Any]:
        return [agent for agent in self.env.agents if agent not in self._left] if self._left else self.env.agents

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[ByAgent, ByAgent]:
        observations, infos = answers.reset(self.env, seed=self._seeds(seed), options=options)
        self._left, present = set(), [agent for agent in self.env.agents if agent in observations]
        self._episodes.abandon(self._mask(self._everyone))
        shown = self._driver.start(self._batches(observations), self._mask(set(present)))
        infos = self._infos(infos, present)
        for agent in present if self._raw_info else ():
            infos[agent]["raw_obs"] = copy.deepcopy(observations[agent])
        self._advance_state(starting=True)
        self._ready = True
        return self._by_agent(shown, observations, present), infos

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        if not self._ready:
            self._require_ready()
        actions = self._act(actions)
        self._ready = False
        try:
            observations, rewards, terminations, truncations, infos = self.env.step(actions)
        except ValueError as error:
            answers.name_old_api(error)
            raise
        present, boundaries = self._boundaries(observations, terminations, truncations)
        try:
            raw_rewards = np.array([float(rewards[agent]) for agent in self._row_agents])
        except (KeyError, TypeError):
            raw_rewards = np.array([answers.read_reward(rewards.get(agent, 0.0)) for agent in self._row_agents])
        infos, columns = self._infos(infos, present), {}
        if self._info_keys:
            columns = info_columns([infos.get(agent, {}) for agent in self._row_agents], self._info_keys)
        shown, paid, ended = self._driver.step(self._batches(observations), raw_rewards, boundaries, columns)

        rewards = dict(zip(self._row_agents, paid.tolist(), strict=True))
        if boundaries:
            rewards = {agent: rewards[agent] for agent in present}
        if ended:
            moment = time_ns()
            for row in np.flatnonzero(ended.rows):
                agent, earned, length = self._row_agents[row], ended.returns.item(row), ended.lengths.item(row)
                if self._recorder:
                    self._recorder.add(agent, infos[agent], earned, length, moment)
                if self._episode_key:
                    add_report(infos[agent], self._episode_key, {"r": earned, "l": length})
        if self._raw_info:
            raw = dict(zip(self._row_agents, raw_rewards.tolist(), strict=True))
            for agent in present:
                infos[agent] |= {"raw_obs": copy.deepcopy(observations.get(agent)), "raw_reward": raw[agent]}
        if self._state_driver:
            self._advance_state(starting=False, over=not self.agents)
        self._ready = True
        return self._by_agent(shown, observations, present), rewards, {**terminations}, {**truncations}, infos

    def _boundaries(
        self, observations: ByAgent, terminations: ByAgent, truncations: ByAgent
    ) -> tuple[list[Any], Boundaries | None]:
        """The agents that have a part in this step, and where each is in its episode."""
        over, ends = self._episodes.over, any(terminations.values()) or any(truncations.values())
        everyone_stays = not ends and len(self.env.agents) == len(self._everyone)
        if over is None and everyone_stays and observations.keys() >= self._everyone:
            return self._row_agents, None
        flagged = {agent for agent in self.env.agents if terminations.get(agent) or truncations.get(agent)}
        seen, staying = self._mask(observations), self._mask(set(still_playing(self.env, terminations, truncations)))
        over = np.zeros_like(seen) if over is None else over
        arriving = over & seen & self._mask(set(self.env.agents) - (self._left & flagged))
        absent, self._left = over & ~arriving, flagged
        last = ~absent & ~staying
        first = arriving if arriving.any() else None
        present = [agent for agent, gone in zip(self._row_agents, absent, strict=True) if not gone]
        return present, Boundaries(first, last if last.any() else None, absent=absent, waiting=first, unseen=~seen)

    def _act(self, actions: ByAgent) -> ByAgent:
        """Only agents that are present act."""
        if not actions.keys() <= self._everyone:
            stranger = next(agent for agent in actions if agent not in self._everyone)
            raise DataError(f"there is an action for {stranger!r}, which is not in possible_agents")
        if self._episodes.over is not None:
            playing = set(self.agents)
            actions = {agent: action for agent, action in actions.items() if agent in playing}
        groups = self._driver.groups
        batches = [_batch(rows.actions, rows.agents, actions) for rows in groups]
        self._ready = self._actions_can_be_retried
        sent: ByAgent = {}
        acting = None if len(actions) == len(self._everyone) else self._mask(actions)
        for place, rows in enumerate(groups):
            batch = self._driver.act(rows, batches[place], None if acting is None else acting[rows.span])
            sent.update(zip(rows.agents, rows.raw_actions.rows(batch, rows.count), strict=True))
        return sent if acting is None else {agent: sent[agent] for agent in actions}

    def _batches(self, observations: ByAgent) -> list[Tree]:
        over = self._episodes.over
        if over is not None:  # what an env says of an agent that has left may be anything
            here = {agent for agent, gone in zip(self._row_agents, over, strict=True) if not gone}.union(
                self.env.agents
            )
            observations = {agent: value for agent, value in observations.items() if agent in here}
        return [_batch(rows.raw_observations, rows.agents, observations) for rows in self._driver.groups]

    def _by_agent(self, shown: list[Tree], observations: ByAgent, present: list[Any]) -> ByAgent:
        """Entries for agents that have left are dropped. Others, such as "common", are not ours to change."""
        seen = dict(observations)
        for place, rows in enumerate(self._driver.groups):
            seen.update(zip(rows.agents, rows.observations.rows(shown[place], rows.count), strict=True))
        if len(present) == len(observations) == len(seen) == len(self._everyone):
            return seen
        kept = set(present)
        return {
            key: seen[key] if key in kept else owned(value)
            for key, value in observations.items()
            if key in kept or key not in self._everyone
        }

    def _infos(self, infos: ByAgent, present: list[Any]) -> ByAgent:
        own: ByAgent = {agent: owned({**info}) if (info := infos.get(agent)) else {} for agent in present}
        if not infos.keys() <= self._everyone:
            own |= {key: owned(value) for key, value in infos.items() if key not in self._everyone}
        if self._masked:
            self._mask_moves(own)
        return own


def _batch(nest: Nest, agents: list[Any], values: ByAgent) -> Tree:
    """With zeros for the agents that have no value."""
    try:
        found = [values[agent] for agent in agents]
    except KeyError:
        blank = nest.first(nest.zeros(1))
        found = [values.get(agent, blank) for agent in agents]
    return nest.read_rows(found)
