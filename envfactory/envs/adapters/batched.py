"""A pipeline on a simulator that steps many envs by itself, in arrays of any library and on any device."""

from typing import Any

import numpy as np

from envfactory.arrays import Array, Arrays, Library, Tree, lies_on_host
from envfactory.compiler import trees
from envfactory.config.settings import Config
from envfactory.envs.adapters.base import Seeds
from envfactory.envs.adapters.vector import FLAGS, Info, SingleAgentVectorEnv, StepResult
from envfactory.envs.simulators.batched import ENDING_KEYS, FINAL_KEYS, Batched
from envfactory.pipeline.plan import REWARDS, Plan


class BatchedEnv(SingleAgentVectorEnv):
    """The first observations show the library and the device. On the CPU, arrays are viewed as NumPy's.

    The flags, and the simulator's own entries of `info`, are passed on as they are.
    """

    def __init__(self, env: Batched, config: Config, plan: Plan) -> None:
        super().__init__(env, config, plan)
        self._theirs: Library | None = None

    def reset(self, *, seed: Seeds = None, options: dict | None = None, env_ids: Array = None) -> tuple[Tree, Info]:
        shown, info = super().reset(seed=seed, options=self.env.read_options(options, env_ids))
        return self._give(shown), info | {key: self._give(info[key]) for key in ("raw_obs", "_raw_obs") if key in info}

    def _simulate(self, actions: Tree) -> StepResult:
        return self.env.step(self._give(actions))

    def _follow(self, raw: Tree, raw_rewards: Array, terminated: Array, truncated: Array, given: Info) -> StepResult:
        shown, rewards, _, _, info = super()._follow(raw, raw_rewards, terminated, truncated, {**given})
        if "final_observation" in info and "final_obs" in info:
            info["final_observation"] = info["final_obs"]
        info |= {key: self._give(value) for key, value in info.items() if value is not given.get(key)}
        rewards = (self._theirs or self._library).like_float(self._give(rewards), raw_rewards)
        return self._give(shown), rewards, terminated, truncated, info

    def __del__(self) -> None:
        """Gymnasium 1.2 would close the simulator, which is its owner's, also after a refused `wrap`."""

    def _seeds(self, given: Seeds, envs: np.ndarray | None = None) -> Any:
        """Such a simulator has one random stream, and so takes one seed."""
        seeds = super()._seeds(given, envs)
        return seeds[0] if given is None and seeds else seeds

    def _mask_for_env(self, mask: np.ndarray) -> Array:
        return self._theirs.from_numpy(mask) if self._theirs else mask.copy()

    def _meet(self, observations: Tree) -> None:
        if self._theirs is None:
            leaf = next(one for one in self._part.raw_observations.split(observations) if hasattr(one, "dtype"))
            self._theirs = Library.of(leaf)
            if not lies_on_host(leaf):
                self._runner.change(library=self._theirs)
                self._use(self._theirs)

    def _forget_endings(self, info: Info) -> None:
        for key in ENDING_KEYS & info.keys():
            del info[key]

    def _give(self, value: Tree) -> Tree:
        """What we made, as the simulator's own kind of array."""
        if (theirs := self._theirs) is None or theirs.host or not self._library.host:
            return value
        return trees.mapped(lambda x: theirs.adopt(x) if isinstance(x, np.ndarray) and x.dtype != object else x, value)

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
        read = {key: self._read(REWARDS, info[key]) for key in self._info_keys if key in info}
        masks = {f"_{key}": self._read(FLAGS, info[f"_{key}"]) for key in read if f"_{key}" in info}
        return super()._info_columns(info | read | masks)
