"""Config in, env out."""

from collections.abc import Callable, Hashable
from typing import Any

from envfactory.config.advice.stacks import warn_of_stacks
from envfactory.config.compose import Source
from envfactory.config.load import read_config
from envfactory.config.settings import Config
from envfactory.envs.accelerated import check_is_pure, is_accelerated, make_simulator
from envfactory.envs.adapters import config_of, plan_of, runner_of
from envfactory.envs.adapters.batched import BatchedEnv
from envfactory.envs.adapters.batched_agents import BatchedAgentsEnv
from envfactory.envs.adapters.parallel_vector import MultiAgentVectorEnv
from envfactory.envs.adapters.single import SingleEnv
from envfactory.envs.adapters.vector import SingleAgentVectorEnv
from envfactory.envs.backends import make_vector_env
from envfactory.envs.seeds import derived_seed
from envfactory.envs.simulators.batched import Batched, config_for
from envfactory.envs.simulators.lookup import kind_of
from envfactory.envs.simulators.maker import Maker
from envfactory.errors import ConfigError
from envfactory.pipeline import Pipeline
from envfactory.pipeline.file import start_statistics
from envfactory.pipeline.outline import difference, outline
from envfactory.pipeline.plan import Blueprint, Plan
from envfactory.pipeline.runner import Runner


class Env(Any):
    """What type checkers know of our envs: any kind of env, with a `pipeline`."""

    pipeline: Pipeline


def make(*arguments: Source) -> Env:
    """Make an env, with its preprocessing in `.pipeline`.

    Args:
        arguments: An experiment's name, a YAML path or a mapping, and any overrides.

    Returns:
        A `gymnasium.Env`, a `gymnasium.vector.VectorEnv`, a `pettingzoo.ParallelEnv` or a `pettingzoo.AECEnv`.

    Examples:
        >>> envs = envfactory.make("mujoco", "env=Pendulum-v1", "num_envs=8")
        >>> envs.reset()[0].shape
        (8, 3)
    """
    return build(read_config(*arguments), warn=True)


def wrap(env: object, *arguments: Source) -> Env:
    """Put a config's stacks round an env that exists, as `make` does round one that it makes.

    The env's own kind, size and way of resetting stand for the config's `env`, `env_kwargs`, `num_envs` and `backend`.

    Args:
        env: A Gymnasium env, a PettingZoo env, or a vector env of NumPy, torch or JAX arrays, which takes no wrappers.
        arguments: As for `make`.

    Examples:
        >>> envfactory.wrap(gymnasium.make_vec("Pendulum-v1", 2), "connectors.frame_stack.size=4").reset()[0].shape
        (2, 4, 3)
    """
    return build(read_config(*arguments), existing=env, warn=True)


def make_eval(env: object, *overrides: str, around: object = None) -> Env:
    """Make an env with the same stacks, whose statistics follow those of `env` without adding to them.

    It gives raw rewards and whole games, has a seed of its own, and leaves out what runs only in training.

    Args:
        env: A training env that `make` or `make_functional` returned, with any wrappers round it.
        overrides: Changes that leave the stacks and spaces as they are, such as `num_envs`.
        around: An env that exists, to use as `wrap` does. An env that came from `wrap` needs this, or `env=`.

    Examples:
        >>> envfactory.make_eval(env, "num_envs=4").num_envs
        4
    """
    config = config_of(env)
    config = config.replace(seed=derived_seed(config.seed, "evaluation"), restore=None, frozen=False)
    config = read_config(config.as_mapping(), *overrides)
    if config.env is None and around is None:
        raise ConfigError("this env came from wrap, so we can't make another. Pass one: make_eval(env, around=other).")
    if hasattr(type(env), "fetch"):  # it came from make_functional
        return _functional(config, None, plan_of(env))
    return build(config, training=plan_of(env), existing=around)


def make_functional(*arguments: Source, axis_name: Hashable | None = None) -> Any:
    """Make a JAX simulator and its stacks as pure functions, for `jit`, `scan`, `vmap` and `shard_map`.

    Args:
        arguments: As for `make`, with an `env` of gymnax, Brax, Playground or JaxMARL.
        axis_name: Pool the statistics over this mapped axis, in every step.

    Returns:
        An env with `reset(key)`, `step(state, action)`, `store(state)`, its spaces and its `pipeline`.

    Examples:
        >>> import jax
        >>> pure = envfactory.make_functional("env=gymnax/CartPole-v1", "num_envs=8", "filters=mean_std")
        >>> state, observation = jax.jit(pure.reset)(jax.random.key(0))
        >>> observation.shape
        (8, 4)
    """
    return _functional(read_config(*arguments), axis_name, None)


