"""Envs that do nothing, so that a step's time is the preprocessing's."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import ParallelEnv
from stable_baselines3.common.vec_env import VecEnv

EPISODE = 1000
VECTOR = spaces.Box(-np.inf, np.inf, (17,), np.float64)  # as HalfCheetah's
ACTION = spaces.Box(-1, 1, (6,), np.float32)
NESTED = spaces.Dict(  # 68 columns
    {
        "body": spaces.Dict({"position": spaces.Box(-9, 9, (24,)), "velocity": spaces.Box(-9, 9, (24,))}),
        "goal": spaces.Box(-9, 9, (3, 4)),
        "mode": spaces.Discrete(8),
    }
)


def samples(space):
    space.seed(0)
    return itertools.cycle([space.sample() for _ in range(16)])


def endings(count, episode, staggered):
    """For each step, which envs end. Staggered, they take turns."""
    phases = np.arange(count) * staggered % episode
    return itertools.cycle([phases == step for step in reversed(range(episode))])


class Idle(gym.Env):
    action_space = ACTION

    def __init__(self, space=None):
        self.observation_space = VECTOR if space is None else space
        self._observations = samples(self.observation_space)

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return next(self._observations), {}

    def step(self, action):
        self._steps += 1
        return next(self._observations), 1.0, False, self._steps == EPISODE, {}


class IdleVector(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, num_envs, nested=False, episode=EPISODE, staggered=False):
        self.num_envs = num_envs
        self.single_observation_space, self.single_action_space = NESTED if nested else VECTOR, ACTION
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(ACTION, num_envs)
        self._observations, self._endings = samples(self.observation_space), endings(num_envs, episode, staggered)
        self._rewards, self._never = np.ones(num_envs), np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        return next(self._observations), {}

    def step(self, actions):
        return next(self._observations), self._rewards, self._never, next(self._endings), {}


def idle(nested=False, episode=EPISODE, staggered=False):
    return Idle(NESTED if nested else VECTOR)


gym.register("Idle-v0", entry_point=idle, vector_entry_point=IdleVector)


class IdleSb3(VecEnv):
    def __init__(self, num_envs, episode=EPISODE, staggered=False):
        super().__init__(num_envs, VECTOR, ACTION)
        self._observations = samples(batch_space(VECTOR, num_envs))
        self._endings = endings(num_envs, episode, staggered)
        self._rewards, self._infos = np.ones(num_envs, np.float32), [{} for _ in range(num_envs)]

    def reset(self):
        return next(self._observations)

    def step_wait(self):
        return next(self._observations), self._rewards, next(self._endings), self._infos

    def get_attr(self, attr_name, indices=None):
        return [None] * self.num_envs

    def ignore(self, *args, **kwargs):
        return None

    step_async = close = set_attr = env_method = ignore
    env_is_wrapped = get_attr


class IdleAgents(ParallelEnv):
    metadata, render_mode = {"name": "idle"}, None
    _space = spaces.Box(-np.inf, np.inf, (17,), np.float32)

    def __init__(self, agents=8):
        self.possible_agents = [f"agent_{number}" for number in range(agents)]
        self._observations = samples(spaces.Dict(dict.fromkeys(self.possible_agents, self._space)))
        self._rewards, self._never, self._always = (dict.fromkeys(self.possible_agents, x) for x in (1.0, False, True))
        self._infos = {agent: {} for agent in self.possible_agents}

    def observation_space(self, agent):
        return self._space

    def action_space(self, agent):
        return ACTION

    def reset(self, seed=None, options=None):
        self.agents, self._steps = list(self.possible_agents), 0
        return next(self._observations), self._infos

    def step(self, actions):
        self._steps += 1
        if over := self._steps == EPISODE:
            self.agents = []
        return next(self._observations), self._rewards, self._never, self._always if over else self._never, self._infos
