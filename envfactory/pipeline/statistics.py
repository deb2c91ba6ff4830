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
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from envfactory.arrays import Library, NamedArrays, Tree
from envfactory.stages.base import BuiltIn
from envfactory.stages.rows import Rows

Ledger = dict[bytes, np.ndarray]

_TOTAL, _OWN = 0, 1
_SOURCE_BYTES = 16


def updated(stage: BuiltIn, values: Tree, state: NamedArrays, statistics: NamedArrays, rows: Rows) -> NamedArrays:
    """The stage's `update`, with the count kept for it."""
    new = stage.update(values, state, statistics, rows)
    if "count" not in new:
        new["count"] = statistics["count"] + rows.xp.sum(rows.library.cast(rows.present, "float64"))
    return new


@dataclass
class _DeviceCopy:
    library: Library
    total: NamedArrays
    added: NamedArrays | None  # the samples since the copy was made, unless `subtract` can tell


class Statistics:
    """`blocks` holds the block in use, then this source's own. Hold `lock` to touch it."""

    def __init__(self, stage: BuiltIn) -> None:
        self._stage = stage
        initial = {"count": np.array(0.0)} | stage.initial_statistics()
        self._shapes = {name: np.shape(array) for name, array in initial.items()}
        self._prior = self._block(initial)
        self._blank = self._block(initial | {"count": np.array(0.0)})
        self.blocks = np.stack([self._prior, self._blank])
        self.on_device: _DeviceCopy | None = None  # while it exists, it is ahead of `blocks`
        self._heard: Ledger = {}
        self._earlier_names: frozenset[bytes] = frozenset()
        self._become_new_source()

    def __getstate__(self) -> dict[str, object]:
        with self.lock:
            self.leave_device()
            return vars(self) | {"blocks": self.blocks.copy(), "lock": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.blocks = self.blocks.copy()  # it may have come in read-only memory
        self._become_new_source()

    def _become_new_source(self) -> None:
        """A copy must not go on under its original's name: their blocks would no longer include one another."""
        if self.blocks[_OWN, 0]:
            self._heard = self._heard | {self._source: self.blocks[_OWN].copy()}
            self._earlier_names |= {self._source}
            self.blocks[_OWN] = self._blank
        self._source: bytes = uuid.uuid4().bytes
        self.lock = threading.Lock()
        _everyone.add(self)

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

    def current(self, library: Library) -> NamedArrays:
        """The statistics in use, as arrays of a live library."""
        with self.lock:
            if not library.host:
                return self._copy_on(library).total
            self.leave_device()
            return self._named(self.blocks[_TOTAL])

    def learn(self, values: Tree, state: NamedArrays, rows: Rows) -> None:
        with self.lock:
            if not rows.library.host:
                copy = self._copy_on(rows.library)
                copy.total = updated(self._stage, values, state, copy.total, rows)
                copy.added = copy.added and updated(self._stage, values, state, copy.added, rows)
            elif rows.present.any():
                self.leave_device()
                both = [updated(self._stage, values, state, self._named(block), rows) for block in self.blocks]
                self.blocks[:] = [self._block(named) for named in both]

    def _copy_on(self, library: Library) -> _DeviceCopy:
        held = self.on_device
        if held is None or (held.library.xp, held.library.device) != (library.xp, library.device):
            self.leave_device()
            total, blank = (
                {name: library.from_numpy(array) for name, array in self._named(block).items()}
                for block in (self.blocks[_TOTAL], self._blank)
            )
            subtracts = type(self._stage).subtract is not BuiltIn.subtract
            held = self.on_device = _DeviceCopy(library, total, None if subtracts else blank)
        return held

    def leave_device(self) -> None:
        """Bring `blocks` up to date. Steps on a GPU never do, since they would have to wait for it."""
        if (held := self.on_device) is None:
            return

        def fetch(named: NamedArrays) -> np.ndarray:
            return self._block({name: held.library.to_numpy(array) for name, array in named.items()})

        total = fetch(held.total)
        added = fetch(held.added) if held.added else self._difference(total, self.blocks[_TOTAL])
        self.blocks[:] = total, self._sum(self.blocks[_OWN], self._blank if added is None else added)
        self.on_device = None

    @property
    def has_samples(self) -> bool:
        return bool(self.snapshot()[1])

    def snapshot(self) -> tuple[np.ndarray, Ledger]:
        """The block in use, and the ledger that it was made from."""
        with self.lock:
            self.leave_device()
            total, own = self.blocks.copy()
            return total, self._heard | ({self._source: own} if own[0] else {})

    def own(self) -> Ledger:
        """What this object has seen, also before it was copied."""
        names = {self._source, *self._earlier_names}
        return {source: block for source, block in self.snapshot()[1].items() if source in names}

    def shown(self) -> dict[str, Tree]:
        named = self.current(Library())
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
        if block.shape != self._prior.shape:
            raise ValueError(f"the statistics have the shape {block.shape}, where {self._prior.shape} is needed")
        if not (0 <= block[0] < np.inf and self._stage.are_possible(self._named(block))):
            raise ValueError("the statistics hold impossible numbers")
        return block

    def restore(self, total: np.ndarray, ledger: Ledger, own: frozenset[bytes] = frozenset()) -> None:
        """Forget everything, and go on from what `snapshot` gave."""
        with self.lock:
            self.blocks[:] = total, self._blank
            self._heard, self._earlier_names, self.on_device = dict(ledger), own, None
            self._source = uuid.uuid4().bytes

    def set(self, total: np.ndarray) -> None:
        """The source is named after the numbers, so workers that were all given them count them once."""
        samples = self._difference(total, self._prior)
        samples = total if samples is None else samples
        source = hashlib.sha256(total.tobytes()).digest()[:_SOURCE_BYTES]
        self.restore(total, {source: samples} if samples[0] else {}, frozenset([source]))

    def merge(self, ledger: Ledger) -> None:
        with self.lock:
            self.leave_device()
            self._heard = latest(self._heard, ledger)
            self._heard.pop(self._source, None)
            total = self._prior
            # Names are random. Folding in order of content gives every worker and every rerun the same bits.
            for block in sorted([*self._heard.values(), self.blocks[_OWN]], key=np.ndarray.tobytes):
                total = self._sum(total, block)
            self.blocks[_TOTAL] = total

    def pack(self, key: str, ledger: Ledger) -> dict[str, np.ndarray]:
        """A ledger as plain arrays, for files and for the wire."""
        return {
            f"{key}/sources": np.array([[*source] for source in ledger], np.uint8).reshape(-1, _SOURCE_BYTES),
            f"{key}/blocks": np.array([*ledger.values()], np.float64).reshape(-1, self._prior.size),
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


_everyone: "weakref.WeakSet[Statistics]" = weakref.WeakSet()


def _after_fork() -> None:
    for statistics in list(_everyone):
        statistics.on_device = None  # a GPU can't be used from a forked process
        statistics._become_new_source()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
