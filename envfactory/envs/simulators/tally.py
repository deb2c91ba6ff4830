"""Summing the entries of `info` that `add_info` pays for over the frames of a skip, ours or anyone's."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from envfactory.envs.simulators.layers import Transparent
from envfactory.envs.simulators.lookup import kind_of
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


def tallied(env: Any, around: Callable[[Any], Any], defaults: Defaults) -> Any:
    """`around(env)`, with a layer beneath it that notes each frame, and one above it that reports the sums."""
    kind = kind_of(env)
    if kind == "turn_based":
        return around(env)
    classes: tuple[Any, Any] = _Frames, _Sums
    if kind == "parallel":
        from envfactory.envs.simulators._parallel_tally import ParallelFrames, ParallelSums

        classes = ParallelFrames, ParallelSums
    frames = classes[0](env, defaults)
    wrapped = around(frames)
    return classes[1](wrapped, frames) if kind_of(wrapped) == kind else wrapped


class _Frames(Transparent):
    def __init__(self, env: gym.Env, defaults: Defaults) -> None:
        super().__init__(env)
        self.defaults = defaults
        self.tally: Tally | None = None  # only during a step of the wrapper above

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if self.tally:
            self.tally.add(result[4])
        return result


class _Sums(Transparent):
    def __init__(self, env: gym.Env, frames: _Frames) -> None:
        super().__init__(env)
        self._beneath = frames

    def step(self, action: Any) -> Any:
        tally = self._beneath.tally = Tally(self._beneath.defaults)
        *outcome, info = self.env.step(action)
        self._beneath.tally = None
        return *outcome, tally.put_into(info)
