"""The stage protocol: a stage is written once, over a batch of rows, and knows nothing about environments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from envfactory.arrays import Array, NamedArrays, Tree
from envfactory.errors import ConfigError
from envfactory.spaces.flat import Columns
from envfactory.spaces.structure import Space
from envfactory.stages.params import Declared
from envfactory.stages.rows import Rows

# Family, then type name. A class enters by naming its type: `class Sign(BuiltIn, family="reward", name="sign")`.
REGISTRY: dict[str, dict[str, Any]] = {"wrapper": {}, "observation": {}, "reward": {}, "action": {}}


class Registered(Declared):
    default_when: ClassVar[str] = "always"  # for a config that does not say

    def __init_subclass__(cls, family: str | None = None, name: str | None = None) -> None:
        super().__init_subclass__()
        if family and name and REGISTRY[family].setdefault(name, cls) is not cls:
            raise TypeError(f"there is already a {family} stage named {name}")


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
    peers: tuple[Space, ...] = ()


class Stage(Registered):
    """One step of preprocessing. Annotated class attributes are its parameters, and only `forward` is required.

    Values have one entry for each row on their first axis, and nest in dicts and tuples as the space does. A stage
    keeps nothing on itself but constants: the pipeline owns its state and its statistics, and hands them in. Written
    with `rows.xp`, and with no branch on a value, it also runs on torch, JAX and ONNX.

    Attributes:
        draws_random: Set it to use `rows.uniform` and `rows.normal`.
        sees_last_step: Set it, in an observation stage, to be given `rows.action` and `rows.reward`.
        info_keys: In a reward stage, the entries of the env's `info` to be given in `rows.info`.

    Examples:
        >>> class Change(envfactory.Stage):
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

    def forward(
        self, values: Tree, state: NamedArrays, statistics: NamedArrays, rows: Rows
    ) -> tuple[Tree, NamedArrays]:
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

    def update(self, values: Tree, state: NamedArrays, statistics: NamedArrays, rows: Rows) -> NamedArrays:
        """Return the statistics with the rows of `rows.present` added. The arguments are those of `forward`."""
        raise NotImplementedError(f"{type(self).__name__} has statistics, and must define update")

    def merge(self, one: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the statistics of two workers' samples together.

        Args:
            one: The statistics of some samples, or the initial ones.
            other: Those of at least one other sample.
        """
        raise NotImplementedError(f"{type(self).__name__} has statistics, and must define merge")

    def invert(self, values: Tree) -> Tree:
        """For an action stage: map recorded actions from the env's side to the policy's.

        Args:
            values: A batch of NumPy arrays.
        """
        raise ConfigError(
            "has no inverse, so recorded actions can't be mapped back to the policy's space. "
            f"Switch it off for recorded data, or give {type(self).__name__} an invert(values) method."
        )

    def apply(self, values: Tree, rows: Rows, state: Any) -> Tree:
        """In place of `forward`, for NumPy alone: return the output, and write to `state[rows.index]`."""
        raise NotImplementedError

    def new_state(self, rows: int) -> Any:
        """For a stage with `apply`: an array of what to remember about that many rows, or None."""
        return None

    def restart(self, state: Any, index: np.ndarray) -> None:
        """For a stage with `apply`: forget the past of the rows in `index`, which are starting an episode."""
        state[index] = 0


class BuiltIn(Stage):
    """A stage that is trusted: it never writes to its input or keeps it, and gives exactly the declared dtypes.

    The rest is what the pipeline may ask about a stage, so that it needs to know none by name.
    """

    fresh = False  # every array that `forward` returns is newly allocated, and is not also its state
    idle = False  # on this space the stage changes nothing, and need not run
    selects_keys = False  # handles `keys` itself; otherwise one copy of it runs on each entry
    depends_on_agent = False  # reads `rows.agent`
    needs_action = False  # reads `rows.action`
    needs_reward = False  # reads `rows.reward`
    spans_agents = False  # a reward stage that is given the rows of all its agents at once, absent ones too
    numpy_only = False  # has `run_in_place`, and no definition
    has_kernel = False  # has `run_in_place` beside its definition
    layout = tuple[Columns, ...]()  # of a flat output that this stage laid out

    def run_in_place(self, values: Tree, state: NamedArrays, blocks: Array, learn: bool, rows: Rows) -> Tree:
        """`update` and `forward` in one, on the state of all rows and on `Statistics.blocks`.

        None leaves this batch to the definition.
        """
        raise NotImplementedError

    def invert(self, values: Tree) -> Tree:
        raise ConfigError("has no inverse, so recorded actions can't be mapped back to the policy's. Switch it off.")

    def usable(self, values: Tree, rows: Rows) -> Array:
        """Which rows may enter the statistics. On the host it may raise instead."""
        raise NotImplementedError

    def memory(self) -> float:
        """How many earlier steps an output depends on, once statistics are frozen."""
        return np.inf if self.initial_state() or self.sees_last_step else 0

    def state_bytes(self) -> int:
        """Memory kept for each row."""
        return sum(np.asarray(array).nbytes for array in self.initial_state().values())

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
