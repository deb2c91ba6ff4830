"""Envs that play back episodes which a test can also work out by itself.

A stream is one agent in one env. These envs reuse their observation buffers, as the worst real ones do.
"""

import copy
import os
import time

import gymnasium as gym
import numpy as np
import tree
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from envfactory.spaces.encoding import digest

VECTOR = spaces.Box(-5, 5, (3,), np.float64)
FORCE = spaces.Box(np.float32([-2, 0]), np.float32([2, 1]))
LENGTHS = (3, 1, 5, 2)
AGENTS = ("red_0", "red_1", "blue_0")


def stream_of(env_index, agent=None):
    return 10 * env_index + (AGENTS.index(agent) if agent else 0)


_SAMPLES = {}


def draw(space, count, *key):
    """The same values for an equal space and key. They come from a stock, since sampling is slow."""
    if (name := digest(space)) not in _SAMPLES:
        own = copy.deepcopy(space)
        own.seed(0)
        _SAMPLES[name] = [own.sample() for _ in range(31)]
    return [_SAMPLES[name][hash((*key, place)) % 31] for place in range(count)]


class Episode:
    def __init__(self, space, lengths, stream, number):
        self.length = lengths[(stream // 10 + stream + number) % len(lengths)]
        self.observations = draw(space, self.length + 1, stream, number)
        self.rewards = np.random.default_rng([stream, number]).normal(0, 2, self.length).tolist()
        self.terminates = bool((stream + number) % 2)


class Player:
    """One stream."""

    def __init__(self, space, lengths):
        self.space, self.lengths = space, lengths
        self.buffer = tree.map_structure(np.array, space.sample())
        self.stream, self.number, self.received = 0, -1, {}

    def start(self, stream):
        self.stream, self.number = (self.stream, self.number + 1) if stream is None else (stream, 0)
        self.episode, self.time = Episode(self.space, self.lengths, self.stream, self.number), 0
        self.received[self.number] = []
        return self.show()

    def show(self):
        tree.map_structure(np.copyto, self.buffer, self.episode.observations[self.time])
        return self.buffer

    def advance(self, action):
        self.received[self.number].append(copy.deepcopy(action))
        self.time += 1
        over, terminates = self.time == self.episode.length, self.episode.terminates
        return self.show(), self.episode.rewards[self.time - 1], over and terminates, over and not terminates


class Tape(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, space=VECTOR, actions=FORCE, lengths=LENGTHS, render_mode=None):
        self.observation_space, self.action_space, self.render_mode = space, actions, render_mode
        self.players = {None: Player(space, lengths)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.players[None].start(None if seed is None else stream_of(seed)), {}

    def step(self, action):
        return *self.players[None].advance(action), {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class _Agents:
    metadata, render_mode, possible_agents = {"name": "tapes"}, None, list(AGENTS)

    def __init__(self, space=VECTOR, actions=FORCE, lengths=LENGTHS):
        self._space, self._actions = space, actions
        self.players = {agent: Player(space, lengths) for agent in AGENTS}

    def observation_space(self, agent):
        return self._space

    def action_space(self, agent):
        return self._actions

    def start(self, seed):
        self.agents = list(AGENTS)
        return {one: self.players[one].start(None if seed is None else stream_of(seed, one)) for one in AGENTS}


class ParallelTapes(_Agents, ParallelEnv):
    """Each agent leaves when its own episode ends."""

    state_space = spaces.Box(0, 99, (3,), np.float32)

    def reset(self, seed=None, options=None):
        return self.start(seed), {agent: {} for agent in AGENTS}

    def step(self, actions):
        results = {agent: self.players[agent].advance(actions[agent]) for agent in self.agents}
        self.agents = [agent for agent, result in results.items() if not any(result[2:])]
        return *({agent: one[part] for agent, one in results.items()} for part in range(4)), {a: {} for a in results}

    def state(self):
        return np.float32([player.time for player in self.players.values()])


class TurnTapes(_Agents, AECEnv):
    def reset(self, seed=None, options=None):
        self.start(seed)
        self.agent_selection, self.infos = AGENTS[0], {agent: {} for agent in AGENTS}
        self.rewards, self._cumulative_rewards = dict.fromkeys(AGENTS, 0.0), dict.fromkeys(AGENTS, 0.0)
        self.terminations, self.truncations = dict.fromkeys(AGENTS, False), dict.fromkeys(AGENTS, False)

    def observe(self, agent):
        return self.players[agent].buffer

    def step(self, action):
        agent = self.agent_selection
        following = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self.rewards = dict.fromkeys(self.agents, 0.0)
        if self.terminations[agent] or self.truncations[agent]:
            self.agents.remove(agent)
            for by_agent in (self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos):
                del by_agent[agent]
        else:
            _, reward, self.terminations[agent], self.truncations[agent] = self.players[agent].advance(action)
            self.rewards[agent] = self._cumulative_rewards[agent] = reward
        self.agent_selection = following


class Latecomer(ParallelEnv):
    """`late` appears in step 2. Both see the time, earn 1 a step, and are cut off after step 4."""

    metadata, render_mode, possible_agents = {"name": "latecomer"}, None, ["early", "late"]

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["early"], 0
        return {"early": np.float32([0])}, {"early": {}}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.time += 1
        present = self.possible_agents if self.time >= 2 else ["early"]
        rewards = {agent: float(agent in actions) for agent in present}
        self.agents = [] if self.time == 4 else list(present)
        flags = dict.fromkeys(present, False), dict.fromkeys(present, self.time == 4)
        return {one: np.float32([self.time]) for one in present}, rewards, *flags, {one: {} for one in present}


class Listed(gym.Env):
    """Shows these observations and pays these rewards, in one episode."""

    def __init__(self, observations, rewards=None, space=None, actions=None, truncates=False):
        self.observations, self.truncates = observations, truncates
        self.rewards = rewards or [1.0] * (len(observations) - 1)
        self.observation_space = space or spaces.Box(-np.inf, np.inf, np.shape(observations[0]), np.float32)
        self.action_space = actions or spaces.Discrete(2)
        self.received = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observations[0], {}

    def step(self, action):
        self.received.append(action)
        self.time += 1
        over = self.time == len(self.rewards)
        ending = (False, over) if self.truncates else (over, False)
        return self.observations[self.time], self.rewards[self.time - 1], *ending, {}


class Faulty(Tape):
    """Goes wrong in its third step, if it was seeded with `victim` or that is None."""

    def __init__(self, fault="none", victim=None):
        super().__init__(lengths=[9])
        self.fault, self.victim, self.pid = fault, victim, os.getpid()

    def step(self, action):
        player = self.players[None]
        if player.time == 2 and (self.victim is None or player.stream == stream_of(self.victim)):
            if self.fault == "raise":
                raise RuntimeError("the gearbox fell out")
            if self.fault == "exit":
                os._exit(7)
            if self.fault == "hang":
                time.sleep(600)
        return super().step(action)


def listed(observations, rewards=None, **more):
    """The start of a config for `Listed`."""
    return {"env": "tapes:Listed", "env_kwargs": {"observations": observations, "rewards": rewards, **more}}
