"""A pipeline on a Gymnasium vector env, in each autoreset mode."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envfactory.envs.attachment import Attachment
from envfactory.envs.episodes import Tally, episode_info
from envfactory.envs.vector_base import VectorAdapter
from envfactory.errors import DataError
from envfactory.stages.wrappers.base import LIFE_LOST

_FLOAT, _BOOL = np.dtype(np.float64), np.dtype(bool)


class SingleAgentVectorEnv(VectorAdapter):
    def __init__(self, env: VectorEnv, attachment: Attachment) -> None:
        super().__init__(env, attachment, attachment.pipeline.observation_space, attachment.pipeline.action_space)
        self._runner = attachment.runners[0]
        self._tally = Tally(self._count)
        self._shape = (self._count,)
        self._unsettled = True  # some env is waiting for a reset
        self._life_lost = self._nobody = np.zeros(self._count, bool)
        self._shown: Any = None  # our own copy of the last observations, which a partial reset repeats

    def reset(self, *, seed: Any = None, options: dict | None = None) -> Any:
        runner = self._runner
        resumed = self._life_lost & self._done & np.equal(np.array(seed, object), None)  # type: ignore[call-overload]
        observations, info, mask = self._reset_envs(seed, options)
        self._tally.finish(mask & ~resumed)
        raw = runner.raw_observations.read(observations, self._count)
        if mask.all():
            runner.restart(runner.all.index)
            shown = runner.observe(raw, runner.all)
        else:
            shown = self._start(np.flatnonzero(mask), raw, self._shown)
        self._shown = runner.observations.copy(shown)
        if self._raw_info:
            self._add_raw(info, raw)
        return runner.observations.export(shown), info

    def step(self, actions: Any) -> Any:
        runner, count, everyone = self._runner, self._count, self._runner.all
        unsettled, filler = self._unsettled, self._done
        if unsettled:
            self._check_ready()
        env_actions = runner.raw_actions.export(runner.act(runner.actions.read(actions, count), everyone))
        observations, raw_rewards, terminated, truncated, info = self.env.step(env_actions)

        info = {**info, "filler": filler, "_filler": filler.copy()}
        raw_rewards = np.asarray(raw_rewards, _FLOAT, "C")
        terminated, truncated = np.array(terminated, _BOOL), np.array(truncated, _BOOL)
        if not raw_rewards.shape == terminated.shape == truncated.shape == self._shape:
            raise DataError(
                f"the env's rewards and flags must have shape {self._shape}; rewards have {raw_rewards.shape}"
            )
        self._done = done = np.empty(count, _BOOL)
        self._unsettled = any_done = self._tally.add(raw_rewards, terminated, truncated, filler, done)
        raw = runner.raw_observations.read(observations, count)

        if unsettled and filler.any():
            rewards = self._pay_and_restart(raw_rewards, filler)
        else:
            rewards = runner.reward(raw_rewards, everyone)
        if any_done:
            self._report_episodes(done, info)
        if any_done and self._autoreset == "same_step":
            shown = self._finish_and_restart(done, raw, info)
        else:
            shown = runner.observe(raw, everyone)
        self._shown = runner.observations.copy(shown)
        if self._raw_info:
            self._add_raw(info, raw)
            info["raw_reward"], info["_raw_reward"] = np.where(filler, 0.0, raw_rewards), ~self._nobody
        return runner.observations.export(shown), rewards, terminated, truncated, info

    def _pay_and_restart(self, raw_rewards: np.ndarray, filler: np.ndarray) -> np.ndarray:
        """A filler step is no transition: its reward is 0 and is not counted."""
        runner, rewards = self._runner, np.zeros(self._count)
        if len(real := (~filler).nonzero()[0]):
            rewards[real] = runner.reward(raw_rewards[real], runner.rows(real))
        runner.restart(filler.nonzero()[0])
        return rewards

    def _report_episodes(self, done: np.ndarray, info: dict) -> None:
        same_step = self._autoreset == "same_step"
        ending = dict(info.get("final_info", {})) if same_step else info
        self._life_lost = np.array(ending.get(LIFE_LOST, self._nobody), bool)
        if (ended := done & ~self._life_lost).any():
            totals = self._tally.finish(ended)
            info |= episode_info(totals, ended)
            ending |= episode_info(totals, ended) if same_step else {}
        if same_step:
            self._done = self._nobody.copy()
            info["final_info"], info["_final_info"] = ending, done.copy()

    def _finish_and_restart(self, done: np.ndarray, raw: Any, info: dict) -> Any:
        """`same_step`: the last observations of the episodes that ended go first, then the new ones' first."""
        runner, index = self._runner, done.nonzero()[0]
        raw_nest, nest = runner.raw_observations, runner.observations
        last = raw_nest.copy(raw)
        raw_nest.put(last, index, raw_nest.read_rows([info["final_obs"][row] for row in index]))
        shown = runner.observe(last, runner.all)
        final, rows = np.full(self._count, None, object), nest.rows(nest.take(shown, index), len(index))
        for row, observation in zip(index, rows, strict=True):
            final[row] = observation
        info["final_obs"], info["_final_obs"] = final, done.copy()
        if self._raw_info:
            info["final_info"] |= {"raw_obs": raw_nest.export(last), "_raw_obs": done.copy()}
        return self._start(index, raw, shown)

    def _start(self, index: np.ndarray, raw: Any, shown: Any) -> Any:
        runner = self._runner
        runner.restart(index)
        runner.observations.put(
            shown, index, runner.observe(runner.raw_observations.take(raw, index), runner.rows(index))
        )
        return shown

    def _add_raw(self, info: dict, raw: Any) -> None:
        nest = self._runner.raw_observations
        info["raw_obs"], info["_raw_obs"] = nest.export(nest.copy(raw)), ~self._nobody
