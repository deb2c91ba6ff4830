"""Scores, intervals and the test that calls a variant behind. docs/reports.md gives the reasons for each choice.

Every function takes a variant's scores as strata: an array of seeds for each env that the variant ran on.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

Strata = Sequence[np.ndarray]

CONFIDENCE, RESAMPLES = 0.95, 5000
FALSE_ALARMS = 0.05  # among equal variants, the most chance that any is called behind
FEWEST_SEEDS, FEW_SEEDS = 3, 5
SEED_COUNTS = (3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, 75, 100, 150, 200, 300, 500, 1000)
_POWER = 0.8  # what a suggested number of seeds aims at
_SEEDS_FOR_THE_SPREAD = 2  # about what a test pays for not knowing the spread beforehand
# The levels of the two tests, as multiples of the false alarms allowed. They were set by simulation.
_TUKEY_LEVEL, _WELCH_LEVELS_IN_ALL = 0.8, 3.0
_ROUNDING = 1e-9
_MOST_POOLED, _BATCH_VALUES = 120, 1_000_000


def interquartile_mean(*strata: np.ndarray, axis: int = 0) -> Any:
    """Of all strata pooled. Each weighs the same, even if it has lost a seed."""
    sizes = [stratum.shape[axis] for stratum in strata]
    size = max(min(math.lcm(*sizes), _MOST_POOLED), *sizes)
    stretched = [
        stratum if own == size else np.sort(stratum, axis).take((2 * np.arange(size) + 1) * own // (2 * size), axis)
        for stratum, own in zip(strata, sizes, strict=True)
    ]
    return stats.trim_mean(np.concatenate(stretched, axis), 0.25, axis=axis)


def area(steps: np.ndarray, values: np.ndarray, until: float) -> Any:
    """A curve's mean height up to that step. A point stands for the steps since the one before, and the last holds."""
    edges = np.concatenate([[0], np.minimum(steps[:-1], until), [until]])
    return values @ np.diff(edges) / until if until else values[..., -1]


def probability_of_improvement(*strata: np.ndarray, axis: int = -1) -> Any:
    """The chance that a run of one variant beats a run of another, averaged over envs. A tie counts as half.

    The first half of `strata` is the one variant's, and the second half the other's.
    """
    ours, theirs = strata[: len(strata) // 2], strata[len(strata) // 2 :]
    leads = [
        np.sign(np.moveaxis(one, axis, -1)[..., :, None] - np.moveaxis(other, axis, -1)[..., None, :]).mean((-1, -2))
        for one, other in zip(ours, theirs, strict=True)
    ]
    return (1 + np.mean(leads, axis=0)) / 2


def bootstrap_interval(strata: Strata, statistic: Callable[..., Any] = interquartile_mean) -> tuple[Any, Any] | None:
    """Seeds are drawn again within each stratum. The draws are seeded, so that a report can be made again."""
    if min(map(len, strata)) < FEWEST_SEEDS:
        return None
    found = stats.bootstrap(
        tuple(strata),
        statistic,
        n_resamples=RESAMPLES,
        batch=max(_BATCH_VALUES // sum(stratum.size for stratum in strata) // 10, 1),
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return found.confidence_interval.low, found.confidence_interval.high


class Samples(NamedTuple):
    """What the test needs of each variant. The variants are the last axis of every array."""

    mean: np.ndarray
    variance: np.ndarray  # of one run
    runs: np.ndarray
    freedom: np.ndarray


def summarize(variants: Sequence[Strata]) -> Samples:
    """The mean over strata, as if it were the mean of one sample. Axes before the seeds' are separate sweeps."""
    return Samples(*(np.stack(field, axis=-1) for field in zip(*map(_summary, variants), strict=True)))


def _summary(strata: Strata) -> list[np.ndarray]:
    seeds = np.array([stratum.shape[-1] for stratum in strata])
    errors = np.stack([stratum.var(axis=-1, ddof=1) for stratum in strata], axis=-1) / seeds
    runs = len(strata) ** 2 / (1 / seeds).sum()
    shares = (errors + np.finfo(float).tiny) / (errors + np.finfo(float).tiny).sum(axis=-1, keepdims=True)
    freedom = 1 / (shares**2 / (seeds - 1)).sum(axis=-1)  # Satterthwaite's
    mean = np.mean([stratum.mean(axis=-1) for stratum in strata], axis=0)
    return list(np.broadcast_arrays(mean, errors.sum(axis=-1) / len(strata) ** 2 * runs, runs, freedom))


def clear_leads(samples: Samples, level: float = FALSE_ALARMS) -> np.ndarray:
    """At [i, j], whether the mean of variant i is clearly above that of variant j."""
    one = Samples(*(field[..., :, None] for field in samples))
    other = Samples(*(field[..., None, :] for field in samples))
    freedom = round(samples.freedom.sum(axis=-1).mean())
    return _leads(one, other, _pooled(samples)[..., None, None], samples.mean.shape[-1], freedom, level)


def seeds_needed(samples: Samples, first: int, second: int, seeds: int, level: float = FALSE_ALARMS) -> int | None:
    """About how many seeds would show the lead that `first` has with `seeds` of them. None if a thousand would not."""
    counts = np.array(SEED_COUNTS)
    one, other = (
        Samples(mean, variance, runs * (counts - _SEEDS_FOR_THE_SPREAD) / seeds, freedom * (counts - 1) / (seeds - 1))
        for mean, variance, runs, freedom in ([field[place] for field in samples] for place in (first, second))
    )
    bad_luck = stats.norm.ppf(_POWER) * np.sqrt(one.variance / one.runs + other.variance / other.runs)
    shown = _leads(one._replace(mean=one.mean - bad_luck), other, _pooled(samples), len(samples.mean), math.inf, level)
    enough = counts[shown & (counts > seeds)]
    return int(enough[0]) if len(enough) else None


def _pooled(samples: Samples) -> np.ndarray:
    return np.average(samples.variance, axis=-1, weights=samples.freedom)


def _leads(one: Samples, other: Samples, pooled: np.ndarray, variants: int, freedom: float, level: float) -> Any:
    """Whether Tukey's test and Welch's agree that `one` has the higher mean.

    Tukey's test allows for the number of variants, and its pooled variance is not fooled when a few seeds happen to
    land on one peak. It is fooled by a variant that varies more than the rest, so it takes the pair's own variances
    where they are larger. Welch's test allows for how few seeds stand behind those.
    """
    variance = np.maximum(pooled, np.maximum(one.variance, other.variance))
    spread = np.sqrt(variance * (1 / one.runs + 1 / other.runs) / 2)
    least_gap = _studentized_range(_TUKEY_LEVEL * level, variants, freedom) * spread
    leads = one.mean - other.mean > np.maximum(least_gap, _ROUNDING * abs(one.mean))

    def as_one_sample(samples: Samples) -> list[np.ndarray]:
        size = samples.freedom + 1
        fields = samples.mean, np.sqrt(samples.variance / samples.runs * size), size
        return [np.broadcast_to(field, leads.shape)[leads] for field in fields]

    welch = stats.ttest_ind_from_stats(*as_one_sample(one), *as_one_sample(other), equal_var=False)
    leads[leads.copy()] = welch.pvalue < _WELCH_LEVELS_IN_ALL * level / variants
    return leads


@functools.cache
def _studentized_range(level: float, variants: int, freedom: float) -> float:
    """`scipy.stats.tukey_hsd` integrates this distribution anew for each pair, which takes minutes for 100 variants."""
    return float(stats.studentized_range.isf(level, variants, freedom))
