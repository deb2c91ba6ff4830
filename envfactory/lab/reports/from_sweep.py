"""Reading the jobs of `envfactory sweep`."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from envfactory.envs.records.attempts import is_locked
from envfactory.envs.records.metrics import RETURN
from envfactory.errors import ConfigError
from envfactory.lab.reports.jobs import Jobs, Measure, Outcome, ReportedJob, series_of
from envfactory.lab.runs.directory import FAILED, LOCK, OK, RESULT, RUNNING, UNFINISHED, read_result
from envfactory.lab.sweeps.directory import job_directory, label, read_sweep


def sweep_jobs(directory: Path) -> Jobs:
    sweep = read_sweep(directory)
    texts = {label(job.swept): job.config for job in sweep.jobs}  # seeds aside, a variant's jobs have one config
    configs = {name: _config(text) for name, text in texts.items()}
    jobs = []
    for job in sweep.jobs:
        config, outcome = configs[label(job.swept)], _outcome(job_directory(directory, job))
        learner = config.get("learner", {}).get("type")
        jobs.append(
            ReportedJob(job.number, job.overrides, job.swept, job.seed, job.env, job.stacks, config, outcome, learner)
        )
    return Jobs(shlex.join(["envfactory", "sweep", *sweep.arguments]), jobs)


def _config(text: str) -> dict[str, Any]:
    config = yaml.load(text, yaml.BaseLoader)  # its values are only compared, so text will do
    return config if isinstance(config, dict) else {}


def _outcome(directory: Path) -> Outcome:
    """One damaged file need not hide the rest."""
    try:
        result = read_result(directory) or {"status": UNFINISHED}
        if result["status"] == UNFINISHED and (directory / LOCK).exists() and is_locked(directory / LOCK):
            return Outcome(RUNNING)
        return outcome_of(result)
    except ConfigError as error:
        return Outcome(FAILED, str(error))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        return Outcome(FAILED, f"{directory / RESULT} is damaged ({error!r}). Remove it, and --resume the sweep.")


def outcome_of(result: dict[str, Any]) -> Outcome:
    if result["status"] != OK:
        return Outcome(str(result["status"]), result.get("error"))
    steps, returns = np.array([[point["steps"], point["mean_return"]] for point in result["curve"]], float).T
    # A run of the first release has no metrics, and only the last return of each group.
    last_returns = result.get("returns_by_agent", {}) | result["returns_by_group"]
    series = {
        Measure(RETURN, name): series_of(value, steps[-1:], np.array([value], float))
        for name, value in last_returns.items()
    }
    for group, metrics in {None: result.get("metrics", {}), **result.get("metrics_by_group", {})}.items():
        for metric, line in metrics.items():
            values = np.array(line, float)
            series[Measure(metric, group)] = series_of(values[-1], steps, values)
    series[Measure(RETURN)] = series_of(result["mean_return"], steps, returns)
    return Outcome(
        series={measure: one for measure, one in series.items() if np.isfinite(one.score) and len(one.steps)},
        groups=list(result["returns_by_group"]),
        episodes=result.get("episodes"),
        steps=result.get("steps"),
        steps_per_second=float(result["steps_per_second"]),
        warnings=[{"name": str(one["name"]), "reason": str(one["reason"])} for one in result.get("warnings", ())],
        versions=dict(result.get("versions", {})),
    )
