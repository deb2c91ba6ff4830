"""An experiment being built from another tool's config."""

import contextlib
import difflib
import functools
import textwrap
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from envfactory.config.yaml_file import as_yaml, escaped
from envfactory.envs.simulators import lookup
from envfactory.errors import ConfigError, printable
from envfactory.spaces.structure import Space
from envfactory.stages.params import Parameter, format_value, is_null
from envfactory.stages.spec import STACKS
from envfactory.stages.stack import fold_case, read_stacks

Piece = tuple[str, str, dict[str, Any]]  # a stack, a stage's type or name, and its parameters


class Imported:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.settings: dict[str, Any] = {}
        self.notes: list[str] = []
        self.stacks: dict[str, dict[str, Any]] = {stack: {} for stack in STACKS}

    def add(self, stack: str, kind: str, params: dict[str, Any]) -> None:
        stages = self.stacks[stack]
        name = kind if kind not in stages else f"{kind}_{len(stages) + 1}"
        stages[name] = params if name == kind or "_target_" in params else {"type": kind} | params

    @property
    def config(self) -> dict[str, Any]:
        hydra = {"hydra": self.settings["hydra"]} if "hydra" in self.settings else {}
        settings = {key: value for key, value in self.settings.items() if value != {} and key not in hydra}
        return escaped(settings | {stack: stages for stack, stages in self.stacks.items() if stages} | hydra)

    def checked(self) -> "Imported":
        read_stacks(self.stacks, import_targets=False)
        try:
            self.as_yaml()
        except Exception as error:
            raise ConfigError(f"it holds a value that an experiment file can't ({error}). Write it plainly.") from None
        return self

    def as_yaml(self) -> str:
        # A line break in a name would end the comment.
        texts = map(printable, [self.origin, *self.notes])
        comments = [f"# {line}\n" for text in texts for line in textwrap.wrap(text, 116, subsequent_indent="  ")]
        return "".join(comments) + as_yaml(self.config)

    def look_at(self, env_id: str) -> tuple[Space, int | None]:
        """The env's observation space and registered step limit, if it can be made here.

        Imports nothing that a file names.
        """
        try:
            return _looked_at(env_id.removeprefix("ale_py:"))
        except ConfigError as error:
            self.notes.append(f"{env_id} was not looked at, and is taken to show no images: {error}")
            return None, None


@functools.cache
def _looked_at(env_id: str) -> tuple[Space, int | None]:
    if ":" in env_id:
        raise ConfigError("its module is not imported to find out")
    with warnings.catch_warnings(action="ignore"):
        env = lookup.find(env_id).make({}, registered_limit=True)
    with contextlib.closing(env):
        if lookup.kind_of(env) != "single":
            return None, None
        return env.observation_space, env.spec and env.spec.max_episode_steps


class Section:
    """A mapping of another tool's keys, which remembers the ones that were read."""

    def __init__(self, written: Any, known: Collection[str], path: str = "") -> None:
        self._prefix = f"{path}." if path else ""
        if not (is_null(written) or isinstance(written, Mapping)):
            raise ConfigError(f"{path} is {format_value(written):.60}, but must be a mapping.")
        self.left = fold_case({} if is_null(written) else written, known, self._prefix)
        for key in self.left:
            if key not in known and (near := difflib.get_close_matches(str(key).lower(), known, 1, cutoff=0.88)):
                raise ConfigError(f"{self._prefix}{key} is not a key that it reads. Did you mean {near[0]}?")

    def take(self, key: str, hint: Any, default: Any = None, least: float | None = None) -> Any:
        if key not in self.left:
            return default
        return Parameter(key, hint, default, least=least).read(self.left.pop(key), self._prefix + key)

    def split_off(self, keys: Collection[str]) -> dict[str, Any]:
        """Take those of `keys` that are there, as they are written."""
        return {key: self.left.pop(key) for key in list(self.left) if key in keys}

    def unread(self) -> list[str]:
        return [f"{self._prefix}{key}" for key in self.left]
