"""Everything that a report says, worked out from a directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from envfactory.envs.records.attempts import TRAINING
from envfactory.envs.records.metrics import RETURN
from envfactory.envs.records.record import EVALUATION
from envfactory.envs.simulators.meter import SIMULATOR_RETURN
from envfactory.errors import ConfigError, suggest
from envfactory.lab.reports.across import Effect, Overall, effects_of, rank_overall
from envfactory.lab.reports.fairness import cautions, series_for, with_areas, yardstick
from envfactory.lab.reports.from_multirun import recorded_jobs
from envfactory.lab.reports.from_sweep import sweep_jobs
from envfactory.lab.reports.jobs import Measure, Question, ReportedJob
from envfactory.lab.reports.ranking import Ranking, Variant
from envfactory.lab.reports.statistics import FALSE_ALARMS
from envfactory.lab.reports.verdict import verdict_on_env
from envfactory.lab.runs.directory import FAILED, OK
from envfactory.lab.runs.wording import unknown_group
from envfactory.lab.sweeps.directory import MANIFEST, label

_SOURCES = {EVALUATION: "the last evaluation", TRAINING: "the last tenth of training"}
_CURVES = {EVALUATION: "the evaluations all through training", TRAINING: "all of training"}


@dataclass(frozen=True, eq=False)
class EnvResults:
    env: str
    measure: Measure
    ranking: Ranking[Variant]
    notes: list[str]
    over_training: bool

    @property
    def verdict(self) -> str:
        return verdict_on_env(self.ranking, self.measure, self.over_training)

    @property
    def quantity(self) -> str:
        """What the scores are."""
        metric, group = self.measure
        name = {RETURN: "raw return", SIMULATOR_RETURN: "simulator's return"}.get(metric, metric)
        return name + f" of {group}" * bool(group) + " (lower is better)" * (self.ranking.sign < 0)

    @property
    def scored_on(self) -> str:
        roles = {job.outcome.scored_on for variant in self.ranking.entries for job in variant.finished}
        return ", or else ".join(
            words for role, words in (_CURVES if self.over_training else _SOURCES).items() if role in roles
        )


@dataclass(frozen=True)
class Results:
    title: str
    jobs: list[ReportedJob]
    envs: list[EnvResults]
    overall: Overall | None
    effects: list[Effect]
    notes: list[str]

    @property
    def without_result(self) -> list[ReportedJob]:
        return [job for job in self.jobs if job.outcome.status != OK]

    @property
    def comparable(self) -> list[str]:
        """The envs behind the overall ranking and the effects."""
        return [env.env for env in self.envs if not env.ranking.obstacle]


def collect(directory: Path, asked: Question) -> Results:
    if not directory.is_dir():
        raise ConfigError(f"{directory} is not a directory. Give the one with the sweep's {MANIFEST}, or a multirun's.")
    found = (sweep_jobs if (directory / MANIFEST).exists() else recorded_jobs)(directory, asked.over_training)
    jobs = found.jobs
    if asked.over_training:
        finished = _by_env([job for job in jobs if job.outcome.status == OK]).values()
        scored = {job.name: job for own in finished for job in with_areas(own, asked.measure)}
        jobs = [scored.get(job.name, job) for job in jobs]
    by_env = _by_env(jobs := _requiring(jobs, asked.measure))
    env_keys = _keys_that_name_the_env(list(by_env.values()))

    # The chance of a false alarm is for the whole report: half of it for the overall ranking, the rest shared by envs.
    level = FALSE_ALARMS / (2 * len(by_env)) if len(by_env) > 1 else FALSE_ALARMS
    envs = [_rank_env(env, own, env_keys, asked, level) for env, own in by_env.items()]
    comparable = [env.ranking for env in envs if not env.ranking.obstacle]
    overall, notes = rank_overall(comparable, FALSE_ALARMS / 2), found.notes
    if overall and (partial := len({one.name for env in comparable for one in env.entries}) - len(overall.entries)):
        notes = [*notes, f"The overall ranking leaves out {partial} of the variants, which lack a score on some env."]
    return Results(found.title, jobs, envs, overall, effects_of(comparable), notes)


def _by_env(jobs: list[ReportedJob]) -> dict[str, list[ReportedJob]]:
    """Of the envs on which some job finished."""
    by_env: dict[str, list[ReportedJob]] = {job.env: [] for job in jobs if job.outcome.status == OK}
    for job in jobs:
        by_env.get(job.env, []).append(job)
    return by_env


def _requiring(jobs: list[ReportedJob], measure: Measure) -> list[ReportedJob]:
    """A job that lacks the measure has no result. If all do, the request is at fault."""
    finished = [job for job in jobs if job.outcome.status == OK]
    lacking = {job.name for job in finished if not series_for(job, measure)}
    if finished and len(lacking) == len(finished):
        known = dict.fromkeys(one for job in finished for one in job.outcome.series)
        groups = dict.fromkeys(one.group for one in known if one.group)
        if measure.group and measure.group not in groups:
            raise ConfigError(unknown_group(measure.group, groups))
        if metrics := [one.metric for one in known if one.group == measure.group]:
            raise ConfigError(
                f"--metric is {measure.metric}, which no job measured. {suggest(measure.metric, metrics)}"
            )
    error = f"its last episodes gave no {measure.metric}" + (f" for {measure.group}" if measure.group else "")
    return [job.with_outcome(status=FAILED, error=error) if job.name in lacking else job for job in jobs]


def _keys_that_name_the_env(by_env: Sequence[list[ReportedJob]]) -> set[str]:
    """Swept keys with one value for each env, such as `env`, `experiment`, or a trainer's own `env_id`."""
    keys = {key for jobs in by_env for job in jobs for key in job.swept} if len(by_env) > 1 else set()
    return {key for key in keys if all(len({job.swept.get(key) for job in jobs}) == 1 for jobs in by_env)}


def _rank_env(env: str, jobs: list[ReportedJob], env_keys: set[str], asked: Question, level: float) -> EnvResults:
    finished = [job for job in jobs if job.outcome.status == OK]
    measure, obstacle = yardstick(finished, asked.measure)
    by_variant: dict[str, list[ReportedJob]] = {label(job.swept): [] for job in finished}
    for job in jobs:
        by_variant.get(label(job.swept), []).append(job)
    variants = [_variant(own, env_keys, measure) for own in by_variant.values()]
    notes = [] if obstacle else list(cautions(finished, measure, asked.over_training))
    declared = finished[0].outcome.declared.get(measure.metric)
    sign = -1 if asked.lower_is_better or (declared and declared.lower_is_better) else 1
    return EnvResults(env, measure, Ranking(variants, level, obstacle, sign), notes, asked.over_training)


def _variant(jobs: list[ReportedJob], env_keys: set[str], measure: Measure) -> Variant:
    finished = [job for job in jobs if job.outcome.status == OK]
    series = [one for job in finished if (one := series_for(job, measure))]
    paid = measure if measure.metric == SIMULATOR_RETURN else measure._replace(metric=RETURN)
    returns = [one.score for job in finished if (one := series_for(job, paid))]
    settings = {key: value for key, value in jobs[0].swept.items() if key not in env_keys}
    return Variant(settings, [np.array([one.score for one in series])], measure, jobs, finished, series, returns)
