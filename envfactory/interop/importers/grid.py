"""Ray Tune's `grid_search` as a declared sweep."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from envfactory import limits
from envfactory.errors import ConfigError
from envfactory.interop.importers.imported import Imported
from envfactory.stages.params import format_value
from envfactory.stages.spec import STACKS

_GRID = "grid_search"


def points(written: Any, path: str = "") -> list[Any]:
    """`written` once for each combination of the values of its grids."""
    if not isinstance(written, Mapping):
        return [written]
    if _GRID in written:
        if not (isinstance(values := written[_GRID], list) and values):
            raise ConfigError(f"{path}{_GRID} is {format_value(values):.60}, but must be a list of values.")
        return [point for value in values for point in points(value, path)]
    choices = [points(value, f"{path}{key}.") for key, value in written.items()]
    if math.prod(map(len, choices)) > limits.SWEEP_JOBS:
        raise ConfigError(f"its grids have more points than the limit of {limits.SWEEP_JOBS:,} jobs. Split them.")
    return [dict(zip(written, values, strict=True)) for values in itertools.product(*choices)]


def as_sweep(variants: list[Imported]) -> Imported:
    """The first variant, with a sweep that gives the others."""
    first = variants[0]
    first.notes = list(dict.fromkeys(note for one in variants for note in one.notes))
    for stack in STACKS:
        _switch_stages([one.stacks[stack] for one in variants])
    configs = [one.settings | one.stacks for one in variants]
    swept: dict[str, list[Any]] = {}
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [config.get(key) for config in configs]
        axes = dict(_axes(key, values))
        if _are_independent([*swept.values(), *axes.values()]) and _have_equal_keys(values):
            swept |= axes
        else:
            first.notes.append(
                f"NOT translated: how {key} changes over the grid, since a sweep sets every value of one key against "
                "every value of the others. It is as at the first point. Import the other points one by one."
            )
    if swept:
        first.settings["hydra"] = {"sweeper": {"params": {key: ",".join(_distinct(swept[key])) for key in swept}}}
    return first


def _switch_stages(stacks: list[dict[str, Any]]) -> None:
    """Give each of these the stages of all, switched off where it had none, so that a sweep keeps their order."""
    order: list[str] = []
    for stack in sorted(stacks, key=len, reverse=True):
        order += [name for name in stack if name not in order]
    examples = {name: params for stack in stacks[::-1] for name, params in stack.items()}
    everywhere = set(order).intersection(*stacks)
    for stack in stacks:
        for name in order:
            switch = {} if name in everywhere else {"enabled": name in stack}
            stack[name] = stack.pop(name, examples[name]) | switch


def _axes(path: str, values: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """The innermost keys under `path` that vary apart from one another, each with its value at every point."""
    if len(_distinct(values)) == 1:
        return
    if isinstance(values[0], dict) and _have_equal_keys(values):
        inner = [axis for key in values[0] for axis in _axes(f"{path}.{key}", [one[key] for one in values])]
        if _are_independent([column for _, column in inner]):
            yield from inner
            return
    yield path, values


def _have_equal_keys(values: list[Any]) -> bool:
    """An override adds to a mapping, and can't take a key out of it."""
    mappings = [one for one in values if isinstance(one, dict)]
    if any(one.keys() != mappings[0].keys() for one in mappings):
        return False
    return not mappings or all(_have_equal_keys([one[key] for one in mappings]) for key in mappings[0])


def _are_independent(columns: list[list[Any]]) -> bool:
    combinations = _distinct([list(point) for point in zip(*columns, strict=True)])
    return not columns or len(combinations) == math.prod(len(_distinct(column)) for column in columns)


def _distinct(values: list[Any]) -> list[str]:
    return list(dict.fromkeys(map(_typed, values)))


def _typed(value: Any) -> str:
    """In Hydra's grammar, in which text stays text."""
    if isinstance(value, str):
        return "'" + re.sub(r"(\\*)('|$)", lambda found: found[1] * 2 + found[2].replace("'", r"\'"), value) + "'"
    if isinstance(value, list):
        return f"[{','.join(map(_typed, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_typed(item)}" for key, item in value.items()) + "}"
    return repr(value) if isinstance(value, float) else json.dumps(value, default=str)
