"""Writing a record: an env's config, its finished episodes and its pipeline. docs/formats.md describes it."""

import contextlib
import csv
import io
import json
import os
import sys
import threading
import uuid
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from envfactory.config.host import job_overrides
from envfactory.config.settings import Config, Settings
from envfactory.config.yaml_file import as_yaml
from envfactory.envs.records.attempts import EPISODES, TRAINING, Presence, watch
from envfactory.envs.records.log import Episode, Log
from envfactory.envs.records.metrics import LENGTH, RETURN
from envfactory.envs.records.pool import PIPELINE, Pool
from envfactory.envs.seeds import derived_seed
from envfactory.errors import ConfigError
from envfactory.files import read_document, write_atomically, write_document
from envfactory.pipeline.plan import SOLE_AGENT, Plan
from envfactory.stages.params import parameters
from envfactory.stages.spec import STACKS
from envfactory.stages.stack import read_stacks, stacks_as_mapping, stacks_in_brief
from envfactory.versions import installed_versions

FORMAT, VERSION = "envfactory.record", 2
MANIFEST, CONFIG = "record.json", "config.yaml"
EVALUATION = "evaluation"
ONLY_FOR_RUNS = "steps", "learner", "evaluation"
COLUMNS, INFO_PREFIX = ("time", "agent", RETURN, LENGTH), "info."
FLUSH_SECONDS = 2.0
_LATER_KEYS = {"metrics": {}, **{key: parameters(Settings)[key].default for key in ("agent_layout", "device")}}


def start_record(directory: Path, config: Config, plan: Plan, by_run: bool = False) -> None:
    """Begin a record, or check that the one in the directory can be continued."""
    written = config.replace(record=False).as_mapping()  # so that repeating the config adds nothing to this record
    written = {key: value for key, value in written.items() if by_run or key not in ONLY_FOR_RUNS}
    plain = _plain(written)
    has_pipeline = (directory / PIPELINE).exists()  # before the manifest, which another env would write first
    if (directory / MANIFEST).exists():
        earlier = read_manifest(directory).get("config", {})
        if not plan.follows:
            _refuse_another_task(directory, as_of_today(earlier), as_of_today(plain))
        return
    if has_pipeline:
        raise ConfigError(f"record is {directory}, whose {PIPELINE} would be overwritten. Choose another directory.")
    about: dict[str, Any] = {"config": plain, "overrides": job_overrides(), "stages": stacks_in_brief(config.stacks)}
    about |= {"agents": agents_of(plan), "versions": installed_versions()}
    try:
        write_document(directory / MANIFEST, FORMAT, VERSION, about)
    except OSError as error:
        raise ConfigError(f"record is {directory}, which can't be written to ({error}). Choose another.") from None
    if not (directory / CONFIG).exists():  # trainers often keep their own config under this name
        with contextlib.suppress(yaml.YAMLError):  # no file can repeat a config that holds objects
            write_atomically(directory / CONFIG, as_yaml(written).encode())


def read_manifest(directory: Path) -> dict[str, Any]:
    return read_document(directory / MANIFEST, FORMAT, VERSION)


def agents_of(plan: Plan) -> list[dict[str, str | None]]:
    return [
        {"name": None if agent is SOLE_AGENT else str(agent), "group": plan.group_of(agent).name}
        for agent in plan.blueprint.spaces
    ]


def column_name(key: str) -> str:
    """Of one of a logged episode's numbers."""
    return key[1:] if key.startswith("_") else INFO_PREFIX + key


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config that was given in Python may hold objects, and JSON has no infinity."""
    return json.loads(json.dumps(config, default=_plain_value, skipkeys=True), parse_constant=str)


def _plain_value(value: Any) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else f"<{type(value).__name__}>"


def as_of_today(config: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config, with the defaults of the keys and the stages' parameters that have come since."""
    config = {**config, **{key: value for key, value in _LATER_KEYS.items() if key not in config}}
    try:
        return {**config, **_plain(stacks_as_mapping(read_stacks(config, import_targets=False)))}
    except ConfigError:  # it held an object
        return dict(config)


def _refuse_another_task(directory: Path, earlier: dict[str, Any], config: dict[str, Any]) -> None:
    for key in ("env", "env_kwargs", "reset_options", "per_env", "metrics", *STACKS):
        there, here = earlier.get(key), config[key]
        if not _alike(there, here) or (key in STACKS and list(there or ()) != list(here)):
            raise ConfigError(
                f"record is {directory}, which holds the episodes of a config with other {key}: "
                f"{there} there, and {here} here. Choose another directory."
            )


