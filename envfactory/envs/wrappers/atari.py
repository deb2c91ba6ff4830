"""Wrappers for how an Atari episode starts and ends."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from envfactory.arrays import Tree
from envfactory.envs.wrappers.hooks import CallsHooks
from envfactory.envs.wrappers.memory import Remembering, random_memory, recall_random, recalled_value, value_memory
from envfactory.errors import ConfigError
from envfactory.stages.params import param
from envfactory.stages.wrapper import LIFE_LOST, Site, Wrapper

NOOP = 0
FIRE_PRESSES = (1, 2)  # FIRE, then the next action, which some games also wait for
INFO_KEYS = ("lives", "frame_number", "episode_frame_number")  # what ALE reports


def _action_names(env: Any) -> list[str]:
    if not hasattr(env.unwrapped, "get_action_meanings") or not isinstance(env.action_space, gym.spaces.Discrete):
        raise ConfigError("needs an Atari game with discrete actions. Remove the wrapper.")
    return env.unwrapped.get_action_meanings()


def has_fire(env: Any) -> bool:
    names = _action_names(env)
    return len(names) >= 3 and names[1] == "FIRE"


def lost_a_life(before: Any, after: Any) -> Any:
    """Some games show 0 lives for a few frames before they end, which is the game's end and not a life's."""
    return (after > 0) & (after < before)


class NoopReset(Wrapper, family="wrapper", name="noop_reset"):
    """Start each game with a random number of no-ops, from 1 to `max_noops`."""

    max_noops: int = param("the most no-ops; 0 takes none", default=30, least=0)

    live = ("max_noops",)

    def prepare(self, layer: Any) -> Callable[[], None]:
        return partial(setattr, layer, "_most", self.max_noops)

    def wrap(self, env: gym.Env, site: Site) -> Any:
        _action_names(env)
        return _Noops(env, self.max_noops) if self.max_noops else env


class FireReset(Wrapper, family="wrapper", name="fire_reset"):
    """Take actions 1 and 2 after each reset. In a game without FIRE it does nothing."""

    def wrap(self, env: gym.Env, site: Site) -> Any:
        if not has_fire(env):
            return env
        return _FireEveryLife(env) if site.evaluation and "episodic_life" in site.types else _Fire(env)


class EpisodicLife(Wrapper, family="wrapper", name="episodic_life"):
    """End the episode at each lost life, and set `info["life_lost"]`.

    Only an unseeded reset right after that goes on with the same game. `info["episode"]` still reports whole games.
    """

    alters_steps = only_ends_episodes = True

    def wrap(self, env: gym.Env, site: Site) -> Any:
        if not hasattr(env.unwrapped, "ale"):
            raise ConfigError("needs an Atari game, which has lives. Remove the wrapper.")
        return env if site.evaluation else _Lives(env)


class _Opening(Remembering, gym.Wrapper):
    """A wrapper that takes steps during a reset."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._life_lost = False
        self._held_ending: Any = None

    def opening(self) -> Iterable[int]:
        raise NotImplementedError

    def advance(self, action: Any) -> Any:
        return self.env.step(action)

    def step(self, action: Any) -> Any:
        result, self._held_ending = self._held_ending or self.advance(action), None
        self._life_lost = bool(result[4].get(LIFE_LOST))
        return result

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        resumed = self._life_lost and seed is None
        self._life_lost, self._held_ending = False, None
        return self.start(resumed, seed, options)

    def start(self, resumed: bool, seed: int | None, options: dict | None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        return self.play(self.opening(), resumed, options) or result

    def play(self, actions: Iterable[int], resumed: bool, options: dict | None) -> Any:
        result = None
        for action in actions:
            observation, _, terminated, truncated, info = step = self.env.step(action)
            result = observation, info
            if (terminated or truncated) and resumed and not info.get(LIFE_LOST):
                # A reset now would lose the game's score, so the next step reports its end.
                self._held_ending = copy.deepcopy(step)
                break
            if terminated or truncated:
                result = self.env.reset(options=options)
        return result

    def memory(self) -> dict[str, Tree]:
        held: Any = self._held_ending or (None, 0.0, False, False, {})
        observation, reward, terminated, truncated, info = held
        ending = {
            "observation": value_memory(self.observation_space, observation),
            "reward": float(reward),
            "flags": np.array([terminated, truncated], bool),
            "info": {key: int(info.get(key, -1)) for key in INFO_KEYS},
        }
        return {"life_lost": self._life_lost, "ending": ending}

    def recall(self, memory: dict[str, Tree]) -> None:
        self._life_lost, self._held_ending, ending = bool(memory["life_lost"]), None, memory["ending"]
        if ending["flags"].any():
            observation = recalled_value(self.observation_space, ending["observation"])
            info = {key: int(number) for key, number in ending["info"].items() if number >= 0}
            layer: Any = self
            while isinstance(layer := layer.env, gym.Wrapper):
                info = layer.hooks.noted(info) if isinstance(layer, CallsHooks) else info
            self._held_ending = observation, float(ending["reward"]), *ending["flags"].tolist(), info


class _Noops(_Opening):
    name_in_checkpoints = "noop_reset"

    def __init__(self, env: gym.Env, most: int) -> None:
        super().__init__(env)
        self._most = most

    def opening(self) -> Iterable[int]:
        return [NOOP] * int(self.np_random.integers(1, self._most + 1)) if self._most else []

    def memory(self) -> dict[str, Tree]:
        return super().memory() | {"random": random_memory(self.np_random)}

    def recall(self, memory: dict[str, Tree]) -> None:
        super().recall(memory)
        recall_random(self.np_random, memory["random"])


class _Fire(_Opening):
    name_in_checkpoints = "fire_reset"

    def opening(self) -> Iterable[int]:
        return FIRE_PRESSES


class _FireEveryLife(_Fire):
    """For whole games: a policy trained on single lives has never had to start the next one."""

    def advance(self, action: Any) -> Any:
        ale = self.unwrapped.ale  # type: ignore[attr-defined]
        lives = ale.lives()
        observation, total, terminated, truncated, info = self.env.step(action)
        for press in (NOOP, *FIRE_PRESSES) if lost_a_life(lives, ale.lives()) else ():
            if not (terminated or truncated):
                observation, reward, terminated, truncated, info = self.env.step(press)
                total = float(total) + float(reward)
        return observation, total, terminated, truncated, info


class _Lives(_Opening):
    name_in_checkpoints = "episodic_life"

    def advance(self, action: Any) -> Any:
        ale = self.unwrapped.ale  # type: ignore[attr-defined]
        lives = ale.lives()
        observation, reward, terminated, truncated, info = self.env.step(action)
        if lost_a_life(lives, ale.lives()) and not (terminated or truncated):
            return observation, reward, True, False, {**info, LIFE_LOST: True}
        return observation, reward, terminated, truncated, info

    def start(self, resumed: bool, seed: int | None, options: dict | None) -> Any:
        return self.play([NOOP], True, options) if resumed else self.env.reset(seed=seed, options=options)
