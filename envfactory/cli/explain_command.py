"""`envfactory explain`."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tree
from rich.text import Text

from envfactory.advice.doubts import doubts
from envfactory.advice.layout import Layout
from envfactory.cli.output import Output, json_ready, table, warning
from envfactory.config.load import read_config
from envfactory.errors import ConfigError
from envfactory.factory import plan_of
from envfactory.learners import read_learner
from envfactory.pipeline import file
from envfactory.pipeline.plan import Group, Plan, Step
from envfactory.reference.catalogue import catalogue
from envfactory.spaces.structure import describe, dotted
from envfactory.stages.params import spell
from envfactory.stages.spec import STACKS, Spec

Facts = dict[str, Any]
_MOST_COLUMNS_SHOWN = 32


def execute(options: argparse.Namespace) -> Output:
    words = options.arguments
    if words and words[0].lower().endswith(".safetensors") and not words[0].startswith("restore="):
        if words[1:]:
            raise ConfigError(f"{words[0]} is a saved pipeline, which takes no overrides. Leave out {words[1]}.")
        facts = _of_file(words[0])
    else:
        facts = _of_config(words)
    return Output(json_ready(facts), list(_draw(facts)))


def _of_config(words: list[str]) -> Facts:
    config = read_config(*words)
    read_learner(config.learner)
    plan = plan_of(config)
    about: Facts = {"env": config.env, "env_kwargs": config.env_kwargs, "num_envs": config.num_envs}
    about |= {"backend": config.backend, "autoreset": config.autoreset} if config.num_envs else {}
    return about | _of_plan(plan) | {"warnings": [dataclasses.asdict(one) for one in doubts(plan, config.silence)]}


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
        "changed": list(spec.changed()),
        "summary": summaries.get(spec.type or "", ""),
    }


def _steps(steps: list[Step], toward_env: bool = False) -> list[Facts]:
    return [
        _stage(step.spec) | {"space": describe(step.before if toward_env else step.after), "idle": step.stage.idle}
        for step in steps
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
        "statistics": {
            path: _ranges(stage.statistics()) for path, stage in group.statistical.items() if stage.moments.has_samples
        },
    }


def _ranges(statistics: Facts) -> Facts:
    mean, variance = (
        np.concatenate([np.ravel(leaf) for leaf in tree.flatten(statistics[key]) if leaf is not None])
        for key in ("mean", "var")
    )
    ends = {"mean": mean, "deviation": np.sqrt(variance)}
    return {"count": round(statistics["count"])} | {key: [float(x.min()), float(x.max())] for key, x in ends.items()}


def _draw(facts: Facts) -> Iterator[Any]:
    yield _heading(facts)
    if facts["wrappers"]:
        made = table("stage", "parameters", "", title="Stages" if facts.get("imports") else "Wrappers, innermost first")
        for stage in facts["wrappers"]:
            made.add_row(Text(stage["path"], "cyan"), _parameters(stage), Text(stage["summary"], "dim"))
        yield made
    for group in facts["groups"]:
        if group["agents"] or len(facts["groups"]) > 1:
            members = ", ".join(map(str, group["agents"])) or "for a central critic"
            yield Text.assemble((f"Group {group['name']}", "bold magenta"), f": {members}")
        yield from _draw_group(group)
    if facts.get("imports"):
        yield f"Loading this file imports {', '.join(facts['imports'])}, and so needs trust=True."
    yield from map(warning, facts["warnings"])


def _heading(facts: Facts) -> Text:
    notes = [f"{key}={spell(value)}" for key, value in facts.get("env_kwargs", {}).items()]
    if "file" in facts:
        notes = ["saved with " + ", ".join(f"{name} {version}" for name, version in facts["versions"].items())]
    elif facts["num_envs"]:
        notes.append(f"{facts['num_envs']} envs on {facts['backend']}, autoreset {facts['autoreset']}")
    notes += [f"episodes of at most {facts['max_steps']:,} steps"] if facts["max_steps"] else []
    return Text.assemble((facts.get("env") or facts["file"], "bold"), *(f"\n  {note}" for note in notes), "\n")


def _parameters(stage: Facts) -> Text:
    return Text(" ").join(
        Text(f"{key}={spell(value)}", "green" if key in stage["changed"] else "dim")
        for key, value in stage["parameters"].items()
    )


def _draw_group(group: Facts) -> Iterator[Any]:
    made = table("", "stage", "parameters", "gives")
    flows = [
        ("observation", "env", group["raw_observation_space"], group["observations"], "policy"),
        ("reward", "env", "raw", group["rewards"], "policy"),
        ("action", "policy", group["action_space"], group["actions"], "env"),
    ]
    for flow, source, given, steps, target in flows if group["action_space"] else flows[:1]:
        made.add_row(Text(flow, "bold"), Text(f"from the {source}", "italic"), "", given)
        for step in steps:
            space = (
                Text("(nothing to do here)", "dim") if step["idle"] else step["space"].replace("float64[]", "a number")
            )
            made.add_row("", Text(f"↓ {step['path']}", "cyan"), _parameters(step), space)
        made.add_row("", Text(f"to the {target}{'' if steps else ', as it is'}", "italic"), "", "", end_section=True)
    yield made
    for name, parts in group["layout"].items():
        made = table(">columns", "hold", "", title=f"Layout of {name or 'the observation'}")
        for part in parts[:_MOST_COLUMNS_SHOWN]:
            made.add_row(f"{part['start']}:{part['stop']}", part["name"], Text(part["kind"], "dim"))
        if len(parts) > _MOST_COLUMNS_SHOWN:
            made.add_row("…", f"{len(parts) - _MOST_COLUMNS_SHOWN} more, in --json")
        yield made
    if group["statistics"]:
        made = table("stage", ">samples", ">mean", ">deviation", title="Statistics")
        for path, found in group["statistics"].items():
            spans = (" to ".join(dict.fromkeys(f"{end:.4g}" for end in found[key])) for key in ("mean", "deviation"))
            made.add_row(Text(path, "cyan"), f"{found['count']:,}", *spans)
        yield made
