"""A pipeline on one Gymnasium env."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence

from envfactory.arrays import Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters.base import Adapter
from envfactory.envs.adapters.episode_report import add_report
from envfactory.envs.adapters.specs import spec_of
from envfactory.envs.backends.infos import owned
from envfactory.envs.simulators import answers
from envfactory.envs.simulators.layers import layers
from envfactory.pipeline.driver import Boundaries
from envfactory.pipeline.hand import info_columns
from envfactory.pipeline.plan import SOLE_AGENT, Plan
from envfactory.stages.wrappers.base import LIFE_LOST


def _final_key(info: dict[str, Any], observation: Tree) -> str | None:
    """Where an env that has reset within its last step left the last observation."""
    for key in ("final_obs", "final_observation", "terminal_observation"):
        if info.get(key) is not None and not data_equivalence(info[key], observation, exact=True):
            return key
    return None


class SingleEnv(Adapter, gym.Wrapper):
    def __init__(self, env: gym.Env, config: Config, plan: Plan) -> None:
        gym.Wrapper.__init__(self, env)
        self._attach(config, plan)
        self.observation_space, self.action_space = self.pipeline.observation_space, self.pipeline.action_space
        self._rows, self._row = self._driver.groups[0], np.ones(1, bool)
        self._resets_in_next_step = any(isinstance(layer, gym.wrappers.Autoreset) for layer in layers(env))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Tree, dict[str, Any]]:
        observation, info = answers.reset(self.env, seed=self._seeds(seed), options=options)
        info = owned(info)
        if self._raw_info:
            info["raw_obs"] = copy.deepcopy(observation)
        if seed is not None:
            self._episodes.abandon(self._row)
        [shown] = self._driver.start([self._rows.raw_observations.read_one(observation)])
        self._ready = True
        return self._rows.observations.first(shown), info

    def step(self, action: Tree) -> tuple[Tree, float, bool, bool, dict[str, Any]]:
        driver, rows = self._driver, self._rows
        if not self._ready:
            self._require_ready()
        if self._episodes.over is not None:  # a step after the episode's end, with no reset between them
            if self._resets_in_next_step:  # we do it for the env, so that the wrappers round it start anew too
                observation, info = self.reset()
                return observation, 0.0, False, False, info
            if self._episodes.resuming is None:
                driver.restart(self._row)
            else:  # the game goes on after a lost life
                self._episodes.begin(self._row)
        action = rows.actions.read_one(action)
        self._ready = self._actions_can_be_retried
        action = rows.raw_actions.first(driver.act(rows, action))
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            answers.name_old_api(error)
            raise
        self._ready = False

        if type(reward) is not float:
            reward = answers.read_reward(reward)
        info = {} if type(info) is dict and not info else owned(answers.read_info(info))
        raw = rows.raw_observations.read_one(observation)
        if (terminated or truncated) and (key := _final_key(info, observation)):
            last, paid = self._step_with_info(rows.raw_observations.read_one(info[key]), reward, True, info)
            info[key], [shown] = rows.observations.first(last), driver.start([raw])
        elif terminated or truncated or self._info_keys:
            shown, paid = self._step_with_info(raw, reward, bool(terminated or truncated), info)
        else:
            shown, paid = driver.step_one(raw, reward)
        if self._raw_info:
            info["raw_obs"], info["raw_reward"] = copy.deepcopy(observation), reward
        self._ready = True
        return rows.observations.first(shown), paid, bool(terminated), bool(truncated), info

    def _step_with_info(self, raw: Tree, reward: float, done: bool, info: dict[str, Any]) -> tuple[Tree, float]:
        boundaries = None
        if done:
            boundaries = Boundaries(last=self._row, goes_on=self._row if info.get(LIFE_LOST) else None)
        columns = info_columns([info], self._info_keys)
        [shown], rewards, ended = self._driver.step([raw], np.array([reward]), boundaries, columns)
        if ended:
            earned, length = ended.returns.item(), ended.lengths.item()
            if self._recorder:
                self._recorder.add(SOLE_AGENT, info, earned, length)
            if self._episode_key:
                add_report(info, self._episode_key, {"r": earned, "l": length})
        return shown, rewards.item()

    @property
    def spec(self) -> EnvSpec | None:
        return spec_of(self.unwrapped.spec, self._config, self._driver.layout.plan, self._index)

    @spec.setter
    def spec(self, value: EnvSpec | None) -> None:
        self.unwrapped.spec = value