def _functional(config: Config, axis_name: Hashable | None, training: Plan | None) -> Any:
    check_is_pure(config)
    env: Any = build(config, training, warn=training is None)
    # These import JAX, which is optional.
    from envfactory.envs.adapters.functional import FunctionalEnv
    from envfactory.envs.adapters.functional_agents import FunctionalAgentsEnv

    return (FunctionalAgentsEnv if plan_of(env).blueprint.agents else FunctionalEnv)(env, axis_name)


def make_from_spec(config: dict[str, Any], **env_kwargs: Any) -> Any:
    """The entry point of the Gymnasium specs that version 0.1.0 wrote, such as those in Minari datasets."""
    return make({**config, "env_kwargs": config["env_kwargs"] | env_kwargs})


def build(
    config: Config,
    training: Plan | None = None,
    watcher: Callable[[Runner], None] | None = None,
    sharing: Plan | None = None,
    start: int = 0,
    existing: object = None,
    warn: bool = False,
) -> Env:
    """`training` makes it an evaluation env that follows that plan. `watcher` may put taps on its rows.

    `start` makes it that one of the config's copies, and `sharing` is the plan of the others. `warn` gives the
    warnings about doubtful stacks, which a command shows in its own way.
    """
    if config.record is True:
        raise ConfigError("record is true, but this is no Hydra job with a directory. Give one, as in record=runs/0.")
    if existing is not None:
        if making := [key for key in ("per_env", "env_index_kwarg") if getattr(config, key)]:
            raise ConfigError(f"{making[0]} says how to make envs, and this one exists already. Remove it.")
        config = config.replace(env=None, env_kwargs={}, num_envs=None, backend="sync")
    simulator = existing
    if is_accelerated(config.env):
        simulator = make_simulator(config, training is not None)
    elif config.device:
        raise ConfigError(
            f"device is {config.device}, but only a simulator that is named as gymnax/..., mjlab/... and the like can "
            "be moved. Remove it."
        )
    left = config if simulator is None else config.replace(env_kwargs={})  # it has had its arguments
    maker = Maker(left, evaluation=training is not None, start=start, existing=simulator)
    first, blueprint = maker.first()
    inner = first
    try:
        batched = isinstance(first, Batched)
        simulator_spec = None if blueprint.agents or batched else first.unwrapped.spec
        if batched:
            config = config_for(first, config, maker.evaluation)
        if config.agent_layout == "stacked" and not (blueprint.agents and config.num_envs):
            lacking = "num_envs is null. Set it" if blueprint.agents else "this env has a single agent. Use dict"
            raise ConfigError(f"agent_layout is stacked, which is for a vector env of many agents, but {lacking}.")
        plan = sharing or _plan(config, blueprint, training)
        if warn:
            warn_of_stacks(plan, config.silence, stacklevel=3)
        if config.num_envs is not None and not batched:
            inner = make_vector_env(config, maker, first, plan)
        env = _adapt(inner, config, plan)
    except BaseException:
        if existing is None:
            inner.close()
        raise
    env._index, env._simulator_spec = start, simulator_spec
    if watcher:
        watcher(runner_of(env))
    return env


def checked_plan(config: Config) -> Plan:
    """The plan that `build` would use, after the same checks, with no more than one env of each kind made."""
    narrow = config.replace(num_envs=config.num_envs and 1, backend=config.backend.replace("async", "sync"))
    env = build(narrow.replace(record=False))
    env.close()
    plan = plan_of(env)
    plan.check_memory(config.num_envs or 1)
    return plan


def _plan(config: Config, blueprint: Blueprint, training: Plan | None) -> Plan:
    plan = Plan(blueprint, training is not None, config.seed, config.compile, config.autoreset == "same_step")
    plan.check_memory(config.num_envs or 1)
    if training is None:
        start_statistics(plan, config.restore, config.frozen, config.is_stored)
        return plan
    if config.restore:
        raise ConfigError("an evaluation env follows its training env, so it can't restore. Use make with frozen=true.")
    if differing := difference(outline(training.blueprint), outline(blueprint), "in training", "in evaluation"):
        raise ConfigError(
            f"an evaluation env must have the same stacks and spaces, but {differing}. "
            "A stage that is for evaluation alone needs when=evaluation."
        )
    plan.follow(training)
    return plan


def _adapt(env: Any, config: Config, plan: Plan) -> Any:
    if isinstance(env, Batched):
        return (BatchedAgentsEnv if plan.blueprint.agents else BatchedEnv)(env, config, plan)
    if config.num_envs is not None:
        return (MultiAgentVectorEnv if plan.blueprint.agents else SingleAgentVectorEnv)(env, config, plan)
    kind = kind_of(env)
    if kind == "single":
        return SingleEnv(env, config, plan)
    # These import PettingZoo, which is optional.
    from envfactory.envs.adapters.parallel import ParallelAgentsEnv
    from envfactory.envs.adapters.turn_based import TurnBasedEnv

    return (ParallelAgentsEnv if kind == "parallel" else TurnBasedEnv)(env, config, plan)
