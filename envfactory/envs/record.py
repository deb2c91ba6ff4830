"""Writing a record: an env's config, its finished episodes and its pipeline. docs/formats.md describes it."""

import contextlib
import csv
import io
import json
import os
import threading
import uuid
import weakref
from collections.abc import Mapping
from pathlib import Path
from time import time_ns
from typing import Any

import yaml

from envfactory.arrays import Library
from envfactory.config.host import job_overrides
from envfactory.config.settings import Config
from envfactory.config.yaml_file import as_yaml
from envfactory.envs.metrics import LENGTH, NOT_METRICS, RETURN, numbers_in, numbers_in_batch
from envfactory.errors import ConfigError
from envfactory.files import read_document, write_atomically, write_document
from envfactory.pipeline import file
from envfactory.pipeline.driver import Ended
from envfactory.pipeline.plan import SOLE_AGENT, Plan
from envfactory.stages.spec import STACKS
from envfactory.stages.stack import stacks_in_brief
from envfactory.versions import installed_versions

FORMAT, VERSION = "envfactory.record", 1
MANIFEST, EPISODES, CONFIG, PIPELINE = "record.json", "episodes", "config.yaml", "pipeline.safetensors"
TRAINING, EVALUATION = "training", "evaluation"
COLUMNS, INFO_PREFIX = ("time", "agent", RETURN, LENGTH), "info."
FLUSH_SECONDS = 2.0

# The time in nanoseconds, the agent's place, the return, the length, and the numbers of the last info.
Episode = tuple[int, int, float, int, Mapping[str, float]]
_NO_NUMBERS: dict[str, float] = {}


def start_record(directory: Path, config: Config, plan: Plan) -> None:
    """Begin a record, or check that the one in the directory can be continued."""
    written = config.replace(record=False).as_mapping()  # so that repeating the config adds nothing to this record
    # A config that was given in Python may hold objects, and JSON has no infinity.
    plain = json.loads(json.dumps(written, default=_kind_of, skipkeys=True), parse_constant=str)
    has_pipeline = (directory / PIPELINE).exists()  # before the manifest, which another env would write first
    if (directory / MANIFEST).exists():
        earlier = read_document(directory / MANIFEST, FORMAT, VERSION).get("config", {})
        changed = [key for key in ("env", *STACKS) if repr(earlier.get(key)) != repr(plain[key])]
        if changed and not plan.follows:
            raise ConfigError(
                f"record is {directory}, which holds the episodes of a config with other {changed[0]}: "
                f"{earlier.get(changed[0])} there, and {plain[changed[0]]} here. Choose another directory."
            )
        return
    if has_pipeline:
        raise ConfigError(f"record is {directory}, whose {PIPELINE} would be overwritten. Choose another directory.")
    agents = [
        {"name": None if agent is SOLE_AGENT else str(agent), "group": plan.group_of(agent).name}
        for agent in plan.blueprint.spaces
    ]
    about = {"config": plain, "overrides": job_overrides(), "stages": stacks_in_brief(config.stacks), "agents": agents}
    try:
        write_document(directory / MANIFEST, FORMAT, VERSION, about | {"versions": installed_versions()})
    except OSError as error:
        raise ConfigError(f"record is {directory}, which can't be written to ({error}). Choose another.") from None
    if not (directory / CONFIG).exists():  # trainers often keep their own config under this name
        with contextlib.suppress(yaml.YAMLError):  # no file can repeat a config that holds objects
            write_atomically(directory / CONFIG, as_yaml(written).encode())


def _kind_of(value: object) -> str:
    return f"<{type(value).__name__}>"


class Recorder:
    """Appends one env's episodes to a file that no other env writes to, and keeps a training env's pipeline saved.

    A step only notes them. A timer writes them out, so that they reach the disk even if the trainer never steps again.
    """

    def __init__(self, directory: Path, plan: Plan) -> None:
        self._directory, self._plan = directory, plan
        self._places = {agent: place for place, agent in enumerate(plan.blueprint.spaces)}
        self._start_anew()
        _everyone.add(self)

    def __reduce__(self) -> tuple[type, tuple[Path, Plan]]:
        return Recorder, (self._directory, self._plan)

    def _start_anew(self) -> None:
        self._waiting: list[Episode] = []
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()
        self._path: Path | None = None
        self._keys: list[str] = []

    def add(self, agent: Any, info: Mapping[Any, Any], earned: float, length: int, moment: int = 0) -> None:
        """One agent's episode, with its last `info`. Agents that end together share a `moment`, and so a score."""
        numbers = _NO_NUMBERS if NOT_METRICS.issuperset(info) else numbers_in(info)
        self._waiting.append((moment or time_ns(), self._places[agent], earned, length, numbers))
        if self._timer is None:
            self._start_timer()

    def add_batch(self, agent: Any, info: Mapping[Any, Any], ended: Ended, library: Library, moment: int = 0) -> None:
        """One agent's episodes that a vector env's step ended. `ended` has a row for each env."""
        rows, returns, lengths = ended if library.host else map(library.to_numpy, ended)
        moment, place, has_numbers = moment or time_ns(), self._places[agent], not NOT_METRICS.issuperset(info)
        if has_numbers and not library.host and rows.any():
            info = {key: library.to_numpy(one) for key, one in info.items() if getattr(one, "shape", ()) == rows.shape}
        for env in rows.nonzero()[0].tolist():
            numbers = numbers_in_batch(info, SOLE_AGENT, env) if has_numbers else _NO_NUMBERS
            self._waiting.append((moment, place, returns.item(env), lengths.item(env), numbers))
        if self._timer is None:
            self._start_timer()

    def _start_timer(self) -> None:
        self._timer = timer = threading.Timer(FLUSH_SECONDS, self.flush)
        timer.daemon = False  # so that a program which never closes its env waits for it
        timer.start()

    def flush(self) -> None:
        with self._lock:
            timer, self._timer = self._timer, None
            if timer:
                timer.cancel()
            if taken := self._waiting[:]:
                self._append(taken)
                del self._waiting[: len(taken)]
            if not self._plan.follows:
                file.save(self._plan, (), self._directory / PIPELINE)

    def _append(self, episodes: list[Episode]) -> None:
        keys = list(dict.fromkeys([*self._keys, *(key for episode in episodes for key in episode[4])]))
        # Forgotten until the write has succeeded, so that nothing is ever appended to half a line.
        path, self._path = self._path, None
        if path is None or keys != self._keys:  # a new column takes a new file
            role = EVALUATION if self._plan.follows else TRAINING
            path = self._directory / EPISODES / f"{role}-{uuid.uuid4().hex}.csv"
            csv.writer(header := io.StringIO(), lineterminator="\n").writerow(
                [*COLUMNS, *(INFO_PREFIX + key for key in keys)]
            )
            write_atomically(path, header.getvalue().encode())
        lines = [f"{moment // 1000},{agent},{earned},{length}" for moment, agent, earned, length, _ in episodes]
        for key in keys:
            lines = [f"{line},{episode[4].get(key, 'nan')}" for line, episode in zip(lines, episodes, strict=True)]
        with path.open("ab") as table:
            table.write("\n".join([*lines, ""]).encode())
        self._path, self._keys = path, keys


_everyone: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


def _after_fork() -> None:
    """What is waiting is the parent's to write, and its timer is gone."""
    for recorder in list(_everyone):
        recorder._start_anew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
