"""The sweep directory: `sweep.json`, and a run directory for each job. docs/formats.md describes it."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from envfactory.config.load import read_config
from envfactory.config.yaml_file import as_yaml
from envfactory.errors import ConfigError
from envfactory.files import new_directory, read_document, write_document
from envfactory.lab.runs.directory import holding

FORMAT, VERSION = "envfactory.sweep", 2
MANIFEST, TABLE, PAGE = "sweep.json", "results.csv", "report.html"


@dataclass(frozen=True)
class Job:
    number: int  # and the name of its directory
    overrides: list[str]
    swept: dict[str, str]  # the value of each swept key but `seed`, as it would be typed
    seed: int | None
    env: str
    stacks: dict[str, list[str]]  # for people to read
    config: str  # resolved, as YAML, so that a resumed sweep is deaf to later edits of its files


@dataclass(frozen=True)
class Sweep:
    arguments: list[str]  # as they were typed
    jobs: list[Job]
    hydra: dict[str, Any]  # the files' section
    hydra_overrides: list[str]
    # Version 1 has none of these. They let a sweep be resumed from anywhere.
    working_directory: str | None = None
    python_path: list[str] = field(default_factory=list)  # the folders in PYTHONPATH
    job_timeout: float | None = None


def label(swept: dict[str, str]) -> str:
    """A variant's name."""
    return " ".join(f"{key}={value}" for key, value in swept.items()) or "the config"


def claim(sweep: Sweep, wanted: Path, timed: bool) -> Path:
    """A directory of its own for the sweep. One that already holds this very sweep will do, and resumes it."""
    directory = new_directory(wanted) if timed else wanted
    directory.mkdir(parents=True, exist_ok=True)
    with holding(directory, "hydra.sweep.dir"):
        if (directory / MANIFEST).exists():
            stored = read_sweep(directory).jobs
            if len(stored) != len(sweep.jobs) or not all(map(_is_same, stored, sweep.jobs)):
                raise ConfigError(f"{directory} holds another sweep. Choose another hydra.sweep.dir, or --resume it.")
        elif taken := [path.name for path in directory.iterdir() if _is_ours(path.name)]:
            raise ConfigError(f"hydra.sweep.dir is {directory}, whose {taken[0]} would be overwritten. Choose another.")
        else:
            write_document(directory / MANIFEST, FORMAT, VERSION, dataclasses.asdict(sweep))
    return directory


def _is_same(stored: Job, new: Job) -> bool:
    """An earlier release wrote the same config with fewer parameters, and with `workers`, which changes no result."""
    if stored.config == new.config:
        return True
    try:
        one, other = (read_config(yaml.safe_load(job.config)).replace(workers=None) for job in (stored, new))
    except (ConfigError, yaml.YAMLError):
        return False
    return as_yaml(one.as_mapping()) == as_yaml(other.as_mapping())


def _is_ours(name: str) -> bool:
    return name.isdecimal() or name in (TABLE, PAGE)


def read_sweep(directory: Path) -> Sweep:
    if not (directory / MANIFEST).is_file():
        raise ConfigError(f"{directory} has no {MANIFEST}. Give the directory that `envfactory sweep` printed.")
    stored = read_document(directory / MANIFEST, FORMAT, VERSION)
    try:
        return Sweep(jobs=[Job(**job) for job in stored.pop("jobs")], **stored)
    except (TypeError, KeyError) as error:
        raise ConfigError(f"{directory / MANIFEST} is damaged ({error!r}). Copy it again.") from None


def job_directory(directory: Path, job: Job) -> Path:
    return directory / str(int(job.number))
