"""A JAX simulator of many agents and its stacks as pure functions."""

from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np

from envfactory.arrays import Array, Tree
from envfactory.envs.accelerated.episodes import Outcome, Sight
from envfactory.envs.accelerated.simulator import Info
from envfactory.envs.adapters import agents_step
from envfactory.envs.adapters.agents_layout import LAYOUTS, Stacked
from envfactory.envs.adapters.episode_report import report_of
from envfactory.envs.adapters.functional import FunctionalEnv
from envfactory.envs.adapters.parallel_vector import MultiAgentVectorEnv
from envfactory.envs.backends.agents import INFOS, REPORT, REWARD
from envfactory.pipeline import step
from envfactory.pipeline.lineup import ADAPTER, EPISODES, State
from envfactory.pipeline.pipeline import ROWS
from envfactory.pipeline.plan import STATE
from envfactory.spaces.structure import ACTION_MASK


class FunctionalAgentsEnv(FunctionalEnv):
    """Whatever is given for each agent, in `info` too, is laid out as `agent_layout` says."""

    def __init__(self, env: MultiAgentVectorEnv, axis_name: Hashable | None) -> None:
        super().__init__(env, axis_name)
        self.possible_agents, self.state_space = env.possible_agents, env.state_space
        self._layout = LAYOUTS[self._config.agent_layout](self._rows)

    def _begin(self, stages: dict[str, State], sight: Sight) -> tuple[dict[str, State], Tree, Info]:
        stages[ROWS][ADAPTER] = {"active": jnp.zeros(self._rows.count, bool)}
        return self._start_games(stages, sight, jnp.ones(self.num_envs, bool))

    def _start_games(self, stages: dict[str, State], sight: Sight, envs: Array) -> tuple[dict[str, State], Tree, Info]:
        """The observations and the global state are zeros in the other envs."""
        layout = self._layout
        rows, shown = agents_step.start_games(
            self._rows, stages[ROWS], layout.gathered(sight.observations), sight.info[REPORT], envs
        )
        stages, state = self._global_state(stages | {ROWS: rows}, sight, envs, envs)
        observations, acting = layout.observations(shown), ~rows[EPISODES]["over"]
        outlook = {"acting": layout.rows(acting), "state": state}
        masks = {agent: self._mask(agent, sight.info[INFOS][agent]) for agent in self.possible_agents}
        if isinstance(layout, Stacked):
            outlook |= layout.infos(masks, {})
            layout.mask_moves(observations, outlook, acting)
        elif given := {agent: own[ACTION_MASK] for agent, own in masks.items() if own}:
            outlook[ACTION_MASK] = given
        return stages, observations, outlook

    def _mask(self, agent: str, own: Info) -> Info:
        """The simulator's, widened to the moves that `pad` added."""
        if (moves := self._rows.plan.group_of(agent).info_mask) is None:
            return {ACTION_MASK: own[ACTION_MASK]} if ACTION_MASK in own else {}
        mask = jnp.tile(moves, (self.num_envs, 1))
        return {ACTION_MASK: mask.at[:, np.flatnonzero(moves)].set(own.get(ACTION_MASK, 1))}

    def _global_state(self, stages: dict[str, State], sight: Sight, first: Any, seen: Any) -> tuple[dict, Tree]:
        if (lineup := self._lineups.get(STATE)) is None:
            return stages, sight.observations[-1]
        own, (shown,) = step.show(lineup, step.restart(lineup, stages[STATE], first), sight.observations[-1:], seen)
        return stages | {STATE: own}, shown

    def _act(self, rows: State, action: Tree) -> tuple[State, Tree]:
        acting = ~rows[EPISODES]["over"]
        everyone = np.ones(self._rows.count, bool)  # which of them have left is not known as the step is traced
        rows, sent = step.act(self._rows, rows, self._layout.actions(action, everyone), acting)
        return rows, tuple(self._layout.dealt(sent, "raw_actions").values())

    def _follow(self, stages: dict[str, State], outcome: Outcome) -> tuple[Any, ...]:
        layout, now, last = self._layout, outcome.now, outcome.last
        own, shared = self._split(last, last)
        each = [self._columns(shared | own[agent]) for agent in self._rows.agents]
        columns = {key: jnp.concat([one[key] for one in each]) for key in self._rows.info_keys}
        raw = layout.gathered(last.observations)
        rows, moved = agents_step.move_games(self._rows, stages[ROWS], raw, last.info[REPORT], columns)
        stages, final_state = self._global_state(stages | {ROWS: rows}, last, False, True)
        final, done = layout.observations(moved.shown), moved.done
        stages, first, outlook = self._start_games(stages, now, done)
        shown, outlook["state"] = self._episodes.overlaid(done, (first, outlook["state"]), (final, final_state))
        info = layout.infos(*self._split(now, last)) | outlook
        info |= {"done": done, "final_obs": final, "final_state": final_state, "final_info": layout.infos(own, shared)}
        report = {key: layout.rows(values) for key, values in report_of(moved.ended).items()}
        info = self._with_report(info, report, layout.rows(moved.ended.rows))
        return stages, shown, *map(layout.rows, (moved.rewards, moved.terminated, moved.truncated)), info

    def _split(self, sight: Sight, last: Sight) -> tuple[dict[str, Info], Info]:
        """The entries of `info` by agent, and those of no agent."""
        given, own = sight.info[INFOS], {}
        for place, agent in enumerate(self.possible_agents):
            raw = {"raw_obs": sight.observations[place], "raw_reward": last.info[REPORT][:, REWARD, place]}
            own[agent] = given[agent] | (raw if self._config.raw_info else {})
        return own, {key: entry for key, entry in given.items() if key not in own}
