"""The JSON Schema of an experiment file."""

import math
import types
import typing
from collections.abc import Iterable
from typing import Any, Literal

from envfactory.cli.reference.catalogue import Entry, catalogue
from envfactory.config.presets import options
from envfactory.config.settings import Evaluation, Settings
from envfactory.config.tasks import Entry as PerEnv
from envfactory.pipeline.metrics import Metric
from envfactory.stages.params import Parameter, alternatives, choices, parameters
from envfactory.stages.spec import STACKS, Common, common_keys
from envfactory.stages.stack import ORDER

Schema = dict[str, Any]

_TYPES = {int: "integer", float: "number", bool: "boolean", str: "string", dict: "object", types.NoneType: "null"}
# An interpolation, or a number that a YAML 1.1 reader takes for text, such as 1e-4.
_TEXT = {"type": "string", "pattern": r"\$\{|^[-+]?([0-9_]*\.?[0-9]+([eE][-+]?[0-9]+)?|\.?inf)$"}


def schema() -> Schema:
    """Nothing is required, since a file may build on another."""
    entries = catalogue()
    definitions: Schema = {"text": _TEXT}
    for stack, family in STACKS.items():
        definitions |= {f"{stack}.{entry.name}": _stage(stack, entry) for entry in entries[family]}
        definitions[stack] = _stages(stack, entries[family])
    sections = {
        "env_kwargs": {"type": ["object", "null"], "description": "the simulator's own arguments"},
        "reset_options": {"type": ["object", "null"], "description": "given to every reset"},
        "per_env": {
            "type": ["array", "null"],
            "description": "env `i` takes entry `i` modulo the length",
            "items": _closed(_properties(parameters(PerEnv).values())),
        },
        **{stack: _stack(stack, entries[family]) for stack, family in STACKS.items()},
        "metrics": _metrics(),
        "learner": _learner(entries["learner"]),
        "evaluation": _closed(_properties(parameters(Evaluation).values())),
        "experiment": _option("experiment"),
        "defaults": {"type": ["array", "null"], "description": "experiments to build on, and options of groups"},
        "hydra": {"type": "object", "description": "Hydra's own settings, and `sweeper.params` for a sweep"},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "An envfactory experiment",
        **_closed(_properties(parameters(Settings).values()) | sections),
        "definitions": definitions,
    }


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _closed(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _option(group: str) -> Schema:
    return {"type": "string", "examples": list(options(group))}  # a user's folder may add others


def _properties(declared: Iterable[Parameter]) -> Schema:
    return {
        one.name: {"description": one.doc, "anyOf": [*_forms(one.hint, one), _ref("text")]}
        | ({} if one.required or one.default in (math.inf, -math.inf) else {"default": _plain(one.default)})
        for one in declared
    }


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _forms(hint: Any, parameter: Parameter) -> list[Schema]:
    forms: list[Schema] = []
    for option in alternatives(hint):
        origin = typing.get_origin(option) or option
        if origin is Literal:
            forms.append({"enum": choices(option)})
        elif origin is tuple:  # one value stands for a list of one
            items = _forms(typing.get_args(option)[0], parameter)
            forms += [{"type": "array", "items": {"anyOf": items}}, *items]
        else:
            ends = {"minimum": parameter.least, "maximum": parameter.most} if origin in (int, float) else {}
            forms.append({"type": _TYPES[origin]} | {key: end for key, end in ends.items() if end is not None})
    return forms


def _stage(stack: str, entry: Entry) -> Schema:
    common = [parameters(Common)[key] for key in common_keys(stack)]
    return {"description": entry.doc, "anyOf": [_closed(_properties([*common, *entry.parameters])), {"const": False}]}


def _by_type(forms: Schema) -> Schema:
    """An entry whose `type` says which of these it is."""
    cases = [
        {"if": {"properties": {"type": {"const": name}}, "required": ["type"]}, "then": form}
        for name, form in forms.items()
    ]
    return {"type": "object", "properties": {"type": {"enum": list(forms)}}, "allOf": cases}


def _named(stack: str, entries: list[Entry]) -> Schema:
    typed = _by_type({entry.name: _ref(f"{stack}.{entry.name}") for entry in entries})
    return typed | {"anyOf": [{"required": ["type"]}, {"required": ["_target_"]}]}


def _stages(stack: str, entries: list[Entry]) -> Schema:
    named = _ref(f"{stack}/additionalProperties/anyOf/0")
    own = {entry.name: {"anyOf": [_ref(f"{stack}.{entry.name}"), named]} for entry in entries}
    order = {"type": "array", "items": {"type": "string"}, "description": "run exactly these, in this order"}
    others = {"anyOf": [_named(stack, entries), {"const": False}]}
    return {"type": "object", "properties": own | {ORDER: order}, "additionalProperties": others}


def _stack(stack: str, entries: list[Entry]) -> Schema:
    item = [{"enum": [entry.name for entry in entries]}, _ref(stack), _ref(f"{stack}/additionalProperties/anyOf/0")]
    return {"anyOf": [_ref(stack), {"type": "array", "items": {"anyOf": item}}, _option(stack), {"type": "null"}]}


def _metrics() -> Schema:
    declared = _properties(parameters(Metric).values())
    return {
        "type": ["object", "null"],
        "description": "scores of an episode, by their key in `info`; a minus before a key says that lower is better",
        "additionalProperties": {"anyOf": [declared["how"], _closed(declared), {"enum": [None, False]}]},
    }


def _learner(entries: list[Entry]) -> Schema:
    typed = _by_type({entry.name: _closed({"type": {}} | _properties(entry.parameters)) for entry in entries})
    # The type may come from `defaults`, and then any learner's parameter could be right.
    known = _closed({"type": {}} | _properties(one for entry in entries for one in entry.parameters))
    return {"anyOf": [_option("learner"), {"allOf": [typed, known]}, {"type": "object", "required": ["_target_"]}]}
