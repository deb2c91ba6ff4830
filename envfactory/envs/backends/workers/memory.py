"""Batches that a vector env and its workers both see."""

import math
from typing import Any

import numpy as np

from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, is_array


class SharedBatch:
    """Array leaves lie in shared memory. Any other leaf is each process's own, and travels in messages."""

    def __init__(self, space: Space, count: int, context: Any) -> None:
        self.nest, self._count = nest_of(space), count
        self._memory = [
            context.RawArray("B", max(count * math.prod(leaf.shape) * leaf.dtype.itemsize, 1))
            if is_array(leaf)
            else None
            for leaf in self.nest.leaves
        ]

    def view(self, rows: slice = slice(None)) -> Any:
        leaves = []
        for leaf, memory in zip(self.nest.leaves, self._memory, strict=True):
            if memory is None:
                leaves.append(np.full(self._count, None, object)[rows])
            else:
                leaves.append(np.ndarray((self._count, *leaf.shape), leaf.dtype.type, memory)[rows])
        return self.nest.join(leaves)

    def unshared(self, batch: Any) -> list[np.ndarray]:
        """The leaves of a batch that must be sent."""
        return [leaf for leaf, memory in zip(self.nest.split(batch), self._memory, strict=True) if memory is None]