def _alike(there: Any, here: Any) -> bool:
    if isinstance(there, dict) and isinstance(here, dict):
        return all(_alike(there.get(key), here.get(key)) for key in {*there, *here} - {"render_mode"})
    if isinstance(there, list) and isinstance(here, list):
        return len(there) == len(here) and all(map(_alike, there, here))
    return there == here or str(there).startswith(("<ndarray>", "<float", "<int", "<bool"))  # as 0.1.0 wrote NumPy's


class Recorder(Log):
    """Appends one env's episodes to a file that no other env writes to, and keeps a training env's pipeline saved.

    A step only notes them. A timer writes them out, so that they reach the disk even if the trainer never steps again.
    """

    def __init__(self, directory: Path, plan: Plan) -> None:
        self._directory, self._plan = directory, plan
        self._pool = None if plan.follows else Pool(directory, plan)
        self._goes_on = False
        super().__init__(plan)
        _everyone.add(self)

    def __reduce__(self) -> tuple[type, tuple[Path, Plan], dict[str, bool]]:
        return Recorder, (self._directory, self._plan), {"_goes_on": self._goes_on}

    def _start_anew(self) -> None:
        super()._start_anew()
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()
        self._path: Path | None = None
        self._keys: list[str] = []
        self._presence: Presence | None = None

    def go_on(self, restored: bool) -> None:
        """Take up where the record's earlier attempts stopped. A run doesn't, since its learner starts anew."""
        if self._pool:
            self._pool.go_on(restored)
            self._goes_on = True
        watch(self._directory)

    def begin(self) -> Presence:
        """The env is in use. One that is made only for its spaces never is."""
        if self._presence is None:
            watch(self._directory)
            self._presence = Presence(self._directory)
        return self._presence

    def reset(self, envs: np.ndarray | None = None) -> None:
        super().reset(envs)
        self.begin()

    def unplayed(self, seeds: list[int]) -> list[int]:
        """In place of the config's seeds, from which an earlier attempt has started already."""
        if not (self._goes_on and (earlier := self.begin().earlier_episodes)):
            return seeds
        return [derived_seed(seed, f"after {earlier} episodes") or 0 for seed in seeds]

    def close(self) -> None:
        try:
            self.flush()
        finally:
            presence, self._presence = self._presence, None
            if presence:
                presence.end(sys.exception())  # also that of a `finally` or a `with` that is closing the env

    def _added(self) -> None:
        if self._timer is None:
            self.begin()  # a copy goes on without a reset
            self._timer = timer = threading.Timer(FLUSH_SECONDS, self.flush)
            timer.daemon = False  # so that a program which never closes its env waits for it
            timer.start()

    def flush(self) -> None:
        with self._lock:
            timer, self._timer = self._timer, None
            if timer:
                timer.cancel()
            if taken := self.episodes[:]:
                self._append(taken)
            if self._pool:
                self._pool.save()

    def _append(self, episodes: list[Episode]) -> None:
        """Those that reach the disk wait no longer, even if the write then fails."""
        keys = list(dict.fromkeys([*self._keys, *(key for episode in episodes for key in episode[4])]))
        # Forgotten until the write has succeeded, so that nothing is ever appended to half a line.
        path, self._path = self._path, None
        if path is None or keys != self._keys:  # a new column takes a new file
            role = EVALUATION if self._plan.follows else TRAINING
            path = self._directory / EPISODES / f"{role}-{uuid.uuid4().hex}.csv"
            csv.writer(header := io.StringIO(), lineterminator="\n").writerow([*COLUMNS, *map(column_name, keys)])
            write_atomically(path, header.getvalue().encode())
        lines = [f"{moment // 1000},{agent},{earned},{length}" for moment, agent, earned, length, _, _ in episodes]
        for key in keys:
            lines = [f"{line},{episode[4].get(key, 'nan')}" for line, episode in zip(lines, episodes, strict=True)]
        text, size = "\n".join([*lines, ""]).encode(), path.stat().st_size
        try:
            with path.open("ab") as table:
                table.write(text)
        finally:
            del self.episodes[: text.count(b"\n", 0, path.stat().st_size - size)]
        self._path, self._keys = path, keys


_everyone: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


def _after_fork() -> None:
    """What is waiting is the parent's to write, and its timer is gone."""
    for recorder in list(_everyone):
        recorder._start_anew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
