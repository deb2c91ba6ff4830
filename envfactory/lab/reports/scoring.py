"""Scoring a job from its record, be it a run, a job of a sweep or another trainer's."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from envfactory.config.metrics import read_metrics
from envfactory.envs.records.attempts import EPISODES, TRAINING
from envfactory.envs.records.episodes import Episodes, logged_episodes, read_episodes
from envfactory.envs.records.metrics import LENGTH, RETURN
from envfactory.envs.records.record import EVALUATION, read_manifest
from envfactory.envs.records.teams import means, teams
from envfactory.lab.reports.jobs import Measure, Outcome, Series, series_of
from envfactory.lab.runs.directory import FAILED, OK, UNFINISHED

_CURVE_POINTS = 20
_LAST_PART = 0.1  # of training, which gives the score if there was no evaluation
_ONE_EVALUATION = 0.01  # evaluation episodes that are less than this much of training apart belong together


def outcome_of(directory: Path, result: Mapping[str, Any], over_training: bool) -> Outcome:
    """`result` is a run's, and empty for another trainer's job."""
    if not result:
        return _score_record(directory, over_training)
    if result["status"] != OK:
        return Outcome(str(result["status"]), result.get("error"))
    if "started" in result and (directory / EPISODES).exists():
        outcome = _score_record(directory, over_training, result["started"], result["steps"])
    else:
        outcome = _without_a_record(result)
    return dataclasses.replace(
        outcome,
        steps=result.get("steps"),
        steps_per_second=float(result["steps_per_second"]),
        warnings=[{"name": str(one["name"]), "reason": str(one["reason"])} for one in result.get("warnings", ())],
        versions=dict(result.get("versions", {})),
    )


def _score_record(directory: Path, over_training: bool, since: float = 0, steps_of_run: int = 0) -> Outcome:
    """A run gives the time `since` which the episodes are its own. Its evaluations can be scored by themselves."""
    about, evaluation = read_manifest(directory), read_episodes(directory, EVALUATION, since)
    declared = read_metrics(about["config"].get("metrics", {}))
    training = read_episodes(directory, TRAINING, since) if over_training or not since else logged_episodes([])
    taken = np.concatenate([[0], training.values[:, training.metrics.index(LENGTH)].cumsum()])
    if steps_of_run and taken[-1]:  # a learner may drop episodes that have not ended
        taken = taken * (steps_of_run / taken[-1])
    total = max(taken[-1], 1)

    def score(episodes: Episodes) -> tuple[dict[Measure, Series], np.ndarray]:
        """Also the returns behind the score. Episodes with equal `points` make one point of a curve."""
        # An episode stands at the steps of all the training episodes that had ended by its time.
        steps = taken[np.searchsorted(training.times, episodes.times, side="right")]
        if episodes is training:
            points = np.ceil(steps * _CURVE_POINTS / total)
        elif np.isfinite(episodes.steps).all():  # a run says when it evaluated
            points = steps = episodes.steps
        else:
            points = -((steps[-1] - steps) // (_ONE_EVALUATION * total))
        series, returns = {}, np.empty(0)
        for team, (last, values) in teams(episodes, about["agents"], declared):
            if team is None:
                is_last_part = steps > steps[last].max() - _LAST_PART * total
                final = is_last_part if episodes is training else points == points[last].max()
                returns = values[final[last], 0]
            if final[last].any():
                order = np.argsort(points[last], kind="stable")
                starts = np.unique(points[last][order], return_index=True)[1]
                at, curves = np.maximum.reduceat(steps[last][order], starts), means(values[order], starts).T
                for metric, value, curve in zip(episodes.metrics, means(values[final[last]])[0], curves, strict=True):
                    series[Measure(metric, team)] = series_of(value, at, curve)
        return _known(series), returns

    series, returns = score(scored := evaluation if len(evaluation.times) else training)
    if not len(returns):
        return Outcome(UNFINISHED, "no episode has ended")
    if not np.isfinite(returns).all():
        return Outcome(FAILED, "a return is not a finite number. Mend the env's reward.")
    return Outcome(
        series=series,
        in_training=score(training)[0] if over_training else {},
        declared=declared,
        groups=list(dict.fromkeys(agent["group"] for agent in about["agents"] if agent["name"] is not None)),
        scored_on=EVALUATION if scored is evaluation else TRAINING,
        episodes=len(returns),
        steps=int(taken[-1]),
        steps_per_second=float(taken[-1] - taken[1]) / training.seconds if training.seconds else None,
        versions=dict(about["versions"]),
    )


def _without_a_record(result: Mapping[str, Any]) -> Outcome:
    """A run of version 0.1.0 has only its curves, and the earliest have no metrics."""
    steps, returns = np.array([[point["steps"], point["mean_return"]] for point in result["curve"]], float).T
    last_returns = result.get("returns_by_agent", {}) | result["returns_by_group"]
    series = {Measure(RETURN, name): series_of(one, steps[-1:], np.array([one])) for name, one in last_returns.items()}
    for group, metrics in {None: result.get("metrics", {}), **result.get("metrics_by_group", {})}.items():
        for metric, line in metrics.items():
            values = np.array(line, float)
            series[Measure(metric, group)] = series_of(values[-1], steps, values)
    series[Measure(RETURN)] = series_of(result["mean_return"], steps, returns)
    return Outcome(series=_known(series), groups=list(result["returns_by_group"]), episodes=result.get("episodes"))


def _known(series: dict[Measure, Series]) -> dict[Measure, Series]:
    return {measure: one for measure, one in series.items() if np.isfinite(one.score) and len(one.steps)}
