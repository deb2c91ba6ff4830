"""What each simulator's own file provides: a batch of envs that never restarts by itself."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import tree

from envfactory.arrays import Array, Library, Mask, Tree
from envfactory.errors import ConfigError, suggest
from envfactory.imports import require
from envfactory.spaces.structure import Space

World = Any  # all that a pure simulator remembers; None for one that remembers by itself
Info = dict[str, Tree]  # an array over the envs under each key, and in a game a dict of them under each agent
Carry = TypeVar("Carry")


@dataclass(frozen=True)
class Order:
    """What the config asks for."""

    task: str
    count: int
    arguments: dict[str, Any]
    device: str | None
    seed: int | None  # for what is drawn once, as the simulator is made
    limit: int | None  # the frames that a `time_limit` allows, which replace the simulator's default

    def check_task(self, known: Iterable[str]) -> None:
        if self.task not in (known := list(known)):
            raise ConfigError(f"there is no task {self.task}. {suggest(self.task, known)}")

    def check_arguments(self, known: Iterable[str]) -> None:
        known = sorted(known)
        for name in self.arguments:
            if name not in known:
                raise ConfigError(f"env_kwargs.{name} is not one of its parameters. {suggest(name, known)}")

    def torch_library(self, default: str) -> Library:
        try:
            return Library.of(require("torch").zeros(0, device=self.device or default))
        except (RuntimeError, AssertionError) as error:
            raise ConfigError(f"device is {self.device or default}, which torch can't use: {error}") from None


class Frame(NamedTuple):
    """One step. In a game, rewards and flags have a column for each agent, and the state is the last observation."""

    observations: Tree
    rewards: Array
    terminated: Array
    truncated: Mask
    info: Info


class Simulator:
    """A subclass is made from an `Order`. Its spaces are of one env, and it never writes to an array that it gave."""

    env: Any  # the library's own
    library: Library
    observation_space: Space
    action_space: Space
    max_steps: int | None = None  # its episodes are truncated for it after so many frames
    possible_agents: tuple[str, ...] = ()

    def reset(self, world: World, rows: Array, seed: Any) -> tuple[World, Tree, Info]:
        """Start the envs flagged in `rows`; the others' results are ignored. The first call has all, and a seed."""
        raise NotImplementedError

    def step(self, world: World, actions: Tree) -> tuple[World, Frame]:
        """During a frame skip, envs that have ended are stepped too, and their results are ignored."""
        raise NotImplementedError

    def notes(self) -> dict[str, Any]:
        """Entries for `info` that are about the whole batch, after a step or a reset."""
        return {}

    def render(self) -> Any:
        return None

    def close(self) -> None:
        pass

    # Control flow, which a simulator of pure functions replaces with its compiler's.

    def compiled(self, function: Callable[..., Carry]) -> Callable[..., Carry]:
        return function

    def repeat(self, times: int, body: Callable[[Carry], Carry], carry: Carry) -> Carry:
        for _ in range(times):
            carry = body(carry)
        return carry

    def if_any(self, flags: Array, body: Callable[[Carry], Carry], carry: Carry) -> Carry:
        return body(carry) if self.library.any(flags) else carry


def with_state(library: Library, observations: Sequence[Tree]) -> Tree:
    """For a game with no global state of its own: the agents' observations, and then all of them joined."""
    flat = [library.xp.reshape(leaf, (leaf.shape[0], -1)) for leaf in tree.flatten(observations)]
    return *observations, library.xp.concat([library.cast(leaf, "float32") for leaf in flat], axis=1)


def parameters_of(*functions: Callable[..., Any]) -> set[str]:
    """The names that they take, where a class takes its bases' too if it passes on the rest."""
    names = set()
    for function in functions:
        for one in [base.__init__ for base in function.__mro__] if isinstance(function, type) else [function]:  # type: ignore[misc]
            found = inspect.signature(one).parameters.values()
            names |= {each.name for each in found if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
            if not any(each.kind is each.VAR_KEYWORD for each in found):
                break
    return names - {"self"}
