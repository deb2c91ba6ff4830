"""A pipeline on a Gymnasium vector env, in each autoreset mode."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from numpy import asarray, zeros

from envfactory.envs.adapters.attachment import Attachment
from envfactory.envs.adapters.episodes import DONE, IDLE, IDLE_AGAIN, TERMINATED, TRUNCATED, Tally, episode_info
from envfactory.envs.adapters.vector_base import VectorAdapter
from envfactory.errors import DataError
from envfactory.spaces.nest import BOOL, FLOAT64
from envfactory.spaces.structure import is_array
from envfactory.stages.wrappers.base import LIFE_LOST


class SingleAgentVectorEnv(VectorAdapter):
    def __init__(self, env: VectorEnv, attachment: Attachment) -> None:
        super().__init__(env, attachment, attachment.pipeline.observation_space, attachment.pipeline.action_space)
        self._runner = runner = attachment.runners[0]
        # What every step needs, looked up once.
        self._bound = (
            runner.actions.read,
            runner.act,
            runner.raw_observations.read,
            runner.observe,
            runner.reward,
            runner.observations.copy,
            runner.all,
            self._count,
            not (is_array(runner.observations.space) and is_array(runner.raw_actions.space)),
        )
        self._tally = Tally(self._count)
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
        read_actions, act, read_observations, observe, reward, copy, everyone, count, nested = self._bound
        filler = self._done
        if self._unsettled:
            self._check_ready()
        actions = act(read_actions(actions, count), everyone)
        observations, raw_rewards, terminated, truncated, info = self.env.step(
            self._runner.raw_actions.export(actions) if nested else actions
        )

        raw, raw_rewards = read_observations(observations, count), asarray(raw_rewards, FLOAT64, "C")
        terminated, truncated = asarray(terminated, BOOL, "C"), asarray(truncated, BOOL, "C")
        if not (
            raw_rewards.ndim == terminated.ndim == truncated.ndim == 1
            and len(raw_rewards) == len(terminated) == len(truncated) == count
        ):
            raise DataError(f"the env must give {count} rewards and flags, but its rewards are {raw_rewards.shape}")
        any_done, flags = self._tally.add(raw_rewards, terminated, truncated, filler)
        info = {**info, "filler": flags[IDLE], "_filler": flags[IDLE_AGAIN]}

        if filler is self._nobody:
            rewards = reward(raw_rewards, everyone)
        else:
            rewards = self._pay_and_restart(raw_rewards, filler)
        if any_done:
            shown = self._end_episodes(flags[DONE], raw, info)
        else:
            self._unsettled, self._done = False, self._nobody
            shown = observe(raw, everyone)
        self._shown = copy(shown)
        if self._raw_info:
            self._add_raw(info, raw)
            info["raw_reward"], info["_raw_reward"] = np.where(filler, 0.0, raw_rewards), ~self._nobody
        shown = self._runner.observations.export(shown) if nested else shown
        return shown, rewards, flags[TERMINATED], flags[TRUNCATED], info

    def _pay_and_restart(self, raw_rewards: np.ndarray, filler: np.ndarray) -> np.ndarray:
        """A filler step is no transition: its reward is 0 and is not counted."""
        runner, rewards = self._runner, zeros(self._count)
        if len(real := (~filler).nonzero()[0]):
            rewards[real] = runner.reward(raw_rewards[real], runner.rows(real))
        if len(real) < self._count:
            runner.restart(filler.nonzero()[0])
        return rewards

    def _end_episodes(self, done: np.ndarray, raw: Any, info: dict) -> Any:
        """Reports them in `info`, and returns the observations to show."""
        same_step = self._autoreset == "same_step"
        self._unsettled, self._done = not same_step, self._nobody if same_step else done
        ending = dict(info.get("final_info", {})) if same_step else info
        self._life_lost = np.array(ending[LIFE_LOST], bool) if LIFE_LOST in ending else self._nobody
        ended = done & ~self._life_lost if LIFE_LOST in ending else done
        if ended is done or ended.any():
            totals = self._tally.finish(ended)
            info |= episode_info(*totals, ended)
            ending |= episode_info(*totals, ended) if same_step else {}
        if not same_step:
            return self._runner.observe(raw, self._runner.all)
        info["final_info"], info["_final_info"] = ending, done.copy()
        return self._finish_and_restart(done, raw, info)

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
