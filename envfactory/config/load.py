"""Composing and checking in one call."""

from omegaconf import DictConfig, OmegaConf

from envfactory.config.compose import Request, Source
from envfactory.config.settings import Config
from envfactory.config.yaml_file import without_blanks


def read_config(*arguments: Source) -> Config:
    return Request.of(*arguments).config()


def load_config(*arguments: Source) -> DictConfig:
    """The config that `make` would use with these arguments: checked, in run order, with every default spelt out."""
    return OmegaConf.create(without_blanks(read_config(*arguments).as_mapping()), flags={"allow_objects": True})
