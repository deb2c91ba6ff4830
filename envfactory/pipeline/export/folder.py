"""Which graphs an export has, and what each says about itself. docs/deployment.md describes them."""

import json
import warnings
from collections.abc import Hashable
from functools import partial
from pathlib import Path

import onnx

from envfactory.errors import located
from envfactory.files import write_atomically
from envfactory.pipeline.export import graphs
from envfactory.pipeline.export.check import check
from envfactory.pipeline.export.policy import Policy
from envfactory.pipeline.export.rewrite import portable
from envfactory.pipeline.file import plain
from envfactory.pipeline.lineup import Lineup
from envfactory.pipeline.plan import STATE, Group, Plan, require_samples
from envfactory.spaces.structure import describe

FORMAT, VERSION = "envfactory.onnx", 2
_SAMPLED_ROWS = 3
_OPTIONAL = ("action.onnx", "controller.onnx", "state_filters.onnx")


def export(
    plan: Plan, group: Group, agent: Hashable, folder: Path, policy: Path | None, float32: bool = False
) -> list[Path]:
    """Nothing is written until every graph has been checked."""
    models = _models(plan, group, agent, policy, float32)
    if plan.state and group is not plan.state:
        models["state_filters.onnx"] = _models(plan, plan.state, STATE, None, float32)["observation.onnx"]
    for name, model in models.items():
        write_atomically(folder / name, model.SerializeToString())
    for name in _OPTIONAL:
        if name not in models and (folder / name).exists():
            message = f"{folder / name} is left from an earlier export, and has that one's stages and statistics."
            warnings.warn(message, stacklevel=3)
    return [folder / name for name in models]


def _models(
    plan: Plan, group: Group, agent: Hashable, policy_path: Path | None, float32: bool
) -> dict[str, onnx.ModelProto]:
    running = [bound for bound in (*group.observations, *group.actions) if bound.spec.runs(evaluation=True)]
    lineup = partial(Lineup, plan, {group: [agent]}, learn=False, only=running)
    require_samples(running, "export", "Train first, or load a saved pipeline.")
    models = {"observation.onnx": portable(graphs.observation_graph(one_row := lineup()), float32)}
    if group is not plan.state:
        models["action.onnx"] = portable(graphs.action_graph(one_row), float32)
    facts = _metadata(plan, group, agent)
    for name, model in models.items():
        check(name, model, lineup(_SAMPLED_ROWS), float32)
        onnx.helper.set_model_props(model, facts)
    if policy_path:
        with located(f"the policy {policy_path}"):
            policy = Policy(policy_path, one_row.parts[0])
            model = portable(graphs.controller_graph(one_row, policy, policy.fixed_rows), float32)
            check("controller.onnx", model, lineup(policy.fixed_rows or _SAMPLED_ROWS), float32, policy)
        own = {"policy." * (one.key in facts) + one.key: one.value for one in policy.model.metadata_props}
        onnx.helper.set_model_props(model, own | facts)
        model.doc_string, model.model_version = policy.model.doc_string, policy.model.model_version
        models["controller.onnx"] = model
    return models


def _metadata(plan: Plan, group: Group, agent: Hashable) -> dict[str, str]:
    stacks: dict[str, dict[str, object]] = {}
    for spec in group.specs:
        if spec.runs(evaluation=True) and spec.stack != "rewards":
            stacks.setdefault(spec.stack, {})[spec.name] = spec.as_mapping()
    spaces = {"observation": group.raw_observation_space, "policy_observation": group.observation_space}
    if group is not plan.state:
        spaces |= {"policy_action": group.action_space, "action": group.raw_action_space}
    facts = {
        "agent": agent,
        "stacks": stacks,
        "spaces": {name: describe(space) for name, space in spaces.items()},
        "wrappers": {spec.name: spec.as_mapping() for spec in plan.wrappers_left_to_caller},
    }
    return {"format": FORMAT, "version": str(VERSION)} | {
        name: json.dumps(fact, default=plain) for name, fact in facts.items()
    }
