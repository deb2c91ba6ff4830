"""Composing and checking in one call."""

import os

from omegaconf import DictConfig, OmegaConf

from envfactory.config.compose import Request, Source
from envfactory.config.host import job_directory
from envfactory.config.settings import Config
from envfactory.config.yaml_file import without_blanks


def read_config(*arguments: Source) -> Config:
    config = Request.of(*arguments).config()
    # Settled now, since the env may be made in another process or after a change of directory.
    record = job_directory() if config.record is True else config.record
    if isinstance(record, str):
        config.record = os.path.abspath(os.path.expanduser(record))
    return config


def load_config(*arguments: Source) -> DictConfig:
    """The config that `make` would use with these arguments: checked, in run order, with every default spelt out.

    Args:
        arguments: An experiment's name, a YAML path or a mapping, and any overrides.

    Examples:
        >>> envfactory.load_config("mujoco", "filters.mean_std.clip=5").filters.mean_std.clip
        5.0
    """
    return OmegaConf.create(without_blanks(read_config(*arguments).as_mapping()), flags={"allow_objects": True})
