"""Random streams of its own, for a simulator that seeds the process's and draws from them."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np


class RandomStreams:
    """Those of Python, of NumPy, and of torch on the CPU and on each GPU that is in use."""

    def __init__(self, seed: int | None = None) -> None:
        self._held: list[Any] = []
        self.seed(random.SystemRandom().getrandbits(31) if seed is None else seed)

    def seed(self, seed: int) -> None:
        """As mjlab and Isaac Lab seed them."""
        with self.in_use():
            random.seed(seed)
            np.random.seed(seed)
            for generator in _generators():
                generator.manual_seed(seed)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        theirs = _swap(self._held)
        try:
            yield
        finally:
            self._held = _swap(theirs)


def _generators() -> list[Any]:
    import torch

    return [torch.default_generator, *torch.cuda.default_generators]


def _swap(new: list[Any]) -> list[Any]:
    generators = _generators()
    old = [random.getstate(), np.random.get_state(), *(one.get_state() for one in generators)]
    setters = [random.setstate, np.random.set_state, *(one.set_state for one in generators)]
    for set_state, state in zip(setters, new, strict=False):
        set_state(state)
    return old
