"""Resolving `${...}` with OmegaConf, after checking that it stays small."""

import re
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from envfactory import limits
from envfactory.config.layers import is_interpolation
from envfactory.config.yaml_file import without_blanks
from envfactory.errors import ConfigError

_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")

Keys = tuple[str, ...]


def resolve(config: dict[str, Any]) -> dict[str, Any]:
    """The config with interpolations replaced. Every other value stays the object that it was."""
    values = dict(_walk(config, ()))
    if not (pending := {keys for keys, value in values.items() if is_interpolation(value)}):
        return config
    _refuse_blow_up(values, pending)
    try:
        return _fill(config, OmegaConf.create(without_blanks(config), flags={"allow_objects": True}), (), pending)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"{error.full_key}: {reason}. Correct it, or write \\${{ for a plain ${{.") from None


def _children(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items()) if isinstance(value, dict) else list(enumerate(value)) if type(value) is list else []


def _walk(value: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    yield keys, value
    for key, child in _children(value):
        yield from _walk(child, (*keys, str(key)))


def _fill(value: Any, node: Any, keys: Keys, pending: set[Keys]) -> Any:
    filled = {}
    for key, child in _children(value):
        path = (*keys, str(key))
        if path in pending:
            found = node[key]
            child = OmegaConf.to_container(found, resolve=True) if OmegaConf.is_config(found) else found
        elif _children(child):
            child = _fill(child, node[key], path, pending)
        filled[key] = child
    return filled if isinstance(value, dict) else list(filled.values())


def _refuse_blow_up(values: dict[Keys, Any], pending: set[Keys]) -> None:
    """References can nest just as aliases can."""
    budget = limits.YAML_NODES

    def visit(keys: Keys, depth: int) -> None:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > 2 * limits.NESTING:
            raise ConfigError(
                f"{'.'.join(keys)}: interpolations loop, or expand past the limit of {limits.YAML_NODES:,} values. "
                "Write the values out."
            )
        for key, _ in _children(values.get(keys)):
            visit((*keys, str(key)), depth + 1)
        for dots, target in _REFERENCE.findall(values[keys]) if keys in pending else ():
            visit((*(keys[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", target)), depth + 1)

    for keys in pending:
        visit(keys, 0)
