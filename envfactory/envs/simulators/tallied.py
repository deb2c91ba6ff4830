"""The layers that keep a tally round a wrapper which skips."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from envfactory.envs.simulators.layers import Transparent
from envfactory.envs.simulators.lookup import kind_of
from envfactory.envs.simulators.tally import Tally, Wanted


def tallied(env: Any, around: Callable[[Any], Any], wanted: Wanted) -> Any:
    """`around(env)`, with a layer beneath it that notes each frame, and one above it that reports the sums."""
    kind = kind_of(env)
    if kind == "turn_based":
        return around(env)
    classes: tuple[Any, Any] = _Frames, _Sums
    if kind == "parallel":
        from envfactory.envs.simulators._parallel_tally import ParallelFrames, ParallelSums

        classes = ParallelFrames, ParallelSums
    frames = classes[0](env, wanted)
    wrapped = around(frames)
    return classes[1](wrapped, frames) if kind_of(wrapped) == kind else wrapped


class _Frames(Transparent):
    def __init__(self, env: gym.Env, wanted: Wanted) -> None:
        super().__init__(env)
        self.wanted = wanted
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
        tally = self._beneath.tally = Tally(self._beneath.wanted)
        *outcome, info = self.env.step(action)
        self._beneath.tally = None
        return *outcome, {**info, **tally.sums(info)}
