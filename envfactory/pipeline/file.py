"""The pipeline file: one safetensors file with no code in it. docs/formats.md describes it."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from envfactory.errors import ConfigError, located
from envfactory.files import refuse_newer, write_atomically
from envfactory.pipeline import updates
from envfactory.pipeline.groups import STATE, Blueprint, Group, group_agents, is_shared, statistics_key, with_statistics
from envfactory.pipeline.outline import difference, outline
from envfactory.pipeline.plan import Plan, require_samples
from envfactory.spaces.encoding import decode, encode
from envfactory.stages.stack import read_stacks, stacks_as_mapping
from envfactory.versions import installed_versions

FORMAT, VERSION = "envfactory.pipeline", 1

File = str | os.PathLike[str] | IO[bytes]


def save(plan: Plan, only_agent: Sequence[Any], file: File) -> None:
    blueprint = plan.blueprint
    arrays: dict[str, np.ndarray] = {}
    description = {
        "stacks": stacks_as_mapping(blueprint.stacks),
        "agents": [
            {"name": agent, "observation_space": encode(seen, arrays), "action_space": encode(done, arrays)}
            for agent, (seen, done) in blueprint.spaces.items()
        ],
        "state_space": None if plan.state is None else encode(blueprint.state_space, arrays),
        "max_steps": blueprint.max_steps,
        "updates": updates.stored(plan),
        "only_agent": list(only_agent),
        "versions": installed_versions(),
    }
    for key, (_, statistics) in with_statistics(plan.all_groups).items():
        arrays |= statistics.as_arrays(f"statistics/{key}")
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    text = json.dumps(description, default=plain)
    metadata = {"format": FORMAT, "version": str(VERSION), "pipeline": text, "sha256": _checksum(text, arrays)}
    data = safetensors.numpy.save(arrays, metadata)
    if isinstance(file, str | os.PathLike):
        write_atomically(Path(file).expanduser(), data)
    else:
        file.write(data)


def _checksum(description: str, arrays: dict[str, np.ndarray]) -> str:
    found = hashlib.sha256(description.encode())
    for name in sorted(arrays):
        found.update(name.encode() + arrays[name].tobytes())
    return found.hexdigest()


def plain(value: Any) -> Any:
    """For JSON."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)


@dataclass(frozen=True)
class Stored:
    """A file's contents. Reading them imports nothing that the file names."""

    path: str
    blueprint: Blueprint
    only_agent: list[Any]
    versions: dict[str, str]
    arrays: dict[str, np.ndarray]
    intact: bool  # false if it has a checksum that does not match
    updates: dict[str, Any]  # which of the stacks' values came from `update`

    @property
    def targets(self) -> list[str]:
        """The code that running this pipeline would import. Wrappers are only a record, and never run."""
        stacks = self.blueprint.stacks
        return [spec.target for stack in stacks if stack != "wrappers" for spec in stacks[stack] if spec.target]

    def plan(self, trust: bool) -> Plan:
        if self.targets and not trust:
            raise ConfigError(
                f"{self.path} would import {', '.join(self.targets)}, which can run any code. "
                "If you trust the file, load it with trust=True, or --trust in a command."
            )
        with _refusing_damage(self.path), located(self.path):
            plan = Plan(self.blueprint, evaluation=True, seed=0)  # so that what a file gives repeats
        self.fill(plan)
        plan.updates = {path: (one["first"], one["value"]) for path, one in self.updates.items()}  # for a new save
        return plan

    def restore(self, plan: Plan) -> None:
        """Give a config's plan the values that `update` had set, and the statistics."""
        updates.restore(plan, self.updates, self.blueprint.max_steps)
        self.fill(plan)

    def fill(self, plan: Plan) -> None:
        """Give the statistics to a new plan, if it is for the same stacks and spaces."""
        for group, number in self._numbers(plan).items():
            for bound in group.stages:
                key = f"statistics/{statistics_key(group, number, bound)}"
                if bound.statistics is None or (bound.spec.when != "always" and f"{key}/total" not in self.arrays):
                    continue
                with _refusing_damage(self.path):
                    resized = self.arrays[f"{key}/total"].shape != bound.statistics.prior.shape
                    if resized and self.intact:
                        raise self._for_another(f"the statistics of {bound.path} have another size")
                    bound.statistics.restore(*bound.statistics.from_arrays(key, self.arrays))
        if not self.intact:
            raise ConfigError(f"{self.path} is damaged: its checksum does not match. Copy or save it again.")

    def _numbers(self, plan: Plan) -> dict[Group, int]:
        """Each group's number in the file. With other agents, pooled statistics go to the group of the same name."""
        stored, wanted = self.blueprint, plan.blueprint
        if not (differing := difference(outline(stored), outline(wanted), "in the file", "here")):
            return {group: group.number for group in plan.all_groups}
        if not (stored.agents and wanted.agents) or stored.agents == wanted.agents:
            raise self._for_another(differing)
        theirs, numbers = group_agents(stored), {}
        for group in plan.all_groups:
            if group is plan.state:
                agent, numbers[group] = STATE, theirs[-1].number + 1
            else:
                alike = [one for one in theirs if one.name == group.name or len(theirs) == 1 == len(plan.groups)]
                if not alike or not all(map(is_shared, group.specs)):
                    raise self._for_another(differing)
                agent, numbers[group] = alike[0].agents[0], alike[0].number
            if part := difference(outline(stored, [agent]), outline(wanted, group.agents[:1]), "in the file", "here"):
                raise self._for_another(part)
        return numbers

    def _for_another(self, differing: str) -> ConfigError:
        return ConfigError(f"{self.path} is for another pipeline: {differing}. Use the config it was saved with.")


