"""All that a pipeline holds in the middle of a run, as one flat dict of arrays. docs/formats.md describes it."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol

import numpy as np

from envfactory.arrays import to_numpy
from envfactory.errors import ConfigError
from envfactory.files import refuse_newer
from envfactory.pipeline import updates
from envfactory.pipeline.lineup import ADAPTER, SHOWN
from envfactory.pipeline.outline import fingerprint, outline
from envfactory.pipeline.plan import Blueprint, Plan
from envfactory.pipeline.runner import Runner
from envfactory.pipeline.statistics import Statistics
from envfactory.spaces.actions import lacks_range
from envfactory.spaces.structure import is_float_box, leaves
from envfactory.stages.spec import read_spec

VERSION = 3
_STATISTICS, _WRAPPERS, _UPDATES = "statistics/", "wrappers/", "updates"
_UPDATED = f"{_UPDATES}/pipeline"

Flat = dict[str, np.ndarray]


class Env(Protocol):
    """The env that a pipeline is part of."""

    def wrappers_memory(self) -> Flat: ...

    def recall_wrappers(self, memory: Flat) -> None: ...

    def go_on_from_checkpoint(self) -> None: ...


def take(fingerprint: np.ndarray, statistics: Mapping[str, Statistics], runners: Mapping[str, Runner]) -> Flat:
    arrays = {"version": np.array(VERSION), "pipeline": fingerprint}
    for key, one in statistics.items():
        arrays |= one.as_arrays(_STATISTICS + key)
        own, sources = one.own(), arrays[f"{_STATISTICS}{key}/sources"]
        arrays[f"{_STATISTICS}{key}/own"] = np.array([source.tobytes() in own for source in sources], bool)
    return arrays | {flat: np.array(array) for flat, (_, _, _, array) in _places(runners).items()}


def take_wrappers(env: Env | None) -> Flat:
    return {_WRAPPERS + key: array for key, array in env.wrappers_memory().items()} if env else {}


def take_updates(plan: Plan, only_agent: Sequence[Hashable]) -> Flat:
    if not plan.updates:
        return {}
    return {_UPDATES: updates.as_array(plan), _UPDATED: fingerprint(outline(plan.blueprint, only_agent))}


def fingerprint_for(given: Mapping[str, np.ndarray], origin: Blueprint, only_agent: Sequence[Hashable]) -> np.ndarray:
    """Version 1 allowed `unsquash` on unbounded actions, so its config has since lost that stage or gained a `clip`."""
    specs, unsquash = origin.stacks["actions"], read_spec("actions", "unsquash", {})
    boxes = [leaf for _, space in origin.spaces.values() for leaf in leaves(space) if is_float_box(leaf)]
    if "version" not in given and any(map(lacks_range, boxes)):
        for kept in (specs, tuple(spec for spec in specs if spec.type != "clip")):
            for actions in (kept, *((*kept[:at], unsquash, *kept[at:]) for at in range(len(kept) + 1))):
                then = dataclasses.replace(origin, stacks={**origin.stacks, "actions": actions})
                if np.array_equal(given.get("pipeline", ()), fingerprint(outline(then, only_agent))):
                    return given["pipeline"]
    return fingerprint(outline(origin, only_agent))


def put_back(
    given: Mapping[str, np.ndarray],
    fingerprint: np.ndarray,
    statistics: Mapping[str, Statistics],
    runners: Mapping[str, Runner],
    with_statistics: bool,
    env: Env | None = None,
    plan: Plan | None = None,
) -> None:
    """Everything is checked before anything changes. A config may have the dict's updates written in."""
    refuse_newer("this state dict", int(given.get("version", 1)), VERSION)
    if not any(np.array_equal(given.get(key, ()), fingerprint) for key in ("pipeline", _UPDATED)):
        raise _refusal("it is of other stacks or spaces")
    places, apart = _places(runners), ("version", "pipeline", _STATISTICS, _WRAPPERS, _UPDATES)
    rows = {key: array for key, array in given.items() if not key.startswith(apart)}
    if "version" not in given:
        rows = _from_version_1(rows, {flat: array for flat, (_, key, _, array) in places.items() if key == ADAPTER})
    # Whether an env keeps what it showed last depends on its backend, which may be another.
    if odd := [key for key in places.keys() ^ rows.keys() if f"/{SHOWN}." not in key]:
        raise _refusal(f"only one of the two has {min(odd)}")
    places = {flat: place for flat, place in places.items() if flat in rows}
    for flat, (*_, array) in places.items():
        if np.shape(rows[flat]) != array.shape:
            raise _refusal(f"{flat} has the shape {np.shape(rows[flat])} there and {array.shape} here, rows first")
    try:
        found = {key: one.from_arrays(_STATISTICS + key, given) for key, one in statistics.items()}
        own = {key: np.asarray(given[f"{_STATISTICS}{key}/own"], bool) for key in statistics}
        update = plan and updates.prepare_from_array(plan, given.get(_UPDATES))
    except ConfigError:
        raise
    except (LookupError, ValueError, TypeError) as error:
        raise _refusal(f"it is not whole ({error!r})") from None
    memory = {key.removeprefix(_WRAPPERS): given[key] for key in given if key.startswith(_WRAPPERS)}
    if env:
        env.recall_wrappers(memory)  # the last check
    if update:
        update()
        if env:
            env.recall_wrappers(memory)  # how a wrapper reads its memory may depend on its parameters
    for key, (total, ledger) in found.items() if with_statistics else ():
        statistics[key].restore(total, ledger, frozenset(s for s, mine in zip(ledger, own[key], strict=True) if mine))
    for flat, (runner, key, name, array) in places.items():
        runner.write({key: {name: runner.lineup.library.from_numpy(np.array(rows[flat], array.dtype))}})
    if env:
        env.go_on_from_checkpoint()


def _from_version_1(rows: Flat, of_adapter: Flat) -> Flat:
    """It had no version, nothing of an adapter's own, and the last observations under their bare names."""
    renamed = {key.replace("/observation", f"/{SHOWN}.observation", 1): array for key, array in rows.items()}
    return renamed | of_adapter


def _places(runners: Mapping[str, Runner]) -> dict[str, tuple[Runner, str, str, np.ndarray]]:
    """Where each array of numbers lies, and what it holds."""
    places = {}
    for prefix, runner in runners.items():
        for key, arrays in runner.own_state().items():
            for name, array in arrays.items():
                if (array := to_numpy(array)).dtype != object:
                    places[f"{prefix}/{key}.{name}"] = runner, key, name, array
                elif not key.endswith(SHOWN):
                    raise ConfigError(f"{key} keeps objects, and a state dict holds only numbers.")
    return places


def _refusal(reason: str) -> ConfigError:
    return ConfigError(f"the state dict does not fit this pipeline: {reason}. Use the config that it was taken with.")
