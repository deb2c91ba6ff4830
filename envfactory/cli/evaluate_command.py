"""`envfactory evaluate`."""

import argparse
from pathlib import Path

from envfactory.cli.output import Output
from envfactory.cli.scores import score_lines, title
from envfactory.lab.runs.finished import open_run


def execute(options: argparse.Namespace) -> Output:
    directory = Path(options.directory).expanduser().absolute()
    with open_run(directory, *options.arguments) as run:
        score = run.score()
    result = {"directory": str(directory), "overrides": options.arguments, "env": run.config.env}
    result |= {"seed": run.config.seed, **score}
    wrappers = run.config.stacks["wrappers"]
    videos = [f"videos in {Path(spec.params['folder']).absolute()}" for spec in wrappers if spec.type == "record_video"]
    return Output(
        result, [f"{title(run.config)}, from {directory}", *score_lines(run.config, score, score["metrics"]), *videos]
    )
