"""Variants in order, and which of them are clearly behind."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from envfactory.lab.reports import statistics
from envfactory.lab.reports.fairness import series_for
from envfactory.lab.reports.jobs import Measure, ReportedJob, Series
from envfactory.lab.reports.statistics import FEWEST_SEEDS, bootstrap_interval, interquartile_mean
from envfactory.lab.sweeps.directory import label

FIRST, BEHIND, UNDECIDED, INCOMPARABLE = "first", "behind", "can't tell", "can't compare"
_MOST_CURVE_POINTS = 100


@dataclass(frozen=True, eq=False)
class Entry:
    """Something to rank."""

    settings: dict[str, str]
    strata: list[np.ndarray]  # the score of each seed, on each env

    @property
    def name(self) -> str:
        return label(self.settings)

    @property
    def short_name(self) -> list[str]:
        """Each setting, with the keys cut to their last two words where that leaves no doubt."""
        short = {".".join(key.split(".")[-2:]): value for key, value in self.settings.items()}
        shown = short if len(short) == len(self.settings) else self.settings
        return [label({key: value}) for key, value in shown.items()] or [self.name]

    @property
    def seeds(self) -> int:
        return min(map(len, self.strata))

    @property
    def scores(self) -> np.ndarray:
        return np.concatenate(self.strata)

    @cached_property
    def score(self) -> float:
        return float(interquartile_mean(*self.strata))

    @property
    def mean(self) -> float:
        return float(np.mean([stratum.mean() for stratum in self.strata]))

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        found = bootstrap_interval(self.strata)
        return (float(found[0]), float(found[1])) if found else None

    def ties(self, other: "Entry") -> bool:
        """Whether each seed gave both the very same score, which chance does not do."""
        pairs = zip(self.strata, other.strata, strict=True)
        return all(_same(one[: len(two)], two[: len(one)]) for one, two in pairs)


@dataclass(frozen=True, eq=False)
class Variant(Entry):
    """On one env."""

    measure: Measure
    jobs: list[ReportedJob]
    finished: list[ReportedJob]
    series: list[Series]  # of each finished job
    returns: list[float]  # the scores, unless another metric is ranked

    @property
    def steps_per_second(self) -> float | None:
        known = [job.outcome.steps_per_second for job in self.finished if job.outcome.steps_per_second]
        return float(np.median(known)) if known else None

    @property
    def by_group(self) -> dict[str, float]:
        """Empty if there is only one group."""
        found: dict[str, list[float]] = {}
        for job in self.finished:
            for group in job.outcome.groups:
                if one := series_for(job, Measure(self.measure.metric, group)):
                    found.setdefault(group, []).append(one.score)
        return {group: float(interquartile_mean(np.array(own))) for group, own in found.items() if len(found) > 1}

    @cached_property
    def curves(self) -> tuple[np.ndarray, np.ndarray]:
        """Steps, and each seed's value at them. Seeds are scored at slightly different steps, so we interpolate."""
        steps = max((one.steps for one in self.series), key=lambda own: (len(own), own[-1]))
        steps = steps[:: -math.ceil(len(steps) / _MOST_CURVE_POINTS)][::-1]
        return steps, np.array([np.interp(steps, one.steps, one.values) for one in self.series])

    def ties(self, other: Entry) -> bool:
        """By seed, since either may have lost one."""
        pairs = self._paired(other)
        return bool(pairs) and all(_same(one.score, two.score) for one, two in pairs)

    def has_the_curves_of(self, other: Entry) -> bool:
        pairs = self._paired(other)
        return all(len(one.values) == len(two.values) and _same(one.values, two.values) for one, two in pairs)

    def _paired(self, other: Entry) -> list[tuple[Series, Series]]:
        ours, theirs = self.by_seed, other.by_seed if isinstance(other, Variant) else {}
        return [(one, theirs[seed]) for seed, one in ours.items() if seed in theirs]

    @cached_property
    def by_seed(self) -> dict[tuple[str, int], Series]:
        """Jobs that have the same seed, or none, are numbered."""
        seeds = [str(job.seed) for job in self.finished]
        return {(seed, seeds[:place].count(seed)): self.series[place] for place, seed in enumerate(seeds)}


def _same(one: np.ndarray | float, other: np.ndarray | float) -> bool:
    return bool(np.allclose(one, other, rtol=1e-9, atol=0))


Ranked = TypeVar("Ranked", bound=Entry)


class Ranking(Generic[Ranked]):
    """Entries, best first. `level` is the chance of a false alarm that this ranking may use."""

    def __init__(self, entries: Sequence[Ranked], level: float, obstacle: str | None = None, sign: int = 1) -> None:
        self.level, self.obstacle = level, obstacle  # an obstacle says why the entries can't be compared
        self.sign = sign  # -1 where lower is better
        self.entries = (
            list(entries) if obstacle else sorted(entries, key=lambda one: (-sign * one.score, -sign * one.mean))
        )
        self.best = self.entries[0]

    @cached_property
    def _behind(self) -> set[Ranked]:
        tested = [entry for entry in self.entries if entry.seeds >= FEWEST_SEEDS]
        if len(tested) < 2:
            return set()
        leads = statistics.clear_leads(self._samples(tested), self.level)
        return {entry for place, entry in enumerate(tested) if leads[:place, place].any()}

    def _samples(self, entries: Iterable[Ranked]) -> statistics.Samples:
        return statistics.summarize([[self.sign * stratum for stratum in entry.strata] for entry in entries])

    def standing(self, entry: Ranked) -> str:
        if self.obstacle:
            return INCOMPARABLE
        if entry is self.best:
            return FIRST
        return BEHIND if entry in self._behind else UNDECIDED

    def having(self, standing: str) -> list[Ranked]:
        return [entry for entry in self.entries if self.standing(entry) == standing]

    @cached_property
    def seeds_needed(self) -> dict[Ranked, int | None]:
        """To show that the first leads each undecided entry, where there are enough seeds to tell their spread."""
        varied = {entry: place for place, entry in enumerate(one for one in self.entries if one.seeds > 1)}
        rivals = [entry for entry in self.having(UNDECIDED) if entry in varied and not entry.ties(self.best)]
        if not rivals or self.best not in varied:
            return {}
        samples = self._samples(varied)
        return {
            entry: statistics.seeds_needed(samples, 0, varied[entry], min(entry.seeds, self.best.seeds), self.level)
            for entry in rivals
        }
