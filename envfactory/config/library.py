"""Finding and reading the files of a config: ours in `conf/`, and a user's in their own folders.

Nothing here touches Hydra's global state, so composing is safe in threads and inside a host's Hydra app.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envfactory.config.layers import GROUPS, is_choice, tidy
from envfactory.config.presets import BASE, CONF, options
from envfactory.config.yaml_file import read_yaml
from envfactory.errors import ConfigError, located, suggest
from envfactory.stages.params import format_value, is_null

_SELF = "_self_"


@dataclass(eq=False)
class Document:
    name: str  # for errors
    layer: dict[str, Any]
    bases: list["Document"] = field(default_factory=list)  # the experiments that it builds on
    choices: dict[str, str] = field(default_factory=dict)  # by group, with Hydra's own such as hydra/launcher
    self_first: bool = False

    def in_merging_order(self) -> Iterator["Document"]:
        """Itself and all that it builds on, as Hydra orders a defaults list."""
        bases = [one for base in dict.fromkeys(self.bases) for one in base.in_merging_order()]
        return iter([self, *bases] if self.self_first else [*bases, self])

    def all_choices(self) -> dict[str, str]:
        """Its own choice wins over a base's, and a later base's over an earlier one's."""
        inherited = {group: name for base in dict.fromkeys(self.bases) for group, name in base.all_choices().items()}
        return inherited | self.choices


class Library:
    def __init__(self, beside: Path | None = None, search_path: Sequence[Path] = ()) -> None:
        """`beside` is the folder of the user's experiment file."""
        self._search_path = search_path
        self._folders = [*([beside] if beside else []), *search_path, CONF]
        self._read: dict[Path, Document] = {}
        self._opening: list[Path] = []

    def options(self, group: str) -> dict[str, Path]:
        """A user's option hides ours of the same name."""
        return {name: path for folder in reversed(self._folders) for name, path in options(group, folder).items()}

    def option(self, group: str, name: str) -> str:
        found = self.options(group)
        for spelling in (name, name.lower()):
            if spelling in found:
                return spelling
        raise ConfigError(f"{group} has no option {name}. {suggest(name, found)}")

    def read_option(self, group: str, name: str) -> Document:
        path = self.options(group)[name]
        written = read_yaml(path)
        with located(path):
            return Document(str(path), tidy({group: written}))

    def experiments(self, name: str) -> Iterator[Path]:
        """The files that an experiment's name may mean, the user's first."""
        for folder in self._folders:
            found = options("experiment", folder)
            if folder in self._search_path:  # a Hydra app keeps its experiments beside the groups' folders
                found = options("", folder) | found
            yield from (found[spelling] for spelling in (name, name.lower()) if spelling in found)

    def read_file(self, path: Path) -> Document:
        """An experiment file, with all that it builds on."""
        real = Path(os.path.realpath(path))
        if real in self._opening:
            raise ConfigError(f"{path} builds on itself, through defaults. Remove the loop.")
        if real not in self._read:
            self._opening.append(real)
            written = read_yaml(path)
            with located(path):
                self._read[real] = self.read_mapping(written, str(path), path)
            self._opening.pop()
        return self._read[real]

    def read_mapping(self, written: Mapping[Any, Any], name: str = "", path: Path | None = None) -> Document:
        document = Document(name, tidy(written))
        entries = document.layer.pop("defaults", None)
        if not is_null(entries) and not isinstance(entries, list | tuple):
            raise ConfigError(f"defaults is {format_value(entries)}, but must be a list, such as [connectors: flat].")
        entries = list(entries or [])
        document.self_first = _SELF in entries[:-1]
        named = [group for group in ("experiment", *GROUPS) if is_choice(document.layer.get(group))]
        for entry in entries + [{group: document.layer.pop(group)} for group in named]:
            self._read_default(document, entry, path)
        return document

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
            document.bases += self._bases(str(name), path)
        elif group.startswith("hydra/"):
            document.choices[group] = name
        elif group not in GROUPS:
            raise ConfigError(f"defaults names {key}, which is not a group. {suggest(group, GROUPS)}")
        elif group in document.choices:
            raise ConfigError(f"{group} is chosen twice, as {document.choices[group]} and as {name}. Keep one.")
        else:
            document.choices[group] = self.option(group, default_option(group) if is_null(name) else format_value(name))

    def _bases(self, name: str, path: Path | None) -> list[Document]:
        beside = [] if path is None else [path.parent / f"{name}{suffix}" for suffix in ("", ".yaml", ".yml")]
        # A user's mujoco.yaml may build on ours.
        for candidate in [*beside, *self.experiments(name)]:
            if candidate.is_file() and not (path and candidate.samefile(path)):
                return [self.read_file(candidate)]
        if name == BASE:  # as the file would start in a Hydra app
            return []
        raise ConfigError(
            f"defaults names {name}, which is neither a file beside this one nor an experiment. "
            + suggest(name, self.options("experiment"))
        )


def default_option(group: str) -> str:
    return "random" if group == "learner" else "none"
