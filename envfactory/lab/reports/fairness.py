"""Whether the jobs on one env were scored by the same yardstick, and which one that is."""

import functools
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from envfactory.envs.records.attempts import TRAINING
from envfactory.envs.records.metrics import RETURN
from envfactory.envs.records.record import EVALUATION
from envfactory.envs.simulators.meter import SIMULATOR_RETURN
from envfactory.lab.reports.jobs import Measure, ReportedJob, Series
from envfactory.lab.reports.statistics import area

_ABOUT_REWARD = re.compile("reward|cost|penalty|bonus", re.IGNORECASE)
_MOST_NAMED = 5
_ENOUGH_EVALUATIONS = 10  # for a curve that shows how fast a job learnt


def series_for(job: ReportedJob, measure: Measure) -> Series | None:
    if measure.metric == SIMULATOR_RETURN and not _foreign_wrappers(job):  # ours leave the reward as it is
        measure = measure._replace(metric=RETURN)
    return job.outcome.series.get(measure)


def yardstick(jobs: Sequence[ReportedJob], asked: Measure) -> tuple[Measure, str | None]:
    """What to rank these finished jobs on, and why they can't be compared, if that is so."""
    advice = "Rank them with --metric, on something that they share."
    if _differs(jobs, lambda job: job.outcome.declared.get(asked.metric)):
        return asked, f"The variants can't be compared, since they declare metrics.{asked.metric} differently. {advice}"
    if asked.metric not in (RETURN, SIMULATOR_RETURN):
        return asked, None
    changed = [key for key in _differing_arguments(jobs) if _ABOUT_REWARD.search(key)]
    if changed := changed + ["wrappers.scalarize"] * _differs(
        jobs, functools.partial(_setting, "scalarize", "weights")
    ):
        return asked, f"The variants can't be compared, since {changed[0]} changes the reward. {advice}"
    if not _differs(jobs, _foreign_wrappers):
        return asked, None
    own = asked._replace(metric=SIMULATOR_RETURN)
    if all(series_for(job, own) for job in jobs):
        return own, None
    return asked, (
        "The variants can't be compared. Their wrappers differ and may change the reward, and the simulator's own "
        f"reward was not measured beneath them. {advice}"
    )


def with_areas(jobs: Sequence[ReportedJob], asked: Measure) -> list[ReportedJob]:
    """One env's finished jobs, scored on the same kind of curve and over the same steps."""
    training = [job.with_outcome(series=job.outcome.in_training, scored_on=TRAINING) for job in jobs]
    is_fine = all(job.outcome.scored_on == EVALUATION and _points(job, asked) >= _ENOUGH_EVALUATIONS for job in jobs)
    if not is_fine and all(series_for(job, asked) for job in training) and not yardstick(training, asked)[1]:
        jobs = training
    ends: dict[str, list[float]] = {}
    for job in jobs:
        ends.setdefault(repr(job.swept), []).append(job.outcome.series[Measure(RETURN)].steps[-1])
    until = min(map(statistics.median, ends.values()))
    return [
        job.with_outcome(
            series={
                key: one._replace(score=float(area(one.steps, one.values, until)))
                for key, one in job.outcome.series.items()
            }
        )
        for job in jobs
    ]


def _points(job: ReportedJob, measure: Measure) -> int:
    return len(series.steps) if (series := series_for(job, measure)) else 0


def cautions(jobs: Sequence[ReportedJob], measure: Measure, over_training: bool) -> Iterator[str]:
    """What a reader should know before trusting a ranking of these finished jobs."""
    if measure.metric == SIMULATOR_RETURN and _differs(jobs, _foreign_wrappers):
        yield "The variants' wrappers differ and may change the reward, so the score is the simulator's own return."
    if changed := _differing_arguments(jobs):
        yield f"The variants differ in {changed[0]}, so a better score may only mean an easier task."
    if _differs(jobs, functools.partial(_setting, "time_limit", "steps")):
        yield "The variants' time limits differ, so a higher score may only mean longer episodes."
    on_training = [job for job in jobs if job.outcome.scored_on == TRAINING]
    if 0 < len(on_training) < len(jobs):
        yield f"{_named(on_training)} had no evaluation, unlike the others, so the scores are not quite alike."
    if over_training and (flat := [job for job in jobs if _points(job, measure) == 1]):
        yield f"{_named(flat)} had a curve of one point, which can't show how fast it learnt. Evaluate more often."
    reached = {job.name: one.steps[-1] for job in jobs if (one := series_for(job, measure))}
    usual = statistics.median(reached.values())
    if short := [job for job in jobs if reached.get(job.name, usual) < usual / 2]:
        yield f"{_named(short)} got less than half as far as most, and may have stopped early."


def _named(jobs: Sequence[ReportedJob]) -> str:
    more = f" and {len(jobs) - _MOST_NAMED} more" if len(jobs) > _MOST_NAMED else ""
    return f"Job{'s' if len(jobs) > 1 else ''} {', '.join(str(job.name) for job in jobs[:_MOST_NAMED])}{more}"


def _differs(jobs: Sequence[ReportedJob], aspect: Callable[[ReportedJob], Any]) -> bool:
    """Between variants. What differs within one, such as an argument that follows the seed, sets none apart."""
    by_variant: dict[str, set[str]] = {}
    for job in jobs:
        by_variant.setdefault(repr(job.swept), set()).add(repr(aspect(job)))
    return any(one.isdisjoint(first) for first in list(by_variant.values())[:1] for one in by_variant.values())


def _differing_arguments(jobs: Sequence[ReportedJob]) -> list[str]:
    keys = dict.fromkeys(key for job in jobs for task in _tasks(job) for key in task)
    return [key for key in keys if _differs(jobs, functools.partial(_argument, key))]


def _argument(key: str, job: ReportedJob) -> list[Any]:
    return [task[key] for task in _tasks(job) if key in task]


def _tasks(job: ReportedJob) -> Iterator[dict[str, Any]]:
    """What the simulators were given, by dotted key: the config's own values, then each entry's of `per_env`."""
    for task in (job.config, *job.config.get("per_env", ())):
        sections = ("env_kwargs", "reset_options")
        given = {f"{section}.{key}": value for section in sections for key, value in task.get(section, {}).items()}
        yield given if task is job.config else given | {"per_env": task.get("env")}


def _wrappers(job: ReportedJob) -> dict[str, dict[str, Any]]:
    """Those that were on the env which gave the job's score."""
    other_role = TRAINING if job.outcome.scored_on == EVALUATION else EVALUATION
    return {name: entry for name, entry in job.config.get("wrappers", {}).items() if entry.get("when") != other_role}


def _foreign_wrappers(job: ReportedJob) -> list[dict[str, Any]]:
    return [entry for entry in _wrappers(job).values() if "_target_" in entry]


def _setting(wrapper: str, key: str, job: ReportedJob) -> list[Any]:
    return [entry.get(key) for name, entry in _wrappers(job).items() if entry.get("type", name) == wrapper]
