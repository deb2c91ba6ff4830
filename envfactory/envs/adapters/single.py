"""A pipeline on one Gymnasium env."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence

from envfactory.arrays import Arrays, Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters.base import Adapter
from envfactory.envs.adapters.specs import spec_of
from envfactory.envs.backends.infos import owned
from envfactory.envs.simulators import answers
from envfactory.envs.simulators.layers import layers
from envfactory.pipeline import hand, step
from envfactory.pipeline.plan import SOLE_AGENT, Plan
from envfactory.pipeline.step import Ended
from envfactory.stages.wrapper import LIFE_LOST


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
        part = self._runner.lineup.parts[0]
        self._shown, self._sent = part.observations.first, part.raw_actions.first
        hand.add_readers(self._runner)
        self._resets_in_next_step = any(isinstance(layer, gym.wrappers.Autoreset) for layer in layers(env))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Tree, dict[str, Any]]:
        observation, info = answers.reset(self.env, seed=self._seeds(seed), options=options)
        info, runner = owned(info), self._runner
        self._drop_tallies(info)
        if self._raw_info:
            info["raw_obs"] = copy.deepcopy(observation)
        if seed is not None:
            runner.write(step.abandon(runner.state, hand.YES))
        shown = runner.run(hand.start, observation)
        self._ready = True
        return self._shown(shown), info

    def step(self, action: Tree) -> tuple[Tree, float, bool, bool, dict[str, Any]]:
        runner = self._runner
        if not self._ready:
            self._require_ready()
        if self._episodes["over"]:  # a step after the episode's end, with no reset between them
            if self._resets_in_next_step:  # we do it for the env, so that the wrappers round it start anew too
                observation, info = self.reset()
                return observation, 0.0, False, False, info
            life_was_lost = bool(self._episodes["resuming"])
            runner.write(step.restart(runner.lineup, runner.state, hand.YES, keep_histories=life_was_lost))
        sent = runner.run(hand.act, action)
        self._ready = False
        try:
            observation, reward, terminated, truncated, info = self.env.step(self._sent(sent))
        except ValueError as error:
            answers.name_old_api(error)
            raise

        if type(reward) is not float:
            reward = answers.read_reward(reward)
        info = {} if type(info) is dict and not info else owned(answers.read_info(info))
        columns = {}
        if self._info_keys:
            columns = hand.info_columns([info], self._info_keys)
            self._drop_tallies(info)
        if terminated or truncated:
            shown, paid = self._end_episode(observation, reward, columns, info)
        else:
            shown, paid = runner.run(hand.observe, observation, reward, columns)
        if self._raw_info:
            info["raw_obs"], info["raw_reward"] = copy.deepcopy(observation), reward
        self._ready = True
        return self._shown(shown), paid.item(), bool(terminated), bool(truncated), info

    def _end_episode(self, observation: Tree, reward: float, columns: Arrays, info: dict) -> tuple[Tree, np.ndarray]:
        runner, key = self._runner, _final_key(info, observation)
        shown, paid = runner.run(hand.observe, info[key] if key else observation, reward, columns)
        if (ended := Ended(*runner.run(step.end, hand.YES, bool(info.get(LIFE_LOST))))).rows:
            self._require_metrics(hand.YES, [info])
            self._report(SOLE_AGENT, info, ended)
        if key:
            info[key], shown = self._shown(shown), runner.run(hand.start, observation)
        return shown, paid

    @property
    def spec(self) -> EnvSpec | None:
        return spec_of(self.unwrapped.spec, self._config, self._plan, self._index)

    @spec.setter
    def spec(self, value: EnvSpec | None) -> None:
        self.unwrapped.spec = value
