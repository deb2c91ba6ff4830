"""A policy's score, as `run` and `evaluate` print it."""

from collections.abc import Mapping
from typing import Any

from rich.text import Text

from envfactory.config.settings import Config
from envfactory.lab.runs.wording import number

_MOST_SHOWN = 8


def title(config: Config) -> str:
    return f"{config.env}, learner {config.learner.get('type') or config.learner['_target_']}"


def score_lines(result: Mapping[str, Any]) -> list[Text | str]:
    returns = result["returns"]
    return [
        Text.assemble(
            ("mean return " + number(result["mean_return"]), "bold"),
            f" over {len(returns)} episode{'s' * (len(returns) > 1)}, ",
            f"from {number(min(returns))} to {number(max(returns))} (raw rewards)",
        ),
        *(_by(what, result[f"returns_by_{what}"]) for what in ("group", "agent") if result["returns_by_agent"]),
        *([_by("entry", result["returns_by_entry"])] if result["returns_by_entry"] else []),
        *([f"{result['cut_off']} of them were cut off at evaluation.max_steps"] if result["cut_off"] else []),
    ]


def _by(what: str, returns: dict[str, float]) -> str:
    shown = [f"{name} {number(value)}" for name, value in returns.items()]
    return f"  by {what}: " + ", ".join(shown[:_MOST_SHOWN]) + (", ..." if shown[_MOST_SHOWN:] else "")
