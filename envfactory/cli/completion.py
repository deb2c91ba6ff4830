"""Tab completion, by Hydra's plugins for each shell."""

import os
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.completion_plugin import CompletionPlugin
from omegaconf import DictConfig, OmegaConf

from envfactory.cli import COMMANDS
from envfactory.cli.reference.catalogue import catalogue
from envfactory.config.compose import Request
from envfactory.config.layers import GROUPS
from envfactory.config.presets import options
from envfactory.config.settings import Evaluation, Settings
from envfactory.errors import ConfigError, suggest
from envfactory.stages.params import parameters
from envfactory.stages.spec import STACKS, common_keys
from envfactory.stages.stack import ORDER


class _Loader:
    """As much of Hydra's config loader as completion asks for: the groups, and a config with every key that fits."""

    def get_group_options(self, group_name: str, results_filter: ObjectType, **_: Any) -> list[str]:
        if results_filter is ObjectType.GROUP:
            return [] if group_name else [*GROUPS]
        return list(options(group_name)) if group_name in ("experiment", *GROUPS) else []

    def load_configuration(self, overrides: list[str], **_: Any) -> DictConfig:
        try:
            written = Request.of(*overrides[1:]).compose(interpolate=False).config
        except ConfigError:
            written = {}
        keys = {
            family: {one.name: [p.name for p in one.parameters] for one in each} for family, each in catalogue().items()
        }
        tree: dict[str, Any] = dict.fromkeys(parameters(Settings), "")
        for stack, family in STACKS.items():
            types = {
                name: entry.get("type", name) for name, entry in written.get(stack, {}).items() if type(entry) is dict
            }
            tree[stack] = {ORDER: ""} | {
                name: dict.fromkeys([*keys[family].get(types.get(name, name), ()), *common_keys(stack)], "")
                for name in [*keys[family], *types]
            }
        tree["learner"] = dict.fromkeys(keys["learner"].get(written.get("learner", {}).get("type"), ()), "")
        tree |= {"env_kwargs": {}, "reset_options": {}, "per_env": "", "metrics": {}}
        return OmegaConf.create(tree | {"evaluation": dict.fromkeys(parameters(Evaluation), "")})


def _query(plugin: Any, before: list[str], word: str) -> list[str]:
    """The plugin's own `_query` makes a parser of arguments, which Python 3.14 refuses."""
    key, path = plugin._get_filename(word)
    if path is not None:
        return sorted(key + file for file in plugin.complete_files(path))
    groups, is_group = plugin._query_config_groups(word, None, before)
    return sorted({*groups, *(() if is_group else plugin._get_matches(_Loader().load_configuration(before), word))})


def complete(request: str) -> None:
    action, _, shell = request.partition("=")
    plugins = {plugin.provides(): plugin for plugin in Plugins.instance().discover(CompletionPlugin)}  # type: ignore[attr-defined]
    if action not in ("install", "uninstall", "query") or shell not in plugins:
        raise ConfigError(f"-sc takes install=SHELL or uninstall=SHELL, not {request}. {suggest(shell, plugins)}")
    plugin: Any = plugins[shell](_Loader())  # type: ignore[call-arg]
    if action != "query":
        getattr(plugin, action)()
        return
    *before, word = os.environ.get("COMP_LINE", "envfactory ").split(" ")
    before = [one for one in before[1:] if one and not one.startswith("-")]
    if not before:
        found = list(COMMANDS)
    elif before[0] in ("run", "sweep", "explain") and not word.startswith("-"):
        found = [*(options("experiment") if len(before) == 1 else ()), *_query(plugin, before, word)]
    elif before[0] == "evaluate" and len(before) > 1 and not word.startswith("-"):
        found = _query(plugin, ["run", *before[2:]], word)
    else:
        found = []  # the shell offers files
    print("\n".join(one for one in found if one.startswith(word)))
