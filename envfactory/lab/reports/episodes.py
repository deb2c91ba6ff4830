"""Reading a record's episodes, and scoring them."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from envfactory.envs.records.attempts import EPISODES, TRAINING
from envfactory.envs.records.metrics import LENGTH, RETURN
from envfactory.envs.records.record import COLUMNS, EVALUATION, INFO_PREFIX
from envfactory.errors import ConfigError
from envfactory.lab.reports.jobs import Measure, Outcome, Series, series_of
from envfactory.lab.runs.directory import FAILED, UNFINISHED

_CURVE_POINTS = 20
_LAST_PART = 0.1  # of training, which gives the score if there was no evaluation
_ONE_EVALUATION = 0.01  # evaluation episodes that are less than this much of training apart belong together


@dataclass(frozen=True)
class Episodes:
    """Those of every env with one role, in the order in which they ended."""

    times: np.ndarray
    agents: np.ndarray
    metrics: list[str]
    values: np.ndarray  # by episode and metric; NaN where an episode did not give one
    seconds: float  # during which some env was recording


def read_episodes(directory: Path, role: str) -> Episodes:
    tables = [table for path in sorted((directory / EPISODES).glob(f"{role}-*.csv")) if (table := _read_file(path))]
    names = list(
        dict.fromkeys([*COLUMNS, *(name for table in tables for name in table if name.startswith(INFO_PREFIX))])
    )
    blocks = [[table.get(name, np.full(len(table["time"]), np.nan)) for name in names] for table in tables]
    rows = np.concatenate([np.empty((len(names), 0)), *map(np.array, blocks)], axis=1).T
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    microseconds = reached = 0.0
    for start, end in sorted((table["time"][0], table["time"][-1]) for table in tables):
        microseconds, reached = microseconds + max(end - max(start, reached), 0), max(reached, end)
    metrics = [name.removeprefix(INFO_PREFIX) for name in names[2:]]
    return Episodes(rows[:, 0], rows[:, 1], metrics, rows[:, 2:], microseconds / 1e6)


def _read_file(path: Path) -> dict[str, np.ndarray]:
    try:
        header, _, body = path.read_text(encoding="utf-8-sig").partition("\n")
        if not (whole_lines := body[: body.rfind("\n") + 1]).strip():  # a kill may have cut the last line short
            return {}
        names = next(csv.reader([header]))
        columns = np.loadtxt(io.StringIO(whole_lines), delimiter=",", comments=None, ndmin=2).T
        if tuple(names[: len(COLUMNS)]) != COLUMNS:
            raise ValueError(f"its columns do not start with {', '.join(COLUMNS)}")
        return dict(zip(names, columns, strict=True))
    except (OSError, ValueError, csv.Error) as error:
        raise ConfigError(f"{path} is damaged ({error}). Mend the file or remove it.") from None


def score_record(directory: Path, agents: list[dict[str, Any]], versions: dict[str, str]) -> Outcome:
    training, evaluation = read_episodes(directory, TRAINING), read_episodes(directory, EVALUATION)
    scored = evaluation if len(evaluation.times) else training
    if not len(scored.times):
        return Outcome(UNFINISHED, "no episode has ended")
    # An episode stands at the steps of all the training episodes that had ended by its time.
    taken = np.concatenate([[0], training.values[:, training.metrics.index(LENGTH)].cumsum()])
    steps, total = taken[np.searchsorted(training.times, scored.times, side="right")], max(taken[-1], 1)
    if scored is evaluation:
        points = -((steps[-1] - steps) // (_ONE_EVALUATION * total))
        final = points == 0
    else:
        points = np.ceil(steps * _CURVE_POINTS / total)
        final = steps >= steps[-1] if not taken[-1] else steps > (1 - _LAST_PART) * total
    if not np.isfinite(scored.values[final, scored.metrics.index(RETURN)]).all():
        return Outcome(FAILED, "a return is not a finite number. Mend the env's reward.")

    members: dict[str | None, list[int]] = {None: list(range(len(agents)))}
    for key in ("name", "group"):
        for place, agent in enumerate(agents):
            if agent["name"] is not None:
                members.setdefault(agent[key], []).append(place)
    series: dict[Measure, Series] = {}
    for group, places in members.items():
        mine = np.isin(scored.agents, places)
        for metric, one in _series(scored.metrics, scored.values[mine], steps[mine], points[mine], final[mine]).items():
            series[Measure(metric, group)] = one
    return Outcome(
        series=series,
        groups=list(dict.fromkeys(agent["group"] for agent in agents if agent["name"] is not None)),
        scored_on=EVALUATION if scored is evaluation else TRAINING,
        episodes=int(final.sum()),
        steps=int(taken[-1]),
        steps_per_second=float(taken[-1] - taken[1]) / training.seconds if training.seconds else None,
        versions=versions,
    )


def _series(
    metrics: list[str], values: np.ndarray, steps: np.ndarray, points: np.ndarray, final: np.ndarray
) -> dict[str, Series]:
    """Of each metric that one of the `final` episodes gave. Equal `points` make one point of the curve."""
    if not final.any():
        return {}
    starts = np.unique(points, return_index=True)[1]
    curves, [scores] = _means(values, starts), _means(values[final], np.array([0]))
    at = np.maximum.reduceat(steps, starts)
    return {
        metric: series_of(score, at, curve)
        for metric, score, curve in zip(metrics, scores, curves.T, strict=True)
        if np.isfinite(score)
    }


def _means(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    given = np.isfinite(values)
    counts = np.add.reduceat(given, starts, dtype=int)
    return np.add.reduceat(np.where(given, values, 0), starts) / np.where(counts, counts, np.nan)
