"""The numbers behind `env_index_kwarg`, which no two open envs of a process share."""

import gc
import threading
import weakref

_leases: "weakref.WeakSet[Lease]" = weakref.WeakSet()
_choosing = threading.Lock()


class Lease:
    """Holds these numbers until it is released, or collected with the env that it belongs to."""

    def __init__(self, numbers: range) -> None:
        self.numbers = numbers
        _leases.add(self)

    def release(self) -> None:
        _leases.discard(self)


def lease_free(count: int, start: int = 0) -> Lease:
    """The lowest `count` numbers in a row, from `start` on, that nobody holds."""
    if _leases:
        gc.collect()  # or an env that was dropped unclosed would hold its numbers for a time that varies
    with _choosing:
        for held in sorted((lease.numbers for lease in _leases), key=lambda numbers: numbers.start):
            if held.start < start + count:
                start = max(start, held.stop)
        return Lease(range(start, start + count))
