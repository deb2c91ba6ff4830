"""Atari's frames, which go through their first stages on a thread for each core, while they are still in its cache."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import numpy as np

from envfactory.envs.backends.ahead import Ahead
from envfactory.envs.backends.workers.cores import usable_cores, wait_for_whoever_wakes_us
from envfactory.pipeline.plan import Plan

Result = TypeVar("Result")
Show = Callable[[np.ndarray, int], np.ndarray]  # from a frame and its env, to that env's row of the batch


class Frames:
    def __init__(self, plan: Plan, count: int, runs_stages: bool, channels_first: bool = False) -> None:
        """Frames that have their `channels_first` are laid out as the env's space has them."""
        space = plan.groups[0].raw_observation_space
        self._shape = (1, space.shape[-1], *space.shape[:-1]) if channels_first else (1, *space.shape)
        prepare = _channels_last if channels_first else None
        self._aheads = [Ahead(plan, space, runs_stages, prepare) for _ in range(min(count, usable_cores()))]
        self._threads = ThreadPoolExecutor(len(self._aheads), "envfactory", wait_for_whoever_wakes_us)
        self.space = self._aheads[0].space

    def in_blocks(self, count: int, work: Callable[[range, Show], Iterable[Result]]) -> list[Result]:
        """Each thread calls `work` with some of that many places, and the results come in order."""
        threads = min(count, len(self._aheads))
        blocks = [range(count * place // threads, count * (place + 1) // threads) for place in range(threads)]

        def run(places: range, ahead: Ahead) -> list[Result]:
            return [*work(places, lambda frame, env: ahead.run(frame.reshape(self._shape), [env]))]

        if threads == 1:
            return run(blocks[0], self._aheads[0])
        jobs = [self._threads.submit(run, *pair) for pair in zip(blocks, self._aheads, strict=False)]
        try:
            return [result for job in jobs for result in job.result()]
        except BaseException:
            wait(jobs)  # so that no thread is still stepping when the caller resets
            raise

    def close(self) -> None:
        self._threads.shutdown()


def _channels_last(frames: np.ndarray) -> np.ndarray:
    return np.transpose(frames, (0, 2, 3, 1))
