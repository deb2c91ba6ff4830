"""How many workers there are, and how they share the cores."""

import contextlib
import os
from collections.abc import Iterator

from envfactory import limits
from envfactory.config.settings import Config


def usable_cores() -> int:
    """What CPU affinity and a container's quota leave of the machine."""
    import joblib  # slow to import, and needed only here

    return joblib.cpu_count()


def wait_for_whoever_wakes_us() -> None:
    """Linux would let a worker take the main thread's core at once, before that has woken the other workers."""
    with contextlib.suppress(AttributeError, OSError):  # elsewhere, or in a sandbox
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def waiting_on_own_core(worker: int, workers: int) -> Iterator[None]:
    """With a worker for each core, Linux often wakes two on the same one. Once awake, they may run anywhere."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    own = {sorted(allowed)[worker]} if len(allowed) == workers > 1 else set()
    with contextlib.suppress(OSError):
        if own:
            os.sched_setaffinity(0, own)
    yield
    if own and os.sched_getaffinity(0) == own:  # unless someone has moved us since
        os.sched_setaffinity(0, allowed)


def process_count(config: Config) -> int:
    count = config.num_envs or 1
    if config.workers == "auto":
        return min(count, usable_cores(), limits.ASYNC_WORKERS)
    return min(count, config.workers or count)


def crowding(config: Config) -> str | None:
    """The reason for the warning `too_many_workers`, if there is one."""
    if config.backend != "async" or "too_many_workers" in config.silence:
        return None
    processes = process_count(config)
    if processes <= 2 or processes <= 2 * (cores := usable_cores()):
        return None
    return (
        f"backend=async starts {processes} processes on {cores} usable core{'s' * (cores > 1)}, "
        "and they lose time in taking turns. One process for each core gives the same results."
    )
