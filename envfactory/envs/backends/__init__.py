"""Backends step many copies of a simulator."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium.vector import VectorEnv

from envfactory.config.settings import Config
from envfactory.envs.backends.agents import AgentsAsEnv, make_agents_env
from envfactory.envs.backends.ahead import AfterStagesAhead, Ahead, stages_ahead
from envfactory.envs.backends.native import make_native
from envfactory.envs.backends.sync import SyncEnv
from envfactory.envs.backends.workers.supervisor import AsyncEnv
from envfactory.envs.simulators.lookup import kind_of
from envfactory.envs.simulators.maker import Maker
from envfactory.errors import ConfigError
from envfactory.imports import require
from envfactory.pipeline.plan import Plan

_OWN_VECTOR_BACKENDS = ("native", "envpool")


def make_vector_env(config: Config, maker: Maker, first: Any, plan: Plan) -> VectorEnv:
    """`first` is env 0, already made."""
    kind = kind_of(first)
    make: Callable[[int], Any] = maker.make
    if kind == "turn_based":
        raise ConfigError(
            f"num_envs is {config.num_envs}, but {config.env} is turn-based, and its copies would be at "
            "different agents' turns. Set num_envs=null."
        )
    if kind == "parallel":
        if config.backend in _OWN_VECTOR_BACKENDS:
            raise ConfigError(f"backend is {config.backend}, but {config.env} is multi-agent. Use sync or async.")
        state_space = maker.state_space if config.shows_state else None
        first, make = AgentsAsEnv(first, state_space), partial(make_agents_env, maker.make, state_space)
    elif any(spec.type == "opponent" and spec.params["batched"] for spec, _ in maker.wrappers):
        require("greenlet")
        from envfactory.envs.backends.pausing import Pausing, make_pausing

        first, make = Pausing(first), partial(make_pausing, maker.make)
    if config.backend == "sync":
        return SyncEnv(config, first, make)
    if config.backend == "async":
        if config.raw_info or not any(map(stages_ahead, plan.groups)):
            return AsyncEnv(config, first, make, maker.numbers)
        ahead = Ahead(plan, first.observation_space)
        return AfterStagesAhead(AsyncEnv(config, first, make, maker.numbers, ahead), ahead)
    with contextlib.closing(first):
        return make_native(config, maker, first, plan)
