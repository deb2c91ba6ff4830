"""The stage protocol: a stage is written once, over a batch of rows, and knows nothing about environments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from envfactory.errors import ConfigError
from envfactory.spaces.flat import Columns
from envfactory.spaces.structure import Space
from envfactory.stages.params import Declared

# Family, then type name. A class enters by naming its type: `class Sign(Stage, family="reward", name="sign")`.
REGISTRY: dict[str, dict[str, Any]] = {"wrapper": {}, "observation": {}, "reward": {}, "action": {}}


class Registered(Declared):
    default_when = "always"  # for a config that does not say

    def __init_subclass__(cls, family: str | None = None, name: str | None = None) -> None:
        super().__init_subclass__()
        if family and name and REGISTRY[family].setdefault(name, cls) is not cls:
            raise TypeError(f"there is already a {family} stage named {name}")


@dataclass(frozen=True)
class Context:
    """What a stage may know about its surroundings when it is set up."""

    path: str
    keys: tuple[str, ...] | None = None
    action_space: Space = None  # the policy's
    max_steps: int | None = None  # in agent steps
    agents: tuple[Any, ...] = ()  # empty for a single-agent env
    peers: tuple[Space, ...] = ()  # this stage's input space in every group that runs it


class Rows:
    """Which rows the entries of a batch belong to.

    A row is one agent in one env. Recorded data puts a whole episode in one batch, so the kernels of our own
    stages take a row that appears many times, in time order.
    """

    __slots__ = ("action", "agent", "index", "labels", "learn", "reward")

    def __init__(self, index: np.ndarray, agent: np.ndarray, labels: Sequence[str], learn: bool | None) -> None:
        self.index = index  # int64: each entry's row, and so its place in a stage's state
        self.agent = agent  # int64: for every row, its agent's place in `possible_agents`
        self.labels = labels  # by agent place, for errors
        self.learn = learn  # update statistics? None leaves it to `freeze`
        self.action: Any = None  # what led to each observation, if a stage `remembers`
        self.reward: Any = None

    def name(self, entry: int) -> str:
        row = int(self.index[entry])
        name = f"row {row}"
        if self.labels:
            env = np.count_nonzero(self.agent[:row] == self.agent[row])
            name += f" (agent {self.labels[self.agent[row]]}, env {env})"
        return f"{name}, step {entry}" if np.count_nonzero(self.index == row) > 1 else name


class Stage(Registered):
    """Subclass this for a stage of your own. Annotated class attributes are its parameters.

    Values are NumPy arrays with one entry per row on the first axis, nested in dicts and tuples as the space is.
    """

    # The next lines have no annotations, which would make them parameters.
    path = ""  # such as "filters.mean_std"
    fresh = False  # every array that `apply` returns is newly allocated
    idle = False  # on this space the stage changes nothing, and need not run
    merged = False  # the next stage does this one's work
    remembers = False  # needs `rows.action` and `rows.reward`
    layout = cast(Sequence[Columns], ())  # of a flat output that this stage laid out
    selects_keys = False  # handles `keys` itself; otherwise it is run once for each entry

    def setup(self, space: Space, context: Context) -> Space:
        """Return the space of the output, or raise `ConfigError`.

        An action stage is given the space on the env's side, and returns the one on the policy's.
        """
        return space

    def apply(self, values: Any, rows: Rows, state: Any) -> Any:
        """Process a batch. `state[rows.index]` is the state of its entries."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(values, rows, state)")

    def new_state(self, rows: int) -> Any:
        """What to remember about that many rows, as an array with one entry per row. None for nothing."""
        return None

    def restart(self, state: Any, index: np.ndarray) -> None:
        """Forget the past of these rows, which are starting an episode."""
        state[index] = 0

    def invert(self, values: Any) -> Any:
        """For an action stage: map recorded actions from the env's side to the policy's."""
        raise ConfigError(
            f"{self.path} has no inverse, so recorded actions can't be mapped back to the policy's space. "
            f"Give {type(self).__name__} an invert(values) method."
        )

    def needs_history(self) -> bool:
        """Whether an output depends on earlier steps, once statistics are frozen."""
        return self.new_state(1) is not None

    def state_bytes(self) -> int:
        """Memory kept for each row, where that can be large."""
        return 0

    def parts(self) -> Sequence["Stage"]:
        """The stages that do this one's work: itself, unless it only routes to others."""
        return [self]
