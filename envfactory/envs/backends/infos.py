"""Batching `info` as Gymnasium's vector envs lay it out, without changing a value.

Each block gathers its envs' infos into columns, which are cheap to send. The columns of all blocks then become one
dict, which has for each key an array over the envs, and under `_key` a mask of the envs that gave it.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy import ndarray

FINAL_OBS, FINAL_INFO = "final_obs", "final_info"

# For each key, the envs that gave it and their values: `Columns` if these are dicts, and otherwise a list. But
# NumPy values that are alike are `((dtype, shape), bytes)`, which pickles ten times faster than their array.
Columns = dict[Any, tuple[list[int], Any]]

_NUMPY_SCALARS = (np.number, np.bool_)
_PYTHON_NUMBERS = {bool, int, float}
_NUMBERS = (int, float, *_NUMPY_SCALARS)
_CONTAINERS = (ndarray, set, deque, bytearray)
_EXACT_IN_A_FLOAT = 2**53


def owned(value: Any) -> Any:
    """A copy of arrays and containers, which an env may go on changing. A handle to anything else stays one."""
    if isinstance(value, _NUMBERS):
        return value
    if type(value) is dict:
        return {key: owned(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(owned, value))
    return copy.copy(value) if isinstance(value, _CONTAINERS) else value


def gather(infos: dict[int, dict]) -> Columns:
    """Takes the info of each env by its index, in order."""
    if len(shapes := set(map(tuple, infos.values()))) == 1:  # all have the same keys, as in most steps
        indices, columns = list(infos), zip(*map(dict.values, infos.values()), strict=True)
        return {key: (indices, _packed(key, indices, values)) for key, values in zip(*shapes, columns, strict=True)}
    by_key: dict[Any, dict[int, Any]] = defaultdict(dict)
    for index, info in infos.items():
        for key, value in info.items():
            by_key[key][index] = value
    return {key: (list(given), _packed(key, given, list(given.values()))) for key, given in by_key.items()}


def _packed(key: Any, indices: Iterable[int], values: Sequence[Any]) -> Any:
    kinds, first = set(map(type, values)), values[0]
    if key == FINAL_OBS or kinds <= _PYTHON_NUMBERS:
        return list(values)
    if len(kinds) == 1 and isinstance(first, _NUMPY_SCALARS) and first.dtype.kind != "m":  # that kind has units
        return (first.dtype.str, ()), b"".join(values)
    if kinds == {ndarray} and _alike(values):
        array = np.array(values, first.dtype.type)
        return (array.dtype.str, first.shape), array.tobytes()
    if all(isinstance(value, dict) for value in values):
        return gather(dict(zip(indices, map(dict, values), strict=True)))
    return list(values)


def _alike(arrays: Sequence[ndarray]) -> bool:
    return arrays[0].dtype.kind in "biufcmMSU" and len({(array.dtype, array.shape) for array in arrays}) == 1


def batch(blocks: Sequence[Columns], count: int) -> dict[Any, Any]:
    """The info of `count` envs, from the columns of their blocks in order. It shares no array with an env."""
    parts: dict[Any, tuple[list[list[int]], list[Any]]] = {}
    for columns in blocks:
        for key, (indices, values) in columns.items():
            if key in parts:
                parts[key][0].append(indices)
                parts[key][1].append(values)
            else:
                parts[key] = [indices], [values]
    info: dict[Any, Any] = {}
    masked = None
    for key, (givers, packed) in parts.items():
        if givers != masked:  # neighbouring keys mostly come from the same envs
            masked, given, mask = givers, sum(map(len, givers)), np.zeros(count, bool)
            mask[slice(None) if given == count else list(chain(*givers))] = True
        values = _stacked(packed, given) if type(packed[0]) is tuple else None
        if values is None:
            values = _joined(givers, packed, count, key == FINAL_OBS)
        if given < count and type(values) is not dict:
            values = _scattered(values, mask)
        info[key] = values
        info.setdefault(f"_{key}", mask.copy())
    return info


def _stacked(packed: list[Any], count: int) -> ndarray | None:
    """The array of `count` NumPy values, if those of all these blocks are alike."""
    form, data = packed[0][0], bytearray()
    for part in packed:
        if type(part) is not tuple or part[0] != form:
            return None
        data += part[1]
    return ndarray((count, *form[1]), form[0], data)


def _joined(givers: list[list[int]], packed: list[Any], count: int, as_objects: bool) -> Any:
    """One key's values from all blocks, as an array or a batched dict."""
    kinds = set(map(type, packed))
    if kinds == {dict}:
        return batch(packed, count)
    values = list(chain(*(packed if kinds == {list} else map(_unpacked, givers, packed))))
    numbers = None if as_objects else _as_numbers(values)
    return np.fromiter(map(owned, values), object, len(values)) if numbers is None else numbers


def _unpacked(indices: list[int], values: Any) -> Iterable[Any]:
    if type(values) is list:
        return values
    if type(values) is tuple:
        return _stacked([values], len(indices))  # type: ignore[return-value]
    infos: dict[int, dict] = {index: {} for index in indices}
    for key, column in values.items():
        for index, value in zip(column[0], _unpacked(*column), strict=True):
            infos[index][key] = value
    return infos.values()


def _as_numbers(values: list[Any]) -> ndarray | None:
    """An array whose dtype holds each value exactly, if there is one."""
    kinds = set(map(type, values))
    if not (kinds <= _PYTHON_NUMBERS or all(kind is ndarray or issubclass(kind, _NUMBERS) for kind in kinds)):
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


def _scattered(values: ndarray, mask: ndarray) -> ndarray:
    new = np.empty if values.dtype.hasobject else np.zeros  # an empty array of objects holds None
    array = new(mask.shape + values.shape[1:], values.dtype)
    array[mask] = values
    return array
