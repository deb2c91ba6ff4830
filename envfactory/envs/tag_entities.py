"""`mpe/simple_tag-v4` as a joint env of entities: a real env for the joint wrappers to work on."""

from typing import Any

import gymnasium as gym
import numpy as np

from envfactory.envs.simulators.lookup import find
from envfactory.spaces.structure import box, dict_space


class TagEntities(gym.Env):
    """Predators first, then prey.

    The observation has `agents` (position and velocity of each), `landmarks` (positions) and `in_range_mask`
    (whether two agents are within `sight` of one another). The action is every agent's five forces in one vector.
    The reward has one number for each agent. Other arguments go to simple_tag.
    """

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 10}

    def __init__(self, sight: float = 1.0, render_mode: str | None = None, **tag_arguments: Any) -> None:
        arguments = tag_arguments | {"continuous_actions": True, "render_mode": render_mode}
        self._tag = find("mpe/simple_tag-v4").make(arguments, registered_limit=True)
        self._sight, self.render_mode, self._world = sight, render_mode, self._tag.unwrapped.world
        self._agents = self._tag.possible_agents
        count = len(self._agents)
        self.metadata = {**self.metadata, "n_agents": count}
        self.observation_space = dict_space(
            {
                "agents": box(-np.inf, np.inf, np.float32, (count, 4)),
                "landmarks": box(-np.inf, np.inf, np.float32, (len(self._world.landmarks), 2)),
                "in_range_mask": gym.spaces.MultiBinary((count, count)),
            }
        )
        forces = [self._tag.action_space(agent) for agent in self._agents]
        low, high = np.concatenate([one.low for one in forces]), np.concatenate([one.high for one in forces])
        self.action_space = box(low, high, np.float32)

    @property
    def max_cycles(self) -> int:
        return self._tag.unwrapped.max_cycles

    @max_cycles.setter
    def max_cycles(self, limit: int) -> None:
        self._tag.unwrapped.max_cycles = limit

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        super().reset(seed=seed)
        self._tag.reset(seed=seed, options=options)
        return self._observe(), {}

    def step(self, action: Any) -> Any:
        forces = np.split(np.asarray(action, np.float32), len(self._agents))
        _, rewards, terminations, truncations, _ = self._tag.step(dict(zip(self._agents, forces, strict=True)))
        each = np.array([rewards[agent] for agent in self._agents])
        return self._observe(), each, any(terminations.values()), any(truncations.values()), {}

    def _observe(self) -> dict[str, np.ndarray]:
        agents = np.array([[*agent.state.p_pos, *agent.state.p_vel] for agent in self._world.agents], np.float32)
        distances = np.linalg.norm(agents[:, None, :2] - agents[None, :, :2], axis=-1)
        return {
            "agents": agents,
            "landmarks": np.array([one.state.p_pos for one in self._world.landmarks], np.float32).reshape(-1, 2),
            "in_range_mask": (distances <= self._sight).astype(np.int8),
        }

    def render(self) -> Any:
        return self._tag.render()

    def close(self) -> None:
        self._tag.close()
