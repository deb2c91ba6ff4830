"""What one stage has learnt, kept so that it can be saved, followed, and merged between workers.

A *block* is a stage's statistics as one float64 vector: the count, then each of its arrays, flat.

A *ledger* has one block for every *source* that has been heard of: the statistics of all the samples which that
source itself has seen. A source's count only grows, so of two blocks from one source the larger is the later and
includes the other. Merging ledgers therefore counts every sample once, whatever is repeated, lost or reordered.
"""

import hashlib
import math
import os
import threading
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from envfactory.arrays import HOST, Arrays, Library, Tree, to_numpy
from envfactory.stages.base import BuiltIn
from envfactory.stages.normalize import REST
from envfactory.stages.rows import Rows

Ledger = dict[bytes, np.ndarray]

_SOURCE_BYTES = 16


class Lock(type(threading.RLock())):  # type: ignore[misc]
    """One that is free in a copy and after a fork."""

    def __init__(self) -> None:
        _locks.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lock, ()


class Statistics:
    """A step knows nothing of the ledger. It only adds each sample to `total`.

    This source's block is worked out when it is asked for, from how `total` has grown since `_start`. For a stage that
    can't `subtract`, the step also adds each sample to `added`. Both lie in the library that last stepped.
    """

    def __init__(self, stage: BuiltIn, lock: Lock) -> None:
        self._stage, self.lock = stage, lock
        self._subtracts = type(stage).subtract is not BuiltIn.subtract
        initial = {"count": np.array(0.0)} | stage.initial_statistics()
        self._shapes = {name: np.shape(array) for name, array in initial.items()}
        self.prior = self._block(initial)
        self._blank = self._block(initial | {"count": np.array(0.0)})
        self.total: Arrays = {}
        self.added: Arrays = {}
        self.restore(self.prior, {})
        _everyone.add(self)

    def __getstate__(self) -> dict[str, object]:
        with self.lock:
            return vars(self) | {"total": self._as_a_copy(), "added": None, "_library": None}

    def __setstate__(self, state: dict[str, Tree]) -> None:
        vars(self).update(state, total={}, added={})
        self.restore(*state["total"])
        _everyone.add(self)

    def _as_a_copy(self) -> tuple[np.ndarray, Ledger, frozenset[bytes]]:
        """A copy must not go on under its original's name: their blocks would no longer include one another."""
        return *self.snapshot(), frozenset(self.own())

    def _block(self, named: Mapping[str, Tree]) -> np.ndarray:
        if (shapes := {name: np.shape(named[name]) for name in self._shapes}) != self._shapes:
            raise ValueError(f"the statistics have the shapes {shapes}, where {self._shapes} are needed")
        return np.concatenate([np.ravel(named[name]) for name in self._shapes], dtype=np.float64)

    def _named(self, block: np.ndarray) -> dict[str, np.ndarray]:
        named, start = {}, 0
        for name, shape in self._shapes.items():
            named[name] = block[start : start + math.prod(shape)].reshape(shape).copy()
            start += math.prod(shape)
        return named

    def _sum(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        if not other[0]:
            return one
        return self._block(self._stage.merge(self._named(one), self._named(other)) | {"count": one[0] + other[0]})

    def _difference(self, whole: np.ndarray, part: np.ndarray) -> np.ndarray | None:
        if whole[0] <= part[0]:
            return self._blank
        rest = self._stage.subtract(self._named(whole), self._named(part))
        return None if rest is None else self._block(rest | {"count": whole[0] - part[0]})

    def arrays(self, block: np.ndarray, library: Library) -> Arrays:
        """As a step has them."""
        named = self._named(block)
        for name in () if library.has_float64 else list(named) if self._subtracts else ["count"]:
            named[name + REST] = named[name] - named[name].astype(np.float32)
        return {name: library.from_numpy(array) for name, array in named.items()}

    def block(self, arrays: Arrays) -> np.ndarray:
        """The inverse of `arrays`."""
        found = {name: to_numpy(array).astype(np.float64) for name, array in arrays.items()}
        return self._block({name: found[name] + found.get(name + REST, 0) for name in self._shapes})

    def nothing_added(self, library: Library) -> Arrays:
        return {} if self._subtracts else self.arrays(self._blank, library)

    def learnt(self, start: Arrays | None, total: Arrays, added: Arrays | None) -> np.ndarray:
        """The block of the samples that a step has taken in, given what it `added` or else its `start`."""
        block = np.array(self.block(added) if added else self._difference(self.block(total), self.block(start or {})))
        block[0] = block[0].round()
        return block

    def move_to(self, library: Library) -> None:
        if (self._library.xp, self._library.device) != (library.xp, library.device):
            added = self.added and self.arrays(self.block(self.added), library)
            self._hold(self.arrays(self.block(self.total), library), added, library)

    def _hold(self, total: Arrays, added: Arrays, library: Library) -> None:
        """States have these very dicts."""
        self._library = library
        for held, new in ((self.total, total), (self.added, dict(added))):
            held.clear()
            held.update(new)

    def _go_on_from(self, total: np.ndarray, own: np.ndarray) -> None:
        self._start, self._own = total, own
        self.is_fitted = bool(total[0])  # for a stage that no step adds to; asking reads no array
        self._hold(self.arrays(total, HOST), self.nothing_added(HOST), HOST)

    def _own_block(self) -> np.ndarray:
        since = self.learnt(self._named(self._start), self.total, self.added)
        return self._sum(self._own, since) if self._own[0] or not since[0] else since

    @property
    def has_samples(self) -> bool:
        with self.lock:
            return bool(self._heard or self._own[0] or to_numpy(self.total["count"]) > self._start[0] + 0.5)

    def snapshot(self) -> tuple[np.ndarray, Ledger]:
        """The block in use, and the ledger that it was made from."""
        with self.lock:
            own = self._own_block()
            return self.block(self.total), self._heard | ({self._source: own} if own[0] else {})

    def own(self) -> Ledger:
        """What this object has seen, also before it was copied."""
        names = {self._source, *self._earlier_names}
        return {source: block for source, block in self.snapshot()[1].items() if source in names}

    def shown(self) -> dict[str, Tree]:
        with self.lock:
            named = self._named(self.block(self.total))
        return {"count": float(named.pop("count"))} | self._stage.show_statistics(named)

    def read_shown(self, shown: Mapping[str, Tree]) -> np.ndarray:
        """The inverse of `shown`, as a block."""
        if shown.keys() != self._shapes.keys():
            raise ValueError(f"it has {', '.join(map(str, shown))}, where {', '.join(self._shapes)} are needed")
        arrays = self._stage.read_statistics({name: value for name, value in shown.items() if name != "count"})
        return self.read_named(arrays | {"count": np.reshape(shown["count"], ())})

    def read_named(self, named: Mapping[str, Tree]) -> np.ndarray:
        return self.checked(self._block(named))

    def checked(self, values: np.ndarray) -> np.ndarray:
        block = np.array(values, np.float64)
        if block.shape != self.prior.shape:
            raise ValueError(f"the statistics have the shape {block.shape}, where {self.prior.shape} is needed")
        if not (0 <= block[0] < np.inf and self._stage.are_possible(self._named(block))):
            raise ValueError("the statistics hold impossible numbers")
        return block

    def restore(self, total: np.ndarray, ledger: Ledger, own: frozenset[bytes] = frozenset()) -> None:
        """Forget everything, and go on from what `snapshot` gave."""
        with self.lock:
            self._go_on_from(total, self._blank)
            self._heard, self._earlier_names, self._source = dict(ledger), own, uuid.uuid4().bytes

    def set(self, total: np.ndarray) -> None:
        """The source is named after the numbers, so workers that were all given them count them once."""
        samples = self._difference(total, self.prior)
        samples = total if samples is None else samples
        source = hashlib.sha256(total.tobytes()).digest()[:_SOURCE_BYTES]
        self.restore(total, {source: samples} if samples[0] else {}, frozenset([source]))

    def merge(self, ledger: Ledger) -> None:
        with self.lock:
            own = self._own_block()
            self._heard = latest(self._heard, ledger)
            self._heard.pop(self._source, None)
            total = self.prior
            # Names are random. Folding in order of content gives every worker and every rerun the same bits.
            for block in sorted([*self._heard.values(), own], key=np.ndarray.tobytes):
                total = self._sum(total, block)
            self._go_on_from(total, own)

    def fit(self, values: Tree, state: Arrays, rows: Rows) -> None:
        """Take in samples that no step sees, as this source's own."""
        count = len(rows.agents)
        self._stage.usable(values, rows)  # it refuses the others
        new = self._stage.update(values, state, self._named(self._blank), rows)
        block = self._block(new | {"count": count})
        with self.lock:
            self._go_on_from(self._sum(self.block(self.total), block), self._sum(self._own_block(), block))

    def adopt(self, source: bytes, block: np.ndarray) -> None:
        """Take in samples that were learnt for this pipeline outside it, and so belong in its `own`."""
        with self.lock:
            self.merge({source: block})
            self._earlier_names |= {source}

    def pack(self, key: str, ledger: Ledger) -> dict[str, np.ndarray]:
        """A ledger as plain arrays, for files and for the wire."""
        return {
            f"{key}/sources": np.array([[*source] for source in ledger], np.uint8).reshape(-1, _SOURCE_BYTES),
            f"{key}/blocks": np.array([*ledger.values()], np.float64).reshape(-1, self.prior.size),
        }

    def unpack(self, key: str, arrays: Mapping[str, np.ndarray]) -> Ledger:
        """Raises `KeyError` or `ValueError` if the arrays are not what `pack` gave."""
        sources = np.asarray(arrays[f"{key}/sources"], np.uint8).reshape(-1, _SOURCE_BYTES)
        pairs = zip(sources, arrays[f"{key}/blocks"], strict=True)
        return {source.tobytes(): self.checked(block) for source, block in pairs}

    def as_arrays(self, key: str) -> dict[str, np.ndarray]:
        total, ledger = self.snapshot()
        return {f"{key}/total": total} | self.pack(key, ledger)

    def from_arrays(self, key: str, arrays: Mapping[str, np.ndarray]) -> tuple[np.ndarray, Ledger]:
        """The inverse of `as_arrays`, ready for `restore`."""
        return self.checked(arrays[f"{key}/total"]), self.unpack(key, arrays)


def latest(*ledgers: Ledger) -> Ledger:
    """The latest block of every source."""
    merged: Ledger = {}
    for ledger in ledgers:
        for source, block in ledger.items():
            if source not in merged or block[0] > merged[source][0]:
                merged[source] = block
    return merged


@contextmanager
def unchanged_on_error(everyone: Iterable[Statistics], lock: Lock) -> Iterator[None]:
    with lock:
        before = {
            one: (one._start, one._own, one.block(one.total), one.block(one.added or one.total)) for one in everyone
        }
        try:
            yield
        except BaseException:
            for one, (start, own, total, added) in before.items():
                one._go_on_from(start, own)
                one._hold(one.arrays(total, HOST), one.added and one.arrays(added, HOST), HOST)
            raise


_everyone: "weakref.WeakSet[Statistics]" = weakref.WeakSet()
_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


def _after_fork() -> None:
    for lock in list(_locks):
        lock._at_fork_reinit()
    for statistics in list(_everyone):
        if not statistics._library.host:  # a GPU can't be used from a forked process
            statistics._go_on_from(statistics._start, statistics._own)
        statistics.restore(*statistics._as_a_copy())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
