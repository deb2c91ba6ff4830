"""Scoring a learner at intervals, and timing it in between."""

import time
from collections.abc import Callable
from typing import Any

from envfactory.config.settings import Config
from envfactory.lab.learners.evaluation import Score


class Curve:
    def __init__(self, config: Config, score: Callable[[int], Score], on_progress: Callable[[int], None]) -> None:
        self._steps, self._times = config.steps, config.evaluation.times
        self._score, self._on_progress = score, on_progress
        self._scores: list[tuple[int, Score]] = []
        self._taken, self._due = 0, self._steps / self._times
        self._clock, self._steps_before_clock = time.perf_counter(), 0

    def advance(self, total: int) -> None:
        """A learner's `progress`."""
        if not self._taken and total < self._due:  # the first step is compiled, and is not timed
            self._clock, self._steps_before_clock = time.perf_counter(), int(total)
        self._taken = taken = int(total)
        self._on_progress(taken)
        if self._due <= taken < self._steps:
            self._add_point()
            self._due = (taken * self._times // self._steps + 1) * self._steps / self._times

    def finish(self) -> dict[str, Any]:
        """Score once more. Returns the measured part of `result.json`."""
        seconds, final = time.perf_counter() - self._clock, self._add_point()
        return {
            "steps": self._taken,
            **final,
            "curve": [{"steps": steps, "mean_return": score["mean_return"]} for steps, score in self._scores],
            "metrics": _along_the_curve([score["metrics"] for _, score in self._scores]),
            "metrics_by_group": {
                name: _along_the_curve([score["metrics_by_group"].get(name, {}) for _, score in self._scores])
                for name in final["metrics_by_group"]
            },
            "seconds": seconds,
            "steps_per_second": (self._taken - self._steps_before_clock) / seconds,
        }

    def _add_point(self) -> Score:
        started, found = time.perf_counter(), self._score(self._taken)
        self._scores.append((self._taken, found))
        self._clock += time.perf_counter() - started
        return found


def _along_the_curve(points: list[dict[str, float]]) -> dict[str, list[float | None]]:
    names = dict.fromkeys(name for point in points for name in point)
    return {name: [point.get(name) for point in points] for name in names}
