"""Envs whose metrics can be worked out by hand."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec
from pettingzoo.utils.wrappers import BaseParallelWrapper

LINE, MOVES = spaces.Box(-1000, 1000, (1,), np.float32), spaces.Discrete(3)


class Walk(gym.Env):
    """Pays 1 and the action for `length` steps. A short walk is a success."""

    observation_space, action_space = LINE, MOVES

    def __init__(self, length=3, pays_action=False):
        self.length, self.pays_action = length, pays_action

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {"position": -1}

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        info = {"position": self.t, "name": "walk"} | ({"is_success": self.length < 4} if over else {})
        return np.float32([self.t]), 1.0 + self.pays_action * int(action), over, False, info


class Bonus(gym.RewardWrapper):
    def __init__(self, env, bonus=0.0):
        super().__init__(env)
        self.bonus, self.length = bonus, env.length  # not through `unwrapped`, as many wrappers are written

    def reward(self, reward):
        return reward + self.bonus


class Duel(ParallelEnv):
    """For 3 steps, `cat_0` is paid `stake` and `mouse_0` loses it."""

    metadata, render_mode, possible_agents = {"name": "duel"}, None, ["cat_0", "mouse_0"]

    def __init__(self, stake=1.0):
        self.stake = stake

    def observation_space(self, agent):
        return LINE

    def action_space(self, agent):
        return MOVES if agent == "cat_0" else spaces.Discrete(2)

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        return self.each(np.zeros(1, np.float32)), self.each({})

    def step(self, actions):
        self.t += 1
        self.agents = self.agents if self.t < 3 else []
        rewards, infos = {"cat_0": self.stake, "mouse_0": -self.stake}, {"cat_0": {"caught": self.t}, "mouse_0": {}}
        return self.each(np.float32([self.t])), rewards, self.each(self.t == 3), self.each(False), infos


class BonusForAll(BaseParallelWrapper):
    def step(self, actions):
        observations, rewards, *rest = self.env.step(actions)
        return observations, {agent: reward + 10 for agent, reward in rewards.items()}, *rest


class Battle(Duel):
    """`ally_0` falls in step 1, and the other two win in step 3. Each step costs an agent its number and 1."""

    possible_agents = ["ally_0", "ally_1", "ally_2"]

    def action_space(self, agent):
        return MOVES

    def step(self, actions):
        self.t, present = self.t + 1, self.agents
        over = {agent: agent == "ally_0" or self.t == 3 for agent in present}
        self.agents = [agent for agent in present if not over[agent]]
        infos = {agent: {"won": self.t == 3, "cost": int(agent[-1]) + 1} for agent in present}
        seen = dict.fromkeys(present, np.float32([self.t]))
        return seen, dict.fromkeys(present, 3.0), over, dict.fromkeys(present, False), infos


def battle_in_turns():
    return parallel_to_aec(Battle())
