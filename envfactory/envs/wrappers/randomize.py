"""Drawing a simulator's attributes anew for each episode."""

import itertools
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from envfactory.arrays import Tree
from envfactory.envs.wrappers.derived import Derived
from envfactory.envs.wrappers.hooked import Hooked
from envfactory.envs.wrappers.hooks import Hooks
from envfactory.envs.wrappers.memory import random_memory, recall_random
from envfactory.envs.wrappers.rendering import STATE
from envfactory.errors import ConfigError, located, suggest
from envfactory.spaces.structure import Space, box, dict_space
from envfactory.stages.params import format_value, param
from envfactory.stages.wrapper import Site

DRAWS = "randomize"  # in `info`


class Randomize(Hooked, family="wrapper", name="randomize"):
    """Before each reset, draw attributes of the simulator evenly from `[low, high]`.

    A path starts at `env.unwrapped`, and its parts are attributes, keys or indices, as in `model.opt.gravity.2`.
    Each element of an array is drawn by itself, and either end of a range may be a list with a number for each.
    An attribute that holds whole numbers is given whole numbers if both ends are written as such.
    What MuJoCo and CartPole derive from the attributes is worked out again.
    `info["randomize"]` has each attribute's value for the episode, by path.
    """

    attributes: dict[str, Any] = param("`[low, high]` by path; a path may also be written as nested keys")
    relative: bool = param("draw a factor for the value that the simulator was made with", default=False)
    observe: str | None = param(
        "show the values as a vector under this key; an observation that is no Dict goes under `state`", default=None
    )

    default_when = "training"
    live = ("attributes", "relative")

    def __post_init__(self) -> None:
        self._ranges = {}
        for path, written in _by_path(self.attributes).items():
            with located(f"attributes.{path}"):
                self._ranges[path] = _read_range(written)
        if not self._ranges:
            raise ConfigError("attributes is empty. Name one with its range, as in attributes.gravity=[8,12].")

    def hooks(self, env: Any, site: Site) -> Hooks:
        draws = []
        for path, (low, high) in self._ranges.items():
            with located(f"attributes.{path}"):
                draws.append(_Draw(_Attribute(env.unwrapped, path), low, high, self.relative))
        return _Draws(draws, self.observe, self.spec.is_due(site.evaluation))

    def prepare(self, layer: Any) -> Callable[[], None]:
        draws = {one.attribute.path: one for one in layer.hooks.draws}
        if other := self._ranges.keys() ^ draws.keys():
            raise ConfigError(
                f"attributes.{min(other)} can't be added or removed in a live env. "
                "Make the env with it, with equal ends for as long as it should not vary."
            )
        ranges = {}
        for path, (low, high) in self._ranges.items():
            with located(f"attributes.{path}"):
                ranges[draws[path]] = draws[path].checked(low, high, self.relative)

        def commit() -> None:
            for one, new in ranges.items():
                one.range = new

        return commit


