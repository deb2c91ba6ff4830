"""The stage protocol: a stage is written once, over a batch of rows, and knows nothing about environments."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np
from gymnasium import spaces

from envfactory.arrays import Array, Arrays, Tree
from envfactory.errors import ConfigError
from envfactory.spaces.flat import Columns
from envfactory.spaces.structure import Space
from envfactory.stages.params import Declared
from envfactory.stages.rows import Rows

# Family, then type name. A class enters by naming its type: `class Sign(BuiltIn, family="reward", name="sign")`.
_CLASSES: dict[str, dict[str, Any]] = {"wrapper": {}, "observation": {}, "reward": {}, "action": {}}
_HOMES = "envfactory.stages", "envfactory.envs.wrappers"


@functools.cache
def registry() -> dict[str, dict[str, Any]]:
    """A module registers its stages by being in one of the homes, which are searched when a name is first looked up."""
    for home in _HOMES:
        for module in pkgutil.iter_modules(importlib.import_module(home).__path__):
            if not module.name.startswith("_"):  # a private module may need an optional package
                importlib.import_module(f"{home}.{module.name}")
    return _CLASSES


class Registered(Declared):
    default_when: ClassVar[str] = "always"  # for a config that does not say

    def __init_subclass__(cls, family: str | None = None, name: str | None = None) -> None:
        super().__init_subclass__()
        if family and name and _CLASSES[family].setdefault(name, cls) is not cls:
            raise TypeError(f"there is already a {family} stage named {name}")


Result = TypeVar("Result")


class Peers(tuple[Space, ...]):
    """The spaces of one stage in all its groups, which remembers what was worked out from them."""

    def once(self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        if (function, arguments) not in (known := vars(self).setdefault("known", {})):
            known[function, arguments] = function(self, *arguments)
        return known[function, arguments]


@dataclass(frozen=True)
class Context:
    """What a stage may know about its surroundings. Its `setup` is given one.

    Attributes:
        path: Where the stage stands in the config, such as `filters.mean_std`.
        keys: The config's `keys`, for a stage that picks Dict entries itself.
        action_space: The policy's action space.
        max_steps: The most agent steps in an episode, if there is a limit.
        agents: The env's `possible_agents`, which is empty for a single agent.
        peers: The space that this stage is given in each group of agents that runs it.

    Examples:
        >>> envfactory.Context("connectors.mine", max_steps=200).max_steps
        200
    """

    path: str
    keys: tuple[str, ...] | None = None
    action_space: spaces.Space | None = None
    max_steps: int | None = None
    agents: tuple[Any, ...] = ()
    peers: Peers = field(default_factory=Peers)


class Stage(Registered):
    """One step of preprocessing. Annotated class attributes are its parameters, and only `forward` is required.

    Values have one entry for each row on their first axis, and nest in dicts and tuples as the space does. A stage
    keeps nothing on itself but constants: the pipeline owns its state and its statistics, and hands them in. Written
    with `rows.xp`, and with no branch on a value, it also runs on torch, JAX and ONNX.

    Attributes:
        pure: Set it if `forward` and `update` are array code with no side effect and no branch on a value. They are
            then compiled. Otherwise they are called as Python in every step, and may use any NumPy.
        draws_random: Set it to use `rows.uniform` and `rows.normal`.
        sees_last_step: Set it, in an observation stage, to be given `rows.action` and `rows.reward`.
        info_keys: In a reward stage, the entries of the env's `info` to be given in `rows.info`.

    Examples:
        >>> class Change(envfactory.Stage):
        ...     pure = True
        ...
        ...     def setup(self, space, context):
        ...         self.zeros = np.zeros(space.shape, space.dtype)
        ...         return gymnasium.spaces.Box(-np.inf, np.inf, space.shape, space.dtype)
        ...
        ...     def initial_state(self):
        ...         return {"last": self.zeros}
        ...
        ...     def forward(self, values, state, statistics, rows):
        ...         return values - state["last"], {"last": values}
    """

    # With annotations, these would be parameters.
    pure = False
    draws_random = False
    sees_last_step = False
    info_keys = tuple[str, ...]()

    def setup(self, space: Space, context: Context) -> Space:
        """Return the space of the output, or raise `ConfigError`.

        Args:
            space: That of one row's input. An action stage is given the env's side, and returns the policy's.
            context: The stage's surroundings.
        """
        return space

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        """Return the output and the new state.

        Args:
            values: A batch of observations, rewards or actions.
            state: What `initial_state` names, with one entry for each row.
            statistics: What `initial_statistics` names. They include this batch, unless they are frozen.
            rows: The array library, and what else is known about these rows.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(values, state, statistics, rows)")

    def initial_state(self) -> dict[str, np.ndarray]:
        """What one row remembers as its episode starts."""
        return {}

    def initial_statistics(self) -> dict[str, np.ndarray]:
        """What all rows share before any is seen. They are kept as float64, with a `count` of the rows seen."""
        return {}

    def update(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> Arrays:
        """Return the statistics with the rows of `rows.present` added. The arguments are those of `forward`."""
        raise NotImplementedError(f"{type(self).__name__} has statistics, and must define update")

    def merge(self, one: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the statistics of two workers' samples together.

        Args:
            one: The statistics of some samples, or the initial ones.
            other: Those of at least one other sample.
        """
        raise NotImplementedError(f"{type(self).__name__} has statistics, and must define merge")

    def invert(self, values: Tree, statistics: Arrays) -> Tree:
        """For an action stage: map recorded actions from the env's side to the policy's.

        Args:
            values: A batch of NumPy arrays.
            statistics: A stage that takes this argument learns only in `fit`, where `update` is given recorded actions
                on the env's side. One that leaves it out learns from the policy's own actions.
        """
        raise ConfigError(
            "has no inverse, so recorded actions can't be mapped back to the policy's space. "
            f"Switch it off for recorded data, or give {type(self).__name__} an invert(values, statistics) method."
        )


class BuiltIn(Stage):
    """A stage that is trusted: it never writes to an array, and gives exactly the declared dtypes.

    The rest is what the pipeline may ask about a stage, so that it needs to know none by name.
    """

    pure = True
    idle = False  # on this space the stage changes nothing, and need not run
    selects_keys = False  # handles `keys` itself; otherwise one copy of it runs on each entry
    depends_on_agent = False  # reads `rows.agent`
    needs_action = False  # reads `rows.action`
    needs_reward = False  # reads `rows.reward`
    spans_agents = False  # a reward stage that is given the rows of all its agents at once, absent ones too
    learns_in_fit = False  # an action stage whose statistics are those of recorded actions, and never the policy's
    objection = ""  # why a new config may not have it on this space, though a stored pipeline may
    layout = tuple[Columns, ...]()  # of a flat output that this stage laid out

    def invert(self, values: Tree, statistics: Arrays) -> Tree:
        raise ConfigError("has no inverse, so recorded actions can't be mapped back to the policy's. Switch it off.")

    def usable(self, values: Tree, rows: Rows) -> Array:
        """Which rows may enter the statistics. It may refuse the others."""
        raise NotImplementedError

    def memory(self) -> float:
        """How many earlier steps an output depends on, once statistics are frozen."""
        return np.inf if self.initial_state() or self.sees_last_step else 0

    def step_limit(self, max_steps: int | None) -> int | None:
        """The limit that its numbers depend on, given the env's. It may be asked before `setup`."""
        return None

    def legal_moves(self) -> np.ndarray | None:
        """For an action stage that offers the policy moves which the env lacks: which are the env's."""
        return None

    def keeping_mask(self, path: str, other_keys: Sequence[str]) -> str:
        """How to keep this stage from losing an action mask."""
        return f"Set {path}.keys=[{','.join(other_keys)}]"

    def show_statistics(self, statistics: dict[str, np.ndarray]) -> dict[str, Tree]:
        """Laid out for people. `read_statistics` is the inverse."""
        return statistics

    def read_statistics(self, shown: dict[str, Tree]) -> dict[str, Tree]:
        return shown

    def are_possible(self, statistics: dict[str, np.ndarray]) -> bool:
        return not any(np.isnan(array).any() for array in statistics.values())

    def subtract(self, whole: dict[str, np.ndarray], part: dict[str, np.ndarray]) -> dict[str, np.ndarray] | None:
        """The statistics that `merge` would add to `part` to give `whole`. None if they can't be worked out."""
        return None
