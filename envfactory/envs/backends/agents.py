"""A parallel env dressed as one Gymnasium env, so that the ordinary backends can step many of them."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from envfactory.envs.simulators.maker import state_space_of
from envfactory.pipeline.runner import Row
from envfactory.spaces.nest import nest_of

# `info[REPORT]` has these rows, and a column for each possible agent.
REPORT = "report"
REWARD, TERMINATED, TRUNCATED, OBSERVED, STAYING = range(5)
INFOS = "infos"


class AgentsAsEnv(gym.Env):
    """Observations and actions are tuples by agent, with the global state last if asked for.

    An absent agent's observation is zeros. The episode terminates when no agent is left.
    """

    def __init__(self, env: Any, with_state: bool) -> None:
        self.env, self._with_state = env, with_state
        self.metadata, self.render_mode = dict(getattr(env, "metadata", {})), getattr(env, "render_mode", None)
        self._places = {agent: place for place, agent in enumerate(env.possible_agents)}
        seen = [env.observation_space(agent) for agent in self._places]
        self.observation_space = gym.spaces.Tuple(seen + ([state_space_of(env)] if with_state else []))
        self.action_space = gym.spaces.Tuple([env.action_space(agent) for agent in self._places])
        self._blanks = [nest.row(nest.zeros(1), 0) for nest in map(nest_of, seen)]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._gather((), observations, {}, {}, {}, infos)

    def step(self, action: Any) -> Any:
        acting = list(self.env.agents)
        observation, info = self._gather(
            acting, *self.env.step({agent: action[self._places[agent]] for agent in acting})
        )
        return observation, 0.0, not info[REPORT][STAYING].any(), False, info

    def _gather(self, acted: Any, seen: dict, rewards: dict, ended: dict, cut: dict, infos: dict) -> Any:
        observation, report = list(self._blanks), np.zeros((5, len(self._places)))
        staying = set(self.env.agents)
        involved = staying.union(acted)
        for agent in involved:
            place, over = self._places[agent], (bool(ended.get(agent)), bool(cut.get(agent)))
            stays = agent in staying and not any(over)
            report[:, place] = Row.read_reward(rewards.get(agent, 0.0)), *over, agent in seen, stays
            observation[place] = seen.get(agent, observation[place])
        state = [self.env.state()] if self._with_state else []
        notes = {agent: info for agent, info in infos.items() if info and agent in involved}
        return (*observation, *state), {REPORT: report} | ({INFOS: notes} if notes else {})

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._holder(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        setattr(self.env.unwrapped, name, value)
        return True

    def _holder(self, name: str) -> Any:
        return self.env if hasattr(self.env, name) else self.env.unwrapped


def make_agents_env(make: Callable[[int], Any], with_state: bool, index: int) -> AgentsAsEnv:
    return AgentsAsEnv(make(index), with_state)
