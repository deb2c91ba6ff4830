"""What an episode can be scored by: its return, its length, and the numbers in its last `info`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

RETURN, LENGTH = "return", "length"
_OURS = RETURN, LENGTH, "episode", "filler", "life_lost", "raw_obs", "raw_reward"
NOT_METRICS = frozenset([*_OURS, *(f"_{key}" for key in _OURS)])


def numbers_in(info: Mapping[Any, Any]) -> dict[str, float]:
    """The entries of one agent's `info` that are a single number or flag."""
    return {key: float(value) for key, value in info.items() if _is_number(value) and _is_metric(key)}


def numbers_in_batch(info: Mapping[Any, Any], env: int) -> dict[str, float]:
    """The same for one env, from one agent's `info` in a vector env's step."""
    return numbers_in(
        {
            key: column[env]
            for key, column in info.items()
            if isinstance(column, np.ndarray) and column.ndim and (f"_{key}" not in info or info[f"_{key}"][env])
        }
    )


def on_host(info: Mapping[Any, Any], shape: tuple[int, ...]) -> dict[Any, np.ndarray]:
    """The entries that have one value for each env, as NumPy's arrays, whichever library and device they came on."""
    return {
        key: column if isinstance(column, np.ndarray) else np.array(column.tolist())  # NumPy has no bfloat16
        for key, column in info.items()
        if getattr(column, "shape", None) == shape and hasattr(column, "tolist")
    }


def _is_metric(key: Any) -> bool:
    return isinstance(key, str) and key not in NOT_METRICS and not key.startswith("_") and key.isprintable()


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim == 0 and value.dtype.kind in "biuf"
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # of torch or JAX
        value = value.item()
    return isinstance(value, int | float)
