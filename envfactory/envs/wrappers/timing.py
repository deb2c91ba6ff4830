"""Wrappers that change how long a step or an episode lasts."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import tree

from envfactory.arrays import Tree
from envfactory.envs.wrappers.memory import Remembering, random_memory, recall_random, recalled_value, value_memory
from envfactory.errors import ConfigError
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, compose, describe, is_array, leaves, rearranged, struct
from envfactory.stages.params import param
from envfactory.stages.spec import match_agents
from envfactory.stages.wrapper import Site, Wrapper, limit_when_skipping, shorter


class TimeLimit(Wrapper, family="wrapper", name="time_limit"):
    """Truncate episodes, in place of the registered limit.

    It counts the steps of whatever is inside it: frames before a skip, agent steps after one. An env that has a
    shorter limit of its own, which can't be lifted, is refused.
    """

    steps: int = param("the most steps in an episode", least=1)

    live = ("steps",)

    def wrap(self, env: gym.Env, site: Site) -> Any:
        return gym.wrappers.TimeLimit(env, self.steps)

    def wrap_parallel(self, env: Any, site: Site) -> Any:
        from envfactory.envs.wrappers._parallel import ParallelTimeLimit

        return ParallelTimeLimit(env, self.steps)

    def step_limit(self, inner: int | None) -> int | None:
        return shorter(inner, self.steps)

    def prepare(self, layer: Any) -> Callable[[], None]:
        name = "_max_episode_steps" if isinstance(layer, gym.Env) else "_steps"
        return partial(setattr, layer, name, self.steps)


class Skipping(Wrapper):
    skip: int = param("simulator steps for each action", default=4, least=1)

    alters_steps = may_skip = True
    live = ("skip",)

    def step_limit(self, inner: int | None) -> int | None:
        return limit_when_skipping(inner, self.skip)

    def prepare(self, layer: Any) -> Callable[[], None]:
        if isinstance(layer, gym.Env):
            self._check(layer)
        return partial(setattr, layer, "_skip", self.skip)

    def refuse_double_skip(self, own_skip: Any) -> None:
        if self.skip > 1 and own_skip != 1:
            raise ConfigError(
                f"this env already skips frames (frameskip={own_skip}), and the skips would multiply. "
                "Set env_kwargs.frameskip=1."
            )

    def _check(self, env: Any) -> None:
        if hasattr(env.unwrapped, "ale"):
            self.refuse_double_skip(getattr(env.unwrapped, "_frameskip", 1))


class FrameSkip(Skipping, family="wrapper", name="frame_skip"):
    """Repeat each action and sum the rewards, stopping at the episode's end.

    The entries of `info` that `rewards.add_info` pays for are summed too, and `metrics` cover every frame.
    """

    def wrap(self, env: gym.Env, site: Site) -> Any:
        self._check(env)
        return _Repeat(env, self.skip, pool=False)

    def wrap_parallel(self, env: Any, site: Site) -> Any:
        from envfactory.envs.wrappers._parallel import ParallelRepeat

        return ParallelRepeat(env, self.skip, pool=False)


class MaxAndSkip(Skipping, family="wrapper", name="max_and_skip"):
    """Like `frame_skip`, but show the maximum of the last two frames of this call, or its only one."""

    def wrap(self, env: gym.Env, site: Site) -> Any:
        self._check(env)
        _need_box(env.observation_space)
        return _Repeat(env, self.skip, pool=True)

    def wrap_parallel(self, env: Any, site: Site) -> Any:
        from envfactory.envs.wrappers._parallel import ParallelRepeat

        for agent in env.possible_agents:
            _need_box(env.observation_space(agent))
        return ParallelRepeat(env, self.skip, pool=True)


def _need_box(space: Space) -> None:
    if not isinstance(space, gym.spaces.Box):
        raise ConfigError(f"needs a Box, but the observation is {describe(space)}. Use frame_skip.")


class Chunk(Wrapper, family="wrapper", name="chunk"):
    """Take `size` actions at once, run them in turn until the episode ends, and sum the rewards.

    Each array of the action gains a first axis of that length, so a Discrete becomes a MultiDiscrete. The observation
    is the one after the last action, and `info` is summed as `frame_skip` sums it.
    """

    size: int = param("actions in a chunk", least=1)

    alters_steps = may_skip = True

    def wrap(self, env: gym.Env, site: Site) -> Any:
        return _Chunks(env, self.size, self._space(env.action_space))

    def wrap_parallel(self, env: Any, site: Site) -> Any:
        from envfactory.envs.wrappers._parallel import ParallelChunks

        chunked = {agent: self._space(env.action_space(agent)) for agent in env.possible_agents}
        return ParallelChunks(env, self.size, chunked)

    def step_limit(self, inner: int | None) -> int | None:
        return limit_when_skipping(inner, self.size)

    def _space(self, space: Space) -> Space:
        if not all(map(is_array, leaves(space))):
            raise ConfigError(f"needs actions that are arrays, but they are {describe(space)}. Remove the wrapper.")

        def stacked(leaf: Space) -> Space:
            return rearranged(leaf, lambda bound: np.repeat(bound[None], self.size, axis=0))

        return compose(tree.map_structure(stacked, struct(space)))


class StickyActions(Wrapper, family="wrapper", name="sticky_actions"):
    """With some probability, repeat the last action in place of the one given.

    An Atari game starts as if NOOP had been the last. Elsewhere an episode's first action is never replaced.
    """

    probability: float = param("the chance of a repeat at each step", least=0, most=1)
    agents: tuple[str, ...] | None = param("globs for the agents whose actions stick", default=None)

    alters_steps = True
    live = ("probability",)

    def prepare(self, layer: Any) -> Callable[[], None]:
        if isinstance(layer, gym.Env):
            self.wrap(layer, Site())  # for its checks
        return partial(setattr, layer, "_probability", self.probability)

    def refuse_double_stick(self, own_probability: float) -> None:
        if self.probability and own_probability:
            raise ConfigError(
                f"this env's actions already stick (repeat_action_probability={own_probability:.3g}). "
                "Set env_kwargs.repeat_action_probability=0."
            )

    def wrap(self, env: gym.Env, site: Site) -> Any:
        match_agents(self.agents, ())
        ale: Any = getattr(env.unwrapped, "ale", None)
        if hasattr(ale, "getFloat"):
            self.refuse_double_stick(ale.getFloat("repeat_action_probability"))
        starts_with_noop = ale is not None and isinstance(env.action_space, gym.spaces.Discrete)
        return _Stick(env, self.probability, 0 if starts_with_noop else None)

    def wrap_parallel(self, env: Any, site: Site) -> Any:
        from envfactory.envs.wrappers._parallel import ParallelStick

        return ParallelStick(env, self.probability, match_agents(self.agents, env.possible_agents))


class _Repeat(gym.Wrapper):
    def __init__(self, env: gym.Env, skip: int, pool: bool) -> None:
        super().__init__(env)
        self._skip, self._pool = skip, pool

    def _in_turn(self, action: Any) -> Sequence[Any]:
        return [action] * self._skip

    def step(self, action: Any) -> Any:
        total: Any = 0.0
        before = None
        terminated: Any = False
        truncated: Any = False
        for done, one in enumerate(self._in_turn(action), 1):
            observation, reward, ended, cut, info = self.env.step(one)
            total = total + np.float64(reward)  # a joint env's reward and flags may be lists, with one for each agent
            if ended is not False or cut is not False:
                terminated, truncated = np.logical_or(terminated, ended), np.logical_or(truncated, cut)
                if (terminated | truncated).all():
                    break
            if self._pool and done < self._skip:
                before = np.array(observation)  # a copy, since the env may reuse its buffer
        if before is not None:
            observation = np.maximum(before, observation, out=before)
        if terminated is not False:
            terminated, truncated = terminated.tolist(), truncated.tolist()
        return observation, total, terminated, truncated, info


class _Chunks(_Repeat):
    def __init__(self, env: gym.Env, size: int, space: Space) -> None:
        super().__init__(env, size, pool=False)
        self.action_space, self._nest = space, nest_of(env.action_space, "action")

    def _in_turn(self, action: Any) -> Sequence[Any]:
        return self._nest.rows(self._nest.read(action, self._skip), self._skip)


class _Stick(Remembering, gym.Wrapper):
    name_in_checkpoints = "sticky_actions"

    def __init__(self, env: gym.Env, probability: float, first: Any) -> None:
        super().__init__(env)
        self._probability, self._first, self._last = probability, first, first

    def reset(self, **arguments: Any) -> Any:
        self._last = self._first
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        if self._last is None or self.np_random.random() >= self._probability:
            self._last = copy.deepcopy(action)
        return self.env.step(self._last)

    def memory(self) -> dict[str, Tree]:
        return {"last": value_memory(self.action_space, self._last), "random": random_memory(self.np_random)}

    def recall(self, memory: dict[str, Tree]) -> None:
        self._last = recalled_value(self.action_space, memory["last"])
        recall_random(self.np_random, memory["random"])
