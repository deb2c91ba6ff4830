"""Puts our env, its runner and its statistics into an RLlib `AlgorithmConfig`."""

import os
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner
from ray.rllib.utils import force_list

from envfactory.config.advice.stacks import warn_of_stacks
from envfactory.config.settings import Config
from envfactory.errors import ConfigError
from envfactory.factory import checked_plan
from envfactory.interop.trainers.rllib.runner import CONFIG_KEY, Env, Runner
from envfactory.interop.trainers.rllib.statistics import PipelineStatistics, update_evaluation
from envfactory.interop.trainers.teams import refuse_paying_the_absent
from envfactory.pipeline.plan import Plan


def configure(theirs: AlgorithmConfig, config: Config) -> AlgorithmConfig:
    if not isinstance(theirs, AlgorithmConfig):
        raise ConfigError(f"to_rllib takes RLlib's config first, such as PPOConfig(), but got {theirs!r:.60}.")
    if not theirs.enable_env_runner_and_connector_v2:
        raise ConfigError("to_rllib needs RLlib's new API stack. Leave api_stack at its default.")
    if theirs.env is Env:
        raise ConfigError("this config has been through to_rllib already. Start from a new one, or from a copy.")
    restore = config.restore and os.path.abspath(os.path.expanduser(config.restore))  # runners work elsewhere
    config = config.for_one_env().replace(restore=restore)
    plan = checked_plan(config)
    _refuse_replay_while_learning(theirs, plan)
    refuse_paying_the_absent(plan, "RLlib")
    warn_of_stacks(plan, config.silence, stacklevel=3)
    _set_policies(theirs, plan, config)
    written, their_connectors = config.as_mapping(), theirs._env_to_module_connector

    def connectors(env: Any = None, spaces: Any = None, device: Any = None) -> list[Any]:
        # Ours is first, since RLlib matches states to connectors by place when it merges.
        others: list[Any] = force_list(their_connectors(env, spaces, device)) if their_connectors else []
        return [PipelineStatistics(config=written), *others]

    base = theirs.env_runner_cls or _runner_class(theirs)
    return (
        # Its check would step the env, and those steps would be counted.
        theirs.environment(Env, env_config={CONFIG_KEY: written}, disable_env_checking=True)
        .env_runners(env_runner_cls=type(base.__name__, (Runner, base), {}), env_to_module_connector=connectors)
        .callbacks(on_evaluate_start=[update_evaluation, *force_list(theirs.callbacks_on_evaluate_start)])
    )


def _refuse_replay_while_learning(theirs: AlgorithmConfig, plan: Plan) -> None:
    """Its buffers hold what the policy saw, and sum the rewards of several steps as they are sampled."""
    learning = [
        bound.spec.path
        for group in plan.groups
        for bound in group.stages
        if bound.statistics and bound not in plan.frozen and not bound.stage.learns_in_fit
    ]
    if learning and theirs.get("replay_buffer_config"):
        raise ConfigError(
            f"{type(theirs).__name__} has a replay buffer, which would go stale as the statistics of "
            f"{' and '.join(dict.fromkeys(learning))} change. Save env.pipeline after some random steps, and set "
            "restore=FILE frozen=true. Or use scale, which has no statistics."
        )


def _set_policies(theirs: AlgorithmConfig, plan: Plan, config: Config) -> None:
    """Unless there are policies already, each group of agents gets one."""
    if theirs.is_multi_agent and not plan.blueprint.agents:
        raise ConfigError(f"RLlib's config has several policies, but {config.env} has one agent. Drop multi_agent().")
    if plan.blueprint.agents and not theirs.is_multi_agent:
        names = {agent: group.name for group in plan.groups for agent in group.agents}
        theirs.multi_agent(policies=set(names.values()), policy_mapping_fn=lambda agent, *_, **__: names[agent])


def _runner_class(theirs: AlgorithmConfig) -> type:
    if theirs.is_multi_agent:
        return MultiAgentEnvRunner
    return OfflineSingleAgentEnvRunner if theirs.output else SingleAgentEnvRunner
