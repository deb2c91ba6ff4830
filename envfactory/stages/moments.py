"""Running means and variances that can be merged between workers, and the kernels that update them.

A *block* is one float64 vector: the count, then the means, then the population variances.

Each `Moments` keeps a ledger with one block for every *source* it has heard of: the moments of all the samples
which that source itself has seen. A source's count only grows, so of two blocks from one source the larger is the
later and includes the other. Merging ledgers therefore counts every sample once, whatever is repeated, lost or
reordered on the way.

Everything that touches the live blocks is a single kernel call, and so is safe while other threads step.
"""

import os
import threading
import uuid
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from envfactory.jit import kernel

LARGEST = 1e150  # beyond this a sum of squares may overflow, so such values are treated as infinite
_TOTAL, _OWN = 0, 1  # the rows of `live`: the block in use, and this source's own
_SETTINGS = 5
_LANES = 256  # narrow rows are worked on several at a time, so that loops are long enough to vectorise

Ledger = dict[bytes, np.ndarray]


class Moments:
    def __init__(self, width: int, prior_count: float) -> None:
        self.width = width
        self._prior = self._blank(prior_count)
        self.live = np.stack([self._prior, self._blank()])
        self._heard: Ledger = {}
        self._become_new_source()

    def _blank(self, count: float = 0) -> np.ndarray:
        return np.concatenate([[count], np.zeros(self.width), np.ones(self.width)])

    def _become_new_source(self) -> None:
        """A copy must not go on under its original's name: their blocks would no longer include one another."""
        if self.live[_OWN, 0]:
            self._heard = self._heard | {self._source: self.live[_OWN].copy()}
            self.live[_OWN] = self._blank()
        self._source: bytes = uuid.uuid4().bytes
        self._merging = threading.Lock()
        _everyone.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_merging"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, live=state["live"].copy(), _prior=state["_prior"].copy())
        self._become_new_source()

    @property
    def has_samples(self) -> bool:
        return bool(self._heard or self.live[_OWN, 0])

    def snapshot(self) -> tuple[np.ndarray, Ledger]:
        """The block in use, and the ledger that it was made from."""
        with self._merging:
            # Joining to bytes holds the GIL throughout, as `copy` does not.
            live = np.frombuffer(bytearray(self.live.data)).reshape(self.live.shape)
            return live[_TOTAL], self._heard | ({self._source: live[_OWN]} if live[_OWN, 0] else {})

    def own(self) -> Ledger:
        return {source: block for source, block in self.snapshot()[1].items() if source == self._source}

    def restore(self, total: np.ndarray, ledger: Ledger) -> None:
        """Start from what `snapshot` gave. Only for moments that have seen nothing."""
        self.live[_TOTAL], self._heard = total, dict(ledger)

    def merge(self, ledger: Mapping[bytes, np.ndarray]) -> None:
        with self._merging:
            heard = latest(self._heard, ledger)
            heard.pop(self._source, None)
            self._heard = heard
            blocks = [*heard.values(), own := self.live[_OWN]]
            # Names are random. Folding in order of content gives every worker and every rerun the same bits.
            blocks.sort(key=lambda block: block.tobytes())
            own_place = next(place for place, block in enumerate(blocks) if block is own)
            _rebuild(self.live, self._prior, np.stack(blocks), own_place)


def workspace(width: int, *settings: float) -> np.ndarray:
    """A kernel's settings, followed by room for its sums. It is one array, since each argument costs time."""
    work = np.zeros(_SETTINGS + 3 * max(width, _LANES) + 1 + 2 * width)
    work[: len(settings)] = settings
    return work


def latest(*ledgers: Mapping[bytes, np.ndarray]) -> Ledger:
    """The latest block of every source."""
    merged: Ledger = {}
    for ledger in ledgers:
        for source, block in ledger.items():
            if source not in merged or block[0] > merged[source][0]:
                merged[source] = block
    return merged


