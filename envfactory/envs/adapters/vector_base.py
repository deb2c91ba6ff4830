"""What the single-agent and the multi-agent vector adapters share."""

import contextlib
import itertools
import math
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from envfactory.arrays import Array, Arrays, Library, Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters import wrapper_state
from envfactory.envs.adapters.base import Adapter, Seeds
from envfactory.envs.adapters.episode_report import add_report, report_of
from envfactory.envs.adapters.specs import spec_of
from envfactory.envs.backends.ahead import stages_ahead
from envfactory.envs.backends.base import BlockVectorEnv, autoreset_mode
from envfactory.envs.backends.native.pooled import PooledEnv
from envfactory.envs.simulators.batched import Batched, on_host
from envfactory.errors import DataError, WorkerError
from envfactory.pipeline.metrics import not_a_number, read_number
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.step import Ended
from envfactory.spaces.nest import Nest
from envfactory.spaces.structure import Space

_UNKNOWN = np.float64(np.nan)


class VectorAdapter(Adapter, VectorWrapper):
    _library: Library

    def __init__(
        self, env: VectorEnv, config: Config, plan: Plan, observation_space: Space, action_space: Space
    ) -> None:
        VectorWrapper.__init__(self, env)
        self.resets_partly: bool = getattr(env, "resets_partly", True)
        # A reset of some envs shows the others as they were.
        keeps_shown = self.resets_partly or plan.same_step or isinstance(env, Batched)
        runs_stages = not isinstance(env, Batched) and getattr(env, "runs_stages_ahead", False)
        ahead = {group: stages_ahead(group) for group in plan.groups} if runs_stages else None
        self._attach(config, plan, keeps_shown, ahead)
        self._autoreset, self.autoreset_mode = config.autoreset, autoreset_mode(config)
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self._backend = None if isinstance(env, Batched) else env.unwrapped

    # Made on first use: a batched Box holds bounds for every env, which for many images is gigabytes.
    @property
    def observation_space(self) -> Space:
        if self._observation_space is None:
            self._observation_space = batch_space(self.single_observation_space, self._count)
        return self._observation_space

    @observation_space.setter
    def observation_space(self, space: Space) -> None:
        self._observation_space = space

    @property
    def action_space(self) -> Space:
        if self._action_space is None:
            self._action_space = batch_space(self.single_action_space, self._count)
        return self._action_space

    @action_space.setter
    def action_space(self, space: Space) -> None:
        self._action_space = space

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return spec_of(self._simulator_spec, self._config, self._plan)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env, or read an attribute of each."""
        return self.env.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.env.get_attr(name)

    def set_attr(self, name: str, values: Any) -> None:
        self.env.set_attr(name, values)

    def _reset_envs(self, seed: Seeds, options: dict | None) -> tuple[Tree, dict, np.ndarray]:
        """Reset all envs, or those in `options["reset_mask"]`. Also returns which were reset."""
        mask = np.ones(self._count, bool)
        if options and "reset_mask" in options:
            mask = on_host(options["reset_mask"])
            if mask.shape != (self._count,) or mask.dtype != bool or not mask.any():
                raise DataError(f"reset_mask is {mask!r}; give {self._count} booleans, at least one of them true")
            if not mask.all():
                self._require_ready()
            # A copy, since Gymnasium takes the mask out of the dict that it is given.
            options = {key: value for key, value in options.items() if key != "reset_mask"}
            options = options if mask.all() else options | {"reset_mask": self._mask_for_env(mask)}
        observations, info = self.env.reset(seed=self._seeds(seed, mask), options=options or None)
        return observations, dict(info), mask

    def _use(self, library: Library) -> None:
        raise NotImplementedError

    def _meet(self, observations: Tree) -> None:
        """Is given those of each reset."""

    def _simulate(self, actions: Tree) -> Any:
        return self.env.step(actions)

    def _mask_for_env(self, mask: np.ndarray) -> Array:
        return mask.copy()

    def wrappers_memory(self) -> dict[str, np.ndarray]:
        if isinstance(backend := self._backend, BlockVectorEnv) and not backend.closed:
            with contextlib.suppress(WorkerError):  # its envs are gone, and what is left is worth saving
                each = enumerate(backend.apply(wrapper_state.take))
                return {f"{env}/{key}": array for env, memory in each for key, array in memory.items()}
        return {}

    def recall_wrappers(self, memory: dict[str, np.ndarray]) -> None:
        by_env: dict[int, dict[str, np.ndarray]] = {}
        for flat, array in memory.items():
            env, _, key = flat.partition("/")
            by_env.setdefault(int(env), {})[key] = np.asarray(array)
        if isinstance(backend := self._backend, BlockVectorEnv):
            for only_check, (index, arrays) in itertools.product((True, False), by_env.items()):
                backend.apply(partial(wrapper_state.put_back, arrays=arrays, only_check=only_check), [index])

    def go_on_from_checkpoint(self) -> None:
        if self._autoreset == "next_step" and isinstance(self._backend, BlockVectorEnv | PooledEnv):
            self._backend.expect_resets(self._envs_over())

    def _envs_over(self) -> np.ndarray:
        return np.asarray(self._runner.over().reshape(-1, self._count).all(axis=0))

    def _require_steppable(self) -> None:
        self._require_ready()
        if self._autoreset == "disabled" and (over := self._envs_over()).any():
            raise gym.error.ResetNeeded(
                f"The episodes of envs {np.flatnonzero(over).tolist()} are over and autoreset is "
                'disabled. Call reset(options={"reset_mask": terminated | truncated}) first.'
            )

    def _report_episodes(self, info: dict[str, Any], ended: Ended) -> None:
        """In the layout of Gymnasium's vector envs."""
        if self._episode_key:
            library, rows = self._runner.lineup.library, ended.rows
            report = report_of(ended)
            key = add_report(info, self._episode_key, report | {f"_{name}": rows for name in report})
            info[f"_{key}"] = rows | library.xp.asarray(info[f"_{key}"]) if f"_{key}" in info else rows


def read_batch(library: Library, count: int, nest: Nest, values: Tree) -> Tree:
    return nest.read(values, count) if library.host else nest.conform(library, nest.map(library.adopt, values), count)


def batched_info_columns(library: Library, info: dict[str, Any], keys: tuple[str, ...], count: int) -> Arrays:
    """`info_columns`, for an info that has an array over the envs under each key."""
    if not keys:
        return {}
    columns: Arrays = {key: None for key in info if not str(key).startswith("_")}
    for key in keys:
        values, given = info.get(key), info.get(f"_{key}")
        if (
            type(values) is np.ndarray
            and values.shape == (count,)
            and given is not None
            and values.dtype.kind in "biuf"
        ):
            columns[key] = np.where(given, values, _UNKNOWN)  # as our own backends give it, in one operation
            continue
        unknown = library.constant(np.full(count, _UNKNOWN))
        if isinstance(values, np.ndarray) and values.dtype.kind in "OSU":
            values = library.from_numpy(np.array([read_number(key, one) for one in values]))
        if values is not None and math.prod(getattr(values, "shape", ())) != count:
            raise not_a_number(key, values)
        columns[key] = unknown if values is None else library.cast(library.xp.reshape(values, (count,)), "float64")
        if given is not None:
            columns[key] = library.where(given, columns[key], unknown)
    return columns
