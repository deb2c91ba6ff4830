"""A pipeline on a Gymnasium vector env, in each autoreset mode."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from numpy import asarray, zeros

from envfactory.arrays import Array, NamedArrays, Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters.base import Seeds
from envfactory.envs.adapters.vector_base import VectorAdapter, batched_info_columns
from envfactory.errors import DataError, WorkerError
from envfactory.pipeline.driver import Boundaries
from envfactory.pipeline.plan import SOLE_AGENT, Plan
from envfactory.spaces.nest import BOOL, FLOAT64
from envfactory.stages.wrappers.base import LIFE_LOST

Info = dict[str, Any]
StepResult = tuple[Tree, Array, Array, Array, Info]


class SingleAgentVectorEnv(VectorAdapter):
    def __init__(self, env: VectorEnv, config: Config, plan: Plan) -> None:
        super().__init__(env, config, plan, plan.groups[0].observation_space, plan.groups[0].action_space)
        self._rows, self._library = self._driver.groups[0], self._driver.layout.library
        self._none_done, self._uses_info = bytes(self._count), bool(self._info_keys) or self._raw_info

    def reset(self, *, seed: Seeds = None, options: dict | None = None) -> tuple[Tree, Info]:
        observations, info, envs = self._reset_envs(seed, options)
        raw, nest = self._read_observations(observations), self._rows.observations
        unseeded = np.broadcast_to(np.equal(np.array(seed, object), None), self._count)  # type: ignore[call-overload]
        first = self._library.from_numpy(envs)
        self._episodes.abandon(first, keep_games=self._library.from_numpy(unseeded))
        if envs.all():
            [shown] = self._driver.start([raw])
            self._episodes.over = None
        else:
            shown = self._replaced(nest, self._shown[0], first, self._driver.start([raw], first)[0])
        self._shown[0] = nest.map(self._library.copy, shown)
        if self._raw_info:
            self._add_raw(info, raw)
        self._ready = True
        return nest.export(shown), info

    def step(self, actions: Tree) -> StepResult:
        rows, count, filler = self._rows, self._count, self._episodes.over
        if not self._ready:
            self._require_ready()
        if filler is not None and self._autoreset == "disabled":
            self._refuse_ended(filler)
        actions = rows.actions.read(actions, count)
        self._ready = self._actions_can_be_retried
        actions = self._driver.act(rows, actions)
        self._ready = False
        try:
            observations, raw_rewards, terminated, truncated, info = self.env.step(rows.raw_actions.export(actions))
        except WorkerError:
            self._ready = True  # the workers are stopped, and each later call is to say why
            raise

        raw, raw_rewards = rows.raw_observations.read(observations, count), asarray(raw_rewards, FLOAT64, "C")
        terminated, truncated = asarray(terminated, BOOL), asarray(truncated, BOOL)
        if not (
            raw_rewards.ndim == terminated.ndim == truncated.ndim == 1
            and len(raw_rewards) == len(terminated) == len(truncated) == count
        ):
            shapes = f"{raw_rewards.shape}, and its flags {terminated.shape} and {truncated.shape}"
            raise DataError(f"the env must give {count} rewards and flags, but its rewards are {shapes}")
        done = None
        if not terminated.tobytes() == truncated.tobytes() == self._none_done:  # a twentieth of the cost of `any`
            done = terminated | truncated
        was_filler = zeros(count, BOOL) if filler is None else filler
        info = {**info, "filler": was_filler, "_filler": was_filler}
        if done is None and filler is None and not self._uses_info:
            shown, rewards = self._driver.step_all(raw, raw_rewards)
        else:
            shown, rewards = self._advance(raw, raw_rewards, filler, done, info)
        if self.resets_partly:
            self._shown[0] = rows.observations.copy(shown)
        self._ready = True
        return rows.observations.export(shown), rewards, terminated.copy(), truncated.copy(), info

    def _advance(self, raw: Tree, raw_rewards: Array, filler: Array, done: Array, info: Info) -> tuple[Tree, Array]:
        """The step through the driver. `filler` and `done` are None for no env. It adds to `info`."""
        if done is not None and self._autoreset == "same_step":
            shown, rewards = self._end_and_restart(raw, raw_rewards, done, info)
        else:
            boundaries = None
            if filler is not None or done is not None:
                last = done if filler is None or done is None else done > filler
                boundaries = Boundaries(filler, last, self._lives_lost(info))
            columns = self._info_columns(info) if self._info_keys else {}
            [shown], rewards, ended = self._driver.step([raw], raw_rewards, boundaries, columns)
            if ended:
                self._report_episodes(info, ended)
                if self._recorder:
                    self._recorder.add_batch(SOLE_AGENT, info, ended, self._library)
        if self._raw_info:
            self._add_raw(info, raw)
            paid = (
                self._library.copy(raw_rewards) if filler is None else self._library.zero_unless(~filler, raw_rewards)
            )
            info["raw_reward"], info["_raw_reward"] = paid, self._everyone()
        return shown, rewards

    def _end_and_restart(self, raw: Tree, raw_rewards: Array, done: Array, info: Info) -> tuple[Tree, Array]:
        """`same_step`: the last observations of the episodes that ended go first, then the new ones' first."""
        rows = self._rows
        ending, last = dict(info.get("final_info", {})), self._with_final_observations(raw, done, info)
        columns = self._info_columns(info)
        if ending and self._info_keys:
            final = self._info_columns(ending)
            columns |= {key: self._library.where(done, final[key], columns[key]) for key in self._info_keys}
        rewards, ended = self._driver.pay(raw_rewards, Boundaries(last=done, goes_on=self._lives_lost(ending)), columns)
        if ended:
            self._report_episodes(info, ended)
            self._report_episodes(ending, ended)
            if self._recorder:
                self._recorder.add_batch(SOLE_AGENT, ending, ended, self._library)
        info["final_info"], info["_final_info"], self._episodes.over = ending, done, None
        if last is None:  # the env does not give them, so one batch has all that there is to see
            self._driver.restart(done)
            [shown] = self._driver.observe([raw])
        else:
            [shown] = self._driver.observe([last])
            info["final_obs"], info["_final_obs"] = self._final_observations(shown, done), done
            if self._raw_info:
                ending |= {"raw_obs": rows.raw_observations.export(last), "_raw_obs": done}
            shown = self._replaced(rows.observations, shown, done, self._driver.start([raw], done)[0])
        return shown, rewards

    def _with_final_observations(self, raw: Tree, done: Array, info: Info) -> Tree:
        """The batch as it was before the envs that ended were reset. None if the env does not say."""
        nest, index = self._rows.raw_observations, done.nonzero()[0]
        last = nest.copy(raw)
        nest.put(last, index, nest.read_rows([info["final_obs"][row] for row in index]))
        return last

    def _final_observations(self, shown: Tree, done: Array) -> Tree:
        """As Gymnasium has them: an observation for each env that ended, and None for the others."""
        nest, final = self._rows.observations, np.full(self._count, None, object)
        for row in done.nonzero()[0]:
            final[row] = nest.row(shown, row)
        return final

    def _read_observations(self, observations: Tree) -> Tree:
        return self._rows.raw_observations.read(observations, self._count)

    def _lives_lost(self, info: Info) -> Array:
        return self._library.cast(self._library.xp.asarray(info[LIFE_LOST]), "bool") if LIFE_LOST in info else None

    def _info_columns(self, info: Info) -> NamedArrays:
        return batched_info_columns(self._library, info, self._info_keys, self._count)

    def _everyone(self) -> Array:
        return self._library.from_numpy(np.ones(self._count, bool))

    def _add_raw(self, info: Info, raw: Tree) -> None:
        nest = self._rows.raw_observations
        info["raw_obs"], info["_raw_obs"] = nest.export(nest.map(self._library.copy, raw)), self._everyone()
