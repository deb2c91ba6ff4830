"""Other libraries' trainers and configs."""

from typing import TYPE_CHECKING

from envfactory.config.compose import Source
from envfactory.config.load import read_config
from envfactory.imports import require

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
    from stable_baselines3.common.vec_env import VecEnv

    from envfactory.interop.trainers.rsl_rl import RslRlEnv

__all__ = ["to_rllib", "to_rsl_rl", "to_sb3"]


def to_sb3(env: object) -> "VecEnv":
    """One of our envs as a Stable-Baselines3 `VecEnv`. The agents of a multi-agent env become its rows.

    Its infos have `terminal_observation`, `TimeLimit.truncated` and our `episode`. If a stage has statistics, it is
    also a `VecNormalize`, so replay buffers hold what enters that stage, and `save` writes the pipeline.

    Args:
        env: What `make` or `make_eval` returned, with no wrapper round it.

    Examples:
        >>> envfactory.to_sb3(envfactory.make("mujoco", "env=Pendulum-v1", "num_envs=4")).reset().shape
        (4, 3)
    """
    require("stable_baselines3")
    from envfactory.interop.trainers.sb3.normalize import as_vec_env

    return as_vec_env(env)


def to_rsl_rl(env: object) -> "RslRlEnv":
    """One of our vector envs as rsl_rl's runners take it, in place of a simulator's own wrapper. It resets the env.

    A runner that is built on it saves the statistics in its checkpoints, and loads them from there. The entries of a
    Dict are its observation groups, and any other observation is the group `policy`.

    Args:
        env: What `make`, `wrap` or `make_eval` returned, with no wrapper round it.

    Examples:
        >>> envs = envfactory.make("mujoco", "env=Pendulum-v1", "num_envs=4", "autoreset=same_step")
        >>> envfactory.to_rsl_rl(envs).get_observations()["policy"].shape
        torch.Size([4, 3])
    """
    require("rsl_rl")
    from envfactory.interop.trainers.rsl_rl import RslRlEnv

    return RslRlEnv(env)


def to_rllib(algorithm_config: "AlgorithmConfig", *config: Source) -> "AlgorithmConfig":
    """Set our env in an RLlib config. Call it after everything else that you set there.

    Statistics are merged across env runners, followed by evaluation runners, and kept in checkpoints. Each runner
    has them in its `pipeline`. RLlib's own settings say how many envs there are, and `num_envs` is not used.

    Args:
        algorithm_config: An `AlgorithmConfig`, which is changed in place.
        *config: What `make` takes.

    Returns:
        `algorithm_config`. If the env has many agents and no policies were set, each group of agents has one.

    Examples:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = envfactory.to_rllib(PPOConfig(), "mpe", "env=mpe/simple_tag-v4")
        >>> sorted(config.policies)
        ['adversary', 'agent']
    """
    require("ray.rllib")
    from envfactory.interop.trainers.rllib.configure import configure

    return configure(algorithm_config, read_config(*config))
