"""The run directory. docs/formats.md describes it."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.numpy

from envfactory.envs.records import attempts, record
from envfactory.errors import ConfigError
from envfactory.files import (
    NewerFormatError,
    new_directory,
    read_document,
    refuse_newer,
    write_atomically,
    write_document,
)

FORMAT, VERSION = "envfactory.run", 1
POLICY_FORMAT, POLICY_VERSION = "envfactory.policy", 1
CONFIG, RESULT, PIPELINE, POLICY = FILES = "config.yaml", "result.json", "pipeline.safetensors", "policy.safetensors"
LOCK, EARLIER = ".lock", "earlier"
OK, FAILED, UNFINISHED = "ok", "failed", "unfinished"
RUNNING = "running"  # only in a report: a file can't say it, since a kill would make it untrue

# What a result's values look like. A list gives the shape of each item, and the key `str` that of each value.
_SHAPES: dict[str, Any] = {
    **dict.fromkeys(("steps", "episodes", "mean_return", "cut_off", "seconds", "steps_per_second", "started"), float),
    "error": str,
    "returns": [float],
    "returns_by_group": {str: float},
    "returns_by_agent": {str: float},
    "curve": [{"steps": float, "mean_return": float}],
    "warnings": [{"name": str, "reason": str, "fix": [str]}],
    "versions": {str: str},
    "working_directory": str,
}
_NEEDED = {UNFINISHED: (), FAILED: ("error",), OK: ("mean_return", "returns_by_group", "curve", "steps_per_second")}


@contextmanager
def holding(directory: Path, key: str) -> Iterator[None]:
    """Keep other runs and sweeps out. The system frees the lock if its holder is killed."""
    try:
        held = filelock.FileLock(directory / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ConfigError(
            f"a run or a sweep is running in {directory}. Wait for it, or choose another {key}."
        ) from None
    with held:
        yield


@contextmanager
def claim(wanted: Path, timed: bool) -> Iterator[Path]:
    """A directory in which a run overwrites nothing. One that is named after the time is never shared."""
    directory = new_directory(wanted) if timed else wanted
    directory.mkdir(parents=True, exist_ok=True)
    with holding(directory, "hydra.run.dir"):
        if present := [name for name in FILES if (directory / name).exists()]:
            if RESULT not in present or read_result(directory).get("damaged"):
                raise ConfigError(
                    f"hydra.run.dir is {wanted}, whose {present[0]} would be overwritten. Choose another."
                )
            set_aside(directory)
        yield directory


def set_aside(directory: Path) -> None:
    """Move a run and its record into `earlier`."""
    earlier = new_directory(directory / EARLIER)
    for name in (*FILES, record.MANIFEST, attempts.EPISODES, attempts.ATTEMPT, attempts.MARKERS):
        if (directory / name).exists():
            (directory / name).rename(earlier / name)


def keep_restored(directory: Path, pipeline: bytes) -> Path:
    """A copy of the pipeline that the run starts from. It is named after its content, so no later run replaces it."""
    path = directory / f"restored-{hashlib.sha256(pipeline).hexdigest()[:12]}.safetensors"
    write_atomically(path, pipeline)
    return path


def write_result(directory: Path, result: Mapping[str, Any]) -> None:
    write_document(directory / RESULT, FORMAT, VERSION, result)


def read_result(directory: Path) -> dict[str, Any]:
    """Empty if the run has not started. A damaged file reads as a failure, so that it holds up nothing else."""
    path = directory / RESULT
    if not path.exists():
        return {}
    try:
        return _checked(read_document(path, FORMAT, VERSION), path)
    except NewerFormatError:
        raise
    except ConfigError as error:
        return failure(str(error)) | {"damaged": True}


def _checked(result: dict[str, Any], path: Path) -> dict[str, Any]:
    if (status := str(result.get("status"))) not in _NEEDED:
        raise ConfigError(f"{path} is damaged: its status is {status:.40}.")
    for key, shape in _SHAPES.items():
        if (key in result or key in _NEEDED[status]) and not _fits(result.get(key), shape):
            raise ConfigError(f"{path} is damaged: its {key} is missing or wrong.")
    return result


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    if isinstance(shape, dict) and str in shape:
        return isinstance(value, dict) and all(_fits(item, shape[str]) for item in value.values())
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(_fits(value.get(key), shape[key]) for key in shape)
    if shape is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, shape)


def failure(error: BaseException | str) -> dict[str, Any]:
    return {"status": FAILED, "error": error if isinstance(error, str) else f"{type(error).__name__}: {error}"}


def write_weights(directory: Path, weights: Mapping[str, np.ndarray]) -> None:
    if weights:
        arrays = {name: np.asarray(array, order="C") for name, array in weights.items()}
        metadata = {"format": POLICY_FORMAT, "version": str(POLICY_VERSION)}
        write_atomically(directory / POLICY, safetensors.numpy.save(arrays, metadata))


def read_weights(directory: Path) -> dict[str, np.ndarray]:
    """Empty if the learner had none."""
    path = directory / POLICY
    if not path.exists():
        return {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            version = int(file.metadata()["version"])
        weights = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"{path} can't be read: it is damaged, or not ours ({error!r}).") from None
    refuse_newer(path, version, POLICY_VERSION)
    return weights
