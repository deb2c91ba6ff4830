"""Where Hydra's defaults list finds files: ours in `conf/`, and a user's beside their experiment file.

This is a repository of our own rather than Hydra's global one, so composing is safe in threads and inside a
host's Hydra app, and every file goes through our reader.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra.core.default_element import ConfigDefault, GroupDefault, InputDefault
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from envfactory.config.layers import GROUPS, is_choice, tidy
from envfactory.config.presets import CONF, options
from envfactory.config.yaml_file import read_yaml
from envfactory.errors import ConfigError, located, suggest
from envfactory.stages.params import format_value, is_null

PRIMARY = "envfactory"
_SELF = "_self_"


@dataclass
class Document:
    name: str  # for errors
    layer: dict[str, Any]
    bases: list[str] = field(default_factory=list)  # keys of the experiments that it builds on
    choices: dict[str, str] = field(default_factory=dict)  # by group, with Hydra's own such as hydra/launcher
    self_first: bool = False


class Library(ConfigRepository):
    """Serves the primary config, `<group>/<option>` and `experiment/<key>` to Hydra."""

    def __init__(self, folder: Path | None = None) -> None:
        self.sources = []
        self.folders = [*([folder] if folder else []), CONF]
        self.documents: dict[str, Document] = {}
        self.experiment: str | None = None  # the key of the one that the primary config selects
        self._keys: dict[Path, str] = {}
        self._opening: list[Path] = []

    def options(self, group: str) -> dict[str, Path]:
        """A user's option hides ours of the same name."""
        return {name: path for folder in reversed(self.folders) for name, path in options(group, folder).items()}

    def option(self, group: str, name: str) -> str:
        found = self.options(group)
        for spelling in (name, name.lower()):
            if spelling in found:
                return spelling
        raise ConfigError(f"{group} has no option {name}. {suggest(name, found)}")

    def add_file(self, path: Path) -> str:
        """Read an experiment file and all that it builds on. Returns its option name in the group `experiment`."""
        real = Path(os.path.realpath(path))
        if real in self._opening:
            raise ConfigError(f"{path} builds on itself, through defaults. Remove the loop.")
        if real not in self._keys:
            self._opening.append(real)
            written = read_yaml(path)
            with located(path):
                self._keys[real] = self.add_mapping(written, str(path), path)
            self._opening.pop()
        return self._keys[real]

    def add_mapping(self, written: Mapping[Any, Any], name: str = "", path: Path | None = None) -> str:
        document = Document(name, tidy(written))
        entries = document.layer.pop("defaults", None)
        if not is_null(entries) and not isinstance(entries, list | tuple):
            raise ConfigError(f"defaults is {format_value(entries)}, but must be a list, such as [connectors: flat].")
        entries = list(entries or [])
        document.self_first = _SELF in entries[:-1]
        named = [group for group in ("experiment", *GROUPS) if is_choice(document.layer.get(group))]
        for entry in entries + [{group: document.layer.pop(group)} for group in named]:
            self._read_default(document, entry, path)
        key = f"_{len(self.documents)}"
        self.documents[f"experiment/{key}"] = document
        return key

    def _read_default(self, document: Document, entry: Any, path: Path | None) -> None:
        if entry == _SELF:
            return
        if isinstance(entry, str):
            group, _, name = entry.lstrip("/").partition("/")
            entry = {group: name} if name and group in ("experiment", *GROUPS) else {"experiment": entry}
        if not isinstance(entry, Mapping) or len(entry) != 1:
            raise ConfigError(f"defaults has the entry {format_value(entry)}. Write each as `- group: option`.")
        [(key, name)] = entry.items()
        group = str(key).lower().removeprefix("override ").strip().lstrip("/")
        if group == "experiment":
            document.bases.append(self.add_file(self._find_base(str(name), path)))
        elif group.startswith("hydra/"):
            document.choices[group] = name
        elif group not in GROUPS:
            raise ConfigError(f"defaults names {key}, which is not a group. {suggest(group, GROUPS)}")
        elif group in document.choices:
            raise ConfigError(f"{group} is chosen twice, as {document.choices[group]} and as {name}. Keep one.")
        else:
            document.choices[group] = self.option(group, default_option(group) if is_null(name) else format_value(name))

    def _find_base(self, name: str, path: Path | None) -> Path:
        beside = [] if path is None else [path.parent / f"{name}{suffix}" for suffix in ("", ".yaml", ".yml")]
        # A user's mujoco.yaml may build on ours.
        for candidate in [*beside, *(options("experiment", folder).get(name.lower()) for folder in self.folders)]:
            if candidate and candidate.is_file() and not (path and candidate.samefile(path)):
                return candidate
        raise ConfigError(
            f"defaults names {name}, which is neither a file beside this one nor an experiment. "
            + suggest(name, self.options("experiment"))
        )

    def load_config(self, config_path: str) -> ConfigResult:
        defaults: list[InputDefault] = [ConfigDefault(path=_SELF)]
        if config_path == PRIMARY:
            defaults += [GroupDefault(group=group, value=default_option(group)) for group in GROUPS]
            defaults += [GroupDefault(group="experiment", value=self.experiment)] if self.experiment else []
        elif config_path.startswith("experiment/"):
            document = self.documents[config_path]
            bases: list[InputDefault] = [ConfigDefault(path=base) for base in dict.fromkeys(document.bases)]
            defaults = defaults + bases if document.self_first else bases + defaults
            defaults += [
                GroupDefault(group=f"/{group}", value=name, override=True)
                for group, name in document.choices.items()
                if group in GROUPS
            ]
        elif config_path not in self.documents:
            group, _, name = config_path.partition("/")
            path = self.options(group)[name]
            written = read_yaml(path)
            with located(path):
                self.documents[config_path] = Document(str(path), tidy({group: written}))
        # Hydra only orders the files; we merge their contents, so that written order and empty values survive.
        return ConfigResult(PRIMARY, config_path, OmegaConf.create(), {"package": "_global_"}, defaults)

    def group_exists(self, config_path: str) -> bool:
        return config_path in ("experiment", *GROUPS)

    def config_exists(self, config_path: str) -> bool:
        group, _, name = config_path.partition("/")
        return config_path in (PRIMARY, *self.documents) or name in self.options(group)


def default_option(group: str) -> str:
    return "random" if group == "learner" else "none"
