"""How the latest attempt at a recorded job is going, or how it ended. docs/formats.md describes the files.

Whatever works on a record holds a locked marker in it, and takes that away when it ends. The system frees the lock of
a process that is killed, so a marker that nobody holds shows a kill. An attempt lasts while any marker is held.
"""

import gc
import multiprocessing
import os
import sys
import uuid
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from envfactory.config.hydra_job import when_job_ends
from envfactory.files import read_document, write_document

FORMAT, VERSION = "envfactory.attempt", 1
ATTEMPT, MARKERS, EPISODES, TRAINING = "attempt.json", ".running", "episodes", "training"
_MARKER = ".marker"

_held: dict[Path, BaseFileLock] = {}  # a forked process keeps these, since dropping one could unlock its parent's
_watched: dict[Path, "_Watch"] = {}  # the latest is last


def exclusive(directory: Path) -> BaseFileLock:
    """For whatever reads a file of the record and then replaces it."""
    return FileLock(directory / MARKERS / "lock")


def is_locked(path: Path) -> bool:
    try:
        with FileLock(path).acquire(blocking=False):
            return False
    except Timeout:
        return True


def read_attempt(directory: Path) -> dict[str, Any]:
    """Empty if no env has been reset, or if version 0.1.0 wrote the record."""
    return read_document(directory / ATTEMPT, FORMAT, VERSION) if (directory / ATTEMPT).exists() else {}


def note(directory: Path, **facts: object) -> None:
    write_document(directory / ATTEMPT, FORMAT, VERSION, read_attempt(directory) | facts)


def markers_held(directory: Path) -> list[bool]:
    """For each marker, whether its process is alive."""
    if not _markers(directory):
        return []
    with exclusive(directory):
        return [held for marker in _markers(directory) if (held := is_locked(_lock_of(marker))) or marker.exists()]


def _markers(directory: Path) -> set[Path]:
    return set((directory / MARKERS).glob(f"*{_MARKER}"))


def _lock_of(marker: Path) -> Path:
    return marker.with_suffix(".lock")


def _remove(marker: Path) -> None:
    marker.unlink(missing_ok=True)
    if lock := _held.pop(marker, None):
        lock.release()
    _lock_of(marker).unlink(missing_ok=True)


def _training_files(directory: Path) -> set[Path]:
    return set((directory / EPISODES).glob(f"{TRAINING}-*.csv"))


def _note_failure(directory: Path, error: BaseException | None) -> None:
    is_harmless = isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
    if error is not None and not is_harmless:
        note(directory, error=f"{type(error).__name__}: {error}".removesuffix(": "))


class Presence:
    """A marker, held until `end` or until this object is collected. The first one begins a new attempt."""

    def __init__(self, directory: Path) -> None:
        parent = multiprocessing.parent_process()
        name = f"{os.getpid()}-{parent.pid if parent else 0}-{uuid.uuid4().hex}{_MARKER}"
        self._directory, self._marker = directory, directory / MARKERS / name
        with exclusive(directory):
            if not any(is_locked(_lock_of(marker)) for marker in _markers(directory)):
                earlier = sum(path.read_bytes().count(b"\n") - 1 for path in _training_files(directory))
                write_document(directory / ATTEMPT, FORMAT, VERSION, {"earlier_episodes": earlier})
                for marker in _markers(directory):
                    _remove(marker)
            _held[self._marker] = lock = FileLock(_lock_of(self._marker), thread_local=False)
            lock.acquire()
            self._marker.touch()
            self.earlier_episodes: int = read_attempt(directory).get("earlier_episodes", 0)
        self._leave = Finalize(self, _leave, [self._marker])

    def end(self, error: BaseException | None) -> None:
        _note_failure(self._directory, error)
        self._leave()


def _leave(marker: Path) -> None:
    """A worker also closes its env when the trainer is killed. Those of joblib can't tell, and have no sentinel."""
    parent = multiprocessing.parent_process()
    if parent is None or parent.sentinel is None or parent.is_alive():
        _remove(marker)


class _Watch:
    """Notes how the Hydra job ends, or else the process. That also speaks for the envs of its worker processes."""

    def __init__(self, directory: Path) -> None:
        self._directory, self.process = directory, os.getpid()
        self._earlier = _markers(directory) | _training_files(directory)
        # Unlike `atexit`, this also runs in a child process, and before the workers are terminated.
        self._at_exit = Finalize(None, self._exit, exitpriority=0)
        self._hydra_job = Presence(directory) if when_job_ends(self._job_ends) else None

    def _open_markers(self) -> list[Path]:
        return [one for one in _markers(self._directory) - self._earlier if str(self.process) in one.name.split("-")]

    def _job_ends(self, error: BaseException | None) -> None:
        self._at_exit.cancel()
        del _watched[self._directory]
        _note_failure(self._directory, error)
        for marker in self._open_markers():
            _remove(marker)

    def _exit(self) -> None:
        at_prompt = hasattr(sys, "ps1")  # where an error ends nothing
        if error := sys.exception() or (None if at_prompt else getattr(sys, "last_value", None)):
            gc.collect()  # a program may have run several jobs, and dropped the envs of those that are over
        elif self._hydra_job and len(self._open_markers()) > 1:
            error = SystemExit("the job exited with an env open, before its function returned")
        was_latest = self in [*_watched.values()][-1:] and _training_files(self._directory) - self._earlier
        if was_latest or self._open_markers():
            _note_failure(self._directory, error)
        for marker in self._open_markers():
            _leave(marker)


def watch(directory: Path) -> None:
    """Have the record say how this job ends."""
    known = _watched.pop(directory, None)
    _watched[directory] = known if known and known.process == os.getpid() else _Watch(directory)
