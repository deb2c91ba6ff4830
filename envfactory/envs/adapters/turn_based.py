"""A pipeline on a PettingZoo turn-based (AEC) env.

An agent's stream is what it meets at its own turns: one observation, and the sum of the rewards since its last move.
"""

import copy
from collections.abc import Hashable
from functools import cached_property
from time import time_ns
from typing import Any

import numpy as np
from pettingzoo import AECEnv
from pettingzoo.utils.wrappers import BaseWrapper

from envfactory.arrays import Array, Arrays, Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters.agents_base import AgentsAdapter
from envfactory.envs.adapters.episode_report import add_report, report_of
from envfactory.envs.backends.infos import owned
from envfactory.envs.shared_info import shared_info
from envfactory.envs.simulators.answers import read_reward
from envfactory.errors import ConfigError
from envfactory.pipeline import hand, step
from envfactory.pipeline.lineup import ADAPTER, Lineup, State, repeated
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.step import Ended

# Where one agent stands between two of its moves.
_SEAT = {
    "started": np.array(False),
    "moved": np.array(False),  # and the move's reward has not yet gone through the stages
    "taken": np.array(0.0),  # of its raw reward, what has gone through
    "given": np.array(0.0),  # what that became
    "earned": np.array(0.0),  # what it would have been given, if its turn came now
    "reward": np.array(0.0),  # of that, what the last turn brought
    "recorded": np.array(False),  # a finished agent may wait several steps for its last turn
    "sees": np.array(False),  # its last observation was not None
}
Due = tuple[Array, Arrays, Array, Array]  # a raw reward, its info, and whether its row is first, and waiting


def _pay(lineup: Lineup, state: State, due: Due) -> tuple[State, Array]:
    rewards, info, first, waiting = due
    return step.pay(lineup, step.restart(lineup, state, first), step.Step((), rewards, info, first, waiting=waiting))


def _would_pay(lineup: Lineup, state: State, due: Due) -> tuple[State, Array]:
    return state, _pay(lineup, state, due)[1]


def _would_show(lineup: Lineup, state: State, observation: Tree, due: Due) -> tuple[State, Tree]:
    return state, hand.show(lineup, _pay(lineup, state, due)[0], observation)[1]


def _would_end(lineup: Lineup, state: State) -> tuple[State, Ended]:
    return state, step.end(lineup, state, hand.YES, False)[1]


