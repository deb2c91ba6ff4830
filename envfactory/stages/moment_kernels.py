"""Kernels for the stages of `normalize.py`: each learns from a batch and applies the result in one pass.

They work on `Statistics.blocks`, whose rows are the count, then the means, then the population variances.
"""

import numpy as np

from envfactory.jit import helper

LARGEST = 1e150  # beyond this a sum of squares may overflow, so such values are treated as infinite
_TOTAL, _OWN = 0, 1
_LANES = 256  # narrow rows are worked on several at a time, so that loops are long enough to vectorise


def scratch_for(width: int) -> np.ndarray:
    """Room for a kernel's sums."""
    return np.zeros(3 * max(width, _LANES) + 1 + 2 * width)


@helper
def _combine(blocks: np.ndarray, row: int, other: np.ndarray) -> None:
    """Add the block `other` to that row of `blocks` (Chan, Golub and LeVeque's pairwise update)."""
    if other[0] == 0:
        return
    width = len(other) // 2
    count = blocks[row, 0] + other[0]
    old, new = blocks[row, 0] / count, other[0] / count
    mean, variance, other_mean, other_variance = (
        blocks[row, 1:],
        blocks[row, 1 + width :],
        other[1:],
        other[1 + width :],
    )
    for j in range(width):
        gap = other_mean[j] - mean[j]
        mean[j] += gap * new
        variance[j] = variance[j] * old + other_variance[j] * new + gap * gap * (old * new)
    blocks[row, 0] = count


@helper
def _all_finite(x: np.ndarray) -> bool:
    finite = True
    for i in range(len(x)):
        finite &= bool(abs(np.float64(x[i])) < LARGEST)
    return finite


@helper
def _span(count: int, width: int) -> int:
    """How many values, in whole rows, one pass of an inner loop takes."""
    return width * max(1, min(count // 16, _LANES // width)) if width else 1


@helper
def _repeat(values: np.ndarray, width: int, span: int) -> None:
    for start in range(width, span, max(width, 1)):
        later = values[start:]
        for j in range(width):
            later[j] = values[j]


@helper
def _learn(x: np.ndarray, count: int, blocks: np.ndarray, scratch: np.ndarray) -> bool:
    """`x` is `count` rows, flat. Returns False, having learnt nothing, if a value is not finite.

    Sums are taken about the first row, which keeps them small in a single pass.
    """
    width = blocks.shape[1] // 2
    span = _span(count, width)
    first, sums, squares = scratch[:span], scratch[span : 2 * span], scratch[2 * span : 3 * span]
    block = scratch[3 * span : 3 * span + 1 + 2 * width]
    for j in range(span):
        sums[j] = squares[j] = 0.0
    for j in range(width):
        first[j] = np.float64(x[j])
    _repeat(first, width, span)
    for start in range(0, len(x), span):
        part = x[start : start + span]
        for j in range(len(part)):
            gap = np.float64(part[j]) - first[j]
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
    if not (_all_finite(block) or _all_finite(x)):  # the first is enough, and short
        return False
    _combine(blocks, _TOTAL, block)
    _combine(blocks, _OWN, block)
    return True


def standardize(
    x: np.ndarray,
    blocks: np.ndarray,
    learn: bool,
    center: bool,
    scale: bool,
    epsilon: float,
    clip: float,
    scratch: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Fill `out`. Returns False, having learnt nothing, if a value is not finite."""
    (count, width), source, target = x.shape, x.reshape(x.size), out.reshape(x.size)
    if learn and len(source):
        finite = _learn(source, count, blocks, scratch)
    else:
        finite = _all_finite(source)
    span = _span(count, width)
    shift, factor, mean, variance = scratch[:span], scratch[span:], blocks[_TOTAL, 1:], blocks[_TOTAL, 1 + width :]
    for j in range(width):
        deviation = np.sqrt(variance[j] + epsilon)
        shift[j] = mean[j] if center else 0.0
        factor[j] = 1.0 / deviation if scale & (deviation > 0) else 1.0
    _repeat(shift, width, span)
    _repeat(factor, width, span)
    for start in range(0, len(source), span):
        part, into = source[start : start + span], target[start : start + span]
        for j in range(len(part)):
            y = (np.float64(part[j]) - shift[j]) * factor[j]
            y = -clip if y < -clip else y
            into[j] = clip if y > clip else y
    return finite


def scale_rewards(
    rewards: np.ndarray,
    index: np.ndarray,
    discounted: np.ndarray,
    blocks: np.ndarray,
    learn: bool,
    gamma: float,
    epsilon: float,
    clip: float,
    scratch: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Fill `out`. Returns False, having changed nothing, if a reward is not finite."""
    if not _all_finite(rewards):
        return False
    for entry in range(len(index)):
        row = np.uint64(index[entry])
        out[entry] = discounted[row] + rewards[entry]
        discounted[row] = gamma * out[entry]
    if learn and len(out):
        _learn(out, len(out), blocks, scratch)
    deviation = np.sqrt(blocks[_TOTAL, 2] + epsilon)
    deviation = deviation if deviation > 0 else 1.0
    for entry in range(len(index)):
        y = rewards[entry] / deviation
        y = -clip if y < -clip else y
        out[entry] = clip if y > clip else y
    return True
