"""Batching `info` as Gymnasium's vector envs lay it out, without changing a value.

Each block gathers its envs' infos into columns, which are cheap to send. The columns of all blocks then become one
dict, which has for each key an array over the envs, and under `_key` a mask of the envs that gave it.
"""

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

FINAL_OBS, FINAL_INFO = "final_obs", "final_info"

# For each key, the envs that gave it and their values: an array if these are alike, `Columns` if dicts, else a list.
Columns = dict[Any, tuple[list[int], Any]]

_NUMPY_SCALARS = (np.number, np.bool_)
_NUMBERS = (int, float, *_NUMPY_SCALARS)
_EXACT_IN_A_FLOAT = 2**53


def owned(value: Any) -> Any:
    """A copy of arrays and containers, which an env may go on changing. A handle to anything else stays one."""
    if type(value) is dict:
        return {key: owned(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(owned, value))
    return copy.copy(value) if isinstance(value, ndarray | set | deque | bytearray) else value


def gather(infos: Iterable[tuple[int, dict]]) -> Columns:
    """Takes each env's index and info, in order."""
    columns: Columns = {}
    for index, info in infos:
        for key, value in info.items():
            column = columns.get(key)
            if column is None:
                columns[key] = [index], [value]
            else:
                column[0].append(index)
                column[1].append(value)
    for key, (indices, values) in columns.items():
        if key != FINAL_OBS:
            columns[key] = indices, _packed(indices, values)
    return columns


def _packed(indices: list[int], values: list[Any]) -> Any:
    kind, *others = set(map(type, values))
    if not others and issubclass(kind, _NUMPY_SCALARS):
        return np.array(values, kind)
    if not others and kind is ndarray and values[0].dtype != object and _alike(values):
        return np.array(values)
    if all(isinstance(value, dict) for value in values):
        return gather(zip(indices, values, strict=True))
    return values


def _alike(arrays: Sequence[ndarray], axis: int = 0) -> bool:
    return len({(array.dtype, array.shape[axis:]) for array in arrays}) == 1


def batch(blocks: Sequence[Columns], count: int) -> dict[Any, Any]:
    """The info of `count` envs, from the columns of their blocks in order. It shares no array with an env."""
    parts: dict[Any, list[tuple[list[int], Any]]] = {}
    for columns in blocks:
        for key, column in columns.items():
            parts.setdefault(key, []).append(column)
    info: dict[Any, Any] = {}
    for key, found in parts.items():
        indices = found[0][0] if len(found) == 1 else [index for some, _ in found for index in some]
        values = _joined(found, count, key == FINAL_OBS)
        if len(indices) == count:
            mask = np.empty(count, bool)
            mask.fill(True)
        else:
            mask = np.zeros(count, bool)
            mask[indices] = True
            values = values if type(values) is dict else _scattered(values, indices, count)
        info[key] = values
        info.setdefault(f"_{key}", mask)
    return info


def _joined(parts: list[tuple[list[int], Any]], count: int, as_objects: bool) -> Any:
    """One key's values from all blocks, as an array or a batched dict."""
    packed = [values for _, values in parts]
    if len(packed) == 1 and type(packed[0]) is ndarray:
        return packed[0]
    kinds = set(map(type, packed))
    if kinds == {dict}:
        return batch(packed, count)
    if kinds == {ndarray} and _alike(packed, 1):
        return np.concatenate(packed)
    values = [value for part in parts for value in _unpacked(*part)]
    numbers = None if as_objects else _as_numbers(values)
    return np.fromiter(map(owned, values), object, len(values)) if numbers is None else numbers


def _unpacked(indices: list[int], values: Any) -> Iterable[Any]:
    if type(values) is not dict:
        return values
    infos: dict[int, dict] = {index: {} for index in indices}
    for key, column in values.items():
        for index, value in zip(column[0], _unpacked(*column), strict=True):
            infos[index][key] = value
    return infos.values()


def _as_numbers(values: list[Any]) -> ndarray | None:
    """An array whose dtype holds each value exactly, if there is one."""
    kinds = set(map(type, values))
    if not all(kind is ndarray or issubclass(kind, _NUMBERS) for kind in kinds):
        return None
    if ndarray in kinds and len(set(map(np.shape, values))) > 1:
        return None
    array = np.array(values)
    if array.dtype.kind in "biu" or kinds == {float}:
        return array
    if array.dtype.kind not in "fc":
        return None
    integers = (one for one in map(np.asarray, values) if one.dtype.kind in "iu")
    if (abs(array) >= np.float64(_EXACT_IN_A_FLOAT)).any() and any(
        (abs(one / _EXACT_IN_A_FLOAT) >= 1).any() for one in integers
    ):
        return None
    return array


def _scattered(values: ndarray, indices: list[int], count: int) -> ndarray:
    shape = (count, *values.shape[1:])
    array = np.full(shape, None, object) if values.dtype == object else np.zeros(shape, values.dtype)
    array[indices] = values
    return array
