"""A pipeline on a PettingZoo turn-based (AEC) env.

An agent's stream is what it meets at its own turns: one observation, and the sum of the rewards since its last move.
"""

import copy
import dataclasses
from collections.abc import Hashable
from time import time_ns

import numpy as np
from pettingzoo import AECEnv
from pettingzoo.utils.wrappers import BaseWrapper

from envfactory.arrays import Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters.agents_base import AgentsAdapter
from envfactory.envs.adapters.episode_report import add_report
from envfactory.envs.backends.infos import owned
from envfactory.envs.simulators.answers import read_reward
from envfactory.errors import ConfigError
from envfactory.pipeline.driver import Boundaries, Driver
from envfactory.pipeline.hand import info_columns
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.row_layout import RowLayout


@dataclasses.dataclass
class _Seat:
    """Where one agent stands between two of its moves."""

    started: bool = False
    moved: bool = False  # and the move's reward has not yet gone through the stages
    taken: float = 0.0  # of its raw reward, what has gone through
    given: float = 0.0  # what that became
    recorded: bool = False  # a finished agent may wait several steps for its last turn


class TurnBasedEnv(AgentsAdapter, BaseWrapper):
    def __init__(self, env: AECEnv, config: Config, plan: Plan) -> None:
        BaseWrapper.__init__(self, env)
        self._attach(config, plan)
        layout = self._driver.layout
        if spanning := [link.bound.path for link in layout.links if link.stage.spans_agents]:
            raise ConfigError(f"{spanning[0]} needs agents that move together, and this env is turn-based. Remove it.")
        self._frozen = RowLayout(plan, {group: group.agents for group in plan.groups})
        self._frozen.link(layout.library, learn=False)
        self._places = {
            agent: (place, row) for place, rows in enumerate(layout.groups) for row, agent in enumerate(rows.agents)
        }
        self._alone = {agent: self._mask([agent]) for agent in self._row_agents}
        self._seats: dict[Hashable, _Seat] = {}

    def reset(self, seed: int | None = None, options: dict | None = None) -> None:
        self.env.reset(seed=self._seeds(seed), options=options)
        self._seats = {}
        self._cumulative_rewards: dict[Hashable, float] = {}
        self._advance_state(starting=True)
        self._open_turn()

    def step(self, action: Tree) -> None:
        self._require_ready()
        agent = self.env.agent_selection
        moves = bool(self.env.agents) and not self._is_over(agent)
        if moves:
            place, row = self._places[agent]
            rows = self._driver.groups[place]
            batch = rows.actions.read_one(action)
            self._ready = self._actions_can_be_retried
            action = rows.raw_actions.first(self._driver.act_in_row(rows, batch, row))
        self.env.step(action)
        self._ready, self._cumulative_rewards[agent] = False, 0.0
        if moves:
            self._seats[agent] = _Seat(started=True, moved=True)
            self._advance_state(starting=False, over=all(map(self._is_over, self.env.agents)))
        else:
            self._seats.pop(agent, None)
        self._open_turn()

    def observe(self, agent: Hashable) -> Tree:
        """Has no side effect. Out of turn, it is what the agent would see if its turn came now."""
        self._require_reset()
        if agent == self.env.agent_selection and self.env.agents:
            return copy.deepcopy(self._observation)
        if (raw := self.env.observe(agent)) is None:
            return None
        driver = self._look_ahead()
        self._pay(driver, agent, copy.copy(self._seats.get(agent, _Seat())))
        return self._observe(driver, agent, raw)

    def _is_over(self, agent: Hashable) -> bool:
        return self.env.terminations[agent] or self.env.truncations[agent]

    def _look_ahead(self) -> Driver:
        return Driver(self._frozen, copy.deepcopy(self._driver.state))

    def _open_turn(self) -> None:
        env, earned, moment = self.env, {}, time_ns() if self._recorder else 0
        self.infos = {
            key: owned(info) for key, info in env.infos.items() if key in env.agents or key not in self._alone
        }
        self._mask_moves(self.infos)
        for agent in env.agents:
            seat = self._seats.setdefault(agent, _Seat())
            # A finished agent is paid at once, though it may wait several steps for its last turn.
            if self._is_over(agent) or agent == env.agent_selection:
                earned[agent] = self._pay(self._driver, agent, seat)
                self._report(agent, seat, moment)
            elif self._driver.layout.rewarding:  # what it would get if its turn came now, so that `rewards` is not late
                earned[agent] = self._pay(self._look_ahead(), agent, copy.copy(seat))
        if self._driver.layout.rewarding:
            before = {agent: self._cumulative_rewards.get(agent, 0.0) for agent in env.agents}
            self.rewards = {agent: earned[agent] - before[agent] for agent in env.agents}
            self._cumulative_rewards = {agent: before[agent] + self.rewards[agent] for agent in env.agents}
        else:
            self.rewards, self._cumulative_rewards = dict(env.rewards), dict(env._cumulative_rewards)
        if env.agents:
            raw = env.observe(env.agent_selection)
            self._observation = None if raw is None else self._observe(self._driver, env.agent_selection, raw)
            if self._raw_info:
                self.infos[env.agent_selection]["raw_obs"] = copy.deepcopy(raw)
        self._ready = True

    def _pay(self, driver: Driver, agent: Hashable, seat: _Seat) -> float:
        """Process what the agent has earned since its last move, and return all of that as the policy gets it."""
        raw, row = read_reward(self.env._cumulative_rewards.get(agent, 0.0)), self._alone[agent]
        if seat.moved or raw != seat.taken or not seat.started:
            boundaries = Boundaries(None if seat.started else row, absent=~row, waiting=None if seat.moved else row)
            columns = info_columns([self.env.infos.get(one, {}) for one in self._row_agents], self._info_keys)
            paid, _ = driver.pay(np.where(row, raw - seat.taken, 0.0), boundaries, columns)
            seat.started, seat.moved, seat.taken, seat.given = True, False, raw, seat.given + paid[row].item()
        return seat.given

    def _report(self, agent: Hashable, seat: _Seat, moment: int) -> None:
        if self._is_over(agent):
            row, episodes = self._alone[agent], self._episodes
            earned, length = episodes.returns[row].item(), episodes.lengths[row].item()
            if self._recorder and not seat.recorded:
                self._recorder.add(agent, self.infos[agent], earned, length, moment)
                seat.recorded = True
            if self._episode_key:
                add_report(self.infos[agent], self._episode_key, {"r": earned, "l": length})
        if self._raw_info:
            self.infos[agent]["raw_reward"] = seat.taken

    def _observe(self, driver: Driver, agent: Hashable, raw: Tree) -> Tree:
        place, row = self._places[agent]
        rows = driver.groups[place]
        shown = rows.observing.run(rows.raw_observations.read_one(raw), driver.state, index=np.array([row]))
        return rows.observations.first(shown)
