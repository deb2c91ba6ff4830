"""What a stage is told about the batch that it is given."""

import math
from typing import Any

import numpy as np

from envfactory.arrays import Array, Arrays, Library, Mask, Tree
from envfactory.errors import ConfigError
from envfactory.stages import random


class Rows:
    """The rows of a batch, where a row is one agent in one env. A stage's methods are given one.

    Attributes:
        xp: The array library, as an array API namespace.
        present: In `update`, which rows count. The others may hold anything, even NaN.
        agent: Each row's place in `possible_agents`, or one place that holds for all.
        action: The policy's last action, for a stage that `sees_last_step`. At an episode's start it is zeros, or
            the first category.
        reward: Likewise the last raw reward, which is 0 at an episode's start.
        info: An array for each of the stage's `info_keys`, with NaN where the env gave none.

    Examples:
        >>> class Dropout(envfactory.Stage):
        ...     draws_random = True
        ...
        ...     def forward(self, values, state, statistics, rows):
        ...         lost = rows.uniform() < 0.1
        ...         return rows.where(lost, rows.xp.zeros_like(values), values), state
    """

    action: Tree = None
    reward: Array = None
    info: Arrays = {}
    stream: Arrays = {}  # the state of the running stage's random numbers

    def __init__(self, library: Library, agents: np.ndarray, num_envs: int, present: Mask = True) -> None:
        self.library, self.agents, self.num_envs, self.present = library.among(present), agents, num_envs, present

    @property
    def xp(self) -> Any:
        return self.library.xp

    @property
    def agent(self) -> Array:
        return self.library.constant(self.agents)

    def constant(self, values: np.ndarray) -> Array:
        """A NumPy array as one of this batch's library, on its device.

        Args:
            values: Numbers that the stage worked out in `setup`.
        """
        return self.library.constant(values)

    def where(self, mask: Array, chosen: Array, otherwise: Array) -> Array:
        """Choose whole rows, whatever their shape.

        Args:
            mask: One flag for each row.
            chosen: For the rows whose flag is true.
            otherwise: For the rest.
        """
        return self.library.where(mask, chosen, otherwise)

    def uniform(self, shape: tuple[int, ...] = ()) -> Array:
        """Seeded float32 numbers in [0, 1), from a stream of each row's own.

        Args:
            shape: How many to draw for each row.
        """
        if not self.stream:
            raise ConfigError("to draw random numbers in forward, set draws_random = True on the stage's class.")
        key, draws = self.stream["key"], self.stream["draws"]
        self.stream = {"key": key, "draws": draws + 1}
        return self.xp.reshape(random.uniform(self.library, key, draws, math.prod(shape)), (-1, *shape))

    def normal(self, shape: tuple[int, ...] = ()) -> Array:
        """Seeded float32 numbers of mean 0 and variance 1, by the method of Box and Muller.

        Args:
            shape: How many to draw for each row.
        """
        xp = self.xp
        return xp.sqrt(-2 * xp.log(1 - self.uniform(shape))) * xp.cos(2 * math.pi * self.uniform(shape))
