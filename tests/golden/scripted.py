"""Envs whose every number is a hash of where they are, so that no processor or library version changes one.

`place` is all that such an env remembers. It shows the action that it was given in `info["received"]`.
"""

import hashlib
import math

import gymnasium as gym
import numpy as np
import tree
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

import envfactory

PAIR = spaces.Box(-4, 4, (2,), np.float32)
FORCE = spaces.Box(np.float32([-2, 0]), np.float32([2, 1]))
SCENE = spaces.Dict(
    {
        "image": spaces.Box(0, 255, (4, 3, 3), np.uint8),
        "kind": spaces.Discrete(3, start=-1),
        "speed": spaces.Box(-4, 4, (1,), np.float64),
    }
)


def whole(below, *key):
    return int.from_bytes(hashlib.sha256(" ".join(map(str, key)).encode()).digest()[:6]) % below


def real(*key):
    """From -4 to 4, and exact in float32."""
    return whole(1024, *key) / 128 - 4


def value(space, *key):
    if isinstance(space, spaces.Dict):
        return {name: value(part, name, *key) for name, part in space.items()}
    if isinstance(space, spaces.Discrete):
        return int(space.start) + whole(int(space.n), *key)
    places = range(math.prod(space.shape))
    numbers = [whole(256, place, *key) if space.dtype == np.uint8 else real(place, *key) for place in places]
    return np.array(numbers, space.dtype).reshape(space.shape)


def stacked(values):
    return tree.map_structure(lambda *leaves: np.stack(leaves), *values)


def converter(library):
    if library == "torch":
        import torch

        return torch.as_tensor
    if library == "jax":
        import jax

        return jax.numpy.asarray
    return np.asarray


def new_game(place, seed):
    return whole(2**31, "after", place[0]) if seed is None else int(seed), 0


