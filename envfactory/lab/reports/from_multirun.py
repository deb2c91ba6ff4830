"""Finding the jobs of anyone's multirun, and telling their variants from their seeds."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from envfactory.envs.records import attempts, record
from envfactory.errors import ConfigError
from envfactory.lab.reports.jobs import Jobs, Outcome, ReportedJob
from envfactory.lab.reports.scoring import outcome_of
from envfactory.lab.runs.directory import FAILED, RUNNING, UNFINISHED, read_result
from envfactory.lab.sweeps.directory import MANIFEST
from envfactory.stages.params import format_value

_HYDRAS_OVERRIDES = ".hydra/overrides.yaml"
_UNSET = "(unset)"
_FLAGS = {"True": "true", "False": "false"}  # as Hydra writes them, and as they are typed


def recorded_jobs(directory: Path, over_training: bool = False) -> Jobs:
    folders = list(_job_folders(directory, None, set()))
    if not any((folder / record.MANIFEST).is_file() for folder, _ in folders):
        raise ConfigError(
            f"{directory} has no {MANIFEST}, and nothing in it has a {record.MANIFEST}. Give the directory that "
            "`envfactory sweep` printed, or that of a multirun whose jobs ran with envfactory.record=true."
        )
    jobs, notes = _without_repeats([_read_job(directory, *found, over_training) for found in folders])
    if any(job.overrides for job in jobs):
        settings = [_settings_of(job.overrides) for job in jobs]
    else:  # not Hydra's jobs, so only their configs can tell them apart
        unused = {key for key in record.ONLY_FOR_RUNS for job in jobs if job.config and key not in job.config}
        settings = [dict(_flat({key: job.config[key] for key in job.config if key not in unused})) for job in jobs]
    known = [own for job, own in zip(jobs, settings, strict=True) if job.overrides or job.config]
    keys = [key for key in dict.fromkeys(key for own in known for key in own) if key.split(".")[-1] != "record"]
    seeds = [key for key in keys if key.lower().endswith("seed")]
    swept = [key for key in keys if key not in seeds and len({own.get(key) for own in known}) > 1]
    jobs = [
        dataclasses.replace(job, swept={key: own.get(key, _UNSET) for key in swept}, seed=_seed(job, own, seeds))
        for job, own in zip(jobs, settings, strict=True)
    ]
    return Jobs(str(directory), _with_envs(jobs), notes)


def _job_folders(folder: Path, overrides: Path | None, seen: set[Path]) -> Iterator[tuple[Path, Path | None]]:
    """Each record, and each Hydra job that has none, with the file of the overrides that it ran with."""
    if folder.resolve() in seen:  # through a link
        return
    seen.add(folder.resolve())
    is_hydras = (folder / _HYDRAS_OVERRIDES).is_file()
    overrides = folder / _HYDRAS_OVERRIDES if is_hydras else overrides
    if (folder / record.MANIFEST).is_file():
        yield folder, overrides
        return
    children = sorted((path for path in folder.glob("[!.]*") if path.is_dir()), key=_in_number_order)
    inside = [job for child in children for job in _job_folders(child, overrides, seen)]
    yield from inside or ([(folder, overrides)] if is_hydras else [])


def _in_number_order(path: Path) -> tuple[bool, str]:
    return path.is_symlink(), re.sub(r"\d+", lambda digits: digits[0].zfill(12), path.name)


def _read_job(root: Path, folder: Path, overrides: Path | None, over_training: bool) -> ReportedJob:
    name = folder.relative_to(root).as_posix()
    nothing = Outcome(UNFINISHED, "it has recorded nothing")
    job = ReportedJob(int(name) if name.isdecimal() else name, [], {}, None, "", {}, {}, nothing)
    try:
        if overrides:
            job = dataclasses.replace(job, overrides=[*map(str, yaml.safe_load(overrides.read_bytes()))])
        if not (folder / record.MANIFEST).is_file():
            return job
        about = record.read_manifest(folder)
        job = dataclasses.replace(
            job,
            overrides=job.overrides or [*map(str, about["overrides"])],
            env=str(about["config"]["env"]),
            stacks=dict(about["stages"]),
            config=record.as_of_today(about["config"]),
        )
        return dataclasses.replace(job, outcome=_outcome(folder, over_training))
    except ConfigError as error:  # one damaged job need not hide the rest
        return dataclasses.replace(job, outcome=Outcome(FAILED, str(error)))
    except (OSError, LookupError, TypeError, ValueError, yaml.YAMLError) as error:
        return dataclasses.replace(job, outcome=Outcome(FAILED, f"the record in {folder} is damaged ({error!r})."))


def _outcome(folder: Path, over_training: bool) -> Outcome:
    markers = attempts.markers_held(folder)
    if any(markers):
        return Outcome(RUNNING)
    attempt = attempts.read_attempt(folder)
    if "error" in attempt:
        return Outcome(FAILED, str(attempt["error"]))
    if markers:
        return Outcome(FAILED, "it was killed, or exited before its end.")
    result = attempt.get("result", {}) if attempt else read_result(folder)  # 0.1.0 noted no attempt
    return outcome_of(folder, {} if result.get("damaged") else result, over_training)  # it may be a trainer's own


def _without_repeats(jobs: list[ReportedJob]) -> tuple[list[ReportedJob], list[str]]:
    """A seed that was run twice is no more evidence than one, and would hide how much seeds differ."""
    kept: dict[object, ReportedJob] = {}
    for job in jobs:
        is_seeded = any(key.lower().endswith("seed") for key in _settings_of(job.overrides))
        kept[(job.env, *job.overrides) if is_seeded and job.outcome.series else job.name] = job
    if len(kept) == len(jobs):
        return jobs, []
    repeats = f"{len(jobs) - len(kept)} of the jobs had the same overrides and seed as a later one"
    return list(kept.values()), [f"{repeats}, and only the later one is counted."]


def _settings_of(overrides: list[str]) -> dict[str, str]:
    settings = {}
    for line in overrides:
        key, _, value = line.partition("=")
        settings[key.lstrip("+~")] = "(deleted)" if key.startswith("~") else _FLAGS.get(value, value)
    return settings


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict) and (value or not prefix):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", format_value(value)


def _seed(job: ReportedJob, settings: dict[str, str], keys: list[str]) -> int | str | None:
    if typed := ",".join(settings[key] for key in keys if key in settings):
        return int(typed) if typed.isdecimal() else typed
    return job.config.get("seed")


def _with_envs(jobs: list[ReportedJob]) -> list[ReportedJob]:
    """A job that recorded nothing has the env of its variant's other seeds."""
    envs = {tuple(job.swept.items()): job.env for job in jobs if job.env}
    return [dataclasses.replace(job, env=job.env or envs.get(tuple(job.swept.items()), "")) for job in jobs]
