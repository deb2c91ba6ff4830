"""Steps some envs one after another. `sync` is one block, and `async` has a block in each worker."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy import ndarray

from envfactory.envs.backends.infos import FINAL_INFO, FINAL_OBS, Columns, gather, owned
from envfactory.envs.simulators import agreement, answers
from envfactory.envs.simulators.answers import read_info, read_reward
from envfactory.errors import DataError, located
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, is_array

_NEXT_STEP = AutoresetMode.NEXT_STEP


class Layout(NamedTuple):
    """What all blocks of a vector env have in common."""

    observation_space: Space
    action_space: Space
    autoreset: AutoresetMode


class Outputs(NamedTuple):
    """Where a block writes, with a row for each of its envs."""

    observations: Any
    rewards: ndarray
    terminated: ndarray
    truncated: ndarray
    after_stages: Any = None  # the observations again, where a worker runs the first stages


class Block:
    """Checks what each env gives before it joins a batch, so that an error can name the env."""

    def __init__(self, indices: range, layout: Layout, outputs: Outputs, busy: Any = None) -> None:
        """`busy[0]` is kept at the index of the env whose code is running."""
        self.envs: list[Any] = []
        self._indices, self._layout, self._outputs, self._busy = indices, layout, outputs, busy or [0]
        self._observations, self._actions = nest_of(layout.observation_space), nest_of(layout.action_space, "action")

    def fill(self, make: Callable[[int], gym.Env]) -> None:
        """Make the envs that are still missing."""
        wanted = {"observation": self._layout.observation_space, "action": self._layout.action_space}
        layouts = {what: agreement.layout(space) for what, space in wanted.items()}
        for index in self._indices[len(self.envs) :]:
            self._busy[0] = index
            with located(f"env {index}"):
                self.envs.append(env := make(index))
                for what, space in {"observation": env.observation_space, "action": env.action_space}.items():
                    if agreement.layout(space) != layouts[what]:
                        raise agreement.misfit(what, space, wanted[what])

    def reset(self, requests: Iterable[tuple[int, int | None, dict | None]]) -> Columns:
        """Takes the index, the seed and the options of each env to reset."""
        infos = {}
        try:
            for index, seed, options in requests:
                self._busy[0], row = index, index - self._indices.start
                observation, info = answers.reset(self.envs[row], seed=seed, options=options)
                self._write(row, observation)
                self._outputs.terminated[row] = self._outputs.truncated[row] = False
                infos[index] = info
        except Exception as error:
            self._blame(error)
        return gather(infos)

    def step(self, actions: Any) -> Columns:
        """The envs may keep their rows of `actions`."""
        observations, all_rewards, all_terminated, all_truncated, _ = self._outputs
        space, busy, start = self._layout.observation_space, self._busy, self._indices.start
        dtype, shape = (observations.dtype, space.shape) if is_array(space) else (None, None)
        rewards, infos = [], {}
        # Under `next_step`, the flags of the last step say which envs this one resets.
        waiting = (all_terminated | all_truncated).tolist() if self._layout.autoreset is _NEXT_STEP else None
        all_terminated.fill(False)
        all_truncated.fill(False)
        try:
            for index, env, action in zip(
                self._indices, self.envs, self._actions.rows(actions, len(self.envs)), strict=True
            ):
                busy[0], row = index, index - start
                if waiting and waiting[row]:
                    (observation, info), reward = answers.reset(env), 0.0
                else:
                    observation, reward, terminated, truncated, info = env.step(action)
                    reward = reward if isinstance(reward, float) else read_reward(reward)
                    info = info.copy() if type(info) is dict else read_info(info)
                    if terminated or truncated:
                        all_terminated[row], all_truncated[row] = bool(terminated), bool(truncated)
                        observation, info = self._end_episode(index, env, observation, info)
                if type(observation) is ndarray and observation.dtype is dtype and observation.shape == shape:
                    observations[row] = observation
                else:
                    self._write(row, observation)
                rewards.append(reward)
                if info:
                    infos[index] = info
        except Exception as error:
            self._blame(error)
        all_rewards[:] = rewards
        return gather(infos)

    def _end_episode(self, index: int, env: Any, observation: Any, info: dict) -> tuple[Any, dict]:
        if self._layout.autoreset is not AutoresetMode.SAME_STEP:
            return observation, info
        # Copied first, since an env that reuses its buffers overwrites them in `reset`.
        last = self._observations.first(self._observations.read_one(observation))
        last = last.copy() if type(last) is ndarray else copy.deepcopy(last)
        final = {FINAL_OBS: last, FINAL_INFO: owned(info)}
        observation, info = answers.reset(env)
        return observation, info | final

    def _write(self, row: int, observation: Any) -> None:
        nest = self._observations
        nest.put(self._outputs.observations, slice(row, row + 1), nest.read_one(observation))

    def _blame(self, error: Exception) -> NoReturn:
        index = self._busy[0]
        try:
            answers.name_old_api(error)
        except DataError as named:
            raise DataError(f"env {index}: {named}") from error
        if isinstance(error, DataError):
            raise DataError(f"env {index}: {error}") from error.__cause__
        error.add_note(f"This was in env {index}.")
        raise error

    def apply(self, calls: Iterable[tuple[int, Callable[[Any], Any]]]) -> list[Any]:
        """Takes the index of each env, and the function to call on it."""
        results = []
        for index, function in calls:
            self._busy[0] = index
            results.append(function(self.envs[index - self._indices.start]))
        return results

    def close(self) -> None:
        for env in self.envs:
            env.close()


def new_outputs(observation_space: Space, count: int) -> Outputs:
    return Outputs(
        nest_of(observation_space).zeros(count), np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
    )
