"""A pipeline on a simulator that steps many envs by itself, in arrays of any library and on any device."""

from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.arrays import Array, Library, NamedArrays, Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters.base import Seeds
from envfactory.envs.adapters.vector import Info, SingleAgentVectorEnv, StepResult
from envfactory.envs.simulators.batched import FINAL_KEYS, Batched, without_endings
from envfactory.errors import DataError
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.row_layout import REWARDS
from envfactory.spaces.nest import Nest, nest_of

_FLAGS = nest_of(spaces.Box(0, 1, (), bool), "flag")


def lies_on_host(array: Array) -> bool:
    return "cpu" in str(getattr(array, "device", "cpu")).lower()


class BatchedEnv(SingleAgentVectorEnv):
    """The first observations show the library and the device. On the CPU, arrays are viewed as NumPy's.

    The flags, and the simulator's own entries of `info`, are passed on as they are.
    """

    def __init__(self, env: Batched, config: Config, plan: Plan) -> None:
        super().__init__(env, config, plan)
        self._theirs: Library | None = None

    def reset(self, *, seed: Seeds = None, options: dict | None = None, env_ids: Array = None) -> tuple[Tree, Info]:
        shown, info = super().reset(seed=seed, options=self.env.read_options(options, env_ids))
        if (over := self._episodes.over) is not None and not self._library.any(over):
            self._episodes.over = None  # so that the next step need not look
        return self._give(shown), info | {key: self._give(info[key]) for key in ("raw_obs", "_raw_obs") if key in info}

    def step(self, actions: Tree) -> StepResult:
        self._require_ready()
        rows, library, filler = self._rows, self._library, self._episodes.over
        if filler is not None:
            self._refuse_ended(filler)
        actions = self._take(rows.actions, actions)
        self._ready = self._actions_can_be_retried
        actions = self._driver.act(rows, actions)
        self._ready = False
        observations, raw_rewards, terminated, truncated, given = self.env.step(self._give(actions))

        raw, earned = self._take(rows.raw_observations, observations), self._take(REWARDS, raw_rewards)
        done = self._take(_FLAGS, terminated) | self._take(_FLAGS, truncated)
        anyone_done = library.any(done)  # the one value that a step reads back from a device
        was_filler = library.xp.zeros_like(done) if filler is None else filler
        self._episodes.over = None  # they all start in this step
        if not (anyone_done and self._autoreset == "same_step"):
            given = without_endings(given)
        info = {**given, "filler": was_filler, "_filler": was_filler}
        shown, rewards = self._advance(raw, earned, filler, done if anyone_done else None, info)
        self._shown[0] = rows.observations.map(library.copy, shown)  # for a partial reset; the caller may write to it
        if "final_observation" in given and "final_obs" in info:
            info["final_observation"] = info["final_obs"]
        info |= {key: self._give(value) for key, value in info.items() if value is not given.get(key)}
        self._ready = True
        rewards = (self._theirs or library).like_float(self._give(rewards), raw_rewards)
        return self._give(shown), rewards, terminated, truncated, info

    def __del__(self) -> None:
        """Gymnasium 1.2 would close the simulator, which is its owner's, also after a refused `wrap`."""

    def _seeds(self, given: Seeds, envs: np.ndarray | None = None) -> Any:
        """Such a simulator has one random stream, and so takes one seed."""
        seeds = super()._seeds(given, envs)
        return seeds[0] if given is None and seeds else seeds

    def _mask_for_env(self, mask: np.ndarray) -> Array:
        return self._theirs.from_numpy(mask) if self._theirs else mask.copy()

    def _read_observations(self, observations: Tree) -> Tree:
        if self._theirs is None:
            leaf = next(one for one in self._rows.raw_observations.split(observations) if hasattr(one, "dtype"))
            self._theirs = Library.of(leaf, live=True)
            if not lies_on_host(leaf):
                self._library = self._theirs
                self._driver.move_to(self._library)
        return self._take(self._rows.raw_observations, observations)

    def _take(self, nest: Nest, values: Tree) -> Tree:
        if self._library.host:
            return nest.read(values, self._count)
        batch = nest.conform(self._library, nest.map(self._library.adopt, values))
        if (count := len(nest.split(batch)[0])) != self._count:
            raise DataError(f"the {nest.what} has {count} rows, but there are {self._count} envs")
        return batch

    def _give(self, value: Tree) -> Tree:
        """What we made, as the simulator's own kind of array."""
        if self._theirs is None or self._theirs.host or not self._library.host:
            return value
        if isinstance(value, dict):
            return {key: self._give(entry) for key, entry in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self._give, value))
        return self._theirs.adopt(value) if isinstance(value, np.ndarray) and value.dtype != object else value

    def _with_final_observations(self, raw: Tree, done: Array, info: Info) -> Tree:
        final, nest = next((info[key] for key in FINAL_KEYS if key in info), None), self._rows.raw_observations
        self._finals_are_listed = isinstance(final, np.ndarray) and final.dtype == object
        if final is None:
            return None
        if not self._finals_are_listed:
            return self._replaced(nest, raw, done, self._take(nest, final))
        if self._library.host:
            return super()._with_final_observations(raw, done, {"final_obs": final})
        each = [nest.split(nest.row(raw, env) if one is None else one) for env, one in enumerate(final)]
        return self._take(nest, nest.join([self._library.xp.stack(column) for column in zip(*each, strict=True)]))

    def _final_observations(self, shown: Tree, done: Array) -> Tree:
        """In a batch, unless the simulator lists them as Gymnasium's own vector envs do."""
        if self._finals_are_listed and self._theirs and self._theirs.host:
            return super()._final_observations(shown, done)
        return shown

    def _info_columns(self, info: Info) -> NamedArrays:
        read = {key: self._take(REWARDS, info[key]) for key in self._info_keys if key in info}
        masks = {f"_{key}": self._take(_FLAGS, info[f"_{key}"]) for key in read if f"_{key}" in info}
        return super()._info_columns(info | read | masks)
