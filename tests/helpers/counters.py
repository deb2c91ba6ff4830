"""Envs whose every answer follows from their arguments, for the tests of vector envs."""

import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import envfactory

LINE = spaces.Box(-1000, 1000, (1,), np.float32)
SYNC = {"num_envs": 4}
ASYNC = SYNC | {"backend": "async", "workers": None, "silence": ["too_many_workers"]}
BLOCKS = ASYNC | {"workers": 2}


def make(creator, *overrides, **config):
    return envfactory.make({"env": f"{creator.__module__}:{creator.__name__}", **config}, *overrides)


class Counter(gym.Env):
    """Shows `start`, plus the reset option `offset`, plus the time. It pays 1 a step, and ends after `length`."""

    observation_space, action_space = LINE, spaces.Discrete(2)

    def __init__(self, start=0, length=3):
        self.start, self.length, self.pid = start, length, os.getpid()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.offset = 0, (options or {}).get("offset", 0)
        return self.look(), {}

    def step(self, action):
        self.time += 1
        return self.look(), 1.0, self.time == self.length, False, {}

    def look(self):
        return np.float32([self.start + self.offset + self.time])


class Alone(ParallelEnv):
    """Any env as a parallel env, whose one agent is `it`."""

    metadata, render_mode, possible_agents = {"name": "alone"}, None, ["it"]

    def __init__(self, creator=Counter, **arguments):
        self.inner = creator(**arguments)

    def observation_space(self, agent):
        return self.inner.observation_space

    def action_space(self, agent):
        return self.inner.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["it"]
        return tuple({"it": part} for part in self.inner.reset(seed=seed, options=options))

    def step(self, actions):
        answer = self.inner.step(actions["it"])
        self.agents = [] if answer[2] else ["it"]
        return tuple({"it": part} for part in answer)
