"""Making, casting and batching nested values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tree
from gymnasium import spaces

from envfactory.errors import DataError
from envfactory.spaces.flat import Flattener
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, is_array


def batch(values: Sequence[Any], concatenate: bool = False) -> Any:
    """A list of nests as a nest of arrays, stacked on a new first axis or joined along the one they have."""
    if len(values) == 0:
        raise DataError("batch needs at least one value, to learn the structure from")
    join = np.concatenate if concatenate else np.stack
    return tree.map_structure(lambda *column: join(column), *values)


def unbatch(batch: Any) -> list[Any]:
    """A nest of arrays as a list of nests, one for each entry of the first axis."""
    columns = tree.flatten(batch)
    if len(lengths := {len(column) for column in columns}) > 1:
        raise DataError(f"the arrays of a batch must be equally long, but their lengths are {sorted(lengths)}")
    return [tree.unflatten_as(batch, row) for row in zip(*columns, strict=True)]


def cast(value: Any, space: Space) -> Any:
    """A copy of the value with the space's dtypes and containers."""

    def convert(item: Any, leaf: Space) -> Any:
        if not is_array(leaf):
            return item
        array = np.asarray(item).astype(leaf.dtype)
        return array[()] if isinstance(leaf, spaces.Discrete) else array

    nest = nest_of(space, "value")
    return nest.join([convert(item, leaf) for item, leaf in zip(nest.split(value), nest.leaves, strict=True)])


def dummy_batch(
    space: Space,
    batch_size: int = 32,
    fill_value: float | str = 0,
    time_size: int | None = None,
    time_major: bool = False,
    one_hot_discrete: bool = False,
) -> Any:
    """A batch shaped like the space's values, for building or warming up a model.

    The leading axes are (batch, time), or (time, batch) if `time_major`. `batch_size=0` leaves the batch axis
    out, and `fill_value="random"` samples the space. With `one_hot_discrete`, a Discrete or MultiDiscrete leaf
    is a float32 vector as wide as its one-hot encoding.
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
