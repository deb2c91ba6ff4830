"""Config in, env out."""

import contextlib
from functools import partial
from typing import Any

from envfactory.config.compose import Source
from envfactory.config.load import read_config
from envfactory.config.settings import Config
from envfactory.envs.attachment import Attachment, attachment_of, derived_seed
from envfactory.envs.backends import vectorize
from envfactory.envs.maker import Maker
from envfactory.envs.native import make_native
from envfactory.envs.parallel_vector import MultiAgentVectorEnv
from envfactory.envs.simulators import kind_of
from envfactory.envs.single import SingleEnv
from envfactory.envs.team import Team, make_team
from envfactory.envs.vector import SingleAgentVectorEnv
from envfactory.errors import ConfigError
from envfactory.pipeline.outline import difference, outline
from envfactory.pipeline.pipeline import start_statistics
from envfactory.pipeline.plan import Blueprint, Plan
from envfactory.pipeline.runner import Watcher

_OWN_VECTOR_BACKENDS = ("native", "envpool")


def make(*arguments: Source) -> Any:
    """Make an env from an experiment name, a YAML path or a mapping, and any overrides.

        env = envfactory.make("mujoco", "env=Hopper-v5", "num_envs=8")

    Returns a `gymnasium.Env`, a `gymnasium.vector.VectorEnv`, a `pettingzoo.ParallelEnv` or a `pettingzoo.AECEnv`,
    with its preprocessing in `.pipeline`.
    """
    return build(read_config(*arguments))


def make_eval(env: Any, *overrides: str) -> Any:
    """An env with the same stacks, whose statistics follow those of `env` without adding to them.

    It gives raw rewards and whole games, and has a seed of its own.
    """
    leader = attachment_of(env)
    config = leader.config.replace(seed=derived_seed(leader.config.seed, "evaluation"), restore=None, frozen=False)
    return build(read_config(config.as_mapping(), *overrides), leader=leader.plan)


def make_from_spec(config: dict[str, Any], **env_kwargs: Any) -> Any:
    """The entry point of our envs' Gymnasium `spec`."""
    return make({**config, "env_kwargs": config["env_kwargs"] | env_kwargs})


def build(config: Config, leader: Plan | None = None, watcher: Watcher | None = None) -> Any:
    """`leader` makes it an evaluation env that follows that plan."""
    maker = Maker(config, evaluation=leader is not None)
    first, blueprint = maker.first()
    try:
        attachment = Attachment(config, _plan(config, blueprint, leader), watcher)
        if config.num_envs is None:
            return _adapt_one(first, attachment)
        return _adapt_many(first, maker, attachment)
    except BaseException:
        first.close()
        raise


def plan_of(config: Config) -> Plan:
    """The plan that `build` would use, after the same checks, with no more than one env of each kind made."""
    narrow = config.replace(num_envs=config.num_envs and 1, backend=config.backend.replace("async", "sync"))
    env = build(narrow)
    env.close()
    plan = attachment_of(env).plan
    plan.check_memory(config.num_envs or 1)
    return plan


def _plan(config: Config, blueprint: Blueprint, leader: Plan | None) -> Plan:
    plan = Plan(blueprint)
    plan.check_memory(config.num_envs or 1)
    if leader is None:
        start_statistics(plan, config.restore, config.frozen)
        return plan
    if config.restore:
        raise ConfigError("an evaluation env follows its training env, so it can't restore. Use make with frozen=true.")
    if differing := difference(outline(leader.blueprint), outline(blueprint), "in training", "in evaluation"):
        raise ConfigError(f"an evaluation env must have the same stacks and spaces, but {differing}.")
    plan.follow(leader)
    return plan


def _adapt_one(env: Any, attachment: Attachment) -> Any:
    kind = kind_of(env)
    if kind == "single":
        return SingleEnv(env, attachment)
    # These import PettingZoo, which is optional.
    from envfactory.envs.parallel import ParallelAgentsEnv
    from envfactory.envs.turn_based import TurnBasedEnv

    return (ParallelAgentsEnv if kind == "parallel" else TurnBasedEnv)(env, attachment)


def _adapt_many(first: Any, maker: Maker, attachment: Attachment) -> Any:
    config, kind = attachment.config, kind_of(first)
    if kind == "turn_based":
        raise ConfigError(
            f"num_envs is {config.num_envs}, but {config.env} is turn-based, and its copies would be at "
            "different agents' turns. Set num_envs=null."
        )
    if kind == "parallel":
        if config.backend in _OWN_VECTOR_BACKENDS:
            raise ConfigError(f"backend is {config.backend}, but {config.env} is multi-agent. Use sync or async.")
        with_state = attachment.state is not None
        teams = vectorize(config, Team(first, with_state), partial(make_team, maker.make, with_state))
        return MultiAgentVectorEnv(teams, attachment)
    if config.backend not in _OWN_VECTOR_BACKENDS:
        return SingleAgentVectorEnv(vectorize(config, first, maker.make), attachment)
    with contextlib.closing(first):
        return SingleAgentVectorEnv(make_native(config, maker, first), attachment)
