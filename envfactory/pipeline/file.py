"""The pipeline file: one safetensors file with no code in it. docs/formats.md describes it."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from envfactory.errors import ConfigError, located
from envfactory.files import refuse_newer, write_atomically
from envfactory.pipeline import ledgers
from envfactory.pipeline.outline import difference, outline
from envfactory.pipeline.plan import Blueprint, Plan, statistical
from envfactory.spaces.encoding import decode, encode
from envfactory.stages.stack import read_stacks, stacks_as_mapping
from envfactory.versions import installed_versions

FORMAT, VERSION = "envfactory.pipeline", 1

FilePath = str | os.PathLike[str]


def save(plan: Plan, only_agent: Sequence[Any], path: FilePath) -> None:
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
        "only_agent": list(only_agent),
        "versions": installed_versions(),
    }
    for key, stage in statistical(plan.all_groups).items():
        total, ledger = stage.moments.snapshot()
        arrays |= {f"statistics/{key}/total": total} | ledgers.pack(f"statistics/{key}", ledger, stage.moments.width)
    metadata = {"format": FORMAT, "version": str(VERSION), "pipeline": json.dumps(description, default=_plain)}
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    write_atomically(Path(path).expanduser(), safetensors.numpy.save(contiguous, metadata))


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else repr(value)


@dataclass(frozen=True)
class Stored:
    """A file's contents. Reading them imports nothing that the file names."""

    path: FilePath
    blueprint: Blueprint
    only_agent: list[Any]
    versions: dict[str, str]
    arrays: dict[str, np.ndarray]

    @property
    def targets(self) -> list[str]:
        """The code that running this pipeline would import. Wrappers are only a record, and never run."""
        stacks = self.blueprint.stacks
        return [spec.target for stack in stacks if stack != "wrappers" for spec in stacks[stack] if spec.target]

    def plan(self, trust: bool) -> Plan:
        if self.targets and not trust:
            raise ConfigError(
                f"{self.path} would import {', '.join(self.targets)}, which can run any code. "
                "If you trust the file, load it with trust=True."
            )
        with _refusing_damage(self.path), located(self.path):
            plan = Plan(self.blueprint)
        self.fill(plan)
        return plan

    def fill(self, plan: Plan) -> None:
        """Give the statistics to a new plan, if it is for the same stacks and spaces."""
        if differing := difference(outline(self.blueprint), outline(plan.blueprint), "in the file", "here"):
            raise ConfigError(f"{self.path} is for another pipeline: {differing}. Use the config it was saved with.")
        with _refusing_damage(self.path):
            for key, stage in statistical(plan.all_groups).items():
                name, width = f"statistics/{key}", stage.moments.width
                total = ledgers.checked_block(name, self.arrays[f"{name}/total"], width)
                stage.moments.restore(total, ledgers.unpack(name, self.arrays, width))


def read(path: FilePath) -> Stored:
    if not Path(path).expanduser().is_file():
        raise ConfigError(f"{path} is not a file. Give the path of a pipeline.safetensors.")
    with _refusing_damage(path), safetensors.safe_open(Path(path).expanduser(), "numpy") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise ConfigError(f"{path} is a safetensors file, but not a pipeline. Give one that Pipeline.save wrote.")
        refuse_newer(path, int(metadata["version"]), VERSION)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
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
        return Stored(path, blueprint, [*map(_hashable, description["only_agent"])], description["versions"], arrays)


def _hashable(agent: Any) -> Any:
    return tuple(agent) if isinstance(agent, list) else agent


@contextmanager
def _refusing_damage(path: FilePath) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (safetensors.SafetensorError, OSError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{path} can't be read: it is cut off, damaged or not a pipeline file ({error!r}). Copy or save it again."
        ) from error