class TurnBasedEnv(AgentsAdapter, BaseWrapper):
    def __init__(self, env: AECEnv, config: Config, plan: Plan) -> None:
        BaseWrapper.__init__(self, env)
        self._attach(config, plan, keeps_shown=True)
        lineup = self._runner.lineup
        if spanning := [bound.path for bound in lineup.stages if bound.stage.spans_agents]:
            raise ConfigError(f"{spanning[0]} needs agents that move together, and this env is turn-based. Remove it.")
        self._rows = {agent: row for row, agent in enumerate(lineup.agents)}
        self._parts = {agent: part for part in lineup.parts for agent in part.agents}
        self._seats = self._runner.state[ADAPTER] = repeated(_SEAT, lineup.count)

    def reset(self, seed: int | None = None, options: dict | None = None) -> None:
        self.env.reset(seed=self._seeds(seed), options=options)
        self._clear(slice(None))
        self._runner.write(step.abandon(self._runner.state, self._mask(self._rows)))
        self._advance_state(starting=True)
        self._open_turn()

    def step(self, action: Tree) -> None:
        self._require_ready()
        agent = self.env.agent_selection
        if moves := bool(self.env.agents) and not self._is_over(agent):
            part = self._parts[agent]
            action = part.raw_actions.first(self._runner.of_agent(agent).run(hand.act, part.actions.read_alone(action)))
        self._ready = False
        self.env.step(action)
        self._clear(row := self._rows[agent])
        if moves:
            self._seats["started"][row] = self._seats["moved"][row] = True
            self._advance_state(starting=False, over=all(map(self._is_over, self.env.agents)))
        self._open_turn()

    def observe(self, agent: Hashable) -> Tree:
        """Has no side effect. Out of turn, it is what the agent would see if its turn came now."""
        self._require_reset()
        part = self._parts[agent]
        if agent == self.env.agent_selection and self.env.agents:
            sees = self._seats["sees"][self._rows[agent]]
            return part.observations.first(self._runner.of_agent(agent).shown()) if sees else None
        if (raw := self.env.observe(agent)) is None:
            return None
        given = part.raw_observations.read_alone(raw), self._due(agent, self._raw_reward(agent))
        return part.observations.first(self._runner.of_agent(agent, learns=False).run(_would_show, *given))

    # These four are worked out when they are first read in a turn, which may be the first after a checkpoint.

    @cached_property
    def rewards(self) -> dict[Any, float]:
        return self._of_seats("reward") if self._runner.lineup.rewarding else dict(self.env.rewards)

    @cached_property
    def _cumulative_rewards(self) -> dict[Any, float]:
        return self._of_seats("earned") if self._runner.lineup.rewarding else dict(self.env._cumulative_rewards)

    @cached_property
    def infos(self) -> dict[Any, dict[str, Any]]:
        env = self.env
        infos = {key: owned(info) for key, info in env.infos.items() if key in env.agents or key not in self._rows}
        self._mask_moves(infos)
        for agent in filter(self._is_paid_now, env.agents):
            if self._episode_key and self._is_over(agent):
                add_report(infos[agent], self._episode_key, report_of(self._ended(agent), 0))
            if self._raw_info:
                infos[agent]["raw_reward"] = self._seats["taken"].item(self._rows[agent])
        if self._raw_info and env.agents:
            infos[env.agent_selection]["raw_obs"] = copy.deepcopy(self._raw_observation)
        return infos

    @cached_property
    def _raw_observation(self) -> Tree:
        return self.env.observe(self.env.agent_selection)

    def go_on_from_checkpoint(self) -> None:
        for name in ("rewards", "_cumulative_rewards", "infos", "_raw_observation"):
            self.__dict__.pop(name, None)

    def _open_turn(self) -> None:
        self.go_on_from_checkpoint()
        env, seats, moment = self.env, self._seats, time_ns() if self._recorder else 0
        done = bool(env.agents) and all(map(self._is_over, env.agents))
        for agent in env.agents:
            # Those that wait are told what they would get if their turn came now, so that `rewards` is not late.
            if (now := self._is_paid_now(agent)) or self._runner.lineup.rewarding:
                row, earned = self._rows[agent], self._pay(agent, now)
                seats["reward"][row] = earned - seats["earned"][row]
                seats["earned"][row] += seats["reward"][row]  # to the bit, as PettingZoo's own test adds them up
            if self._recorder and self._is_over(agent) and not seats["recorded"][self._rows[agent]]:
                self._report(agent, self._heard(agent), self._ended(agent), 0, moment, done)
                seats["recorded"][self._rows[agent]] = True
        if done:
            self._require_metrics(hand.YES, map(self._heard, env.agents))
        if env.agents:
            agent, raw = env.agent_selection, self._raw_observation
            seats["sees"][self._rows[agent]] = raw is not None
            if raw is not None:
                self._runner.of_agent(agent).run(hand.show, self._parts[agent].raw_observations.read_alone(raw))
        self._ready = True

    def _pay(self, agent: Hashable, for_good: bool) -> float:
        """Process what the agent has earned since its last move, and return all of that as the policy gets it."""
        seats, row, raw = self._seats, self._rows[agent], self._raw_reward(agent)
        given = seats["given"].item(row)
        if seats["moved"][row] or raw != seats["taken"][row] or not seats["started"][row]:
            runner = self._runner.of_agent(agent, learns=for_good)
            given += runner.run(_pay if for_good else _would_pay, self._due(agent, raw)).item()
            if for_good:
                seats["started"][row], seats["moved"][row] = True, False
                seats["taken"][row], seats["given"][row] = raw, given
        return given

    def _due(self, agent: Hashable, raw: float) -> Due:
        seats, own = self._seats, slice(self._rows[agent], self._rows[agent] + 1)
        info = hand.info_columns([self._heard(agent)], self._info_keys) if self._info_keys else {}
        return raw - seats["taken"][own], info, ~seats["started"][own], ~seats["moved"][own]

    def _heard(self, agent: Hashable) -> dict[Any, Any]:
        infos = self.env.infos
        return {**shared_info(infos, self._rows), **infos.get(agent, {})}

    def _raw_reward(self, agent: Hashable) -> float:
        return read_reward(self.env._cumulative_rewards.get(agent, 0.0))

    def _is_over(self, agent: Hashable) -> bool:
        return self.env.terminations[agent] or self.env.truncations[agent]

    def _is_paid_now(self, agent: Hashable) -> bool:
        """A finished agent is paid at once, though it may wait several steps for its last turn."""
        return self._is_over(agent) or agent == self.env.agent_selection

    def _ended(self, agent: Hashable) -> Ended:
        return Ended(*self._runner.of_agent(agent, learns=False).run(_would_end))

    def _of_seats(self, name: str) -> dict[Any, float]:
        return {agent: self._seats[name].item(self._rows[agent]) for agent in self.env.agents}

    def _clear(self, rows: int | slice) -> None:
        for array in self._seats.values():
            array[rows] = 0
