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
    result = {
        "directory": str(directory),
        "overrides": options.arguments,
        "env": run.config.env,
        "seed": run.config.seed,
        "episodes": len(score.returns),
        "mean_return": score.mean,
        "returns": score.returns,
        "returns_by_group": score.by_group,
        "returns_by_agent": score.by_agent,
        "returns_by_entry": score.by_entry,
        "cut_off": score.cut_off,
        "metrics": score.metrics,
    }
    wrappers = run.config.stacks["wrappers"]
    videos = [f"videos in {Path(spec.params['folder']).absolute()}" for spec in wrappers if spec.type == "record_video"]
    return Output(result, [f"{title(run.config)}, from {directory}", *score_lines(result), *videos])
