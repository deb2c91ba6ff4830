"""Puts envfactory's experiments and options on the search path of every Hydra app.

Hydra imports this module in every app of the environment, so it reads and imports nothing until it is asked for
something under `envfactory/`.
"""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin

NAME = "envfactory"


class EnvfactorySearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(NAME, f"{NAME}://")


class EnvfactorySource(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return NAME

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        group = config_path.strip("/")
        return not group or bool(_options(group))

    def is_config(self, config_path: str) -> bool:
        group, name = _split(config_path)
        return name in _options(group, unlisted=True)

    def load_config(self, config_path: str) -> ConfigResult:
        from envfactory.config.plugin import served

        return ConfigResult(self.provider, self.full_path(), served(*_split(config_path)), {"package": None})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        group, names = config_path.strip("/"), []
        if results_filter is not ObjectType.CONFIG:
            names += _subgroups(group)
        if results_filter is not ObjectType.GROUP:
            names += _options(group)
        return sorted(names)


def _split(config_path: str) -> tuple[str, str]:
    group, _, name = config_path.strip("/").removesuffix(".yaml").rpartition("/")
    return group, name


def _subgroups(group: str) -> list[str]:
    if group != NAME:
        return [] if group else [NAME]
    from envfactory.config.presets import plugin_groups

    return plugin_groups()


def _options(group: str, unlisted: bool = False) -> list[str]:
    top, _, subgroup = group.partition("/")
    if top != NAME:
        return []
    from envfactory.config.presets import plugin_options

    return plugin_options(subgroup, unlisted)
