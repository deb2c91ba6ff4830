"""Adapters put a pipeline on each kind of env."""

from typing import Any

from envfactory.config.settings import Config
from envfactory.envs.adapters.attachment import attachment_of
from envfactory.pipeline.plan import Plan


def config_of(env: Any) -> Config:
    return attachment_of(env).config


def plan_of(env: Any) -> Plan:
    return attachment_of(env).plan
