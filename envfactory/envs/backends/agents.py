"""A parallel env dressed as one Gymnasium env, so that the ordinary backends can step many of them."""

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from envfactory.envs.backends.infos import FINAL_OBS, owned
from envfactory.envs.simulators import answers
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space

# `info[REPORT]` has these rows, and a column for each possible agent.
REPORT = "report"
REWARD, TERMINATED, TRUNCATED, OBSERVED, STAYING = range(5)
INFOS = "infos"  # by agent, and under their own keys the entries that belong to no agent
LAST_STATE = FINAL_OBS  # as a game ends, if the state is not among the observations; that key is batched whole


class AgentsAsEnv(gym.Env):
    """Observations and actions are tuples by agent, with the global state last if it has a `state_space`.

    An absent agent's observation is zeros. The episode terminates when no agent is left.
    """

    def __init__(self, env: Any, state_space: Space | None) -> None:
        self.env, self._with_state = env, state_space is not None
        self._state: list[Any] = []
        self.metadata, self.render_mode = dict(getattr(env, "metadata", {})), getattr(env, "render_mode", None)
        self._places = {agent: place for place, agent in enumerate(env.possible_agents)}
        seen = [env.observation_space(agent) for agent in self._places]
        self.observation_space = gym.spaces.Tuple(seen + ([state_space] if self._with_state else []))
        self.action_space = gym.spaces.Tuple([env.action_space(agent) for agent in self._places])
        self._blanks = [nest.row(nest.zeros(1), 0) for nest in map(nest_of, seen)]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        observations, infos = answers.reset(self.env, seed=seed, options=options)
        return self._gather((), observations, {}, {}, {}, infos)

    def step(self, action: Any) -> Any:
        acting = list(self.env.agents)
        seen, rewards, ended, cut, infos = self.env.step({agent: action[self._places[agent]] for agent in acting})
        observation, info = self._gather(acting, seen, rewards, ended, cut, infos)
        over = not info[REPORT][STAYING].any()
        if over and not self._with_state:
            with contextlib.suppress(Exception):  # many envs have no state, or none after their last step
                info[LAST_STATE] = owned(self.env.state())
        return observation, 0.0, over, False, info

    def _gather(self, acted: Any, seen: dict, rewards: dict, ended: dict, cut: dict, infos: dict) -> Any:
        observation, report = list(self._blanks), np.zeros((5, len(self._places)))
        staying = set(self.env.agents)
        involved = staying.union(acted)
        for agent in involved:
            place, over = self._places[agent], (bool(ended.get(agent)), bool(cut.get(agent)))
            stays = agent in staying and not any(over)
            report[:, place] = answers.read_reward(rewards.get(agent, 0.0)), *over, agent in seen, stays
            observation[place] = seen.get(agent, observation[place])
        if self._with_state:
            self._read_state(over=not report[STAYING].any())
        notes = {key: info for key, info in infos.items() if key not in self._places or (key in involved and info)}
        return (*observation, *self._state), {REPORT: report} | ({INFOS: notes} if notes else {})

    def _read_state(self, over: bool) -> None:
        try:
            self._state = [owned(self.env.state())]
        except Exception:
            # Some envs, such as Multiwalker, take their world apart in the last step. The state before it is repeated.
            if not (over and self._state):
                raise

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._holder(name), name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        layer, core = self.env, self.env.unwrapped
        while layer is not None and layer is not core:  # a wrapper may have the attribute, or a copy of it
            if name in vars(layer):
                setattr(layer, name, value)
            layer = vars(layer).get("env", vars(layer).get("aec_env"))
        setattr(core, name, value)
        return True

    def _holder(self, name: str) -> Any:
        return self.env if hasattr(self.env, name) else self.env.unwrapped


def make_agents_env(make: Callable[[int], Any], state_space: Space | None, index: int) -> AgentsAsEnv:
    return AgentsAsEnv(make(index), state_space)
