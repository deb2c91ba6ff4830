"""Scores of an episode other than its return, which are reduced from entries of `info`."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from envfactory.arrays import Array, Arrays, Library, Mask, both
from envfactory.errors import DataError
from envfactory.stages.params import Declared, param


class Metric(Declared):
    how: Literal["sum", "mean", "max", "min", "any", "last"] = param("how an episode's values become one")
    default: float | None = param("stands in where `info` lacks the key; null leaves such steps out", default=None)
    lower_is_better: bool = param("for the report; a minus before the key says the same", default=False)


Metrics = Mapping[str, Metric]  # by the key of `info`


def read_number(key: str, value: Any) -> float:
    """One env's entry of `info`, which may be a flag or an array of one. None stands for no value, and gives NaN."""
    if isinstance(value, numbers.Real):
        return float(value)
    if value is None:
        return math.nan
    listed = np.ravel(np.array(value.tolist() if hasattr(value, "tolist") else value, object))
    if len(listed) != 1 or not isinstance(listed[0], numbers.Real | np.bool_):
        raise not_a_number(key, value)
    return float(listed[0])


def not_a_number(key: str, value: object) -> DataError:
    return DataError(
        f"a metric or a reward stage needs one number under {key} in each env's info, but got {value!r:.60}. "
        "Choose another key, or have a wrapper work out a number."
    )


def parts_of(key: str) -> tuple[str, str]:
    """Where a tally keeps the reduction of the values so far, and their number. A skip reports its frames' there."""
    return f"_{key}/total", f"_{key}/count"


def empty(metrics: Metrics) -> dict[str, np.ndarray]:
    return {name: np.array(0.0) for key in metrics for name in parts_of(key)}


def added(library: Library, metrics: Metrics, tally: Arrays, info: Arrays, rows: Mask = True) -> Arrays:
    """The tally after one more step of these rows. `info` has floats, with NaN where the env gave none."""
    xp = library.xp
    new: Arrays = {}
    for key, metric in metrics.items():
        total, count = (tally[name] for name in parts_of(key))
        more, steps = _of_step(library, key, metric, info)
        if metric.how in ("sum", "mean"):
            joined = total + more
        elif metric.how == "last":
            joined = more
        else:
            joined = xp.where(count > 0, (xp.minimum if metric.how == "min" else xp.maximum)(total, more), more)
        given = both(rows, steps > 0)
        total, count = xp.where(given, joined, total), xp.where(given, count + steps, count)
        new |= dict(zip(parts_of(key), (total, count), strict=True))
    return new


def _of_step(library: Library, key: str, metric: Metric, info: Arrays) -> tuple[Array, Array]:
    xp, value = library.xp, info[key]
    if metric.default is not None:
        value = xp.where(xp.isnan(value), xp.full_like(value, metric.default), value)
    steps = library.cast(~xp.isnan(value), "float64")
    if metric.how == "any":
        value = library.cast(value != 0, "float64")
    total, count = map(info.get, parts_of(key))
    if count is None:
        return value, steps
    return xp.where(count > 0, total, value), xp.where(count > 0, count, steps)


def values(library: Library, metrics: Metrics, tally: Arrays) -> Arrays:
    """NaN for a row whose episode gave no value."""
    xp, found = library.xp, {}
    for key, metric in metrics.items():
        total, count = (tally[name] for name in parts_of(key))
        found[key] = xp.where(count > 0, total / count if metric.how == "mean" else total, xp.full_like(total, np.nan))
    return found
