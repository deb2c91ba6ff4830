"""`envfactory run`."""

import argparse
import contextlib
import dataclasses

from envfactory.cli.output import Output, progress_bar, say, warning
from envfactory.cli.scores import score_lines, title
from envfactory.config.compose import Request
from envfactory.config.hydra_settings import load_hydra, output_directory
from envfactory.config.settings import check
from envfactory.lab.runs.directory import claim
from envfactory.lab.runs.run import Run


def execute(options: argparse.Namespace) -> Output:
    request = Request.of(*options.arguments)
    composed = request.compose()
    config = check(composed.config)
    # A file's declared sweep and its launcher are for `sweep`.
    section = {key: value for key, value in composed.hydra.items() if key not in ("sweeper", "launcher")}
    lines = [line for line in composed.hydra_overrides if line in request.overrides or "hydra/launcher" not in line]
    with contextlib.closing(Run(config)) as run:
        wanted = output_directory(load_hydra(section, lines), "run", run.config.as_mapping(), request.overrides)
        with claim(*wanted) as directory:
            say(*(warning(dataclasses.asdict(advice)) for advice in run.warnings))
            with progress_bar("steps", config.steps) as (_, update):
                result = run.execute(directory, update)
    say(*map(warning, result["warnings"][len(run.warnings) :]))

    speed = f"{title(run.config)}: {result['steps']:,} steps, {result['steps_per_second']:,.0f} a second"
    scores = score_lines(run.config, result, {name: line[-1] for name, line in result["metrics"].items()})
    return Output(result | {"directory": str(directory)}, [speed, *scores, f"saved in {directory}"])
