"""Reading the jobs of `envfactory sweep`."""

import shlex
from pathlib import Path
from typing import Any

import yaml

from envfactory.envs.records.attempts import is_locked
from envfactory.errors import ConfigError
from envfactory.lab.reports.jobs import Jobs, Outcome, ReportedJob
from envfactory.lab.reports.scoring import outcome_of
from envfactory.lab.runs.directory import FAILED, LOCK, RESULT, RUNNING, UNFINISHED, read_result
from envfactory.lab.sweeps.directory import job_directory, label, read_sweep


def sweep_jobs(directory: Path, over_training: bool) -> Jobs:
    sweep = read_sweep(directory)
    texts = {label(job.swept): job.config for job in sweep.jobs}  # seeds aside, a variant's jobs have one config
    configs = {name: _config(text) for name, text in texts.items()}
    jobs = []
    for job in sweep.jobs:
        config, outcome = configs[label(job.swept)], _outcome(job_directory(directory, job), over_training)
        learner = config.get("learner", {}).get("type")
        jobs.append(
            ReportedJob(job.number, job.overrides, job.swept, job.seed, job.env, job.stacks, config, outcome, learner)
        )
    return Jobs(shlex.join(["envfactory", "sweep", *sweep.arguments]), jobs)


def _config(text: str) -> dict[str, Any]:
    config = yaml.load(text, yaml.BaseLoader)  # its values are only compared, so text will do
    return config if isinstance(config, dict) else {}


def _outcome(directory: Path, over_training: bool) -> Outcome:
    """One damaged file need not hide the rest."""
    try:
        result = read_result(directory) or {"status": UNFINISHED}
        if result["status"] == UNFINISHED and (directory / LOCK).exists() and is_locked(directory / LOCK):
            return Outcome(RUNNING)
        return outcome_of(directory, result, over_training)
    except ConfigError as error:
        return Outcome(FAILED, str(error))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        return Outcome(FAILED, f"{directory / RESULT} is damaged ({error!r}). Remove it, and --resume the sweep.")
