"""A policy's score, as `run` and `evaluate` print it."""

from collections.abc import Mapping
from typing import Any

from rich.text import Text

from envfactory.config.settings import Config
from envfactory.lab.runs.wording import number
from envfactory.pipeline.metrics import Metric

_MOST_SHOWN = 8


def title(config: Config) -> str:
    return f"{config.env}, learner {config.learner.get('type') or config.learner['_target_']}"


def score_lines(config: Config, result: Mapping[str, Any], metrics: Mapping[str, float | None]) -> list[Text | str]:
    returns = result["returns"]
    return [
        Text.assemble(
            ("mean return " + number(result["mean_return"]), "bold"),
            f" over {len(returns)} episode{'s' * (len(returns) > 1)}, ",
            f"from {number(min(returns))} to {number(max(returns))} (raw rewards)",
        ),
        *(_by(what, result[f"returns_by_{what}"]) for what in ("group", "agent") if result["returns_by_agent"]),
        *([_by("entry", result["returns_by_entry"])] if result["returns_by_entry"] else []),
        *(_metric(key, metric, metrics.get(key)) for key, metric in config.metrics.items()),
        *([f"{result['cut_off']} of them were cut off at evaluation.max_steps"] if result["cut_off"] else []),
    ]


def _metric(key: str, metric: Metric, mean: float | None) -> str:
    if mean is None:
        return f"no episode gave {key}"
    return f"mean {key} {number(mean)} ({metric.how} over each episode{'; lower is better' * metric.lower_is_better})"


def _by(what: str, returns: dict[str, float]) -> str:
    shown = [f"{name} {number(value)}" for name, value in returns.items()]
    return f"  by {what}: " + ", ".join(shown[:_MOST_SHOWN]) + (", ..." if shown[_MOST_SHOWN:] else "")
