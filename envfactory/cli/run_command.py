"""`envfactory run`."""

import argparse
import contextlib
import dataclasses

from rich.text import Text

from envfactory.cli.output import Output, progress_bar, say, warning
from envfactory.config.compose import Request
from envfactory.config.hydra_settings import load_hydra, output_directory
from envfactory.config.settings import check
from envfactory.runs.directory import claim
from envfactory.runs.run import Run
from envfactory.runs.wording import number

_MOST_SHOWN = 8


def execute(options: argparse.Namespace) -> Output:
    request = Request.of(*options.arguments)
    composed = request.compose()
    config = check(composed.config)
    # A file's declared sweep and its launcher are for `sweep`.
    section = {key: value for key, value in composed.hydra.items() if key not in ("sweeper", "launcher")}
    lines = [line for line in composed.hydra_overrides if line in request.overrides or "hydra/launcher" not in line]
    with contextlib.closing(Run(config)) as run:
        directory = claim(*output_directory(load_hydra(section, lines), "run", config.as_mapping(), request.overrides))
        say(*(warning(dataclasses.asdict(advice)) for advice in run.warnings))
        with progress_bar("steps", config.steps) as (_, update):
            result = run.execute(directory, update)
    say(*map(warning, result["warnings"][len(run.warnings) :]))

    learner = run.config.learner.get("type") or run.config.learner["_target_"]
    returns = result["returns"]
    parts = [
        f"{config.env}, learner {learner}: {result['steps']:,} steps, {result['steps_per_second']:,.0f} a second",
        Text.assemble(
            ("mean return " + number(result["mean_return"]), "bold"),
            f" over {len(returns)} episode{'s' * (len(returns) > 1)}, ",
            f"from {number(min(returns))} to {number(max(returns))} (raw rewards)",
        ),
        *(_by(what, result[f"returns_by_{what}"]) for what in ("group", "agent") if result["returns_by_agent"]),
        *([f"{result['cut_off']} of them were cut off at evaluation.max_steps"] if result["cut_off"] else []),
        f"saved in {directory}",
    ]
    return Output(result | {"directory": str(directory)}, parts)


def _by(what: str, returns: dict[str, float]) -> str:
    shown = [f"{name} {number(value)}" for name, value in returns.items()]
    return f"  by {what}: " + ", ".join(shown[:_MOST_SHOWN]) + (", ..." if shown[_MOST_SHOWN:] else "")