class Game(gym.Env):
    """Lasts from 1 to `longest` steps. With `lives` it also ends at lost lives, just as under `episodic_life`."""

    def __init__(self, scene=False, lives=False, longest=7):
        self.observation_space, self.action_space = (SCENE, spaces.Discrete(3)) if scene else (PAIR, FORCE)
        self.lives, self.longest, self.place = lives, longest, (0, 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None or not self.lost_a_life():
            self.place = new_game(self.place, seed)
        return value(self.observation_space, "start", *self.place), {}

    def step(self, action):
        self.place = game, time = self.place[0], self.place[1] + 1
        over, lost, fell = time == self.length(), self.lost_a_life(), bool(whole(2, "fell", game))
        info = {"cost": real("cost", game, time), "received": np.array(action)} | ({"life_lost": True} if lost else {})
        ending = lost or (over and fell), over and not fell
        return value(self.observation_space, game, time), real("pay", game, time), *ending, info

    def length(self):
        return 1 + whole(self.longest, "length", self.place[0])

    def lost_a_life(self):
        return self.lives and 0 < self.place[1] < self.length() and not whole(3, "life", *self.place)


class BatchedGames(gym.vector.SyncVectorEnv):
    """Three games in the arrays of any library. `finals` is whether it gives last observations, in a batch."""

    def __init__(self, library, autoreset, finals=True, **game):
        super().__init__([lambda: Game(**game)] * 3, autoreset_mode=gym.vector.AutoresetMode[autoreset.upper()])
        self.convert, self.finals = converter(library), finals

    def reset(self, *, seed=None, options=None):
        options = options and {"reset_mask": np.asarray(options["reset_mask"])}
        return self.give(super().reset(seed=seed, options=options))

    def step(self, actions):
        observations, *rest, info = super().step(np.asarray(actions))
        listed = info.pop("final_obs", None)
        if listed is not None and self.finals:
            info["final_obs"] = stacked([np.zeros(2, np.float32) if one is None else one for one in listed])
        else:
            info.pop("_final_obs", None)
        return self.give((observations, *rest, info))

    def give(self, answer):
        return tree.map_structure(self.convert, answer)


class _Agents:
    """The reds are alike, and blue has spaces of its own."""

    metadata, render_mode, possible_agents = {"name": "scripted"}, None, ["red_0", "blue_0", "red_1"]
    state_space, place = PAIR, (0, 0)

    def __init__(self):
        blue = spaces.Box(-4, 4, (1,), np.float32), spaces.Box(-1, 3, (1,), np.float32)
        self._spaces = {"red_0": (PAIR, FORCE), "red_1": (PAIR, FORCE), "blue_0": blue}

    def observation_space(self, agent):
        return self._spaces[agent][0]

    def action_space(self, agent):
        return self._spaces[agent][1]

    def observe(self, agent):
        return value(self.observation_space(agent), agent, *self.place)

    def state(self):
        return value(self.state_space, "state", *self.place)

    def info(self, agent, actions):
        received = {"received": np.array(actions[agent])} if agent in actions else {}
        return {"cost": real("cost", agent, *self.place), **received}


class Crowd(_Agents, ParallelEnv):
    """`red_1` may come late, and is paid as it comes. Each agent leaves at a time of its own."""

    def stay(self, agent):
        """The times of its first observation and of its last."""
        first = whole(3, "comes", self.place[0]) if agent == "red_1" else 0
        return first, (2 if agent == "red_0" else 1) + first + whole(5, "stays", agent, self.place[0])

    @property
    def agents(self):
        return [agent for agent in self.possible_agents if self.place[1] in range(*self.stay(agent))]

    def reset(self, seed=None, options=None):
        self.place = new_game(self.place, seed)
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        before, answers = self.agents, {}
        self.place = game, time = self.place[0], self.place[1] + 1
        for agent in self.possible_agents:
            if agent in before or agent in self.agents:
                over, fell = agent not in self.agents, bool(whole(2, "fell", agent, game))
                reward = real("pay", agent, game, time) * bool(whole(4, "paid", agent, game, time))
                answers[agent] = (
                    self.observe(agent),
                    reward,
                    over and fell,
                    over and not fell,
                    self.info(agent, actions),
                )
        return tuple({agent: answer[part] for agent, answer in answers.items()} for part in range(5))


class Table(_Agents, AECEnv):
    """The agents move in turn. A move may pay anyone, and may put out the agent that made it or all of them."""

    def reset(self, seed=None, options=None):
        self.place, self.agents = new_game(self.place, seed), list(self.possible_agents)
        self.agent_selection, self.infos = self.agents[0], {agent: self.info(agent, {}) for agent in self.agents}
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0.0), dict.fromkeys(self.agents, 0.0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)

    def step(self, action):
        mover = self.agent_selection
        self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]
        if self.terminations[mover] or self.truncations[mover]:
            self.agents.remove(mover)
            for by_agent in (self._cumulative_rewards, self.terminations, self.truncations, self.infos):
                del by_agent[mover]
            self.rewards = dict.fromkeys(self.agents, 0.0)
            return
        self.place = self.place[0], self.place[1] + 1
        self._cumulative_rewards[mover], self.terminations[mover] = 0.0, not whole(5, "out", *self.place)
        for agent in self.agents:
            self.rewards[agent] = real("pay", agent, *self.place) * whole(2, "paid", agent, *self.place)
            self._cumulative_rewards[agent] += self.rewards[agent]
            self.truncations[agent], self.infos[agent] = self.place[1] == 9, self.info(agent, {mover: action})


class Trend(envfactory.Stage):
    """A user's stage with a state and statistics: the change since the last step, over the largest magnitude."""

    def setup(self, space, context):
        self.zeros = np.zeros(space.shape, space.dtype)
        return spaces.Box(-np.inf, np.inf, space.shape, space.dtype)

    def initial_state(self):
        return {"last": self.zeros}

    def initial_statistics(self):
        return {"largest": np.zeros(self.zeros.shape)}

    def update(self, values, state, statistics, rows):
        xp = rows.xp
        sizes = rows.where(rows.present, xp.abs(values), xp.zeros_like(values))
        return {"largest": xp.maximum(statistics["largest"], xp.max(sizes, axis=0))}

    def merge(self, one, other):
        return {"largest": np.maximum(one["largest"], other["largest"])}

    def forward(self, values, state, statistics, rows):
        return (values - 0.5 * state["last"]) / (statistics["largest"] + 1), {"last": values}
