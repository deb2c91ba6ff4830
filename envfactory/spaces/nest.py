"""Batches of a space's values, with the walk through its containers worked out once.

A batch has the containers of the space and, at each leaf, a C-ordered array with one entry per row. A leaf we
don't know is a one-dimensional object array.
"""

import sys
from collections.abc import Callable, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import tree
from gymnasium import spaces

from envfactory.arrays import Library, Mask, Tree
from envfactory.errors import ConfigError, DataError
from envfactory.spaces.structure import Path, Space, describe, dotted, is_array, struct


class Nest:
    """Reads, copies and slices batches of one space. Build one with `nest_of`."""

    def __init__(self, space: Space, what: str) -> None:
        self.space, self.what = space, what
        found = tree.flatten_with_path(struct(space))
        self.paths: list[Path] = [path for path, _ in found]
        self.leaves: list[Space] = [leaf for _, leaf in found]
        self.join = _joiner(struct(space), (), {path: place for place, path in enumerate(self.paths)})
        self.names = [dotted((what, *path)) for path in self.paths]
        self._parts = [
            (_ArrayLeaf if is_array(leaf) else _ObjectLeaf)(leaf, name)
            for name, leaf in zip(self.names, self.leaves, strict=True)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return nest_of, (self.space, self.what)

    def split(self, value: Tree) -> list[Tree]:
        """The leaves of a value or a batch, in the order of `paths`. `join` is the inverse."""
        found = []
        try:
            for path in self.paths:
                item = value
                for key in path:
                    item = item[key]
                found.append(item)
        except (KeyError, IndexError, TypeError):
            raise DataError(
                f"the {self.what} has no entry {dotted(path)}, but its space is {describe(self.space)}"
            ) from None
        return found

    def map(self, function: Callable[[Any], Any], batch: Tree) -> Tree:
        return self.join([function(leaf) for leaf in self.split(batch)])

    def read(self, values: Tree, rows: int) -> Tree:
        """Check a batch from outside and give it the space's dtypes. The result may share its memory."""
        found = self.split(values)
        for place, part in enumerate(self._parts):
            found[place] = part.read(found[place], rows)
        return self.join(found)

    def conform(self, library: Library, values: Tree, rows: int | None = None) -> Tree:
        """`read` for any array library, and any number of rows if none is given."""
        pairs = zip(self._parts, self.split(values), strict=True)
        return self.join([part.conform(library, leaf, rows) for part, leaf in pairs])

    def read_alone(self, value: Tree) -> Tree:
        """One value from outside, with an array at each leaf."""
        return self.join([part.read_alone(leaf) for part, leaf in zip(self._parts, self.split(value), strict=True)])

    def read_one(self, value: Tree) -> Tree:
        """One value from outside as a batch of one row."""
        return self.as_batch(self.read_alone(value))

    def as_batch(self, value: Tree) -> Tree:
        """Of what `read_alone` gave."""
        return self.map(itemgetter(None), value)

    def where(self, library: Library, mask: Mask, chosen: Tree, otherwise: Tree) -> Tree:
        pairs = zip(self.split(chosen), self.split(otherwise), strict=True)
        return self.join([library.where(mask, one, other) for one, other in pairs])

    def read_rows(self, values: Sequence[Tree]) -> Tree:
        """Several values from outside as one batch."""
        columns = zip(*map(self.split, values), strict=True)
        return self.join([part.read_rows(column) for part, column in zip(self._parts, columns, strict=True)])

    def row(self, batch: Tree, index: int) -> Tree:
        return self.join([part.row(leaf, index) for part, leaf in zip(self._parts, self.split(batch), strict=True)])

    def first(self, batch: Tree) -> Tree:
        return self.row(batch, 0)

    def rows(self, batch: Tree, count: int) -> Tree:
        return [self.row(batch, index) for index in range(count)]

    def export(self, batch: Tree) -> Tree:
        """The batch as Gymnasium's vector envs lay it out, with a tuple for each leaf we don't know."""
        return self.map(lambda leaf: tuple(leaf) if leaf.dtype == object else leaf, batch)

    def copy(self, batch: Tree) -> Tree:
        return self.map(np.ndarray.copy, batch)

    def take(self, batch: Tree, index: Any) -> Tree:
        return self.map(itemgetter(index), batch)

    def put(self, batch: Tree, index: Any, values: Tree) -> None:
        for leaf, new in zip(self.split(batch), self.split(values), strict=True):
            leaf[index] = new

    def concatenate(self, batches: Sequence[Tree]) -> Tree:
        return self.join([np.concatenate(column) for column in zip(*map(self.split, batches), strict=True)])

    def zeros(self, rows: int) -> Tree:
        return self.join([part.zeros(rows) for part in self._parts])


class _ArrayLeaf:
    def __init__(self, leaf: Space, name: str) -> None:
        # By its type, since an unpickled dtype is equal to NumPy's own but is not the same object.
        self._name, self._dtype, self._shape = name, np.dtype(leaf.dtype.type), tuple(leaf.shape)
        self._dtype_name = self._dtype.name
        # Gymnasium wants a 0-d array in a scalar Box, and a NumPy scalar in a Discrete.
        self._zero_dimensional = isinstance(leaf, spaces.Box) and not leaf.shape

    def read(self, values: Tree, rows: int) -> Tree:
        return self._convert(values, (rows, *self._shape))

    def conform(self, library: Library, values: Tree, rows: int | None = None) -> Tree:
        if rows is not None and not self._shape and tuple(values.shape) == (rows, 1):  # as trainers give a Discrete
            values = values[:, 0]
        if not values.ndim or tuple(values.shape[1:]) != self._shape:
            raise DataError(
                f"the {self._name} has shape {tuple(values.shape)}, but must be a batch of rows of {self._shape}"
            )
        if rows not in (None, values.shape[0]):
            raise DataError(f"the {self._name} has {values.shape[0]} rows, but there are {rows}")
        converted = library.cast(values, self._dtype_name)
        if library.checks and self._dtype.kind != "f" and converted is not values:
            library.refuse(converted != values, lambda *at: f"holds {values[at]}, which {self._dtype} can't hold")
        return converted

    def read_alone(self, value: Tree) -> Tree:
        return self._convert(value, self._shape)

    def read_rows(self, values: Sequence[Tree]) -> Tree:
        try:
            stacked = np.array(values)
        except (ValueError, TypeError, RuntimeError):  # tensors, or rows that differ in shape: take them one by one
            stacked = np.stack([self.read_alone(value) for value in values])
        if stacked.dtype is self._dtype and stacked.shape[1:] == self._shape:
            return stacked
        return self.read(stacked, len(values))

    def row(self, batch: Tree, index: int) -> Tree:
        return batch[index, ...] if self._zero_dimensional else batch[index]

    def zeros(self, rows: int) -> Tree:
        return np.zeros((rows, *self._shape), self._dtype)

    def _convert(self, value: Tree, shape: tuple[int, ...]) -> np.ndarray:
        if type(value) is np.ndarray and value.dtype is self._dtype and value.shape == shape:
            return np.asarray(value, None, "C")
        if hasattr(value, "detach"):  # a torch tensor, which may need a gradient or lie on a GPU
            value = _from_torch(value, self._name)
        try:
            array = np.asarray(value, None, "C")
        except TypeError as error:
            if "Tracer" not in type(error).__name__:
                raise
            raise _traced(self._name) from None
        except ValueError as error:
            raise DataError(f"the {self._name} is not an array of shape {shape}: {error}") from None
        if array.shape != shape:
            if [size for size in array.shape if size != 1] != [size for size in shape if size != 1]:
                raise DataError(f"the {self._name} has shape {array.shape}, but its space asks for {shape}")
            array = array.reshape(shape)
        if array.dtype == self._dtype:
            return array if array.dtype is self._dtype else array.view(self._dtype)
        if array.dtype.kind not in "biuf":
            raise DataError(f"the {self._name} is {value!r:.80}, but its space asks for {self._dtype} numbers")
        if self._dtype.kind == "f":
            return array.astype(self._dtype)
        with np.errstate(invalid="ignore"):
            converted = array.astype(self._dtype)
        if (lost := converted != array).any():
            raise DataError(f"the {self._name} holds {array[lost][0]}, which its space's {self._dtype} can't hold")
        return converted


def _from_torch(tensor: Tree, name: str) -> np.ndarray:
    torch = sys.modules["torch"]
    if torch.jit.is_tracing() or torch.compiler.is_compiling():
        raise _traced(name)
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _traced(name: str) -> ConfigError:
    return ConfigError(
        f"the {name} is being traced, and a live pipeline would be baked in as a constant. "
        "Trace pipeline.functional(), or write an ONNX graph with pipeline.export(folder)."
    )


class _ObjectLeaf:
    def __init__(self, leaf: Space, name: str) -> None:
        self._name = name

    def read(self, values: Tree, rows: int) -> Tree:
        if len(values) != rows:
            raise DataError(f"the {self._name} has {len(values)} entries, but there are {rows} rows")
        return np.fromiter(values, object, rows)

    def conform(self, library: Library, values: Tree, rows: int | None = None) -> Tree:
        return values

    def read_alone(self, value: Tree) -> Tree:
        return self.read([value], 1).reshape(())

    def read_rows(self, values: Sequence[Tree]) -> Tree:
        return self.read(values, len(values))

    def row(self, batch: Tree, index: int) -> Tree:
        return batch[index]

    def zeros(self, rows: int) -> Tree:
        return np.full(rows, None, object)


class _ArrayNest(_ArrayLeaf, Nest):
    """The commonest space, a lone array, with no walk at all."""

    def __init__(self, space: Space, what: str) -> None:
        Nest.__init__(self, space, what)
        _ArrayLeaf.__init__(self, space, what)
        self.first = itemgetter((0, ...) if self._zero_dimensional else 0)  # type: ignore[method-assign, assignment]

    def rows(self, batch: Tree, count: int) -> Tree:
        if self._zero_dimensional:
            return super().rows(batch, count)
        return [*islice(batch, count)]  # iterating past an array's end costs an exception

    def split(self, value: Tree) -> list[Tree]:
        return [value]

    def map(self, function: Callable[[Any], Any], batch: Tree) -> Tree:
        return function(batch)

    def export(self, batch: Tree) -> Tree:
        return batch

    def put(self, batch: Tree, index: Any, values: Tree) -> None:
        batch[index] = values


def nest_of(space: Space, what: str = "observation") -> Nest:
    """`what` names the value in errors."""
    return _ArrayNest(space, what) if is_array(space) else Nest(space, what)


def _joiner(shape: Any, path: Path, places: dict[Path, int]) -> Callable[[Sequence[Tree]], Any]:
    if isinstance(shape, dict):
        entries = [(key, _joiner(entry, (*path, key), places)) for key, entry in shape.items()]
        return lambda found: {key: join(found) for key, join in entries}
    if isinstance(shape, tuple):
        elements = [_joiner(entry, (*path, place), places) for place, entry in enumerate(shape)]
        return lambda found: tuple([join(found) for join in elements])
    place = places[path]
    return lambda found: found[place]  # torch.compile can't trace an itemgetter
