"""Parameters declared once, as dataclass fields, and read from what people type."""

import dataclasses
import functools
import inspect
import math
import re
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, Literal, dataclass_transform

import numpy as np
import tree

from envfactory.errors import ConfigError, suggest


class Blank(str):
    """A YAML value left empty, as opposed to a written `null` or `""`."""


def param(
    doc: str, *, default: Any = MISSING, least: float | None = None, most: float | None = None, infinite: bool = False
) -> Any:
    """Declare a parameter of a stage or a learner, with its help text and the range that its numbers must lie in.

    Args:
        doc: What it means, in a few words.
        default: Without one, a config must set it.
        least: The smallest number allowed.
        most: The largest.
        infinite: Whether infinity is allowed.

    Examples:
        >>> class Fade(envfactory.Stage):
        ...     rate: float = envfactory.param("how fast", default=0.5, least=0, most=1)
    """
    return dataclasses.field(default=default, metadata={"doc": doc, "least": least, "most": most, "infinite": infinite})


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(param,))
class Declared:
    """A class whose annotated attributes are its parameters."""

    def __init_subclass__(cls) -> None:
        dataclass(kw_only=True, eq=False)(cls)


@dataclass(frozen=True)
class Parameter:
    name: str
    hint: Any
    default: Any = dataclasses.field(default_factory=lambda: MISSING)  # a plain MISSING would mean no default here
    doc: str = ""
    least: float | None = None
    most: float | None = None
    infinite: bool = True

    @property
    def required(self) -> bool:
        return self.default is MISSING

    def read(self, value: Any, path: str) -> Any:
        """The value as the declared type, or a `ConfigError` at `path`."""
        if isinstance(value, str) and not value:
            if self.default is None:
                return None
            fix = "" if self.required else f", or remove it to get the default, {format_value(self.default)}"
            raise ConfigError(f"{path} is empty. Give it {describe_type(self.hint)}{fix}.")
        try:
            typed = _convert(value, self.hint)
        except (ValueError, TypeError, OverflowError):
            words = [option for option in choices(self.hint) if isinstance(option, str)]
            hint = f" {suggest(value, words)}" if len(words) > 1 and isinstance(value, str) else ""
            raise ConfigError(f"{path} is {value!r:.80}, but must be {describe_type(self.hint)}.{hint}") from None
        for number in tree.flatten(typed):
            if isinstance(number, int | float) and (problem := self._out_of_range(number)):
                raise ConfigError(f"{path} is {format_value(typed)}, but must be {problem}.")
        return typed

    def _out_of_range(self, number: float) -> str | None:
        if self.least is not None and number < self.least:
            return f"at least {self.least:,}"
        if self.most is not None and number > self.most:
            return f"at most {self.most:,}"
        return "finite" if abs(number) == math.inf and not self.infinite else None


@functools.cache
def parameters(cls: Any) -> dict[str, Parameter]:
    hints = typing.get_type_hints(cls)
    return {
        field.name: Parameter(
            field.name,
            hints[field.name],
            field.default if field.default_factory is MISSING else field.default_factory(),
            **field.metadata,
        )
        for field in dataclasses.fields(cls)
        if field.init
    }


def read_parameters(cls: type, given: Mapping[Any, Any], path: str, also: tuple[str, ...] = ()) -> dict[str, Any]:
    """Every parameter of `cls`, typed, with defaults filled in. `also` are other keys allowed at `path`."""
    declared, prefix = parameters(cls), f"{path}." if path else ""
    for key, value in given.items():
        if key not in declared:
            name, colon, rest = str(key).partition(":")
            fix = f"Put a space after the colon: {name}: {rest}" if colon else suggest(key, [*declared, *also])
            raise ConfigError(f"{prefix}{key} (set to {value!r:.60}) is not a known key. {fix}")
    for name, parameter in declared.items():
        if parameter.required and name not in given:
            raise ConfigError(f"{prefix}{name} is missing. Set it to {describe_type(parameter.hint)}.")
    return {
        name: parameter.read(given[name], prefix + name) if name in given else parameter.default
        for name, parameter in declared.items()
    }


