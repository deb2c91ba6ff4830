"""From overrides in Hydra's sweep grammar to the overrides of each job."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import Override

from envfactory import limits
from envfactory.config import overrides
from envfactory.config.compose import Request
from envfactory.config.hydra_internals import grid_points
from envfactory.config.layers import GROUPS
from envfactory.errors import ConfigError, located, suggest
from envfactory.stages.params import format_value


@dataclass(frozen=True)
class Grid:
    source: Any
    swept: list[str]  # keys with several values
    points: list[list[str]]
    hydra: dict[str, Any]
    hydra_overrides: list[str]


class _Options:
    """As much of Hydra's config loader as `glob(...)` asks for."""

    def __init__(self, request: Request) -> None:
        self._library = request.library()

    def get_group_options(self, group_name: str, **_: Any) -> list[str]:
        if group_name not in (groups := ("experiment", *GROUPS)):
            raise ConfigError(
                f"glob chooses among a group's options, and {group_name} is none. {suggest(group_name, groups)}"
            )
        return list(self._library.options(group_name))


def expand(request: Request) -> Grid:
    """The file's `hydra.sweeper.params` come first, and an override of the same key, or its parent, replaces one."""
    for_files = [
        one
        for one in map(overrides.parse, request.overrides)
        if overrides.is_hydra(one) or (one.key_or_group == "experiment" and not one.is_sweep_override())
    ]
    if ours := [one.input_line for one in for_files if one.key_or_group.startswith("hydra.sweeper.params")]:
        raise ConfigError(f"{ours[0]} is for files. On the command line, write key=a,b by itself.")
    unswept = Request(request.source, tuple(str(one.input_line) for one in for_files))
    base, options = unswept.compose(interpolate=False), _Options(unswept)
    typed = [one for line in request.overrides if not overrides.is_hydra(one := overrides.parse(line, options))]
    with located("hydra.sweeper.params"):
        declared = [
            overrides.parse(f"{key}={format_value(value)}", options) for key, value in _declared(base.hydra).items()
        ]
    keys = [one.key_or_group for one in typed]
    if repeated := [one for one in typed if one.is_sweep_override() and keys.count(one.key_or_group) > 1]:
        raise ConfigError(f"{repeated[0].key_or_group} is swept, and set again. Give all its values in one override.")
    replaced = tuple(f"{key}." for key in keys)
    everything = [*(one for one in declared if not f"{one.key_or_group}.".startswith(replaced)), *typed]
    sizes = {one.key_or_group: _size(one) for one in everything if one.is_sweep_override()}
    if math.prod(sizes.values()) > limits.SWEEP_JOBS:
        raise ConfigError(
            f"the sweep of {', '.join(sizes)} has more than the limit of {limits.SWEEP_JOBS:,} jobs. Split it."
        )
    # Each job must find its options where the sweep did, but this is no part of a variant.
    folders = [line for line in base.hydra_overrides if line.startswith(overrides.SEARCH_PATH)]
    points = [[*point, *folders] for point in grid_points(everything)]
    hydra = {key: value for key, value in base.hydra.items() if key != "sweeper"}
    return Grid(request.source, list(sizes), points, hydra, base.hydra_overrides)


def _declared(hydra: dict[str, Any]) -> dict[str, Any]:
    sweeper = hydra.get("sweeper") or {}
    params = (sweeper.get("params") or {}) if isinstance(sweeper, dict) and set(sweeper) <= {"params"} else None
    if not isinstance(params, dict):
        raise ConfigError(
            f"hydra.sweeper is {format_value(sweeper)}. It takes only params, a mapping such as `seed: 0,1,2`."
        )
    return params


def _size(override: Override) -> int:
    """How many values a sweep has, counted no further than the limit."""
    if not override.is_discrete_sweep():
        raise ConfigError(f"{override.input_line} is not a list of values. Write a,b,c or range(start,stop,step).")
    try:
        values = override.value().range() if override.is_range_sweep() else override.sweep_iterator()  # type: ignore[union-attr]
        size = sum(1 for _ in itertools.islice(values, limits.SWEEP_JOBS + 1))
    except (ValueError, ArithmeticError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"{override.input_line} can't be counted through ({error}). Check its step.") from None
    if not size:
        raise ConfigError(f"{override.input_line} has no values. Check its bounds or its pattern.")
    return size
