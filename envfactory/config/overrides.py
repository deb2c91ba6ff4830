"""Overrides, in Hydra's grammar, as edits of a config."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from envfactory import limits
from envfactory.config.layers import merge, tidy
from envfactory.errors import ConfigError, suggest
from envfactory.stages.params import format_value
from envfactory.stages.spec import STACKS
from envfactory.stages.stack import ORDER

SEARCH_PATH = "hydra.searchpath"

# Text that Hydra's grammar would want quoted, but that can only be one plain value: a path with accents, say.
_PLAIN_TEXT = re.compile(r"(?P<key>[\w.+/@-]+)=(?P<value>(?![a-z_]+\()[^,\[\]{}'\"][^,{}\"]*)")


def parse(line: str, loader: Any = None) -> Override:
    """`loader` answers `glob(...)`."""
    if sum(map(line.count, "[{(")) > limits.NESTING and _depth(line) > limits.NESTING:
        raise ConfigError(f"the override {line:.60}... is nested past the limit of {limits.NESTING} levels.")
    parser = OverridesParser.create(loader)
    try:
        return parser.parse_overrides([line])[0]
    except HydraException as error:
        if plain := _PLAIN_TEXT.fullmatch(line):
            return (
                parse(f'{plain["key"]}="{plain["value"]}"', loader) if not line.endswith("\\") else _refuse(line, error)
            )
        return _refuse(line, error)


def _refuse(line: str, error: Exception) -> Override:
    raise ConfigError(
        f"the override {line} can't be read ({str(error).splitlines()[0]}). Write key=value, key=[a,b] or "
        "key={a:1}, and put quotes round text that has commas or brackets."
    ) from None


def _depth(line: str) -> int:
    depth = deepest = 0
    for character in line:
        depth += (character in "[{(") - (character in "]})")
        deepest = max(deepest, depth)
    return deepest


def is_hydra(override: Override) -> bool:
    return override.key_or_group == "hydra" or override.is_hydra_override()


def search_path_override(folders: Sequence[str]) -> str:
    """What `--config-dir` stands for."""
    quoted = [QuotedString(str(Path(folder).expanduser().absolute()), Quote.single).with_quotes() for folder in folders]
    return f"{SEARCH_PATH}=[{','.join(quoted)}]"


def search_path(parsed: Sequence[Override]) -> list[Path]:
    """The user's folders of experiments and options."""
    folders = []
    for override in parsed:
        if override.key_or_group != SEARCH_PATH:
            continue
        if not isinstance(entries := override.value(), list):
            raise ConfigError(f"{override.input_line} must be a list of folders, as in {SEARCH_PATH}=[conf].")
        folders += [str(entry).removeprefix("file://") for entry in entries]
    # Entries such as pkg://... are for Hydra's own groups.
    paths = [Path(folder).expanduser() for folder in folders if "://" not in folder]
    if missing := [path for path in paths if not path.is_dir()]:
        raise ConfigError(f"{missing[0]} is not a folder. Check the path in --config-dir or {SEARCH_PATH}.")
    return paths


def as_layer(override: Override) -> dict[str, Any]:
    """The override as if a file had written it."""
    keys = override.key_or_group.split(".")
    if len(keys) > limits.NESTING:
        raise ConfigError(f"the override {override.input_line:.60}... is nested past the limit of {limits.NESTING}.")
    value: Any = override.value()
    for key in reversed(keys):
        value = {key: value}
    return tidy(value)


class Editor:
    """Applies overrides in order. None needs a `+`."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._switched_off: set[str] = set()
        self._ordered: set[str] = set()

    def apply(self, override: Override) -> None:
        if override.package is not None:
            raise ConfigError(f"{override.input_line} names a package. Leave out @{override.package}.")
        if override.is_delete():
            self._delete(override.key_or_group)
            return
        layer = as_layer(override)
        [(stack, stages)] = layer.items()
        for name, entry in stages.items() if stack in STACKS and isinstance(stages, dict) else ():
            path = f"{stack}.{name}"
            if name == ORDER:
                self._ordered.add(stack)
            elif entry is False:
                self._switched_off.add(path)
            elif path in self._switched_off:
                raise ConfigError(
                    f"{path}=false removes the stage, and {override.input_line} would put it back. "
                    f"To switch it off and keep its parameters, write {path}.enabled=false."
                )
        merge(self._config, layer, extends_order=stack not in self._ordered)

    def _delete(self, path: str) -> None:
        *parents, last = keys = path.split(".")
        node: Any = self._config
        for depth, key in enumerate(keys):
            if not isinstance(node, dict) or key not in node:
                known = suggest(key, node) if isinstance(node, dict) else f"It is {format_value(node)}."
                raise ConfigError(f"~{path}: {'.'.join(keys[:depth]) or 'the config'} has no {key} to remove. {known}")
            parent, node = node, node[key]
        if len(parents) == 1 and parents[0] in STACKS and last != ORDER:
            parent[last] = False  # not forgotten, since `order`, `before` or `after` may still name it
        else:
            del parent[last]
