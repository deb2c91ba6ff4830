"""Hydra YAML in, preprocessed Gymnasium and PettingZoo environments out."""

from importlib import import_module
from typing import TYPE_CHECKING

from envfactory.errors import ConfigError, DataError, WorkerError

if TYPE_CHECKING:
    from envfactory import spaces
    from envfactory.config.load import load_config
    from envfactory.envs.updating import update
    from envfactory.factory import make, make_eval, make_functional, wrap
    from envfactory.interop import to_rllib, to_rsl_rl, to_sb3
    from envfactory.interop.copies import copies
    from envfactory.lab.learners import Learner, Turn
    from envfactory.pipeline import Pipeline, sync
    from envfactory.stages import Context, Rows, Stage
    from envfactory.stages.params import param

__all__ = [
    "ConfigError",
    "Context",
    "DataError",
    "Learner",
    "Pipeline",
    "Rows",
    "Stage",
    "Turn",
    "WorkerError",
    "copies",
    "load_config",
    "make",
    "make_eval",
    "make_functional",
    "param",
    "spaces",
    "sync",
    "to_rllib",
    "to_rsl_rl",
    "to_sb3",
    "update",
    "wrap",
]

# Imported on first use, so that `--help` is quick and a deployed pipeline never loads Hydra.
_HOMES = {
    "Context": "stages",
    "Learner": "lab.learners",
    "Pipeline": "pipeline",
    "Rows": "stages",
    "Stage": "stages",
    "Turn": "lab.learners",
    "copies": "interop.copies",
    "load_config": "config.load",
    "make": "factory",
    "make_eval": "factory",
    "make_functional": "factory",
    "param": "stages.params",
    "sync": "pipeline",
    "to_rllib": "interop",
    "to_rsl_rl": "interop",
    "to_sb3": "interop",
    "update": "envs.updating",
    "wrap": "factory",
}


if not TYPE_CHECKING:  # a type checker that saw this would accept any name

    def __getattr__(name: str) -> object:
        if name == "spaces":
            return import_module("envfactory.spaces")
        if name in _HOMES:
            return getattr(import_module(f"envfactory.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'envfactory' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
