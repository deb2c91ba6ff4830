"""The Gymnasium envs that the `opponent` wrapper makes of a turn-based and of a parallel game."""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from envfactory.arrays import Tree
from envfactory.envs.shared_info import shared_info
from envfactory.envs.wrappers.memory import (
    Remembering,
    agents_memory,
    random_memory,
    recall_random,
    recalled_agents,
    recalled_value,
    value_memory,
)
from envfactory.envs.wrappers.players import (
    Player,
    Policy,
    RawView,
    Turn,
    View,
    find_policy,
    mask_in,
    moves,
    one_by_one,
)
from envfactory.errors import ConfigError, located
from envfactory.spaces.structure import ACTION_MASK, Space, leaves
from envfactory.stages.wrapper import still_playing


def spaces_of(env: Any, agent: Any) -> tuple[Space, Space]:
    return env.observation_space(agent), env.action_space(agent)


class _Game(Remembering, gym.Env):
    name_in_checkpoints = "opponent"

    def __init__(self, env: Any, seats: list[Any], policy: str, batched: bool) -> None:
        self.env, self._seats, self.agent, self._batched = env, seats, seats[0], batched
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)
        self.observation_space, self.action_space = copy.deepcopy(spaces_of(env, self.agent))
        self._samplers = {agent: copy.deepcopy(env.action_space(agent)) for agent in env.possible_agents}
        self.new_view: Callable[[Space, Space], View | None] = _no_stages
        self._views: dict[Any, View] = {}
        self._moved: set[Any] = set()  # the opponents whose view has started on this episode
        self._player: Player | None = None
        with located("policy"):
            self.set_opponent(policy)

    def set_opponent(self, policy: Policy | str) -> None:
        """From their next move on, let this policy play the other agents: a function, its path, or "random"."""
        found = find_policy(policy, self._batched)
        if found is None:
            self.set_player(None)
        else:
            self.set_player(partial(self._batch_of_one, found) if self._batched else one_by_one(found))

    def set_player(self, player: Player | None) -> None:
        self._player = player
        if player is None:
            self._moved.clear()

    @property
    def has_policy(self) -> bool:
        return self._player is not None

    def _batch_of_one(self, policy: Policy, turn: Turn) -> Tree:
        return moves(policy, self._view_of(turn.agent).spaces, [turn])[0]

    def opponents_spaces(self) -> dict[Any, tuple[Space, Space]]:
        """As their policy has them."""
        return {agent: self._view_of(agent).spaces for agent in self.env.possible_agents if [agent] != self._seats}

    def see_through(self, new_view: Callable[[Space, Space], View | None]) -> None:
        """`new_view` gives the stages for a player with these spaces, or None if they don't fit them."""
        self.new_view, self._views = new_view, {}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        super().reset(seed=seed)
        if seed is not None:
            # A stream apart from the game's own, which has the same seed.
            self._np_random = self.np_random.spawn(1)[0]
            for sampler in self._samplers.values():
                sampler.seed(int(self.np_random.integers(2**31)))
        self.agent = self._seats[self.np_random.integers(len(self._seats))]
        self._moved.clear()
        return self._start(seed, options)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def memory(self) -> dict[str, Tree]:
        return {
            "seat": self._seats.index(self.agent),
            "moved": np.array([agent in self._moved for agent in self.env.possible_agents]),
            "random": [*map(random_memory, self._streams())],
            "views": [view.memory() for view in self._all_views()],
        }

    def recall(self, memory: dict[str, Tree]) -> None:
        self.agent = self._seats[memory["seat"]]
        self._moved = set(itertools.compress(self.env.possible_agents, memory["moved"]))
        for stream, kept in zip(self._streams(), memory["random"], strict=True):
            recall_random(stream, kept)
        for view, kept in zip(self._all_views(), memory["views"], strict=True):
            view.recall(kept)

    def _streams(self) -> list[np.random.Generator]:
        return [self.np_random, *(leaf.np_random for sampler in self._samplers.values() for leaf in leaves(sampler))]

    def _all_views(self) -> list[View]:
        """Those not yet in use too, since the policy may be swapped at any time."""
        return [self._view_of(agent) for agent in self.env.possible_agents if [agent] != self._seats]

    def _start(self, seed: int | None, options: dict | None) -> Any:
        raise NotImplementedError

    def _own_info(self, infos: dict) -> dict:
        return {**shared_info(infos, self._samplers), **infos.get(self.agent, {})}

    def _never_played(self) -> ConfigError:
        return ConfigError(f"wrappers.opponent: the episode ended without {self.agent}. Choose an agent that plays.")

    def _move(self, opponent: Any, observation: Any, reward: float, info: dict) -> Any:
        mask = mask_in(observation, info)
        if self._player is None:
            sampler = self._samplers[opponent]
            discrete = mask is not None and isinstance(sampler, gym.spaces.Discrete)
            return sampler.sample(np.asarray(mask, np.int8) if discrete else mask)
        view = self._view_of(opponent)
        if opponent in self._moved:
            seen = view.step(observation, reward)[0]
        else:
            seen = view.reset(observation, int(self.np_random.integers(2**31)))
        self._moved.add(opponent)
        return view.action(self._player(Turn(opponent, seen, mask)))

    def _view_of(self, opponent: Any) -> View:
        if opponent not in self._views:
            spaces = spaces_of(self.env, opponent)
            self._views[opponent] = self.new_view(*spaces) or RawView(spaces)
        return self._views[opponent]


