"""Stored files: written so that a crash leaves the old one or the new one, and marked with a format version."""

import contextlib
import itertools
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from envfactory.errors import ConfigError


class NewerFormatError(ConfigError):
    """The file is whole, but a later release wrote it."""


def write_atomically(path: Path, data: bytes) -> None:
    path = path.resolve()  # through a link such as latest.safetensors, not over it
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def new_directory(wanted: Path) -> Path:
    """Make `wanted`, or `wanted-2` and so on if it is taken, even by a process that started in the same instant."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    names = itertools.chain([wanted.name], (f"{wanted.name}-{number}" for number in itertools.count(2)))
    while True:
        with contextlib.suppress(FileExistsError):
            (directory := wanted.with_name(next(names))).mkdir()
            return directory


def write_document(path: Path, kind: str, version: int, content: Mapping[str, Any]) -> None:
    document = {"format": kind, "version": version, **content}
    write_atomically(path, json.dumps(document, indent=1, allow_nan=False).encode())


def read_document(path: Path, kind: str, version: int) -> dict[str, Any]:
    """What `write_document` wrote, with this version or an earlier one."""
    try:
        document = json.loads(path.read_bytes())
        found, written = document.pop("format"), int(document.pop("version"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ConfigError(f"{path} can't be read: it is damaged, or not ours ({error!r}).") from None
    if found != kind:
        raise ConfigError(f"{path} has the format {found}, where {kind} is needed.")
    refuse_newer(path, written, version)
    return document


def refuse_newer(path: object, written: int, known: int) -> None:
    if written > known:
        raise NewerFormatError(
            f"{path} has format version {written}, and this envfactory reads up to {known}. Upgrade envfactory."
        )
