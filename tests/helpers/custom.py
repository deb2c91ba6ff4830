"""What a user might write."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import envfactory


class Smooth(envfactory.Stage):
    rate: float = 0.5

    def setup(self, space, context):
        self.shape = space.shape
        return space

    def initial_state(self):
        return {"mean": np.zeros(self.shape)}

    def forward(self, values, state, statistics, rows):
        state["mean"] += self.rate * (values - state["mean"])
        values[...] = 0  # rude, and must do no harm
        return state["mean"], state


class Negate(envfactory.Stage):
    def forward(self, values, state, statistics, rows):
        return -values, state


class Summing(envfactory.Stage):
    """For a stage whose one statistic is the `sum` of its samples."""

    def update(self, values, state, statistics, rows):
        counted = rows.where(rows.present, values, rows.xp.zeros_like(values))
        return {"sum": statistics["sum"] + rows.xp.sum(counted, axis=0)}

    def merge(self, one, other):
        return {"sum": one["sum"] + other["sum"]}


class Always(envfactory.Learner):
    action: int = 0

    def learn(self, env, steps, progress):
        env.reset()
        for taken in range(1, steps + 1):
            if any(env.step(self.action)[2:4]):
                env.reset()
            progress(taken)

    def act(self, turn):
        return np.full(len(turn.starting), self.action)


class Joint(gym.Env):
    """Three agents. Agent i's row is 10 i and 10 i + 1, and has bounds of its own."""

    def __init__(self, metadata=None, action_size=6, reward=1.0):
        self.metadata = {"n_agents": 3} if metadata is None else metadata
        rows = np.float32([[0, 1], [10, 11], [20, 21]])
        self.shown = {
            "agents": rows,
            "boxes": np.float32([[7, 8]]),
            "seen_mask": np.arange(9, dtype=np.float32).reshape(3, 3),
        }
        self.observation_space = spaces.Dict({key: spaces.Box(x - 1, x + 1) for key, x in self.shown.items()})
        self.action_space = spaces.Box(-np.arange(1, action_size + 1, dtype=np.float32), np.float32(1))
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.shown, {}

    def step(self, action):
        self.time, self.last_action = self.time + 1, action
        return self.shown, self.reward, False, self.time == 3, {}


def unwrap_movement(env):
    key = "action_movement"
    return gym.wrappers.TransformAction(env, lambda action: {key: action}, env.action_space[key])
