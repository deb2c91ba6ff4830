"""Gymnasium's vector API over blocks of envs, wherever they run."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from envfactory.config.settings import Config
from envfactory.envs.backends.block import Layout, Outputs
from envfactory.envs.backends.infos import Columns, batch
from envfactory.errors import DataError
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space

RESET_MASK, PER_ENV = "reset_mask", "per_env"  # the reset options that are ours

Reset = tuple[int, int | None, dict | None]  # an env's index, seed and options
Call = tuple[int, Callable[[Any], Any]]  # an env's index, and what to call on it


def autoreset_mode(config: Config) -> AutoresetMode:
    return AutoresetMode[config.autoreset.upper()]


class BlockVectorEnv(VectorEnv):
    """The observations that it returns are overwritten by the next call. The pipeline makes the caller's copies."""

    copy, observation_mode = False, "same"
    applied = 0  # how often something other than a step or a reset has reached the envs
    _outputs: Outputs

    def __init__(self, config: Config, first: gym.Env, make: Callable[[int], gym.Env]) -> None:
        """`first` is env 0, already made. `make` makes the env of any index."""
        self.num_envs, self.autoreset_mode, self._make = config.num_envs or 1, autoreset_mode(config), make
        self.single_observation_space, self.single_action_space = first.observation_space, first.action_space
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        self._layout = Layout(first.observation_space, first.action_space, self.autoreset_mode)
        self._observations, self._actions = nest_of(first.observation_space), nest_of(first.action_space, "action")

    # Made on first use: a batched Box holds bounds for every env, which for many images is gigabytes.
    @cached_property
    def observation_space(self) -> Space:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @cached_property
    def action_space(self) -> Space:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    @property
    def env_fns(self) -> list[Callable[[], gym.Env]]:
        return [partial(self._make, index) for index in range(self.num_envs)]

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    def reset(self, *, seed: Any = None, options: dict | None = None) -> Any:
        """`options["per_env"]` may list options for each env, which are laid over the others."""
        shared = dict(options or {})
        mask = self._each(RESET_MASK, shared.pop(RESET_MASK, [True] * self.num_envs))
        own = self._each(PER_ENV, shared.pop(PER_ENV, [None] * self.num_envs))
        if np.ndim(seed) == 0:
            seed = [None if seed is None else seed + index for index in range(self.num_envs)]
        seeds = [None if one is None else int(one) for one in self._each("seed", seed)]
        columns = self._reset(
            [
                (index, seeds[index], shared | (own[index] or {}) or None)
                for index in range(self.num_envs)
                if mask[index]
            ]
        )
        return self._observations.export(self._outputs.observations), batch(columns, self.num_envs)

    def expect_resets(self, envs: np.ndarray) -> None:
        """Under `next_step`, the next step resets these envs and no others."""
        self._outputs.terminated[:], self._outputs.truncated[:] = envs, False

    def _stepped(self, columns: Sequence[Columns]) -> Any:
        observations, rewards, terminated, truncated, _ = self._outputs
        info = batch(columns, self.num_envs)
        return self._observations.export(observations), rewards.copy(), terminated.copy(), truncated.copy(), info

    def _each(self, name: str, values: Any) -> Sequence[Any]:
        if not isinstance(values, Sequence | np.ndarray) or len(values) != self.num_envs:
            raise DataError(f"{name} is {values!r:.60}, but must list a value for each of the {self.num_envs} envs")
        return values  # type: ignore[return-value]

    def apply(self, function: Callable[[Any], Any], indices: Iterable[int] | None = None) -> list[Any]:
        """`function(env)` for each of these envs, or for all. What it raises is raised here, and stops no worker."""
        everyone = range(self.num_envs)
        chosen = everyone if indices is None else [everyone[index] for index in indices]
        return self._reach([(index, function) for index in chosen], Exception)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute of each."""
        function = partial(_call, name, args, kwargs)
        return tuple(self._reach([(index, function) for index in range(self.num_envs)], AttributeError))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple has a value for each env. Anything else is for all."""
        each = self._each(name, values) if isinstance(values, list | tuple) else [values] * self.num_envs
        self._reach([(index, partial(_set, name, value)) for index, value in enumerate(each)], AttributeError)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def _reach(self, calls: list[Call], harmless: type[Exception]) -> list[Any]:
        self.applied += 1
        return self._apply(calls, harmless)

    def _reset(self, requests: list[Reset]) -> Sequence[Columns]:
        raise NotImplementedError

    def _apply(self, calls: list[Call], harmless: type[Exception]) -> list[Any]:
        """An exception that is not `harmless` is a failure of the env."""
        raise NotImplementedError


def _call(name: str, args: tuple, kwargs: dict, env: gym.Env) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*args, **kwargs) if callable(found) else found


def _set(name: str, value: Any, env: gym.Env) -> None:
    env.set_wrapper_attr(name, value)
