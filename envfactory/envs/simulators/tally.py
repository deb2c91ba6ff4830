"""Summing the entries of `info` that `add_info` pays for over the frames of a skip, ours or anyone's."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envfactory.errors import ConfigError
from envfactory.stages.spec import Spec

Defaults = dict[str, float | None]  # by key: what a frame that lacks it counts as


def summed_keys(rewards: Sequence[Spec]) -> Defaults:
    defaults: Defaults = {}
    for spec in rewards:
        for key in spec.params["weights"] if spec.type == "add_info" and spec.runs(evaluation=False) else ():
            if defaults.setdefault(key, spec.params["default"]) != spec.params["default"]:
                raise ConfigError(
                    f"{spec.path} has another default for {key} than an earlier stage, and a skip can sum the key in "
                    "one way only. Give them the same default."
                )
    return defaults


class Tally:
    """What one agent's frames have given since the policy's last action."""

    def __init__(self, defaults: Defaults) -> None:
        self._defaults = defaults
        self._frames: list[dict[str, float]] = []

    def add(self, info: Mapping[str, Any]) -> None:
        self._frames.append({key: _number(info.get(key)) for key in self._defaults})

    def put_into(self, info: dict[str, Any]) -> dict[str, Any]:
        """An entry that the skipping wrapper has worked out by itself stays as it is."""
        sums = {}
        for key, default in self._defaults.items() if len(self._frames) > 1 else ():
            values = [frame[key] for frame in self._frames]
            given = [value for value in values if not math.isnan(value)]
            passed_on = info.get(key) is None or [_number(info[key])] == given[-1:]
            if passed_on and (given or default):
                lacking = math.nan if default is None else default  # the stage refuses a NaN, and names the key
                sums[key] = sum(lacking if math.isnan(value) else value for value in values)
        return {**info, **sums}


def _number(value: Any) -> float:
    if isinstance(value, numbers.Real):
        return float(value)
    array = np.asarray(value, object).ravel()
    return float(array[0]) if len(array) == 1 and array[0] is not None else math.nan