def split_block(block: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    mean, variance = block[1:].reshape(2, -1)
    return float(block[0]), mean, variance


_everyone: "weakref.WeakSet[Moments]" = weakref.WeakSet()


def _after_fork() -> None:
    for moments in list(_everyone):
        moments._become_new_source()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@kernel
def _combine(live: np.ndarray, row: int, other: np.ndarray) -> None:
    """Add the block `other` to that row of `live` (Chan, Golub and LeVeque's pairwise update)."""
    if other[0] == 0:
        return
    width = len(other) // 2
    count = live[row, 0] + other[0]
    old, new = live[row, 0] / count, other[0] / count
    mean, variance, other_mean, other_variance = live[row, 1:], live[row, 1 + width :], other[1:], other[1 + width :]
    for j in range(width):
        gap = other_mean[j] - mean[j]
        mean[j] += gap * new
        variance[j] = variance[j] * old + other_variance[j] * new + gap * gap * (old * new)
    live[row, 0] = count


@kernel
def _rebuild(live: np.ndarray, prior: np.ndarray, blocks: np.ndarray, own_place: int) -> None:
    for j in range(len(prior)):
        live[_TOTAL, j] = prior[j]
    for place in range(len(blocks)):
        _combine(live, _TOTAL, live[_OWN] if place == own_place else blocks[place])


@kernel
def _read(value: float, rounds: bool) -> float:
    return np.float64(np.float32(value)) if rounds else np.float64(value)


@kernel
def _all_finite(x: np.ndarray, rounds: bool) -> bool:
    finite = True
    for i in range(len(x)):
        finite &= abs(_read(x[i], rounds)) < LARGEST
    return finite


@kernel
def _span(count: int, width: int) -> int:
    """How many values, in whole rows, one pass of an inner loop takes."""
    return width * max(1, min(count // 16, _LANES // width)) if width else 1


@kernel
def _repeat(values: np.ndarray, width: int, span: int) -> None:
    for start in range(width, span, max(width, 1)):
        later = values[start:]
        for j in range(width):
            later[j] = values[j]


@kernel
def _learn(x: np.ndarray, rounds: bool, count: int, live: np.ndarray, scratch: np.ndarray) -> bool:
    """`x` is `count` rows, flat. Returns False, having learnt nothing, if a value is not finite.

    Sums are taken about the first row, which keeps them small in a single pass.
    """
    width = live.shape[1] // 2
    span = _span(count, width)
    first, sums, squares = scratch[:span], scratch[span : 2 * span], scratch[2 * span : 3 * span]
    block = scratch[3 * span : 3 * span + 1 + 2 * width]
    for j in range(span):
        sums[j] = squares[j] = 0.0
    for j in range(width):
        first[j] = _read(x[j], rounds)
    _repeat(first, width, span)
    for start in range(0, len(x), span):
        part = x[start : start + span]
        for j in range(len(part)):
            gap = _read(part[j], rounds) - first[j]
            sums[j] += gap
            squares[j] += gap * gap
    for start in range(width, span, width):
        later_sums, later_squares = sums[start:], squares[start:]
        for j in range(width):
            sums[j] += later_sums[j]
            squares[j] += later_squares[j]
    block[0] = count
    mean, variance = block[1:], block[1 + width :]
    for j in range(width):
        gap = sums[j] / count
        mean[j], variance[j] = first[j] + gap, abs(squares[j] / count - gap * gap)
    if not (_all_finite(block, False) or _all_finite(x, rounds)):  # the first is enough, and short
        return False
    _combine(live, _TOTAL, block)
    _combine(live, _OWN, block)
    return True


@kernel
def standardize(x: np.ndarray, live: np.ndarray, learn: bool, work: np.ndarray, out: np.ndarray) -> bool:
    """Fill `out`. Returns False, having learnt nothing, if a value is not finite."""
    center, scale, epsilon, clip, rounds = work[0], work[1], work[2], work[3], work[4] != 0
    scratch = work[_SETTINGS:]
    (count, width), source, target = x.shape, x.reshape(x.size), out.reshape(x.size)
    finite = _learn(source, rounds, count, live, scratch) if learn and len(source) else _all_finite(source, rounds)
    span = _span(count, width)
    shift, factor, mean, variance = scratch[:span], scratch[span:], live[_TOTAL, 1:], live[_TOTAL, 1 + width :]
    for j in range(width):
        deviation = np.sqrt(variance[j] + epsilon)
        shift[j] = mean[j] if center else 0.0
        factor[j] = 1.0 / deviation if (scale != 0) & (deviation > 0) else 1.0
    _repeat(shift, width, span)
    _repeat(factor, width, span)
    for start in range(0, len(source), span):
        part, into = source[start : start + span], target[start : start + span]
        for j in range(len(part)):
            y = (_read(part[j], rounds) - shift[j]) * factor[j]
            y = -clip if y < -clip else y
            into[j] = clip if y > clip else y
    return finite


@kernel
def scale_rewards(
    rewards: np.ndarray,
    index: np.ndarray,
    returns: np.ndarray,
    live: np.ndarray,
    learn: bool,
    work: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Fill `out`. Returns False, having changed nothing, if a reward is not finite."""
    gamma, epsilon, clip = work[0], work[1], work[2]
    if not _all_finite(rewards, False):
        return False
    for entry in range(len(index)):
        row = np.uint64(index[entry])
        out[entry] = returns[row] = gamma * returns[row] + rewards[entry]
    if learn and len(out):
        _learn(out, False, len(out), live, work[_SETTINGS:])
    deviation = np.sqrt(live[_TOTAL, 2] + epsilon)
    deviation = deviation if deviation > 0 else 1.0
    for entry in range(len(index)):
        y = rewards[entry] / deviation
        y = -clip if y < -clip else y
        out[entry] = clip if y > clip else y
    return True
