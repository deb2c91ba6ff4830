"""Small envs for the corners of other libraries' trainers."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

LINE = spaces.Box(-100, 100, (1,), np.float32)


class Counter(gym.Env):
    """Its episodes end by termination, by truncation and by both at once, in turn."""

    observation_space, action_space = LINE, spaces.Discrete(3)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}
    level, episodes = 0, 0

    def __init__(self, render_mode=None, own_episode=False):
        self.render_mode, self.own_episode = render_mode, own_episode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.episodes = int(self.np_random.integers(1, 4)), self.episodes + 1
        self.place = (options or {}).get("start", self.np_random.uniform())
        return self.look(), {"left": self.left}

    def step(self, action):
        self.left, self.place = self.left - 1, self.place + action + self.level
        over, info = self.left == 0, {"left": self.left, "deep": {"place": np.float32([self.place] * 2)}}
        info |= ({"note": "two"} if action == 2 else {}) | ({"episode": self.episodes} if self.own_episode else {})
        return self.look(), 1.0 + action, over and self.episodes % 3 != 0, over and self.episodes % 3 != 1, info

    def look(self):
        return np.float32([self.place])

    def promote(self, by=1):
        self.level += by
        return self.level

    def render(self):
        return np.full((2, 2, 3), self.left, np.uint8)


class Bonus(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.bonus = 0.0

    def reward(self, reward):
        return reward + self.bonus


class OneLegalMove(gym.Env):
    """The legal move is drawn anew at each step, and told `where` asked."""

    action_space = spaces.Discrete(3)

    def __init__(self, where="info"):
        self.where = where
        masked = spaces.Dict(action_mask=spaces.MultiBinary(3), observation=LINE)
        self.observation_space = masked if where == "observation" else LINE
        if where == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.deal()

    def step(self, action):
        assert self.mask[action], "an illegal move"
        observation, info = self.deal()
        return observation, 1.0, self.np_random.random() < 0.3, False, info

    def deal(self):
        self.mask, seen = np.int8(np.arange(3) == self.np_random.integers(3)), np.float32([self.np_random.random()])
        if self.where == "observation":
            return {"action_mask": self.mask, "observation": seen}, {}
        return seen, {"action_mask": self.mask} if self.where == "info" else {}


class Shifts(ParallelEnv):
    """Both see one more than the step number and earn 1. `late` appears at step 2, and all ends at step 4."""

    metadata, render_mode, possible_agents = {"name": "shifts"}, None, ["early", "late"]

    def observation_space(self, agent):
        return LINE

    def action_space(self, agent):
        return Counter.action_space

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["early"]
        return {"early": np.float32([1])}, {"early": {}}

    def step(self, actions):
        self.time += 1
        here = self.possible_agents[: 1 + (self.time >= 2)]
        self.agents = here if self.time < 4 else []
        results = np.float32([self.time + 1]), 1.0, self.time == 4, False, {}
        return tuple(dict.fromkeys(here, result) for result in results)


class Logged(gym.Env):
    """Keeps all that it has shown. An episode is 7 steps that pay 10 each."""

    observation_space, action_space = LINE, spaces.Discrete(2)

    def __init__(self):
        self.shown = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time += 1
        return self.look(), 10.0, self.time == 7, False, {"time": self.time}

    def look(self):
        self.shown.append(np.float32(self.np_random.normal(5, 2)))
        return np.float32([self.shown[-1]])


class Sights(gym.Env):
    """Shows a picture, a category, and a place that jumps far at an episode's end."""

    observation_space = spaces.Dict(
        picture=spaces.Box(0, 255, (36, 40, 3), np.uint8), kind=spaces.Discrete(3), place=spaces.Box(-1e9, 1e9, (2,))
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(1), {}

    def step(self, action):
        over = self.np_random.random() < 0.3
        return self.look(1000 if over else 1), self.np_random.normal(3), over, False, {}

    def look(self, reach):
        draw = self.np_random
        picture = draw.integers(256, size=(36, 40, 3), dtype=np.uint8)
        return {"picture": picture, "kind": draw.integers(3), "place": np.float32(draw.normal(5, reach, 2))}
