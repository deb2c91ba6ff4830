"""A step as Stable-Baselines3 takes it: through `to_sb3`, or through its own wrappers."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

import envfactory
from experiments.benchmark.cases import SB3, SHORT, Case, batched
from experiments.benchmark.idle_envs import IdleSb3, IdleVector, idle

ENVS = 64


class IdleSameStep(IdleVector):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def step(self, actions):
        observations, rewards, terminated, truncated, info = super().step(actions)
        if len(ended := truncated.nonzero()[0]):
            info = {"final_obs": np.full(self.num_envs, None), "_final_obs": truncated}
            for env in ended:
                info["final_obs"][env] = observations[env]
        return observations, rewards, terminated, truncated, info


gym.register("IdleSameStep-v0", entry_point=idle, vector_entry_point=IdleSameStep)


class IdleWithEndings(IdleSb3):
    def step_wait(self):
        observations, rewards, done, infos = super().step_wait()
        infos = list(infos)
        for env in done.nonzero()[0]:
            infos[env] = {"terminal_observation": observations[env]}
        return observations, rewards, done, infos


def through_its_own(**episodes):
    return batched(VecNormalize(VecMonitor(IdleWithEndings(ENVS, **episodes))))


def through_to_sb3(*overrides):
    config = "mujoco", "env=IdleSameStep-v0", "backend=native", "autoreset=same_step", f"num_envs={ENVS}"
    return batched(envfactory.to_sb3(envfactory.make(*config, *overrides)))


CASES = [
    Case(f"mujoco stacks and `to_sb3`, {ENVS} envs", SB3, through_to_sb3, through_its_own, ENVS),
    Case(
        f"mujoco stacks and `to_sb3`, {ENVS} envs, an episode ending in every step",
        SB3,
        partial(through_to_sb3, *SHORT),
        partial(through_its_own, episode=50, staggered=True),
        ENVS,
    ),
]
