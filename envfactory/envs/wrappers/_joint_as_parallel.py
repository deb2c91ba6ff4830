"""What `to_agents` makes. Imported on demand, since PettingZoo is optional."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv

from envfactory.arrays import Tree
from envfactory.envs.wrappers.memory import Remembering, agents_memory, recalled_agents, recalled_value, value_memory
from envfactory.errors import DataError
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import ACTION_MASK, Space, bounds, is_array


class JointAsParallel(Remembering, ParallelEnv):
    """A joint env as agents. `split` parts its observation, `join` makes its action, and `state()` is the whole."""

    name_in_checkpoints = "to_agents"

    def __init__(
        self,
        env: gym.Env,
        observation_spaces: list[Space],
        action_spaces: list[Space],
        split: Callable[[Any], Sequence[Any]],
        join: Callable[[list], Any],
    ) -> None:
        self.env, self._split, self._join = env, split, join
        self.metadata, self.render_mode = {"name": "joint", **env.metadata}, env.render_mode
        self.possible_agents = [f"agent_{place}" for place in range(len(action_spaces))]
        self.agents: list[str] = []
        self.observation_spaces = dict(zip(self.possible_agents, observation_spaces, strict=True))
        self.action_spaces = dict(zip(self.possible_agents, action_spaces, strict=True))
        self.state_space = env.observation_space
        self._state: Tree = None

    def observation_space(self, agent: str) -> Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        self._state, info = self.env.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._observe(), self._infos(info)

    def step(self, actions: dict) -> Any:
        joint = [actions[one] if one in self.agents else _idle(self.action_spaces[one]) for one in self.possible_agents]
        self._state, reward, terminated, truncated, info = self.env.step(self._join(joint))
        ended, cut = self._dealt("terminated", terminated, bool), self._dealt("truncated", truncated, bool)
        outcome = self._observe(), self._dealt("reward", reward, float), ended, cut, self._infos(info)
        self.agents = [agent for agent in self.agents if not (ended[agent] or cut[agent])]
        return outcome

    def _of_present(self, values: Sequence[Any]) -> dict[str, Any]:
        return {agent: value for agent, value in zip(self.possible_agents, values, strict=True) if agent in self.agents}

    def _dealt(self, what: str, given: Any, dtype: type) -> dict[str, Any]:
        values, count = np.asarray(given).ravel(), len(self.possible_agents)
        if values.dtype.kind not in "biuf" or len(values) not in (1, count):
            raise DataError(f"to_agents: the env gave {given!r:.60} as {what}; it must give one value, or {count}")
        return self._of_present(np.broadcast_to(values.astype(dtype), count).tolist())

    def _infos(self, info: Mapping[str, Any]) -> dict[str, dict]:
        infos = {agent: dict(info) for agent in self.agents}
        for agent in infos if info.get(ACTION_MASK) is not None else ():
            infos[agent][ACTION_MASK] = self._mask_of(agent, info[ACTION_MASK])
        return infos

    def _mask_of(self, agent: str, masks: Any) -> Any:
        if isinstance(masks, Mapping):  # by agent, or by the keys of a Dict action
            return masks[agent] if agent in masks else {key: self._mask_of(agent, one) for key, one in masks.items()}
        if np.isscalar(masks[0]):
            return masks
        if len(masks) != len(self.possible_agents):
            raise DataError(
                f"to_agents: the {ACTION_MASK} in info has {len(masks)} rows; it must have one for each of the "
                f"{len(self.possible_agents)} agents, or be one flat mask for all"
            )
        return masks[self.possible_agents.index(agent)]

    def _observe(self) -> dict:
        parts = self._split(self._state)
        if len(parts) != len(self.possible_agents):
            raise DataError(f"to_agents: the env gave {len(parts)} observations for {len(self.possible_agents)} agents")
        return self._of_present(parts)

    def state(self) -> Any:
        return copy.deepcopy(self._state)

    def memory(self) -> dict[str, Tree]:
        agents = agents_memory(self.possible_agents, self.agents)
        return {"agents": agents, "state": value_memory(self.state_space, self._state)}

    def recall(self, memory: dict[str, Tree]) -> None:
        self.agents = recalled_agents(self.possible_agents, memory["agents"])
        self._state = recalled_value(self.state_space, memory["state"])

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _idle(space: Space) -> Any:
    """The action of an agent that has left."""
    nest = nest_of(space)
    zeros = [np.clip(0, *bounds(leaf)).astype(leaf.dtype) if is_array(leaf) else None for leaf in nest.leaves]
    return nest.first(nest.read_one(nest.join(zeros)))
