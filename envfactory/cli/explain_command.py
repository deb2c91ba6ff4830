"""`envfactory explain`: the facts about a config or a saved pipeline, as `--json` gives them."""

import argparse
import dataclasses

import numpy as np
import tree

from envfactory.cli.explanation import Facts, draw
from envfactory.cli.output import Output
from envfactory.cli.reference.catalogue import catalogue
from envfactory.config.advice import Advice
from envfactory.config.advice.layout import Layout
from envfactory.config.advice.stacks import stack_warnings
from envfactory.config.load import read_config
from envfactory.config.settings import Config
from envfactory.envs.accelerated import is_accelerated
from envfactory.envs.backends.workers.cores import crowding, process_count
from envfactory.errors import ConfigError
from envfactory.factory import checked_plan
from envfactory.lab.learners import read_learner
from envfactory.pipeline import file
from envfactory.pipeline.plan import BoundStage, Group, Plan
from envfactory.spaces.structure import describe, dotted
from envfactory.stages.selection import HoldWithin
from envfactory.stages.spec import STACKS, Spec


def execute(options: argparse.Namespace) -> Output:
    words = options.arguments
    if words and words[0].lower().endswith(".safetensors") and not words[0].startswith("restore="):
        if words[1:]:
            raise ConfigError(f"{words[0]} is a saved pipeline, which takes no overrides. Leave out {words[1]}.")
        facts = _of_file(words[0])
    else:
        facts = _of_config(words)
    return Output(facts, list(draw(facts)))


def _of_config(words: list[str]) -> Facts:
    config = read_config(*words)
    read_learner(config.learner)
    plan = checked_plan(config)
    about: Facts = {"env": config.env, "env_kwargs": config.env_kwargs, "num_envs": config.num_envs}
    about |= {"backend": config.backend, "autoreset": config.autoreset} if config.num_envs else {}
    if is_accelerated(config.env):
        about |= {"num_envs": config.num_envs or 1, "backend": None, "device": config.device, "autoreset": "same_step"}
    about |= {"reset_options": config.reset_options, "per_env": _entries(config)}
    advice = stack_warnings(plan, config.silence)
    if config.backend == "async":
        about["processes"] = process_count(config)
    if reason := crowding(config):
        advice.append(Advice("too_many_workers", reason, ("workers=auto",)))
    return about | _of_plan(plan) | {"warnings": [dataclasses.asdict(one) for one in advice]}


def _entries(config: Config) -> list[Facts]:
    """Each entry of `per_env` as it lies over the config's own values, with the number of envs that take it."""
    tasks, envs = config.tasks() if config.per_env else [], range(config.num_envs or 1)
    return [dataclasses.asdict(task) | {"envs": len(envs[place :: len(tasks)])} for place, task in enumerate(tasks)]


def _of_file(path: str) -> Facts:
    stored = file.read(path)
    about = {"file": path, "versions": stored.versions, "imports": stored.targets, "warnings": []}
    if not stored.targets:
        return about | _of_plan(stored.plan(trust=False))
    # Output spaces come from running a stage's code, which only `trust=True` allows.
    listed = [_stage(spec) for specs in stored.blueprint.stacks.values() for spec in specs]
    return about | {"max_steps": stored.blueprint.max_steps, "wrappers": listed, "groups": []}


def _of_plan(plan: Plan) -> Facts:
    return {
        "max_steps": plan.blueprint.max_steps,
        "wrappers": [_stage(spec) for spec in plan.blueprint.stacks["wrappers"]],
        "groups": [_group(group, bool(plan.blueprint.agents) and group is not plan.state) for group in plan.all_groups],
    }


def _stage(spec: Spec) -> Facts:
    summaries = {entry.name: entry.summary for entry in catalogue()[STACKS[spec.stack]]}
    return {
        "path": spec.path,
        "parameters": spec.as_mapping(),
        "when": spec.when,
        "changed": list(spec.changed()),
        "summary": summaries.get(spec.type or "", ""),
    }


def _steps(steps: list[BoundStage], toward_env: bool = False) -> list[Facts]:
    last_parts = {step.spec.path: step for step in steps if not isinstance(step.stage, HoldWithin)}  # of a stage
    return [
        _stage(step.spec) | {"space": describe(step.before if toward_env else step.after), "idle": step.stage.idle}
        for step in last_parts.values()
    ]


def _group(group: Group, has_agents: bool) -> Facts:
    layout = Layout(group)
    vectors = {dotted(path): layout.columns(labels) for path, labels in layout.labels[-1].items() if labels.ndim == 1}
    acts = group.raw_action_space is not None
    return {
        "name": group.name,
        "agents": group.agents if has_agents else [],
        "raw_observation_space": describe(group.raw_observation_space),
        "observation_space": describe(group.observation_space),
        "action_space": describe(group.action_space) if acts else None,
        "raw_action_space": describe(group.raw_action_space) if acts else None,
        "observations": _steps(group.observations),
        "rewards": _steps(group.rewards),
        "actions": _steps(group.actions, toward_env=True),
        "layout": {name: [*map(dataclasses.asdict, parts)] for name, parts in vectors.items() if len(parts) > 1},
        "statistics": {path: _ranges(found.shown()) for path, found in group.statistics.items() if found.has_samples},
    }


def _ranges(statistics: Facts) -> Facts:
    if not {"mean", "var"} <= statistics.keys():
        return {"count": round(statistics["count"])}
    mean, variance = (
        np.concatenate([np.ravel(leaf) for leaf in tree.flatten(statistics[key]) if leaf is not None])
        for key in ("mean", "var")
    )
    ends = {"mean": mean, "deviation": np.sqrt(variance)}
    return {"count": round(statistics["count"])} | {key: [float(x.min()), float(x.max())] for key, x in ends.items()}