def _by_path(nest: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Hydra turns the dots of an override into nested keys, which come after a file's dotted ones and replace them."""
    ranges: dict[str, Any] = {}
    for key, entry in nest.items():
        path = prefix + re.sub(r"\[(.*?)\]", r".\1", str(key))
        ranges |= _by_path(entry, f"{path}.") if isinstance(entry, Mapping) else {path: entry}
    return ranges


def _read_range(written: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        low, high = (_numbers(end) for end in (written if isinstance(written, list | tuple) else ()))
        ordered = (low <= high).all()
    except (TypeError, ValueError):
        raise ConfigError(
            f"the range is {format_value(written):.80}. Write [low,high], with two finite numbers or two equally "
            "long lists of them."
        ) from None
    if not ordered:
        raise ConfigError(f"the range {format_value(written):.80} is upside down. Write the lower end first.")
    return low, high


def _numbers(written: Any) -> np.ndarray:
    numbers = np.asarray(written)
    if numbers.dtype.kind not in "iu":
        numbers = numbers.astype(float)
    if not np.isfinite(numbers).all():
        raise ValueError
    return numbers


class _Attribute:
    """A place in a simulator. It is looked up anew each time, since a reset may rebuild what holds it."""

    def __init__(self, simulator: Any, path: str) -> None:
        self._simulator, self.path = simulator, path

    def read(self) -> Any:
        return _entry(*self._place())

    def write(self, value: Any) -> None:
        holder, name = self._place()
        try:
            if _is_attribute(holder, name):
                setattr(holder, name, value)
            else:
                holder[_key(holder, name)] = value
        except (AttributeError, TypeError, ValueError) as error:
            raise ConfigError(f"it can't be set ({error}). Name the attribute that it comes from.") from None

    def holders(self) -> list[Any]:
        """From the simulator down to what holds the attribute."""
        return list(itertools.accumulate(self.path.split(".")[:-1], _entry, initial=self._simulator))

    def _place(self) -> tuple[Any, str]:
        return self.holders()[-1], self.path.rpartition(".")[2]


def _is_attribute(holder: Any, name: str) -> bool:
    return not isinstance(holder, Mapping) and hasattr(holder, name)


def _key(holder: Any, name: str) -> str | int:
    is_index = re.fullmatch(r"-?\d+", name) and not (isinstance(holder, Mapping) and name in holder)
    return int(name) if is_index else name


def _entry(holder: Any, name: str) -> Any:
    if _is_attribute(holder, name):
        return getattr(holder, name)
    try:
        return holder[_key(holder, name)]
    except (LookupError, TypeError, ValueError):
        if isinstance(holder, list | tuple | np.ndarray):
            fix = f"Give an index below {len(holder)}."
        else:
            known = holder if isinstance(holder, Mapping) else [one for one in dir(holder) if one[0] != "_"]
            fix = suggest(name, known)
        raise ConfigError(f"{type(holder).__name__} has no {name}. {fix}") from None


class _Range(NamedTuple):
    low: np.ndarray
    high: np.ndarray
    relative: bool
    whole: bool


class _Draw:
    """One attribute with its range, and a random stream that no other attribute disturbs."""

    def __init__(self, attribute: _Attribute, low: np.ndarray, high: np.ndarray, relative: bool) -> None:
        self.attribute, original = attribute, attribute.read()
        self._type, self._original = type(original), _numeric(original)
        self.range = self.checked(low, high, relative)
        attribute.write(original)  # shows now whether it can be set
        self._random, self.drawn = np.random.default_rng(), self._original

    def checked(self, low: np.ndarray, high: np.ndarray, relative: bool) -> _Range:
        for end in (low, high):
            if end.ndim and end.shape != self._original.shape[-end.ndim :]:
                raise ConfigError(
                    f"it has shape {self._original.shape}, but an end of its range has shape {end.shape}. "
                    "Give one number for all, or one for each."
                )
        holds_whole = self._original.dtype.kind in "iu"
        whole = holds_whole and not relative and low.dtype.kind == high.dtype.kind == "i"
        if holds_whole and not whole and issubclass(self._type, np.ndarray):
            raise ConfigError("it is an array of whole numbers. Write its range in whole numbers, without relative.")
        return _Range(low, high, relative, whole)

    def draw(self, seed: int | None) -> None:
        if seed is not None:
            self._random = np.random.default_rng([seed, zlib.crc32(self.attribute.path.encode())])
        value: np.ndarray
        low, high, relative, whole = self.range
        if whole:
            value = self._random.integers(low, high, self._original.shape, endpoint=True)
        else:
            value = self._random.uniform(low, high, self._original.shape)
        self.attribute.write(self._as_held(value * self._original if relative else value))

    def check(self) -> None:
        if not np.array_equal(self.attribute.read(), self.drawn):
            raise ConfigError(
                f"wrappers.randomize: the env's reset overwrites {self.attribute.path}, so a draw would have no "
                "effect. Name the attribute that it comes from."
            )

    def memory(self) -> dict[str, Tree]:
        value = np.array(self.attribute.read(), np.int64 if self.range.whole else np.float64)
        return {"value": value, "random": random_memory(self._random)}

    def recall(self, memory: dict[str, Tree]) -> None:
        self.attribute.write(self._as_held(memory["value"]))
        recall_random(self._random, memory["random"])

    def _as_held(self, value: np.ndarray) -> Any:
        if issubclass(self._type, np.ndarray):
            return np.asarray(value, self._original.dtype)
        return tuple(value.tolist()) if issubclass(self._type, tuple) else value.tolist()


def _numeric(value: Any) -> np.ndarray:
    try:
        if (numbers := np.array(value)).dtype.kind in "iuf":
            return numbers
    except ValueError:  # a ragged list
        pass
    raise ConfigError(f"it is {value!r:.60}, but must be a number or an array of numbers. Name one inside it.")


class _Draws(Hooks):
    name_in_checkpoints = "randomize"

    def __init__(self, draws: list[_Draw], entry: str | None, is_due: bool) -> None:
        """Unless it `is_due`, it only shows the values that the simulator has."""
        self.draws, self._derived = sorted(draws, key=lambda one: one.attribute.path), Derived()
        self._entry, self._is_due = entry, is_due
        self._read()

    def shown_space(self, space: Space) -> Space:
        if not self._entry:
            return space
        entries = space.spaces if isinstance(space, spaces.Dict) else {STATE: space}
        if self._entry in entries:
            raise ConfigError(f"the observation already has an entry {self._entry}. Give observe another name.")
        # Unbounded, so that an update may widen the ranges.
        return dict_space({**entries, self._entry: box(-np.inf, np.inf, np.float32, self._vector.shape)})

    def shown(self, observation: Tree, space: Space) -> Tree:
        if not self._entry:
            return observation
        entries = observation if isinstance(space, spaces.Dict) else {STATE: observation}
        return {**entries, self._entry: self._vector.copy()}

    def noted(self, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, DRAWS: info.get(DRAWS, {}) | self._by_path}

    def before_reset(self, seed: int | None) -> None:
        if self._is_due:
            for one in self.draws:
                one.draw(seed)
            self._derive()

    def _read(self) -> None:
        for one in self.draws:
            one.drawn = np.array(one.attribute.read())
        self._by_path = {one.attribute.path: one.drawn if one.drawn.ndim else one.drawn.item() for one in self.draws}
        self._vector = np.concatenate([one.drawn.ravel() for one in self.draws], dtype=np.float32)

    def _derive(self) -> None:
        names = {one.attribute.path.rpartition(".")[2] for one in self.draws}
        self._derived.refresh([holder for one in self.draws for holder in one.attribute.holders()], names)
        self._read()

    def after_reset(self) -> None:
        if not self._is_due:
            self._read()
        for one in self.draws:
            one.check()

    def memory(self) -> dict[str, Tree]:
        return {one.attribute.path: one.memory() for one in self.draws}

    def recall(self, memory: dict[str, Tree]) -> None:
        for one in self.draws:
            one.recall(memory[one.attribute.path])
        self._derive()
