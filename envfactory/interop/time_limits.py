"""Replacing the time limit of a config that was stored."""

import contextlib
import sys

from envfactory.config.load import read_config
from envfactory.config.settings import Config
from envfactory.envs.simulators.step_limits import CutShortError
from envfactory.errors import ConfigError
from envfactory.factory import checked_plan


def limited(config: Config, steps: int | None) -> Config:
    """With one `time_limit`, outside the other wrappers, where it counts the agent's steps."""
    others = tuple(spec for spec in config.stacks["wrappers"] if spec.type != "time_limit")
    limit = read_config(f"wrappers.time_limit.steps={steps or sys.maxsize}").stacks["wrappers"]
    return config.replace(stacks=config.stacks | {"wrappers": (*others, *limit)})


def with_true_limit(config: Config) -> Config:
    """Version 0.1.0 stored a `time_limit` that the env's own cut short, which `make` now refuses."""
    if any(spec.type == "time_limit" for spec in config.stacks["wrappers"]):
        with contextlib.suppress(ConfigError):  # overrides may yet mend any other
            try:
                checked_plan(config)
            except CutShortError as error:
                return limited(config, error.steps)
    return config
