"""What two pipelines must agree on before one may take the other's statistics."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from envfactory.pipeline.groups import SOLE_AGENT, Blueprint
from envfactory.spaces.encoding import digest
from envfactory.spaces.structure import Space, describe
from envfactory.stages.params import format_value
from envfactory.stages.spec import Spec, match_agents

Outline = dict[str, str]

# Parameters that a released stage gained, by its type, with the value at which it works as it did. That value is no
# fact, so that the fingerprints in stored deltas and state dicts go on matching.
_GAINED: dict[str | None, dict[str, object]] = {"delay": {"padding": "zero"}, "mean_std": {"std_offset": 0}}
_GAINED |= {key: {"channels": "last"} for key in ("crop", "grayscale", "resize")}


def outline(blueprint: Blueprint, only_agent: Sequence[Any] = ()) -> Outline:
    """The blueprint as named facts, or one agent's part of it.

    Left out, so that evaluation may change them, are the stages that don't always run and the wrappers that only
    start, end or record episodes.
    """
    facts: Outline = {}
    for stack, all_specs in blueprint.stacks.items():
        specs = [spec for spec in all_specs if spec.when == "always" and spec.shapes_statistics]
        if only_agent:
            specs = [spec for spec in specs if _serves(spec, only_agent[0], blueprint)]
        facts[stack] = format_value([spec.name for spec in specs])
        for spec in specs:
            unused = [name for name, old in _GAINED.get(spec.type, {}).items() if spec.params.get(name) == old]
            written = spec.as_mapping() | dict.fromkeys(unused) | ({"agents": None} if only_agent else {})
            facts |= {f"{spec.path}.{key}": format_value(value) for key, value in written.items() if value is not None}
            if spec.type and stack != "wrappers" and (limit := spec.create().step_limit(blueprint.max_steps)):
                facts[f"the step limit of {spec.path}"] = format_value(limit)
    if only_agent and only_agent[0] not in blueprint.spaces:
        return facts | {"the state space": _exactly(blueprint.state_space)}
    agents = {SOLE_AGENT: only_agent[0]} if only_agent else {agent: agent for agent in blueprint.spaces}
    facts["the list of agents"] = format_value([label for label in agents if label is not SOLE_AGENT])
    for label, agent in agents.items():
        for what, space in zip(("observation", "action"), blueprint.spaces[agent], strict=True):
            facts[f"the {what} space" + ("" if label is SOLE_AGENT else f" of {label}")] = _exactly(space)
    if blueprint.stacks["state_filters"] and not only_agent:
        facts["the state space"] = _exactly(blueprint.state_space)
    return facts


def _serves(spec: Spec, agent: Any, blueprint: Blueprint) -> bool:
    if agent not in blueprint.spaces:  # the global state
        return spec.stack == "state_filters"
    return spec.stack != "state_filters" and (
        spec.agents is None or agent in match_agents(spec.agents, blueprint.agents)
    )


def _exactly(space: Space) -> str:
    return f"{describe(space)} (digest {digest(space)[:8]})"


def difference(one: Outline, other: Outline, one_is: str, other_is: str) -> str | None:
    """The first fact on which they differ, in words."""
    for fact in one | other:
        if one.get(fact) != other.get(fact):
            return f"{fact} is {one.get(fact, 'unset')} {one_is}, but {other.get(fact, 'unset')} {other_is}"
    return None


def fingerprint(facts: Outline) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()[:16], np.uint8).copy()
