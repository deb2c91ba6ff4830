"""Other libraries' envs and configs."""

from typing import Any

from envfactory.imports import require

__all__ = ["to_sb3"]


def to_sb3(env: Any) -> Any:
    """One of our envs as a Stable-Baselines3 `VecEnv`. The agents of a multi-agent env become its rows.

    Its infos have `terminal_observation`, `TimeLimit.truncated` and our `episode`.
    """
    require("stable_baselines3")
    from envfactory.interop.adapters.sb3.vec_env import Sb3Env

    return Sb3Env(env)
