"""Adapters put a pipeline on each kind of env. They only translate its layout; pipeline/step.py does the rest."""

from envfactory.config.settings import Config
from envfactory.envs.adapters.base import Adapter
from envfactory.errors import ConfigError
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.runner import Runner


def adapter_of(env: object) -> Adapter:
    """Looks through whatever has been wrapped around one of our envs."""
    inner = env
    while held := getattr(inner, "__dict__", None):
        if isinstance(inner, Adapter):
            return inner
        inner = held.get("env", held.get("venv"))
    raise ConfigError(f"{env!r:.60} was not made by envfactory.make. Pass an env that was.")


def config_of(env: object) -> Config:
    return adapter_of(env)._config


def plan_of(env: object) -> Plan:
    return adapter_of(env)._plan


def runner_of(env: object) -> Runner:
    return adapter_of(env)._runner
