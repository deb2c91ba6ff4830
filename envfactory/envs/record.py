"""Writing a record: an env's config, its finished episodes and its pipeline. docs/formats.md describes it."""

import contextlib
import csv
import io
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from envfactory.config.yaml_file import as_yaml
from envfactory.envs.metrics import LENGTH, RETURN
from envfactory.errors import ConfigError
from envfactory.files import read_document, write_atomically, write_document
from envfactory.stages.spec import STACKS

FORMAT, VERSION = "envfactory.record", 1
MANIFEST, EPISODES, CONFIG, PIPELINE = "record.json", "episodes", "config.yaml", "pipeline.safetensors"
TRAINING, EVALUATION = "training", "evaluation"
COLUMNS, INFO_PREFIX = ("time", "agent", RETURN, LENGTH), "info."
FLUSH_SECONDS, SAVE_SECONDS = 1.0, 5.0

Episode = tuple[int, float, int, Mapping[str, float]]  # the agent's place, its return, its length, its last numbers


def start_record(directory: Path, about: Mapping[str, Any]) -> None:
    """Begin a record, or check that the one in the directory can be continued."""
    # A config that was given in Python may hold objects, and JSON has no infinity.
    config = json.loads(json.dumps(about["config"], default=_kind_of, skipkeys=True), parse_constant=str)
    has_pipeline = (directory / PIPELINE).exists()  # before the manifest, which another env would write first
    if (directory / MANIFEST).exists():
        earlier = read_document(directory / MANIFEST, FORMAT, VERSION).get("config", {})
        if changed := [key for key in ("env", *STACKS) if repr(earlier.get(key)) != repr(config[key])]:
            raise ConfigError(
                f"record is {directory}, which holds the episodes of a config with other {changed[0]}: "
                f"{earlier.get(changed[0])} there, and {config[changed[0]]} here. Choose another directory."
            )
        return
    if has_pipeline:
        raise ConfigError(f"record is {directory}, whose {PIPELINE} would be overwritten. Choose another directory.")
    write_document(directory / MANIFEST, FORMAT, VERSION, {**about, "config": config})
    if not (directory / CONFIG).exists():  # trainers often keep their own config under this name
        with contextlib.suppress(yaml.YAMLError):  # no file can repeat a config that holds objects
            write_atomically(directory / CONFIG, as_yaml(about["config"]).encode())


def _kind_of(value: object) -> str:
    return f"<{type(value).__name__}>"


class EpisodeWriter:
    """Appends one env's episodes to a file that no other env writes to.

    `add` only notes them. A timer writes them out, so that they reach the disk even if the trainer never steps again.
    """

    def __init__(self, directory: Path, role: str, save_pipeline: Callable[[Path], None] | None = None) -> None:
        self._directory, self._role, self._save_pipeline = directory, role, save_pipeline
        self._waiting: list[tuple[int, Iterable[Episode]]] = []
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self._process, self._next_save = os.getpid(), 0.0
        self._path: Path | None = None
        self._keys: list[str] = []

    def add(self, episodes: Iterable[Episode]) -> None:
        """Those that ended in one step."""
        self._waiting.append((time.time_ns(), episodes))
        if self._timer is None:
            self._timer = threading.Timer(FLUSH_SECONDS, self._flush)
            self._timer.start()
            if time.monotonic() >= self._next_save:
                self._save()  # not by the timer, which might find the statistics half updated

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked child has a copy of what its parent will write
            return
        if timer := self._timer:
            timer.cancel()
        self._flush()
        self._save()

    def _save(self) -> None:
        if self._save_pipeline:
            self._save_pipeline(self._directory / PIPELINE)
        self._next_save = time.monotonic() + SAVE_SECONDS

    def _flush(self) -> None:
        with self._lock:
            self._timer = None
            if taken := self._waiting[:]:
                self._append([(moment // 1000, episode) for moment, episodes in taken for episode in episodes])
                del self._waiting[: len(taken)]

    def _append(self, rows: list[tuple[int, Episode]]) -> None:
        keys = list(dict.fromkeys([*self._keys, *(key for _, episode in rows for key in episode[3])]))
        # Forgotten until the write has succeeded, so that nothing is ever appended to half a line.
        path, self._path = self._path, None
        if path is None or keys != self._keys:  # a new column takes a new file
            path = self._directory / EPISODES / f"{self._role}-{uuid.uuid4().hex}.csv"
            csv.writer(header := io.StringIO(), lineterminator="\n").writerow(
                [*COLUMNS, *(INFO_PREFIX + key for key in keys)]
            )
            write_atomically(path, header.getvalue().encode())
        lines = [f"{moment},{agent},{earned},{length}" for moment, (agent, earned, length, _) in rows]
        for key in keys:
            lines = [f"{line},{episode[3].get(key, 'nan')}" for line, (_, episode) in zip(lines, rows, strict=True)]
        with path.open("ab") as file:
            file.write("\n".join([*lines, ""]).encode())
        self._path, self._keys = path, keys
