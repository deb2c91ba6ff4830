"""`backend=native` and `backend=envpool`: simulators that step many envs by themselves."""

from typing import Any

from gymnasium.vector import VectorEnv

from envfactory.config.settings import Config
from envfactory.envs.backends.native.ale import AlePool
from envfactory.envs.backends.native.base import refusal
from envfactory.envs.backends.native.entry_point import from_entry_point
from envfactory.envs.backends.native.envpool import atari_envpool, plain_envpool
from envfactory.envs.backends.native.frames import Frames
from envfactory.envs.backends.native.pooled import PooledEnv
from envfactory.envs.backends.native.rules import atari_rules, is_atari
from envfactory.envs.simulators.maker import Maker
from envfactory.pipeline.plan import Plan


def make_native(config: Config, maker: Maker, first: Any, plan: Plan) -> VectorEnv:
    """`first` is the same env as `sync` would make it, and so the measure of what the config means."""
    for key in ("per_env", "env_index_kwarg", "reset_options"):
        if getattr(config, key):
            raise refusal(config, key, "It makes and resets all its envs alike, by itself.")
    if is_atari(first):
        rules = atari_rules(config, maker, first)
        planar = config.backend == "envpool" and len(rules.shape) == 3
        frames = Frames(plan, config.num_envs or 1, runs_stages=not config.raw_info, channels_first=planar)
        pool = (AlePool if config.backend == "native" else atari_envpool)(config, rules, frames)
        env = PooledEnv(pool, config, first, frames.space, rules.fire, rules.lives)
        env.runs_stages_ahead = not config.raw_info
        return env
    if config.backend == "native":
        return from_entry_point(config, maker)
    pool = plain_envpool(config, maker, first)
    env = PooledEnv(pool, config, first, first.observation_space)
    env.limit_lies_in = None if "max_episode_steps" in config.env_kwargs else (pool, "_limit")
    return env
