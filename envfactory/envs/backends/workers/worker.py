"""What runs in a worker process."""

import contextlib
import multiprocessing
import pickle
import random
import signal
import sys
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from envfactory.envs.backends.ahead import Ahead
from envfactory.envs.backends.base import Reset
from envfactory.envs.backends.block import Block, Layout, Outputs
from envfactory.envs.backends.infos import Columns
from envfactory.envs.backends.workers.channel import Channel
from envfactory.envs.backends.workers.cores import wait_for_whoever_wakes_us, waiting_on_own_core
from envfactory.envs.backends.workers.lifeline import end_with
from envfactory.envs.backends.workers.memory import SharedBatch
from envfactory.envs.seeds import derived_seed, env_seeds
from envfactory.errors import ConfigError, DataError

# A request is (serial number, method of `Worker`, arguments), and its answer is (that number, result).
STARTED, FAILED, CLOSE = 0, -1, "close"


@dataclass(frozen=True)
class Job:
    """What all workers of a vector env are given."""

    code: Any  # the function from an index to an env, and an `Ahead` or None, wrapped to take closures past a spawn
    layout: Layout
    outputs: SharedBatch
    actions: SharedBatch
    seed: int | None
    starts: list[int]  # the first env of each worker


def work(job: Job, indices: range, busy: Any, channel: Channel, lifeline: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent decides
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with(lifeline)
    wait_for_whoever_wakes_us()
    multiprocessing.current_process().daemon = False  # a daemon may not start processes; our parent still ends us
    channel.socket.settimeout(None)
    (make, ahead), place = job.code.fn, job.starts.index(indices.start)
    worker = Worker(job, ahead, indices, busy)
    with contextlib.closing(worker.block):
        try:
            _seed_globals(job.seed, indices.start)
            worker.block.fill(make)
            serial, result = STARTED, None
            while True:
                busy[0] = indices.start
                channel.send((serial, result))
                with waiting_on_own_core(place, len(job.starts)):
                    serial, method, arguments = channel.receive()
                if method == CLOSE:
                    break
                result = getattr(worker, method)(*arguments)
        except Exception as error:
            kind = next((kind for kind in (DataError, ConfigError) if isinstance(error, kind)), None)
            with contextlib.suppress(OSError):
                channel.send((FAILED, (kind, str(error), traceback.format_exc())))


def _seed_globals(seed: int | None, index: int) -> None:
    """A forked worker starts with its parent's streams, and so with those of every other worker."""
    np.random.seed(derived_seed(seed, f"numpy {index}"))
    random.seed(derived_seed(seed, f"python {index}"))
    if torch := sys.modules.get("torch"):  # one that is imported later seeds itself
        torch.manual_seed(*env_seeds(derived_seed(seed, f"torch {index}"), 1))


class Worker:
    def __init__(self, job: Job, ahead: Ahead | None, indices: range, busy: Any) -> None:
        rows = slice(indices.start, indices.stop)
        outputs, self._actions = job.outputs.view(rows), job.actions.view(rows)
        self._unshared_outputs, self._unshared_actions = (
            job.outputs.unshared(outputs),
            job.actions.unshared(self._actions),
        )
        self._copy_actions = job.actions.nest.copy
        self._outputs, self._ahead, self._indices = Outputs(*outputs), ahead, indices
        self.block, self._busy = Block(indices, job.layout, self._outputs, busy), busy

    def reset(self, requests: list[Reset]) -> Any:
        if seeded := [(seed, index) for index, seed, _ in requests if seed is not None]:
            _seed_globals(*seeded[0])
        return self._answer(self.block.reset(requests))

    def step(self, unshared_actions: list[np.ndarray]) -> Any:
        for leaf, values in zip(self._unshared_actions, unshared_actions, strict=True):
            leaf[:] = values
        return self._answer(self.block.step(self._copy_actions(self._actions)))

    def _answer(self, infos: Columns) -> Any:
        if self._ahead:
            shown = self._ahead.run(self._outputs.observations, self._indices, self._blame)
            self._ahead.nest.put(self._outputs.after_stages, slice(None), shown)
        return infos, self._unshared_outputs

    def _blame(self, index: int) -> str:
        self._busy[0] = index
        return f"row {index}"

    def apply(self, pickled_calls: bytes, harmless: type[Exception]) -> tuple[bytes, str | None]:
        """The pickled results, or a pickled exception and its traceback."""
        try:
            return pickle.dumps(self.block.apply(pickle.loads(pickled_calls))), None
        except harmless as error:
            try:
                pickle.loads(pickled := pickle.dumps(error))
            except Exception:
                pickled = pickle.dumps(RuntimeError(repr(error)))
            return pickled, traceback.format_exc()
