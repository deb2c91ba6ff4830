"""Where `info` reports a finished episode, given that the env may have an entry of its own there."""

from collections.abc import Mapping
from typing import Any

SPARE_KEY = "envfactory_episode"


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
