"""A finished run, opened again from its directory."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from envfactory.config.load import read_config
from envfactory.config.settings import Config
from envfactory.errors import ConfigError, located
from envfactory.interop.time_limits import with_true_limit
from envfactory.lab.runs import directory as files
from envfactory.lab.runs.run import Run
from envfactory.stages.spec import Spec


@contextmanager
def open_run(directory: Path, *overrides: str) -> Iterator[Run]:
    """The run's `config`, its frozen `pipeline` and its trained `learner`. Nothing is written to the directory.

    A stage or wrapper that the overrides add is for evaluation only, since the policy was trained without it.
    """
    result = files.read_result(directory)
    if not result:
        raise ConfigError(f"{directory} has no {files.RESULT}. Give a run's directory, or that of one job of a sweep.")
    if result["status"] != files.OK:
        raise ConfigError(f"the run in {directory} did not finish ({result.get('error', 'it was stopped')}).")
    # The env's or the learner's module may have been found there.
    if (started_in := result.get("working_directory", os.getcwd())) not in sys.path:
        sys.path.append(started_in)
    stored = with_true_limit(_without_recording(read_config(directory / files.CONFIG)))
    stored = stored.replace(restore=str(directory / files.PIPELINE), frozen=True)
    config = read_config(stored.as_mapping(), *overrides)
    trained = {spec.path: spec for specs in stored.stacks.values() for spec in specs}
    stacks = {
        stack: tuple(_in_evaluation(spec, trained.get(spec.path)) for spec in specs)
        for stack, specs in config.stacks.items()
    }
    weights = files.read_weights(directory)
    with closing(Run(config.replace(stacks=stacks))) as run:
        with located(directory / files.POLICY):
            run.learner.load_weights(weights)
        yield run


def _without_recording(config: Config) -> Config:
    wrappers = tuple(spec for spec in config.stacks["wrappers"] if spec.type != "record_video")
    return config.replace(stacks=config.stacks | {"wrappers": wrappers})


def _in_evaluation(spec: Spec, trained: Spec | None) -> Spec:
    if trained is None:
        return replace(spec, when="evaluation")
    if spec.when == trained.when == "training" and spec != trained:
        raise ConfigError(
            f"{spec.path} runs only in training, so changing it would change nothing. Add {spec.path}.when=evaluation."
        )
    return spec
