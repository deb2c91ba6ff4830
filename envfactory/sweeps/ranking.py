"""A sweep's results by variant, with their uncertainty."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from envfactory.errors import ConfigError
from envfactory.runs.directory import OK, UNFINISHED, failure, read_result
from envfactory.sweeps.directory import Job, Sweep, job_directory, label, read_sweep

CONFIDENCE = 0.95
RESAMPLES = 5000
FEWEST_SEEDS = 3  # with two, equal variants would look apart one time in three
FEW_SEEDS = 5
_MOST_NAMED = 3


def interquartile_mean(values: Any, axis: int = 0) -> Any:
    return stats.trim_mean(values, 0.25, axis=axis)


def bootstrap_interval(values: np.ndarray) -> tuple[Any, Any]:
    """Of the interquartile mean over the first axis. Seeded, so that a report can be made again."""
    found = stats.bootstrap(
        (values,),
        interquartile_mean,
        n_resamples=RESAMPLES,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return found.confidence_interval.low, found.confidence_interval.high


@dataclass(frozen=True)
class Variant:
    jobs: list[Job]
    finished: list[dict[str, Any]]  # results

    @property
    def name(self) -> str:
        return label(self.jobs[0].swept)

    @property
    def short_name(self) -> list[str]:
        """Each swept setting, with the keys cut to their last two words where that leaves no doubt."""
        swept = self.jobs[0].swept
        short = {".".join(key.split(".")[-2:]): value for key, value in swept.items()}
        return [label({key: value}) for key, value in (short if len(short) == len(swept) else swept).items()] or [
            self.name
        ]

    @cached_property
    def returns(self) -> np.ndarray:
        return np.array([result["mean_return"] for result in self.finished])

    @cached_property
    def score(self) -> float:
        return float(interquartile_mean(self.returns))

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        if len(self.finished) < FEWEST_SEEDS:
            return None
        low, high = bootstrap_interval(self.returns)
        return float(low), float(high)

    @property
    def steps_per_second(self) -> float:
        return float(np.median([result["steps_per_second"] for result in self.finished]))

    @property
    def by_group(self) -> dict[str, float]:
        found = [result["returns_by_group"] for result in self.finished]
        names = dict.fromkeys(name for one in found for name in one)
        return {name: float(interquartile_mean([one[name] for one in found if name in one])) for name in names}

    @cached_property
    def curves(self) -> tuple[np.ndarray, np.ndarray]:
        """Steps, and each seed's return at them. Seeds are scored at slightly different steps, so we interpolate."""
        each = [np.array([[at["steps"], at["mean_return"]] for at in one["curve"]]).T for one in self.finished]
        steps = max(each, key=lambda curve: curve.shape[1])[0]
        return steps, np.array([np.interp(steps, *curve) for curve in each])

    def is_behind(self, other: "Variant") -> bool:
        return bool(self.interval and other.interval and self.interval[1] < other.interval[0])


@dataclass(frozen=True)
class Ranking:
    """The variants on one env, best first. Returns on different envs can't be compared."""

    env: str
    variants: list[Variant]

    def standing(self, variant: Variant) -> str:
        best = self.variants[0]
        return "first" if variant is best else "behind" if variant.is_behind(best) else "can't tell"

    @property
    def verdict(self) -> str:
        best, *others = self.variants
        fewest = min(len(variant.finished) for variant in self.variants)
        if not others:
            return "There is one variant, and so nothing to compare."
        close = [variant.name for variant in others if not variant.is_behind(best)]
        if not close:
            caution = f" {fewest} seeds are few, so confirm it with more." if fewest < FEW_SEEDS else ""
            return f"{best.name} is ahead: its interval lies above every other.{caution}"
        named = ", or from ".join(close) if len(close) <= _MOST_NAMED else f"{len(close)} others"
        why = f"An interval needs {FEWEST_SEEDS} seeds." if fewest < FEWEST_SEEDS else "Their intervals overlap."
        behind = len(others) - len(close)
        rest = (
            f" {behind} of the {len(self.variants)} variants {'is' if behind == 1 else 'are'} clearly behind."
            if behind
            else ""
        )
        return f"The seeds can't tell {best.name} apart from {named}. {why}{rest}"


@dataclass(frozen=True)
class Results:
    sweep: Sweep
    rows: list[tuple[Job, dict[str, Any]]]
    rankings: list[Ranking]

    @property
    def without_result(self) -> list[tuple[Job, dict[str, Any]]]:
        return [(job, result) for job, result in self.rows if result["status"] != OK]


def collect(directory: Path) -> Results:
    sweep = read_sweep(directory)
    rows = [(job, _result(job_directory(directory, job))) for job in sweep.jobs]
    by_env: dict[str, dict[str, Variant]] = {}
    for job, result in rows:
        variant = by_env.setdefault(job.env, {}).setdefault(label(job.swept), Variant([], []))
        variant.jobs.append(job)
        variant.finished.extend([result] if result["status"] == OK else [])
    rankings = [
        Ranking(env, sorted(scored, key=lambda variant: -variant.score))
        for env, variants in by_env.items()
        if (scored := [variant for variant in variants.values() if variant.finished])
    ]
    return Results(sweep, rows, rankings)


def _result(directory: Path) -> dict[str, Any]:
    try:
        return read_result(directory) or {"status": UNFINISHED}
    except ConfigError as error:  # one damaged file need not hide the rest
        return failure(str(error))
