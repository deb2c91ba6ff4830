"""A policy's own arrays, whose rows are put back when they start an episode."""

import weakref
from typing import Any

import numpy as np

from envfactory.arrays import Array, to_numpy
from envfactory.pipeline.runner import Runner


class Buffers:
    def __init__(self) -> None:
        self._kept: list[tuple[weakref.ref[np.ndarray], np.ndarray, int]] = []

    def __getstate__(self) -> tuple[list[Any]]:
        return ([(held(), *rest) for held, *rest in self._kept if held() is not None],)

    def __setstate__(self, pickled: tuple[list[Any]]) -> None:
        self._kept = [(weakref.ref(buffer), initial, row) for buffer, initial, row in pickled[0]]

    @classmethod
    def keep(cls, runner: Runner, buffer: np.ndarray, initial: np.ndarray, first_row: int) -> None:
        if not isinstance(buffers := runner.lineup.on_restart, cls):
            runner.change(on_restart=(buffers := cls()))
        buffers._kept = [kept for kept in buffers._kept if kept[0]() is not None]
        buffers._kept.append((weakref.ref(buffer), initial, first_row))

    def __call__(self, first: Array, start: int = 0) -> tuple[()]:
        """`first` has flags for the rows from `start` on."""
        if len(starting := to_numpy(first).nonzero()[0] + start):
            for held, initial, first_row in self._kept:
                if (buffer := held()) is not None:
                    rows = starting - first_row
                    buffer[rows[(rows >= 0) & (rows < len(buffer))]] = initial
        return ()
