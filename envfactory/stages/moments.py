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
_TOTAL, _OWN = 0, 1

Ledger = dict[bytes, np.ndarray]


class Moments:
    def __init__(self, width: int, prior_count: float) -> None:
        self.width = width
        self._prior = self._blank(prior_count)
        self._live = np.stack([self._prior, self._blank()])
        self._heard: Ledger = {}
        self._become_new_source()

    def _blank(self, count: float = 0) -> np.ndarray:
        return np.concatenate([[count], np.zeros(self.width), np.ones(self.width)])

    def _become_new_source(self) -> None:
        """A copy must not go on under its original's name: their blocks would no longer include one another."""
        if self._live[_OWN, 0]:
            self._heard = self._heard | {self._source: self._live[_OWN].copy()}
            self._live[_OWN] = self._blank()
        self._source: bytes = uuid.uuid4().bytes
        self._merging = threading.Lock()
        _everyone.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_merging"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _live=state["_live"].copy(), _prior=state["_prior"].copy())
        self._become_new_source()

    @property
    def has_samples(self) -> bool:
        return bool(self._heard or self._live[_OWN, 0])

    def snapshot(self) -> tuple[np.ndarray, Ledger]:
        """The block in use, and the ledger that it was made from."""
        with self._merging:
            # Joining to bytes holds the GIL throughout, as `copy` does not.
            live = np.frombuffer(bytearray(self._live.data)).reshape(self._live.shape)
            return live[_TOTAL], self._heard | ({self._source: live[_OWN]} if live[_OWN, 0] else {})

    def own(self) -> Ledger:
        return {source: block for source, block in self.snapshot()[1].items() if source == self._source}

    def restore(self, total: np.ndarray, ledger: Ledger) -> None:
        """Start from what `snapshot` gave. Only for moments that have seen nothing."""
        self._live[_TOTAL], self._heard = total, dict(ledger)

    def merge(self, ledger: Mapping[bytes, np.ndarray]) -> None:
        with self._merging:
            heard = latest(self._heard, ledger)
            heard.pop(self._source, None)
            if not heard:
                return
            self._heard = heard
            blocks = [*heard.values(), own := self._live[_OWN]]
            # Names are random. Folding in order of content gives every worker and every rerun the same bits.
            blocks.sort(key=lambda block: block.tobytes())
            own_place = next(place for place, block in enumerate(blocks) if block is own)
            _rebuild(self._live, self._prior, np.stack(blocks), own_place)

    def standardize(
        self, x: np.ndarray, learn: bool, center: bool, scale: bool, epsilon: float, clip: float, out: np.ndarray
    ) -> bool:
        """Fill `out`. Returns False, having learnt nothing, if a value is not finite."""
        return _standardize(x, self._live, learn, center, scale, epsilon, clip, out)

    def scale_rewards(
        self,
        rewards: np.ndarray,
        index: np.ndarray,
        returns: np.ndarray,
        learn: bool,
        gamma: float,
        epsilon: float,
        clip: float,
        out: np.ndarray,
    ) -> bool:
        """Fill `out`. Returns False, having changed nothing, if a reward is not finite."""
        return _scale_rewards(rewards, index, returns, self._live, learn, gamma, epsilon, clip, out)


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
def _combine(block: np.ndarray, other: np.ndarray) -> None:
    """Add `other` to `block` (Chan, Golub and LeVeque's pairwise update)."""
    if other[0] == 0:
        return
    width = len(block) // 2
    count = block[0] + other[0]
    old, new = block[0] / count, other[0] / count
    mean, variance, other_mean, other_variance = block[1:], block[1 + width :], other[1:], other[1 + width :]
    for j in range(width):
        gap = other_mean[j] - mean[j]
        mean[j] += gap * new
        variance[j] = variance[j] * old + other_variance[j] * new + gap * gap * (old * new)
    block[0] = count


@kernel
def _rebuild(live: np.ndarray, prior: np.ndarray, blocks: np.ndarray, own_place: int) -> None:
    total = live[_TOTAL]
    for j in range(len(total)):
        total[j] = prior[j]
    for place in range(len(blocks)):
        _combine(total, live[_OWN] if place == own_place else blocks[place])


@kernel
def _all_finite(x: np.ndarray) -> bool:
    finite = True
    for i in range(len(x)):
        finite &= abs(x[i]) < LARGEST
    return finite


@kernel
def _learn(x: np.ndarray, live: np.ndarray) -> None:
    count, width = x.shape
    block = np.zeros(1 + 2 * width)
    block[0] = count
    mean, variance = block[1 : 1 + width], block[1 + width :]
    for i in range(count):
        for j in range(width):
            mean[j] += x[i, j]
    if count > 1:
        for j in range(width):
            mean[j] /= count
        for i in range(count):
            for j in range(width):
                gap = x[i, j] - mean[j]
                variance[j] += gap * gap
        for j in range(width):
            variance[j] /= count
    _combine(live[_TOTAL], block)
    _combine(live[_OWN], block)


@kernel
def _standardize(
    x: np.ndarray,
    live: np.ndarray,
    learn: bool,
    center: bool,
    scale: bool,
    epsilon: float,
    clip: float,
    out: np.ndarray,
) -> bool:
    finite = _all_finite(x.ravel())
    if finite and learn:
        _learn(x, live)
    count, width = x.shape
    table = np.empty((2, width))
    shift, factor = table[0], table[1]
    for j in range(width):
        deviation = np.sqrt(live[_TOTAL, 1 + width + j] + epsilon)
        shift[j] = live[_TOTAL, 1 + j] if center else 0.0
        factor[j] = 1.0 / deviation if scale and deviation > 0 else 1.0
    for i in range(count):
        for j in range(width):
            y = (x[i, j] - shift[j]) * factor[j]
            y = -clip if y < -clip else y
            out[i, j] = clip if y > clip else y
    return finite


@kernel
def _scale_rewards(
    rewards: np.ndarray,
    index: np.ndarray,
    returns: np.ndarray,
    live: np.ndarray,
    learn: bool,
    gamma: float,
    epsilon: float,
    clip: float,
    out: np.ndarray,
) -> bool:
    if not _all_finite(rewards):
        return False
    for entry in range(len(index)):
        out[entry] = returns[index[entry]] = gamma * returns[index[entry]] + rewards[entry]
    if learn:
        _learn(out.reshape(-1, 1), live)
    deviation = np.sqrt(live[_TOTAL, 2] + epsilon)
    deviation = deviation if deviation > 0 else 1.0
    for entry in range(len(index)):
        y = rewards[entry] / deviation
        y = -clip if y < -clip else y
        out[entry] = clip if y > clip else y
    return True
