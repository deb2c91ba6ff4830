"""The run directory. docs/formats.md describes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envfactory.errors import ConfigError
from envfactory.files import new_directory, read_document, write_document

FORMAT, VERSION = "envfactory.run", 1
CONFIG, RESULT, PIPELINE, POLICY = FILES = "config.yaml", "result.json", "pipeline.safetensors", "policy.safetensors"
OK, FAILED, UNFINISHED = "ok", "failed", "unfinished"


def claim(wanted: Path, timed: bool) -> Path:
    """A directory in which a run overwrites nothing. One that is named after the time is never shared."""
    if timed:
        return new_directory(wanted)
    wanted.mkdir(parents=True, exist_ok=True)
    if present := [name for name in FILES if (wanted / name).exists()]:
        if not read_result(wanted):
            raise ConfigError(f"hydra.run.dir is {wanted}, whose {present[0]} would be overwritten. Choose another.")
        earlier = new_directory(wanted / "earlier")
        for name in present:
            (wanted / name).rename(earlier / name)
    return wanted


def write_result(directory: Path, result: Mapping[str, Any]) -> None:
    write_document(directory / RESULT, FORMAT, VERSION, result)


def read_result(directory: Path) -> dict[str, Any]:
    """Empty if the run has not started."""
    return read_document(directory / RESULT, FORMAT, VERSION) if (directory / RESULT).exists() else {}


def failure(error: BaseException | str) -> dict[str, Any]:
    return {"status": FAILED, "error": error if isinstance(error, str) else f"{type(error).__name__}: {error}"}
