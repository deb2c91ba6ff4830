"""Making, casting and batching nested values."""

import math
from collections.abc import Sequence

import numpy as np
import tree
from gymnasium import spaces

from envfactory.arrays import Tree
from envfactory.errors import DataError
from envfactory.spaces.flat import Flattener
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, is_array


def batch(values: Sequence[Tree], concatenate: bool = False) -> Tree:
    """A list of nests as a nest of arrays, stacked on a new first axis or joined along the one they have.

    Args:
        values: Nests of one structure.
        concatenate: Join them along their first axis.

    Examples:
        >>> envfactory.spaces.batch([{"a": 1}, {"a": 2}])
        {'a': array([1, 2])}
    """
    if len(values) == 0:
        raise DataError("batch needs at least one value, to learn the structure from")
    join = np.concatenate if concatenate else np.stack
    return tree.map_structure(lambda *column: join(column), *values)


def unbatch(batch: Tree) -> list[Tree]:
    """A nest of arrays as a list of nests, one for each entry of the first axis.

    Args:
        batch: Its arrays must be equally long.

    Examples:
        >>> envfactory.spaces.unbatch({"a": np.array([[1], [2]])})
        [{'a': array([1])}, {'a': array([2])}]
    """
    columns = tree.flatten(batch)
    if len(lengths := {len(column) for column in columns}) > 1:
        raise DataError(f"the arrays of a batch must be equally long, but their lengths are {sorted(lengths)}")
    return [tree.unflatten_as(batch, row) for row in zip(*columns, strict=True)]


def cast(value: Tree, space: spaces.Space) -> Tree:
    """A copy of the value with the space's dtypes and containers.

    Args:
        value: One value, or a batch.
        space: Any nest of spaces.

    Examples:
        >>> envfactory.spaces.cast([1, 0], gymnasium.spaces.Box(0, 1, (2,)))
        array([1., 0.], dtype=float32)
    """

    def convert(item: Tree, leaf: Space) -> Tree:
        if not is_array(leaf):
            return item
        array = np.asarray(item).astype(leaf.dtype)
        return array[()] if isinstance(leaf, spaces.Discrete) else array

    nest = nest_of(space, "value")
    return nest.join([convert(item, leaf) for item, leaf in zip(nest.split(value), nest.leaves, strict=True)])


def dummy_batch(
    space: spaces.Space,
    batch_size: int = 32,
    fill_value: float | str = 0,
    time_size: int | None = None,
    time_major: bool = False,
    one_hot_discrete: bool = False,
) -> Tree:
    """A batch shaped like the space's values, for building or warming up a model.

    Args:
        space: Any nest of spaces.
        batch_size: The length of the batch axis, or 0 for none.
        fill_value: A number, or "random" to sample the space.
        time_size: The length of a time axis after the batch axis, if there is to be one.
        time_major: Put the time axis first.
        one_hot_discrete: Make each Discrete or MultiDiscrete leaf a float32 vector as wide as its one-hot encoding.

    Examples:
        >>> envfactory.spaces.dummy_batch(gymnasium.spaces.Box(0, 1, (3,)), 8, time_size=5).shape
        (8, 5, 3)
    """
    if isinstance(fill_value, str) and fill_value != "random":
        raise DataError(f'fill_value is {fill_value!r}; give a number or "random"')
    axes = [batch_size or None, time_size]
    lead = tuple(size for size in (axes[::-1] if time_major else axes) if size is not None)
    count = math.prod(lead)

    def fill(leaf: Space) -> np.ndarray:
        one_hot = Flattener(leaf) if one_hot_discrete and isinstance(leaf, Flattener.ONE_HOT) else None
        if fill_value == "random" or not is_array(leaf):
            rows = nest_of(leaf).read_rows([leaf.sample() for _ in range(count)])
            rows = one_hot(rows) if one_hot else rows
        else:
            shown = one_hot.space if one_hot else leaf
            rows = np.full((count, *shown.shape), fill_value, shown.dtype)
        return rows.reshape(lead + rows.shape[1:])

    nest = nest_of(space)
    return nest.join([fill(leaf) for leaf in nest.leaves])
