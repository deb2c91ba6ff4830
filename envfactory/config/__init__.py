"""From experiment names, YAML files, mappings and overrides to a checked `Config`."""

from envfactory.config.compose import Request
from envfactory.config.load import Source, load_config, read_config
from envfactory.config.settings import Config

__all__ = ["Config", "Request", "Source", "load_config", "read_config"]