def _no_stages(observation_space: Space, action_space: Space) -> None:
    return None


class TurnBasedGame(_Game):
    """A step is the agent's move and all that the others play until its next turn."""

    _unpaid = 0.0  # earned before the agent's first move

    def _start(self, seed: int | None, options: dict | None) -> Any:
        self.env.reset(seed=seed, options=options)
        observation, self._unpaid, _, _, info = self._await_turn()
        return observation, info

    def step(self, action: Any) -> Any:
        # A game can end before the agent's first move, as when an opponent folds. This step then reports that.
        if self.env.terminations[self.agent] or self.env.truncations[self.agent]:
            self._unpaid = 0.0
        else:
            self.env.step(action)
        observation, reward, terminated, truncated, info = self._await_turn()
        reward, self._unpaid = reward + self._unpaid, 0.0
        return observation, reward, terminated, truncated, info

    def memory(self) -> dict[str, Tree]:
        return super().memory() | {"unpaid": float(self._unpaid)}

    def recall(self, memory: dict[str, Tree]) -> None:
        super().recall(memory)
        self._unpaid = float(memory["unpaid"])

    def _await_turn(self) -> Any:
        env = self.env
        while env.agents:
            observation, reward, terminated, truncated, info = env.last()
            if env.agent_selection == self.agent:
                return observation, reward, terminated, truncated, self._own_info({**env.infos, self.agent: info})
            env.step(None if terminated or truncated else self._move(env.agent_selection, observation, reward, info))
        raise self._never_played()


class ParallelGame(_Game):
    """The episode lasts from the agent's arrival to its leaving."""

    def __init__(self, env: Any, seats: list[Any], policy: str, batched: bool) -> None:
        super().__init__(env, seats, policy, batched)
        self._playing: list[Any] = []
        self._observations: dict[Any, Any] = {}
        self._rewards: dict[Any, float] = {}
        self._infos: dict[Any, dict] = {}

    def _start(self, seed: int | None, options: dict | None) -> Any:
        self._observations, self._infos = self.env.reset(seed=seed, options=options)
        self._rewards, self._playing = {}, list(self.env.agents)
        while self.agent not in self._playing:
            if not self._playing:
                raise self._never_played()
            self._advance({})
        return self._observations[self.agent], self._own_info(self._infos)

    def step(self, action: Any) -> Any:
        agent, before = self.agent, self._observations[self.agent]
        terminations, truncations = self._advance({agent: action})
        truncated = bool(truncations.get(agent))
        terminated = bool(terminations.get(agent)) or (agent not in self._playing and not truncated)
        observation = self._observations.get(agent, before)
        return observation, self._rewards.get(agent, 0.0), terminated, truncated, self._own_info(self._infos)

    def _advance(self, own: dict) -> tuple[dict, dict]:
        actions = {agent: own[agent] if agent in own else self._move_now(agent) for agent in self._playing}
        self._observations, self._rewards, terminations, truncations, self._infos = self.env.step(actions)
        self._playing = still_playing(self.env, terminations, truncations)
        self._moved.intersection_update(self._playing)
        return terminations, truncations

    def _move_now(self, opponent: Any) -> Any:
        reward, info = self._rewards.get(opponent, 0.0), self._infos.get(opponent, {})
        return self._move(opponent, self._observations[opponent], reward, info)

    def memory(self) -> dict[str, Tree]:
        turns = []  # what each will be shown for its next move
        for agent in self.env.possible_agents:
            (seen, actions), playing = spaces_of(self.env, agent), agent in self._playing
            observation = self._observations.get(agent) if playing else None
            mask = self._infos.get(agent, {}).get(ACTION_MASK) if playing else None
            turns.append(
                {"observation": value_memory(seen, observation), "reward": float(self._rewards.get(agent, 0.0))}
                | ({"mask": value_memory(masks, mask)} if (masks := _mask_space(actions)) else {})
            )
        return super().memory() | {"playing": agents_memory(self.env.possible_agents, self._playing), "turns": turns}

    def recall(self, memory: dict[str, Tree]) -> None:
        super().recall(memory)
        self._playing = recalled_agents(self.env.possible_agents, memory["playing"])
        self._observations, self._rewards, self._infos = {}, {}, {}
        for agent, turn in zip(self.env.possible_agents, memory["turns"], strict=True):
            seen, actions = spaces_of(self.env, agent)
            self._observations[agent] = recalled_value(seen, turn["observation"])
            self._rewards[agent] = float(turn["reward"])
            if masks := _mask_space(actions):
                self._infos[agent] = {ACTION_MASK: recalled_value(masks, turn["mask"])}


def _mask_space(moves: Space) -> Space | None:
    """Of the masks that Gymnasium samples such moves with."""
    if isinstance(moves, gym.spaces.Discrete):
        return gym.spaces.MultiBinary(int(moves.n))
    if isinstance(moves, gym.spaces.MultiDiscrete) and moves.nvec.ndim == 1:
        return gym.spaces.Tuple(map(gym.spaces.MultiBinary, moves.nvec.tolist()))
    return None
