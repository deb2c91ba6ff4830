"""Composing an experiment and its overrides into one mapping."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from envfactory import limits
from envfactory.config import overrides
from envfactory.config.host import refuse_losses
from envfactory.config.interpolation import resolve
from envfactory.config.layers import GROUPS, is_choice, merge
from envfactory.config.library import Document, Library, default_option
from envfactory.config.presets import SUFFIXES
from envfactory.config.settings import Config, check
from envfactory.config.yaml_file import escaped
from envfactory.errors import ConfigError, located, suggest
from envfactory.stages.params import is_null

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Composition:
    config: dict[str, Any]  # not yet checked
    hydra: dict[str, Any]  # the files' `hydra` section
    hydra_overrides: list[str]  # the files' choices, such as hydra/launcher=joblib, then the command line's


@dataclass(frozen=True)
class Request:
    """An experiment name, a file, a mapping or nothing, and overrides."""

    source: Source | None
    overrides: tuple[str, ...] = ()

    @classmethod
    def of(cls, *arguments: Source) -> Self:
        """Text with `=`, or that starts with `~`, is an override, unless it is the name of a file."""
        sources = [argument for argument in arguments if not _is_override(argument)]
        if len(sources) > 1:
            raise ConfigError(
                f"{sources[1]!r:.60} is not an override, and the experiment is already {sources[0]!r:.60}. "
                "Write overrides as key=value, with no spaces."
            )
        return cls(next(iter(sources), None), tuple(str(one) for one in arguments if _is_override(one)))

    def config(self) -> Config:
        return check(self.compose().config)

    def library(self) -> Library:
        return self._library([overrides.parse(line) for line in self.overrides])

    def compose(self, interpolate: bool = True) -> Composition:
        parsed = [overrides.parse(line) for line in self.overrides]
        for override in parsed:
            if override.is_sweep_override():
                raise ConfigError(
                    f"{override.input_line} has several values. Use `envfactory sweep` to try each, "
                    "brackets for a list, or quotes for text."
                )
        library = self._library(parsed)
        choices, edits = _sort(library, [override for override in parsed if not overrides.is_hydra(override)])
        experiment = _read_experiment(library, self._experiment(parsed))
        documents = list(experiment.in_merging_order())
        config: dict[str, Any] = {}
        chosen = experiment.all_choices() | choices
        for group in GROUPS:
            _merge(config, library.read_option(group, chosen.get(group, default_option(group))))
        for place, document in enumerate(documents):
            # Choosing an option replaces the stack, also where an experiment underneath wrote stages inline.
            replaced = {*choices, *(group for later in documents[place + 1 :] for group in later.choices)}
            _merge(config, document, replaced)
        editor = overrides.Editor(config)
        for edit in edits:
            editor.apply(edit)
        hydra = config.pop("hydra", None) or {}
        if not isinstance(hydra, dict):
            raise ConfigError(f"hydra is {hydra!r}, but must be a mapping of Hydra's own settings.")
        from_files = {group: name for one in documents for group, name in one.choices.items() if group not in GROUPS}
        typed = [str(override.input_line) for override in parsed if overrides.is_hydra(override)]
        lines = [f"{group}={name}" for group, name in from_files.items()]
        return Composition(resolve(config) if interpolate else config, hydra, lines + typed)

    def _experiment(self, parsed: Sequence[Override]) -> Source | None:
        """The source, or what `experiment=` names in its place."""
        chosen = [str(one.value()) for one in parsed if one.key_or_group.lower() == "experiment"]
        if chosen and self.source is not None:
            raise ConfigError(
                f"experiment={chosen[-1]} was given beside {self.source!r:.60}. Give one; "
                f"to build on it, put `defaults: [{chosen[-1]}]` in your file."
            )
        return chosen[-1] if chosen else self.source

    def _library(self, parsed: Sequence[Override]) -> Library:
        path = _as_path(self._experiment(parsed))
        return Library(path and path.parent, overrides.search_path(parsed))


def _as_path(source: Source | None) -> Path | None:
    if isinstance(source, os.PathLike):
        return Path(source).expanduser()
    if isinstance(source, str):
        path = Path(os.path.expanduser(source))
        if path.suffix.lower() in (*SUFFIXES, ".json") or os.path.isfile(path):
            return path
    return None


def _read_experiment(library: Library, source: Source | None) -> Document:
    if path := _as_path(source):
        return library.read_file(path)
    if source is None:
        return Document("", {})
    if isinstance(source, Mapping):
        refuse_losses(source)
        return library.read_mapping(_plain(source))
    if not isinstance(source, str):
        raise ConfigError(f"{source!r:.60} is not an experiment name, a YAML path, a mapping or an override.")
    if path := next(library.experiments(source), None):
        return library.read_file(path)
    nearest = suggest(source, library.options("experiment"))
    raise ConfigError(f"{source} is neither an experiment nor a file. {nearest} For an env id, write env={source}.")


def _merge(config: dict[str, Any], document: Document, leave_out: Collection[str] = ()) -> None:
    with located(document.name or "the mapping"):
        merge(config, {key: part for key, part in document.layer.items() if key not in leave_out})


def _is_override(argument: Any) -> bool:
    if not isinstance(argument, str) or os.path.isfile(os.path.expanduser(argument)):
        return False
    return "=" in argument or (argument.startswith("~") and "/" not in argument)


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy in dicts and lists, with a host app's interpolations resolved where they were written."""
    if depth > limits.NESTING:
        raise ConfigError(f"the mapping is nested past the limit of {limits.NESTING} levels.")
    if OmegaConf.is_config(value):
        try:
            return escaped(OmegaConf.to_container(value, resolve=True, throw_on_missing=True))
        except OmegaConfBaseException as error:
            raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    if type(value) is list:
        return [_plain(item, depth + 1) for item in value]
    # A Dict space is a Mapping too, and must reach its wrapper as it is.
    if isinstance(value, dict) or depth == 0:
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    return value


def _sort(library: Library, parsed: Sequence[Override]) -> tuple[dict[str, str], list[Override]]:
    """Choices of a group's option, and edits. As in Hydra, choices come first wherever they are written."""
    choices, edits = {}, []
    for override in parsed:
        group, value = override.key_or_group.lower(), override.value()
        if group == "experiment":
            continue
        if group in GROUPS and (override.is_delete() or is_null(value)):
            choices[group] = default_option(group)
        elif group in GROUPS and is_choice(value):
            choices[group] = library.option(group, str(value))
        else:
            edits.append(override)
    return choices, edits
