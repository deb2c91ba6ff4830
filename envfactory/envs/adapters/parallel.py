"""A pipeline on a PettingZoo parallel env."""

import copy
from collections.abc import Hashable, Mapping
from time import time_ns
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from envfactory.arrays import Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters import agents_step
from envfactory.envs.adapters.agents_base import AgentsAdapter
from envfactory.envs.backends.infos import owned
from envfactory.envs.shared_info import shared_info
from envfactory.envs.simulators import answers
from envfactory.errors import DataError
from envfactory.pipeline import step
from envfactory.pipeline.hand import YES, info_columns
from envfactory.pipeline.lineup import ADAPTER
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.step import Batches, Ended
from envfactory.spaces.nest import Nest
from envfactory.stages.wrapper import still_playing

ByAgent = dict[Any, Any]


class ParallelAgentsEnv(AgentsAdapter, BaseParallelWrapper):
    def __init__(self, env: ParallelEnv, config: Config, plan: Plan) -> None:
        BaseParallelWrapper.__init__(self, env)
        self._attach(config, plan)
        self._everyone, self._parts = frozenset(self._row_agents), self._runner.lineup.parts
        self._all, self._none = self._mask(self._everyone), self._mask(())
        self._runner.state[ADAPTER] = {"left": self._mask(())}
        self._left: set[Hashable] = set()  # agents whose episode is over, though the env may go on listing them

    @property
    def agents(self) -> list[Any]:
        return [agent for agent in self.env.agents if agent not in self._left] if self._left else self.env.agents

    def go_on_from_checkpoint(self) -> None:
        self._left = {self._row_agents[row] for row in np.flatnonzero(self._runner.state[ADAPTER]["left"])}

    def _note_left(self, agents: set[Hashable]) -> None:
        self._left, self._runner.state[ADAPTER]["left"][:] = agents, self._mask(agents)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[ByAgent, ByAgent]:
        observations, infos = answers.reset(self.env, seed=self._seeds(seed), options=options)
        self._note_left(set())
        first = self._mask(set(present := [agent for agent in self.env.agents if agent in observations]))
        shown = self._runner.run(agents_step.start, self._batches(observations, self._all), self._all, first, first)
        infos = self._infos(infos, present)
        self._drop_tallies(*(infos[agent] for agent in present))
        for agent in present if self._raw_info else ():
            infos[agent]["raw_obs"] = copy.deepcopy(observations[agent])
        self._advance_state(starting=True)
        self._ready = True
        return self._by_agent(shown, observations, present), infos

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        if not self._ready:
            self._require_ready()
        over = self._episodes["over"] if self._runner.lineup.library.any(self._episodes["over"]) else self._none
        actions = self._act(actions, over)
        self._ready = False
        try:
            observations, rewards, terminations, truncations, infos = self.env.step(actions)
        except ValueError as error:
            answers.name_old_api(error)
            raise
        present, last, *masks = self._boundaries(observations, terminations, truncations, over)
        try:
            raw_rewards = np.array([float(rewards[agent]) for agent in self._row_agents])
        except (KeyError, TypeError):
            raw_rewards = np.array([answers.read_reward(rewards.get(agent, 0.0)) for agent in self._row_agents])
        infos, columns = self._infos(infos, present), {}
        if self._info_keys:
            columns = info_columns(self._heard(infos), self._info_keys)
            self._drop_tallies(*(infos[agent] for agent in present))
        raw = self._batches(observations, over)
        shown, paid = self._runner.run(agents_step.observe, raw, raw_rewards, columns, *masks)

        rewards = dict(zip(self._row_agents, paid.tolist(), strict=True))
        if present is not self._row_agents:
            here = set(present)  # a team may go on paying others
            rewards = {agent: reward for agent, reward in rewards.items() if reward or agent in here}
        if last is not self._none and last.any():
            ended, moment = Ended(*self._runner.run(step.end, last, False)), time_ns()
            if done := not self.agents:
                self._require_metrics(YES, self._heard(infos))
            shared = shared_info(infos, self._everyone)
            for row in np.flatnonzero(last).tolist():
                self._report(self._row_agents[row], infos[self._row_agents[row]], ended, row, moment, done, shared)
        if self._raw_info:
            earned = dict(zip(self._row_agents, raw_rewards.tolist(), strict=True))
            for agent in present:
                infos[agent] |= {"raw_obs": copy.deepcopy(observations.get(agent)), "raw_reward": earned[agent]}
        if self._state_runner:
            self._advance_state(starting=False, over=not self.agents)
        self._ready = True
        return self._by_agent(shown, observations, present), rewards, {**terminations}, {**truncations}, infos

    def _heard(self, infos: ByAgent) -> list[Mapping[str, object]]:
        shared = shared_info(infos, self._everyone)
        return [shared | infos.get(agent, {}) for agent in self._row_agents]

    def _boundaries(
        self, observations: ByAgent, terminations: ByAgent, truncations: ByAgent, over: np.ndarray
    ) -> tuple[list[Any], np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The agents that have a part in this step, and the rows that are last, first, absent and seen."""
        ends = any(terminations.values()) or any(truncations.values())
        everyone_stays = not ends and len(self.env.agents) == len(self._everyone)
        if over is self._none and everyone_stays and observations.keys() >= self._everyone:
            return self._row_agents, self._none, self._none, self._none, self._all
        flagged = {agent for agent in self.env.agents if terminations.get(agent) or truncations.get(agent)}
        seen, staying = self._mask(observations), self._mask(set(still_playing(self.env, terminations, truncations)))
        arriving = over & seen & self._mask(set(self.env.agents) - (self._left & flagged))
        absent = over & ~arriving
        self._note_left(flagged)
        present = [agent for agent, gone in zip(self._row_agents, absent, strict=True) if not gone]
        return present, ~absent & ~staying, arriving, absent, seen

    def _act(self, actions: ByAgent, over: np.ndarray) -> ByAgent:
        """Only agents that are present act."""
        if not actions.keys() <= self._everyone:
            stranger = next(agent for agent in actions if agent not in self._everyone)
            raise DataError(f"there is an action for {stranger!r}, which is not in possible_agents")
        if over is not self._none:
            playing = set(self.agents)
            actions = {agent: action for agent, action in actions.items() if agent in playing}
        given = tuple([_batch(part.actions, part.agents, actions) for part in self._parts])
        acting = self._all if len(actions) == len(self._everyone) else self._mask(actions)
        sent: ByAgent = {}
        for part, batch in zip(self._parts, self._runner.run(step.act, given, acting), strict=True):
            sent.update(zip(part.agents, part.raw_actions.rows(batch, part.count), strict=True))
        return sent if acting is self._all else {agent: sent[agent] for agent in actions}

    def _batches(self, observations: ByAgent, over: np.ndarray) -> Batches:
        if over is not self._none:  # what an env says of an agent that has left may be anything
            here = {agent for agent, gone in zip(self._row_agents, over, strict=True) if not gone}
            here.update(self.env.agents)
            observations = {agent: value for agent, value in observations.items() if agent in here}
        return tuple([_batch(part.raw_observations, part.agents, observations) for part in self._parts])

    def _by_agent(self, shown: Batches, observations: ByAgent, present: list[Any]) -> ByAgent:
        """Entries for agents that have left are dropped. Others, such as "common", are not ours to change."""
        seen = dict(observations)
        for part, batch in zip(self._parts, shown, strict=True):
            seen.update(zip(part.agents, part.observations.rows(batch, part.count), strict=True))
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
