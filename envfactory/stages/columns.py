"""Statistics that have a column for each number of a nest."""

import math
from collections.abc import Sequence

import numpy as np

from envfactory.arrays import Array, Library, Tree
from envfactory.compiler import trees
from envfactory.stages.base import BuiltIn
from envfactory.stages.selection import Selection

Moments = dict[str, np.ndarray]


def merged_moments(one: Moments, other: Moments) -> Moments:
    """Chan, Golub and LeVeque's pairwise update."""
    count, gap = one["count"] + other["count"], other["mean"] - one["mean"]
    old, new = one["count"] / count, other["count"] / count
    return {"mean": one["mean"] + gap * new, "var": one["var"] * old + other["var"] * new + gap * gap * (old * new)}


def possible_moments(statistics: Moments) -> bool:
    return all(np.isfinite(array).all() for array in statistics.values()) and not (statistics["var"] < 0).any()


def as_matrix(library: Library, batches: Sequence[Array]) -> Array:
    """The leaves side by side, so that a row is counted whole or not at all."""
    xp = library.xp
    if len(batches) == 1 and batches[0].ndim == 2:
        return batches[0]
    sizes = [math.prod(batch.shape[1:]) for batch in batches]
    matrices = [xp.reshape(batch, (-1, size)) for batch, size in zip(batches, sizes, strict=True) if size]
    if len(matrices) == 1:
        return matrices[0]
    return xp.concat([library.cast(matrix, "float64") for matrix in matrices], axis=1)


class OnColumns(BuiltIn):
    selects_keys = True

    def open_columns(self, selection: Selection) -> int:
        """How many there are."""
        self.selection, self._shapes = selection, [leaf.shape for leaf in selection.leaves]
        stops = np.cumsum([math.prod(shape) for shape in self._shapes]).tolist()
        self._parts = list(zip(map(slice, [0, *stops], stops), self._shapes, strict=True))
        return stops[-1]

    def as_leaves(self, matrix: Array, library: Library) -> list[Array]:
        """The inverse of `as_matrix`. A vector stands for one row."""
        if len(self._shapes) == 1 == len(self._shapes[0]):
            return [matrix]
        return [library.xp.reshape(matrix[..., own], (-1, *shape)) for own, shape in self._parts]

    def show_statistics(self, statistics: Moments) -> dict[str, Tree]:
        return {
            name: self.selection.alone(columns[own].reshape(shape) for own, shape in self._parts)
            for name, columns in statistics.items()
        }

    def read_statistics(self, shown: dict[str, Tree]) -> dict[str, Tree]:
        flat = {}
        for name, nest in shown.items():
            found = [np.asarray(trees.at(nest, path), np.float64) for path in self.selection.paths]
            if (shapes := [one.shape for one in found]) != self._shapes:
                raise ValueError(f"{name} has the shapes {shapes}, where {self._shapes} are needed")
            flat[name] = np.concatenate([one.ravel() for one in found])
        return flat

    def are_possible(self, statistics: Moments) -> bool:
        return possible_moments(statistics)
