"""A pipeline on a PettingZoo turn-based (AEC) env.

An agent's stream is what it meets at its own turns: one observation, and the sum of the rewards since its last move.
"""

import copy
from typing import Any

from pettingzoo import AECEnv
from pettingzoo.utils.wrappers import BaseWrapper

from envfactory.envs.adapters.agents_base import AgentsAdapter
from envfactory.envs.adapters.attachment import Attachment
from envfactory.pipeline.runner import Row


class TurnBasedEnv(AgentsAdapter, BaseWrapper):
    def __init__(self, env: AECEnv, attachment: Attachment) -> None:
        BaseWrapper.__init__(self, env)
        self._attach(attachment)
        runners = attachment.runners
        self._rows = {agent: Row(runner, row) for runner in runners for row, agent in enumerate(runner.agents)}
        self._changes_rewards = any(runner.changes_rewards for runner in runners)
        self._episodes: dict[Any, dict[str, Any]] = {}  # of the agents that have had a turn
        self._last_rewards: dict[Any, float] = {}  # raw, of the agents whose episode is over

    def reset(self, seed: int | None = None, options: dict | None = None) -> None:
        self.env.reset(seed=self._attachment.seeds(seed), options=options)
        self._episodes, self._last_rewards = {}, {}
        self._cumulative_rewards: dict[Any, float] = {}
        self._advance_state(starting=True)
        self._open_turn()

    def step(self, action: Any) -> None:
        self._attachment.require_reset()
        agent = self.env.agent_selection
        moves = bool(self.env.agents) and not self._is_over(agent)
        self.env.step(self._rows[agent].act(action) if moves else action)
        self._cumulative_rewards[agent] = 0.0
        if moves:
            self._episodes[agent]["l"] += 1
            self._advance_state(starting=False)
        else:
            self._episodes.pop(agent, None)
            self._last_rewards.pop(agent, None)
        self._open_turn()

    def observe(self, agent: Any) -> Any:
        """Has no side effect. Out of turn, it is what the agent would see if its turn came now."""
        self._attachment.require_reset()
        if agent == self.env.agent_selection and self.env.agents:
            return copy.deepcopy(self._observation)
        raw = self.env.observe(agent)
        return None if raw is None else self._rows[agent].peek(raw, starting=agent not in self._episodes)

    def _is_over(self, agent: Any) -> bool:
        return self.env.terminations[agent] or self.env.truncations[agent]

    def _open_turn(self) -> None:
        env = self.env
        self.infos = {agent: {**env.infos[agent]} for agent in env.agents}
        self.rewards = dict.fromkeys(env.agents, 0.0)
        for agent in env.agents:
            if self._is_over(agent) or agent == env.agent_selection:
                self._settle(agent)
        if not self._changes_rewards:  # then they need not wait for the agent's turn
            self.rewards, self._cumulative_rewards = dict(env.rewards), dict(env._cumulative_rewards)
        else:
            owed = self._cumulative_rewards
            self._cumulative_rewards = {agent: owed.get(agent, 0.0) + reward for agent, reward in self.rewards.items()}
        if env.agents:
            raw = env.observe(env.agent_selection)
            self._observation = None if raw is None else self._rows[env.agent_selection].observe(raw)
            if self._raw_info:
                self.infos[env.agent_selection]["raw_obs"] = copy.deepcopy(raw)

    def _settle(self, agent: Any) -> None:
        """Process what the agent has earned since its last move."""
        row, raw = self._rows[agent], Row.read_reward(self.env._cumulative_rewards[agent])
        if agent not in self._episodes:
            self._episodes[agent] = {"r": 0.0, "l": 0}
            row.restart()
        episode = self._episodes[agent]
        # A finished agent is paid at once, though it may wait several steps for its last turn.
        unpaid = raw - self._last_rewards.get(agent, 0.0)
        if unpaid or (episode["l"] and agent not in self._last_rewards):
            episode["r"] += unpaid
            self.rewards[agent] = row.reward(unpaid)
        if self._is_over(agent):
            self._last_rewards[agent] = raw
            self.infos[agent]["episode"] = dict(episode)
        if self._raw_info:
            self.infos[agent]["raw_reward"] = raw
