"""Ends a worker when its parent ends, however that happens and whatever the worker is doing."""

import contextlib
import os
import signal
import sys
import threading
import weakref
from multiprocessing.connection import Connection
from typing import Any

# A forked process that kept a copy of one of these would keep its worker alive.
_parents_ends: "weakref.WeakSet[Any]" = weakref.WeakSet()


def keep_from_children(*ends: Any) -> None:
    _parents_ends.update(ends)


def _close_parents_ends() -> None:
    for end in list(_parents_ends):
        end.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_parents_ends)


def end_with(lifeline: Connection) -> None:
    """`lifeline` reads from a pipe that only the parent holds, and never writes to."""
    if sys.platform == "linux":
        import fcntl

        # The kernel kills us when the pipe closes, even if a simulator is stuck in C and holds the interpreter's lock.
        # PR_SET_PDEATHSIG would also do so when only the thread that started us ends.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=_watch, args=(lifeline,), daemon=True).start()


def _watch(lifeline: Connection) -> None:
    with contextlib.suppress(OSError):
        lifeline.poll(None)
    os._exit(1)
