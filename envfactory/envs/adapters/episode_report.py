"""Where `info` reports a finished episode, given that the env may have an entry of its own there."""

from collections.abc import Mapping
from typing import Any

from envfactory.pipeline.step import Ended

SPARE_KEY = "envfactory_episode"


def report_of(ended: Ended, row: int | None = None) -> dict[str, Any]:
    """Of one row as Python's numbers, or of all as arrays."""
    columns = {"r": ended.returns, "l": ended.lengths, **ended.metrics}
    return columns if row is None else {key: values.item(row) for key, values in columns.items()}


def add_report(info: dict[Any, Any], key: str, report: dict[str, Any]) -> str:
    """The report joins the env's own entry, or goes under the spare key if it can't. Returns the key that has it."""
    own = info.get(key, {})
    if not isinstance(own, Mapping) or own.keys() & report.keys():
        key, own = SPARE_KEY, {}
    info[key] = {**own, **report}
    return key


def report_in(info: Mapping[Any, Any], key: str | None) -> Any:
    """What `add_report` gave the info of one env or agent."""
    return info.get(SPARE_KEY, info.get(key))
