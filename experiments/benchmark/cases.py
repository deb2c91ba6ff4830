"""Each case is our env and a peer's that do the same work, as functions that take one step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ale_py
import envpool
import gymnasium as gym
import numpy as np
import supersuit
from gymnasium import wrappers
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

import envfactory
from experiments.benchmark.idle_envs import ACTION, Idle, IdleAgents, IdleSb3, IdleVector, samples

gym.register_envs(ale_py)


@dataclass(frozen=True)
class Case:
    work: str
    peer: str
    make_ours: Callable
    make_theirs: Callable
    rows: int = 1  # agent steps in one call


def single(env):
    env.reset(seed=0)
    actions = samples(env.action_space)

    def step():
        _, _, terminated, truncated, _ = env.step(next(actions))
        if terminated or truncated:
            env.reset()

    return step


def vector(env, space=None):
    env.reset()
    actions = samples(space or env.action_space)
    return lambda: env.step(next(actions))


def batched(env):
    """For an env that declares the action space of one row."""
    return vector(env, gym.vector.utils.batch_space(env.action_space, env.num_envs))


def parallel(env):
    env.reset(seed=0)
    actions = samples(gym.spaces.Dict(dict.fromkeys(env.possible_agents, ACTION)))

    def step():
        env.step(next(actions))
        if not env.agents:
            env.reset()

    return step


def ours(drive, *arguments):
    return lambda: drive(envfactory.make(*arguments))


def cleanrl(env):
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(env)))
    env = wrappers.NormalizeObservation(env)
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    env = wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -10, 10))
    env.action_space = ACTION
    return single(env)


def sb3_normalized(count, **episodes):
    return batched(VecNormalize(VecMonitor(IdleSb3(count, **episodes))))


def gymnasium_nested():
    env = wrappers.vector.RecordEpisodeStatistics(IdleVector(64, nested=True))
    return vector(wrappers.vector.NormalizeObservation(wrappers.vector.FlattenObservation(env)))


def supersuit_agents():
    env = supersuit.frame_stack_v2(supersuit.agent_indicator_v0(IdleAgents()), 4)
    return parallel(supersuit.clip_actions_v0(supersuit.clip_reward_v0(env)))


def pong():
    return gym.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0, disable_env_checker=True)


def gymnasium_pong():
    env = wrappers.AtariPreprocessing(wrappers.RecordEpisodeStatistics(pong()))
    return single(wrappers.FrameStackObservation(env, 4))


def sb3_pong():
    return batched(VecFrameStack(DummyVecEnv([lambda: AtariWrapper(wrappers.RecordEpisodeStatistics(pong()))]), 4))


def bare_cheetahs():
    return gym.make_vec("HalfCheetah-v5", 16, "sync", disable_env_checker=True)


def sb3_cheetahs():
    envs = DummyVecEnv([partial(gym.make, "HalfCheetah-v5", disable_env_checker=True)] * 16)
    return batched(VecNormalize(VecMonitor(envs)))


IDLE = ("env=Idle-v0", "backend=native")
SB3 = "SB3's VecNormalize and VecMonitor"
AGENTS = {
    "env": "experiments.benchmark.idle_envs:IdleAgents",
    "connectors": {"agent_id": {}, "frame_stack": {"size": 4, "axis": -1}},
    "rewards": {"clip": {"limit": 1}},
    "actions": {"clip": {}},
}
SHORT = ("env_kwargs.episode=50", "env_kwargs.staggered=true")
CHEETAHS = ours(vector, "mujoco", "num_envs=16")

OVERHEAD = [
    Case(
        "mujoco stacks, one env", "Gymnasium's wrappers", ours(single, "mujoco", "env=Idle-v0"), lambda: cleanrl(Idle())
    ),
    *(
        Case(
            f"mujoco stacks, {n:,} envs",
            SB3,
            ours(vector, "mujoco", *IDLE, f"num_envs={n}"),
            partial(sb3_normalized, n),
            n,
        )
        for n in (8, 64, 1024)
    ),
    Case(
        "mujoco stacks, 64 envs, an episode ending in every step",
        SB3,
        ours(vector, "mujoco", *IDLE, "num_envs=64", *SHORT),
        partial(sb3_normalized, 64, episode=50, staggered=True),
        64,
    ),
    Case(
        "flatten and mean_std of a nested Dict, 64 envs",
        "Gymnasium's vector wrappers",
        ours(vector, *IDLE, "num_envs=64", "env_kwargs.nested=true", "connectors=flat", "filters=mean_std"),
        gymnasium_nested,
        64,
    ),
    Case("8 agents: agent_id, stack of 4, two clips", "SuperSuit", ours(parallel, AGENTS), supersuit_agents, 8),
    Case(
        "no stages, one env",
        "Gymnasium's episode statistics",
        ours(single, "env=Idle-v0"),
        lambda: single(wrappers.RecordEpisodeStatistics(Idle())),
    ),
]

END_TO_END = [
    Case(
        "HalfCheetah, mujoco, 16 envs", "the same with no preprocessing", CHEETAHS, lambda: vector(bare_cheetahs()), 16
    ),
    Case("HalfCheetah, mujoco, 16 envs", SB3, CHEETAHS, sb3_cheetahs, 16),
    Case("Pong, atari, one env", "Gymnasium's wrappers", ours(single, "atari"), gymnasium_pong),
    Case("Pong, atari, one env", "SB3's wrappers", ours(single, "atari"), sb3_pong),
    Case(
        "Pong, atari, 8 envs, native",
        "ALE's vector env alone",
        ours(vector, "atari", "num_envs=8", "backend=native"),
        lambda: vector(gym.make_vec("ALE/Pong-v5", 8, repeat_action_probability=0.0)),
        8,
    ),
    Case(
        "Pong, atari, 8 envs, envpool",
        "EnvPool alone",
        ours(vector, "atari", "num_envs=8", "backend=envpool"),
        lambda: batched(envpool.make("Pong-v5", "gymnasium", num_envs=8)),
        8,
    ),
]