def start_statistics(plan: Plan, restore: str | None, frozen: bool, is_stored: bool = False) -> None:
    """Apply a config's `restore` and `frozen` to a new plan. One that `is_stored`, or restores, has worked before."""
    for bound in () if restore or is_stored else plan.stages:  # what a release stored must go on opening
        if bound.stage.objection:
            raise ConfigError(f"{bound.path}: {bound.stage.objection}")
    if restore:
        with located("restore"):
            read(restore).restore(plan)
    if frozen:
        if not restore:
            raise ConfigError("frozen is true, but there are no statistics to apply. Set restore to a saved pipeline.")
        require_samples(plan.stages, "frozen=true", f"{restore} was saved before any step; save it later.")
        plan.frozen = frozenset(plan.stages)


def read(file: File) -> Stored:
    if not isinstance(file, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:  # safetensors gives the metadata only of a path
            (copy := Path(folder, "pipeline")).write_bytes(file.read())
            return _read(copy, str(getattr(file, "name", "the file object")))
    if not Path(file).expanduser().is_file():
        raise ConfigError(f"{file} is not a file. Give the path of a pipeline.safetensors.")
    return _read(Path(file).expanduser(), str(file))


def _read(location: Path, path: str) -> Stored:
    with _refusing_damage(path), safetensors.safe_open(location, "numpy") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise ConfigError(f"{path} is a safetensors file, but not a pipeline. Give one that Pipeline.save wrote.")
        refuse_newer(path, int(metadata["version"]), VERSION)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
        intact = metadata.get("sha256") in (None, _checksum(metadata["pipeline"], arrays))
        description = json.loads(metadata["pipeline"])
        with located(path):
            stacks = read_stacks(description["stacks"], import_targets=False)
        agents = {
            _hashable(agent["name"]): (
                decode(agent["observation_space"], arrays),
                decode(agent["action_space"], arrays),
            )
            for agent in description["agents"]
        }
        state_space = description["state_space"] and decode(description["state_space"], arrays)
        blueprint = Blueprint(stacks, agents, state_space, description["max_steps"])
        only_agent = [*map(_hashable, description["only_agent"])]
        changed = description.get("updates", {})
        return Stored(path, blueprint, only_agent, description["versions"], arrays, intact, changed)


def _hashable(agent: Any) -> Any:
    return tuple(agent) if isinstance(agent, list) else agent


@contextmanager
def _refusing_damage(path: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (safetensors.SafetensorError, OSError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{path} can't be read: it is cut off, damaged or not a pipeline file ({error!r}). Copy or save it again."
        ) from error
