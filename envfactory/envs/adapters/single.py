"""A pipeline on one Gymnasium env."""

import copy
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from envfactory.envs.adapters.attachment import Attachment
from envfactory.pipeline.runner import Row
from envfactory.stages.wrappers.base import LIFE_LOST


class SingleEnv(gym.Wrapper):
    def __init__(self, env: gym.Env, attachment: Attachment) -> None:
        super().__init__(env)
        self._attachment, self.pipeline = attachment, attachment.pipeline
        self.observation_space, self.action_space = self.pipeline.observation_space, self.pipeline.action_space
        self._row, self._raw_info = Row(attachment.runners[0]), attachment.config.raw_info
        self._return, self._length, self._life_lost = 0.0, 0, False

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        observation, info = self.env.reset(seed=self._attachment.seeds(seed), options=options)
        if seed is not None or not self._life_lost:
            self._return, self._length = 0.0, 0
        self._life_lost = False
        raw = {"raw_obs": copy.deepcopy(observation)} if self._raw_info else {}
        return self._row.start(observation), {**info, **raw}

    def step(self, action: Any) -> Any:
        if not self._attachment.was_reset:
            self._attachment.require_reset()
        row = self._row
        observation, reward, terminated, truncated, info = self.env.step(row.act(action))
        info, reward = {**info}, reward if type(reward) is float else row.read_reward(reward)
        self._return += reward
        self._length += 1
        self._life_lost = LIFE_LOST in info
        if (terminated or truncated) and not self._life_lost:
            info["episode"] = {"r": self._return, "l": self._length}
            self._return, self._length = 0.0, 0
        if self._raw_info:
            info["raw_obs"], info["raw_reward"] = copy.deepcopy(observation), reward
        reward = row.reward(reward)  # first, since `previous` shows it
        return row.observe(observation), reward, bool(terminated), bool(truncated), info

    @property
    def spec(self) -> EnvSpec | None:
        """Gymnasium can't rebuild our wrappers one by one, so the spec makes the env from its config."""
        if (inner := self.unwrapped.spec) is None:
            return None
        return EnvSpec(
            inner.id,
            "envfactory.factory:make_from_spec",
            inner.reward_threshold,
            inner.nondeterministic,
            self._attachment.plan.blueprint.max_steps,
            order_enforce=False,
            disable_env_checker=True,
            kwargs={"config": self._attachment.config.as_mapping()},
        )

    @spec.setter
    def spec(self, value: EnvSpec | None) -> None:
        self.unwrapped.spec = value
