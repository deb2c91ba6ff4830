"""A pipeline on a simulator that steps many envs by itself, in arrays of any library and on any device."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorWrapper

from envfactory.arrays import Array, Arrays, Tree
from envfactory.envs.adapters.base import Seeds
from envfactory.envs.adapters.in_batch import InBatch
from envfactory.envs.adapters.vector import FLAGS, Info, SingleAgentVectorEnv, StepResult
from envfactory.envs.simulators.batched import ENDING_KEYS, FINAL_KEYS, Batched
from envfactory.envs.simulators.robotics import Unwrapped, is_read_by_trainers
from envfactory.errors import DataError
from envfactory.pipeline.metrics import not_a_number
from envfactory.pipeline.plan import REWARDS


class BatchedEnv(InBatch, SingleAgentVectorEnv, VectorWrapper):  # skrl knows an env by its direct bases
    """The flags, and the simulator's own entries of `info`, are passed on as they are."""

    env: Batched

    @property
    def unwrapped(self) -> Any:
        return Unwrapped(self.simulator, self) if is_read_by_trainers(self.simulator) else self.env.unwrapped

    def reset(self, *, seed: Seeds = None, options: dict | None = None, env_ids: Array = None) -> tuple[Tree, Info]:
        shown, info = super().reset(seed=seed, options=self.env.read_options(options, env_ids))
        return self._give(shown), info | {key: self._give(info[key]) for key in ("raw_obs", "_raw_obs") if key in info}

    def _follow(self, raw: Tree, raw_rewards: Array, terminated: Array, truncated: Array, given: Info) -> StepResult:
        if self._info_keys and not self._library.checks:
            self._require_info_keys({*given, *given.get("final_info", ())})
        shown, rewards, _, _, info = super()._follow(raw, raw_rewards, terminated, truncated, {**given})
        if "final_observation" in info and "final_obs" in info:
            info["final_observation"] = info["final_obs"]
        info |= {key: self._give(value) for key, value in info.items() if value is not given.get(key)}
        rewards = (self._theirs or self._library).like_float(self._give(rewards), raw_rewards)
        return self._give(shown), rewards, terminated, truncated, info

    def _forget_endings(self, info: Info) -> None:
        for key in ENDING_KEYS & info.keys():
            del info[key]

    def _with_final_observations(self, raw: Tree, done: Array, info: Info) -> Tree:
        final, nest = next((info[key] for key in FINAL_KEYS if key in info), None), self._part.raw_observations
        self._finals_are_listed = isinstance(final, np.ndarray) and final.dtype == object
        if final is None:
            return None
        if not self._finals_are_listed:
            return nest.where(self._library, done, self._read(nest, final), raw)
        if self._library.host:
            return super()._with_final_observations(raw, done, {"final_obs": final})
        each = [nest.split(nest.row(raw, env) if one is None else one) for env, one in enumerate(final)]
        return self._read(nest, nest.join([self._library.xp.stack(column) for column in zip(*each, strict=True)]))

    def _final_observations(self, shown: Tree, done: Array) -> Tree:
        """In a batch, unless the simulator lists them as Gymnasium's own vector envs do."""
        if self._finals_are_listed and self._theirs and self._theirs.host:
            return super()._final_observations(shown, done)
        return shown

    def _info_columns(self, info: Info) -> Arrays:
        read = {key: self._numbers(key, info[key]) for key in self._info_keys if key in info}
        masks = {f"_{key}": self._read(FLAGS, info[f"_{key}"]) for key in read if f"_{key}" in info}
        return super()._info_columns(info | read | masks)

    def _numbers(self, key: str, values: Array) -> Array:
        if isinstance(values, np.ndarray) and values.dtype == object:  # read one by one later
            return values
        try:
            return self._read(REWARDS, values)
        except DataError:
            raise not_a_number(key, values) from None
