"""Config in, env out."""

from typing import Any

from envfactory.config.compose import Source
from envfactory.config.load import read_config
from envfactory.config.settings import Config
from envfactory.envs.adapters import config_of, plan_of
from envfactory.envs.adapters.attachment import Attachment
from envfactory.envs.adapters.parallel_vector import MultiAgentVectorEnv
from envfactory.envs.adapters.single import SingleEnv
from envfactory.envs.adapters.vector import SingleAgentVectorEnv
from envfactory.envs.backends import make_vector_env
from envfactory.envs.seeds import derived_seed
from envfactory.envs.simulators.lookup import kind_of
from envfactory.envs.simulators.maker import Maker
from envfactory.errors import ConfigError
from envfactory.pipeline.outline import difference, outline
from envfactory.pipeline.pipeline import start_statistics
from envfactory.pipeline.plan import Blueprint, Plan
from envfactory.pipeline.runner import Watcher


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
    config = config_of(env)
    config = config.replace(seed=derived_seed(config.seed, "evaluation"), restore=None, frozen=False)
    return build(read_config(config.as_mapping(), *overrides), training=plan_of(env))


def make_from_spec(config: dict[str, Any], **env_kwargs: Any) -> Any:
    """The entry point of our envs' Gymnasium `spec`."""
    return make({**config, "env_kwargs": config["env_kwargs"] | env_kwargs})


def build(config: Config, training: Plan | None = None, watcher: Watcher | None = None) -> Any:
    """`training` makes it an evaluation env that follows that plan."""
    maker = Maker(config, evaluation=training is not None)
    first, blueprint = maker.first()
    try:
        attachment = Attachment(config, _plan(config, blueprint, training), watcher)
        if config.num_envs is None:
            return _adapt_one(first, attachment)
        adapter = MultiAgentVectorEnv if blueprint.agents else SingleAgentVectorEnv
        return adapter(make_vector_env(config, maker, first), attachment)
    except BaseException:
        first.close()
        raise


def checked_plan(config: Config) -> Plan:
    """The plan that `build` would use, after the same checks, with no more than one env of each kind made."""
    narrow = config.replace(num_envs=config.num_envs and 1, backend=config.backend.replace("async", "sync"))
    env = build(narrow)
    env.close()
    plan = plan_of(env)
    plan.check_memory(config.num_envs or 1)
    return plan


def _plan(config: Config, blueprint: Blueprint, training: Plan | None) -> Plan:
    plan = Plan(blueprint)
    plan.check_memory(config.num_envs or 1)
    if training is None:
        start_statistics(plan, config.restore, config.frozen)
        return plan
    if config.restore:
        raise ConfigError("an evaluation env follows its training env, so it can't restore. Use make with frozen=true.")
    if differing := difference(outline(training.blueprint), outline(blueprint), "in training", "in evaluation"):
        raise ConfigError(f"an evaluation env must have the same stacks and spaces, but {differing}.")
    plan.follow(training)
    return plan


def _adapt_one(env: Any, attachment: Attachment) -> Any:
    kind = kind_of(env)
    if kind == "single":
        return SingleEnv(env, attachment)
    # These import PettingZoo, which is optional.
    from envfactory.envs.adapters.parallel import ParallelAgentsEnv
    from envfactory.envs.adapters.turn_based import TurnBasedEnv

    return (ParallelAgentsEnv if kind == "parallel" else TurnBasedEnv)(env, attachment)
