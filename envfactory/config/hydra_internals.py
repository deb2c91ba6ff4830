"""All that we use of Hydra's private modules: `run` and `sweep` need its own config, its grid and its callbacks.

Composing our config needs none of it.
"""

from collections.abc import Sequence

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig

__all__ = ["Callbacks", "apply_overrides", "grid_points", "hydra_defaults"]


def hydra_defaults(choices: Sequence[str]) -> DictConfig:
    """`{hydra: ...}` with these options, from a loader that is not Hydra's global one."""
    return ConfigLoaderImpl(create_config_search_path(None)).load_configuration(None, list(choices), RunMode.RUN)


def apply_overrides(settings: DictConfig, overrides: Sequence[Override]) -> None:
    ConfigLoaderImpl._apply_overrides_to_config(list(overrides), settings)


def grid_points(overrides: Sequence[Override]) -> list[list[str]]:
    """The overrides of each job of a multirun."""
    [points] = BasicSweeper.split_arguments(list(overrides), None)
    return points
