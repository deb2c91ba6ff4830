"""Which of the config's seeds an env starts from, and a warning when another env has started from them too."""

import gc
import multiprocessing
import os
import warnings
import weakref

from envfactory.config.settings import Config
from envfactory.envs.seeds import env_seeds

_in_use: "weakref.WeakSet[Starts]" = weakref.WeakSet()
_WORTH_COLLECTING = 8  # a collection is slow, and more holders than this have all outlived one
_FIX = "Make them with envfactory.copies(n, ...), or give each its own seed. If it is meant, set silence=[same_seed]."


class Starts:
    """In use from an env's first reset until the env is closed or collected."""

    def __init__(self, config: Config) -> None:
        self._config, self._count = config, config.num_envs or 1
        self.first = 0
        self.gives_way = False  # it is one of an unknown number, and takes the first seeds that the others have left

    def draw(self, first: int) -> list[int]:
        """A seed for each env, for a first reset that was given none. `first` is the index of the first env."""
        self.first = first
        if not self.gives_way:
            self._warn_of_replays()
        elif _in_worker():
            return env_seeds(None, self._count)  # it can't see the others
        else:
            for other in sorted(self._others(), key=lambda one: one.first):
                if other.gives_way and self._overlaps(other):
                    self.first = other.first + other._count
        _in_use.add(self)
        return env_seeds(self._config.seed, self.first + self._count)[self.first :]

    def release(self) -> None:
        _in_use.discard(self)

    def _warn_of_replays(self) -> None:
        config = self._config
        if "same_seed" in config.silence or config.env is None:  # of wrapped envs we can't tell which are alike
            return
        if any(map(self._overlaps, self._alike())) and any(map(self._overlaps, self._others())):
            problem = f"another open {config.env} has seed={config.seed} too, so both start from the same states."
            warnings.warn(f"same_seed: {problem} {_FIX}", UserWarning, stacklevel=5)

    def _alike(self) -> list["Starts"]:
        mine = self._config.env, self._config.seed
        return [other for other in _in_use if (other._config.env, other._config.seed) == mine]

    def _others(self) -> list["Starts"]:
        """`_alike`, without the envs that were dropped unclosed."""
        if 0 < len(self._alike()) < _WORTH_COLLECTING:
            gc.collect()
        return self._alike()

    def _overlaps(self, other: "Starts") -> bool:
        return self.first < other.first + other._count and other.first < self.first + self._count


def _in_worker() -> bool:
    return multiprocessing.current_process().name != "MainProcess" or "RAY_RAYLET_PID" in os.environ
