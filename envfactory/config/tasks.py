"""`per_env`: what differs from one env of a vector env to the next."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from envfactory.config.yaml_file import without_blanks
from envfactory.errors import ConfigError
from envfactory.stages.params import Declared, is_null, param, parameters, read_parameters
from envfactory.stages.stack import fold_case


class Entry(Declared):
    env: str | None = param("another simulator than the config's", default=None)
    env_kwargs: dict | None = param("arguments laid over the config's `env_kwargs`", default=None)
    reset_options: dict | None = param("options laid over the config's `reset_options`", default=None)


@dataclass(frozen=True)
class Task:
    """What one env is made and reset with."""

    env: str | None
    env_kwargs: dict[str, Any]
    reset_options: dict[str, Any]

    def with_entry(self, entry: Mapping[str, Any]) -> "Task":
        return Task(
            entry.get("env", self.env),
            _laid_over(self.env_kwargs, entry.get("env_kwargs", {})),
            _laid_over(self.reset_options, entry.get("reset_options", {})),
        )


def _laid_over(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _laid_over(old.get(key), value) for key, value in new.items()}


def read_per_env(written: Any) -> list[dict[str, Any]]:
    """The entries, each with only the keys that it sets."""
    if is_null(written):
        return []
    if not isinstance(written, list | tuple):
        raise ConfigError(
            f"per_env is {written!r:.60}, but must be a whole list of entries, as in "
            "per_env=[{env_kwargs:{g:5}},{env_kwargs:{g:10}}]."
        )
    return [_read_entry(entry, f"per_env.{place}") for place, entry in enumerate(written)]


def _read_entry(written: Any, path: str) -> dict[str, Any]:
    if is_null(written):
        return {}
    if not isinstance(written, Mapping):
        raise ConfigError(f"{path} is {written!r:.60}, but must be a mapping, such as {{env: CartPole-v1}}.")
    entry = read_parameters(Entry, fold_case(written, parameters(Entry), f"{path}."), path)
    if strays := [name for name in entry["env_kwargs"] or () if not isinstance(name, str)]:
        raise ConfigError(f"{path}.env_kwargs has the key {strays[0]!r}, which is not the name of an argument.")
    return {key: without_blanks(value) for key, value in entry.items() if value}
