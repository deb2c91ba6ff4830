"""The numbers behind `env_index_kwarg`, which no two open envs on the machine share.

Each range in use is a locked file, so the system frees the numbers of a process however it ends.
"""

import contextlib
import gc
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock


class Lease:
    """Holds these numbers until it is released, or collected with the env that it belongs to.

    Several leases of one process may hold the same range.
    """

    def __init__(self, numbers: range) -> None:
        self.numbers = numbers
        lock = _lock(_folder() / f"{numbers.start}-{numbers.stop}.lock", reentrant=True)
        lock.acquire()
        self._unlock: weakref.finalize | None = weakref.finalize(self, _unlock, lock, os.getpid())

    def release(self) -> None:
        if self._unlock:
            self._unlock()

    def __getstate__(self) -> dict[str, object]:
        return {"numbers": self.numbers, "_unlock": None}


def lease_free(count: int, start: int = 0) -> Lease:
    """The lowest `count` numbers in a row, from `start` on, that nobody holds."""
    folder = _folder()
    with _lock(folder / "choosing.lock"):
        if any(_held(folder)):
            gc.collect()  # or an env that was dropped unclosed would hold its numbers for a time that varies
        for first, stop in sorted(_held(folder)):
            if first < start + count:
                start = max(start, stop)
        return Lease(range(start, start + count))


def _held(folder: Path) -> Iterator[tuple[int, ...]]:
    for path in list(folder.glob("*-*.lock")):
        try:
            _lock(path).acquire(blocking=False).lock.release()
        except TimeoutError:
            yield tuple(map(int, path.stem.split("-")))
        else:
            path.unlink(missing_ok=True)


def _lock(path: Path, reentrant: bool = False) -> "BaseFileLock":
    from filelock import FileLock  # slow to import, and few configs need it

    return FileLock(path, mode=0o666, thread_local=False, is_singleton=reentrant)


def _unlock(lock: "BaseFileLock", owner: int) -> None:
    if os.getpid() == owner:  # not in a forked copy
        lock.release()


def _folder() -> Path:
    folder = Path(tempfile.gettempdir(), "envfactory-numbers")
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o777)  # ports are shared between users too
    return folder