def read_arguments(function: Callable[..., Any], given: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Keyword arguments for someone else's callable. Text becomes a number or a flag where its signature wants one."""
    try:
        signature = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return dict(given)
    named = [name for name, entry in signature.items() if entry.kind not in (entry.VAR_KEYWORD, entry.VAR_POSITIONAL)]
    takes_any = any(entry.kind is entry.VAR_KEYWORD for entry in signature.values())
    arguments = {}
    for name, value in given.items():
        if name not in named and not takes_any:
            owner = getattr(function, "__name__", "it")
            raise ConfigError(
                f"{path}.{name} (set to {value!r:.60}) is not an argument of {owner}. {suggest(name, named)}"
            )
        hint = None
        if isinstance(value, str):
            hint = _scalar_hint(signature[name]) if name in named else _spelt_type(value)
        arguments[name] = Parameter(name, hint).read(value, f"{path}.{name}") if hint else value
    return arguments


def _spelt_type(text: str) -> Any:
    """Behind `**kwargs` there is no signature to ask, and a quoted "false" would count as true."""
    if text.lower() in ("true", "false"):
        return bool
    return int if re.fullmatch(r"-?(0|[1-9]\d*)", text) else float if re.fullmatch(r"-?\d*\.\d+", text) else None


def _scalar_hint(entry: inspect.Parameter) -> Any:
    annotation = entry.annotation
    words = (annotation.__name__ if isinstance(annotation, type) else str(annotation)).replace("typing.", "")
    if isinstance(entry.default, str) or any(word in words for word in ("str", "Literal", "Any")):
        return None
    options = {option.strip() for option in words.removeprefix("Optional[").rstrip("]").split("|")}
    options.add(type(entry.default).__name__)
    hint = bool if "bool" in options else float if "float" in options else int | float if "int" in options else None
    return hint | None if hint and options & {"None", "NoneType"} else hint


def alternatives(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def choices(hint: Any) -> list[Any]:
    return [word for one in alternatives(hint) if typing.get_origin(one) is Literal for word in typing.get_args(one)]


_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def as_flag(value: Any) -> bool | None:
    """True or False if the value spells one of them."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return _FLAGS.get(value.strip().lower()) if isinstance(value, str) else None


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))


def _convert(value: Any, hint: Any) -> Any:
    options = alternatives(hint)
    if types.NoneType in options and is_null(value):
        return None
    for option in options:
        try:
            return _convert_to(value, option)
        except (ValueError, TypeError, OverflowError):
            continue
    raise ValueError


def _convert_to(value: Any, hint: Any) -> Any:
    origin = typing.get_origin(hint) or hint
    if origin is Literal:
        return choices(hint)[[str(word).lower() for word in choices(hint)].index(str(value).strip().lower())]
    if origin in (tuple, list):
        items = value if isinstance(value, list | tuple | np.ndarray) else [value]
        return origin(_convert(item, (*typing.get_args(hint), Any)[0]) for item in items)
    if hint == dict[str, float] and isinstance(value, Mapping):
        return {str(key): _convert(number, float) for key, number in value.items()}
    if hint is bool:
        if (flag := as_flag(value)) is None:
            raise ValueError
        return flag
    if hint in (int, float):
        if isinstance(value, bool) or math.isnan(number := float(value)) or (hint is int and number != int(number)):
            raise ValueError
        exact = isinstance(value, int | np.integer) or (isinstance(value, str) and value.strip().isdecimal())
        return number if hint is float else int(value if exact else number)
    if hint is str:
        if isinstance(value, bool) or not (isinstance(value, str | int) or hasattr(value, "__fspath__")):
            raise ValueError
        return str(value)
    if hint is types.NoneType or (origin is dict and not isinstance(value, Mapping)):
        raise ValueError
    return value


def describe_type(hint: Any) -> str:
    def one(option: Any) -> str:
        origin = typing.get_origin(option) or option
        if origin is Literal:
            return ", ".join(map(str, choices(option)))
        if origin in (tuple, list):
            plural = {int: "whole numbers", float: "numbers", str: "names"}
            return f"a list of {plural.get((*typing.get_args(option), Any)[0], 'values')}"
        words = {int: "a whole number", float: "a number", bool: "true or false", str: "text", types.NoneType: "null"}
        words[dict[str, float]] = "a mapping of names to numbers"
        return words.get(option, "a mapping" if origin is dict else "a value")

    return " or ".join(map(one, alternatives(hint)))


def format_value(value: Any) -> str:
    """A value as it would be typed in an override."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{format_value(item)}" for key, item in value.items()) + "}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
