"""A job as the report sees it, whether our own sweep ran it or another trainer recorded it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from envfactory.envs.records.record import EVALUATION
from envfactory.lab.runs.directory import OK
from envfactory.pipeline.metrics import Metrics


class Measure(NamedTuple):
    metric: str
    group: str | None = None  # or an agent; None is all of them


class Question(NamedTuple):
    """What a report ranks on."""

    measure: Measure
    lower_is_better: bool = False  # whatever the jobs declare
    over_training: bool = False


class Series(NamedTuple):
    """One measure of one job: its score, and its learning curve."""

    score: float
    steps: np.ndarray
    values: np.ndarray


def series_of(score: float, steps: np.ndarray, values: np.ndarray) -> Series:
    known = np.isfinite(values)
    return Series(float(score), steps[known], values[known])


@dataclass(frozen=True)
class Outcome:
    status: str = OK
    error: str | None = None
    series: dict[Measure, Series] = field(default_factory=dict)
    in_training: dict[Measure, Series] = field(default_factory=dict)  # only for a ranking over training
    declared: Metrics = field(default_factory=dict)
    groups: list[str] = field(default_factory=list)  # without their agents
    scored_on: str = EVALUATION
    episodes: int | None = None  # behind the score
    steps: int | None = None
    steps_per_second: float | None = None
    warnings: list[dict[str, Any]] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ReportedJob:
    name: int | str  # of its directory
    overrides: list[str]
    swept: dict[str, str]
    seed: int | str | None
    env: str
    stacks: dict[str, list[str]]
    config: dict[str, Any]
    outcome: Outcome
    learner: str | None = None  # if it is one of ours

    def with_outcome(self, **changes: Any) -> "ReportedJob":
        return replace(self, outcome=replace(self.outcome, **changes))


@dataclass(frozen=True)
class Jobs:
    title: str  # the command that ran them, as far as it is known
    jobs: list[ReportedJob]
    notes: list[str] = field(default_factory=list)
