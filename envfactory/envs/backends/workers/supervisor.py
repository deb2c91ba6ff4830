"""The vector env that starts the workers, and survives those that raise, die or hang."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import CloudpickleWrapper

from envfactory.config.settings import Config
from envfactory.envs.backends.ahead import Ahead
from envfactory.envs.backends.base import BlockVectorEnv, Call, Reset
from envfactory.envs.backends.block import Outputs
from envfactory.envs.backends.infos import Columns
from envfactory.envs.backends.workers.channel import channel_pair
from envfactory.envs.backends.workers.cores import crowding, process_count
from envfactory.envs.backends.workers.lifeline import keep_from_children
from envfactory.envs.backends.workers.memory import SharedBatch
from envfactory.envs.backends.workers.worker import CLOSE, FAILED, STARTED, Job, work
from envfactory.envs.simulators.numbers import Lease
from envfactory.errors import ConfigError, DataError, WorkerError, exit_status

_CLOSING_SECONDS = 5.0  # for envs to close by themselves, and finish a video, say
_DYING_SECONDS = 1.0
_CHECKING_SECONDS = 0.1  # between looks at a worker that has not answered


# So that one `except` clause catches the same fault on every backend.
class WorkerDataError(WorkerError, DataError):
    pass


class WorkerConfigError(WorkerError, ConfigError):
    pass


class _Handle:
    """The parent's side of one worker."""

    def __init__(self, context: Any, job: Job, indices: range, outputs: list[np.ndarray]) -> None:
        self.indices, self.rows = indices, slice(indices.start, indices.stop)
        self.unshared_outputs = [leaf[self.rows] for leaf in outputs]
        self.busy = context.RawArray("q", [indices.start] * 16)  # a cache line to itself, since it changes so often
        self.channel, theirs = channel_pair()
        self.channel.socket.settimeout(_CHECKING_SECONDS)
        watched, self.lifeline = context.Pipe(duplex=False)
        keep_from_children(self.channel, self.lifeline)
        self.process = context.Process(target=work, args=(job, indices, self.busy, theirs, watched), daemon=True)
        with contextlib.closing(theirs), watched:
            self.process.start()
        self.progress: tuple[int, int] | None = None  # the request and the env at which we last saw it
        self.progressed_at = 0.0

    def stop(self, deadline: float) -> None:
        self.process.join(max(deadline - time.monotonic(), 0))
        self.process.kill()
        self.process.join()
        self.channel.close()
        self.lifeline.close()
        # These hold descriptors until they are dropped. `process.close()` would break a process that the caller holds.
        del self.process, self.busy, self.unshared_outputs


class AsyncEnv(BlockVectorEnv):
    """After a failure every worker is stopped, and each later call raises the same `WorkerError`."""

    def __init__(
        self, config: Config, first: gym.Env, make: Callable[[int], gym.Env], numbers: range, ahead: Ahead | None = None
    ) -> None:
        """`numbers` are those of `env_index_kwarg`, which are held here while the workers live."""
        self._workers: list[_Handle] = []
        self._pid, self._lease = os.getpid(), Lease(numbers) if numbers else None
        self._failure: WorkerError | None = None
        self._serial, self._awaiting_step = STARTED, False
        self._stepping = False  # stays true after a step that was interrupted
        self.timeout, self.context = config.worker_timeout, config.start_method
        try:
            super().__init__(config, first, make)
            first.close()
            self._start(config, ahead)
        except BaseException:
            self.close(terminate=True)
            raise

    def _start(self, config: Config, ahead: Ahead | None) -> None:
        if reason := crowding(config):
            warnings.warn(f"{reason} Set workers=auto, or silence=[too_many_workers].", stacklevel=1)
        context: Any = multiprocessing.get_context(config.start_method)
        self._forks = context.get_start_method() == "fork"
        number, flag = spaces.Box(-np.inf, np.inf, (), np.float64), spaces.Box(0, 1, (), np.bool_)  # type: ignore[arg-type]
        written = [self.single_observation_space, number, flag, flag]
        if ahead:
            written.append(ahead.space)
        outputs = SharedBatch(spaces.Tuple(written), self.num_envs, context)
        actions = SharedBatch(self.single_action_space, self.num_envs, context)
        self._outputs, self._shared_actions = Outputs(*outputs.view()), actions.view()
        self.after_stages = self._outputs.after_stages
        self._unshared_actions = actions.unshared(self._shared_actions)
        processes = process_count(config)
        edges = [self.num_envs * place // processes for place in range(processes + 1)]
        code: Any = CloudpickleWrapper((self._make, ahead))  # type: ignore[arg-type]
        job = Job(code, self._layout, outputs, actions, config.seed, edges[:-1])
        for start, stop in itertools.pairwise(edges):
            self._workers.append(_Handle(context, job, range(start, stop), outputs.unshared(self._outputs)))
        for worker in self._workers:
            self._receive(worker)

    @property
    def processes(self) -> list[multiprocessing.Process]:
        return [worker.process for worker in self._workers]

    def step(self, actions: Any) -> Any:
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        self._begin()
        if self._stepping:
            raise gym.error.ResetNeeded("The last step was interrupted, so some envs may have taken it. Call reset().")
        self._actions.put(self._shared_actions, slice(None), self._actions.read(actions, self.num_envs))
        self._stepping = True
        for worker in self._workers:
            self._send(worker, "step", [leaf[worker.rows] for leaf in self._unshared_actions])
        self._awaiting_step = True

    def step_wait(self) -> Any:
        if not self._awaiting_step:
            raise gym.error.NoAsyncCallError("Call step_async just before step_wait.", "step")
        self._awaiting_step = False
        columns = [self._collect(worker) for worker in self._workers]
        self._stepping = False
        return self._stepped(columns)

    def _reset(self, requests: list[Reset]) -> Sequence[Columns]:
        self._begin()
        shares = self._by_worker(requests)
        for worker, share in shares.items():
            self._send(worker, "reset", share)
        columns = [self._collect(worker) for worker in shares]
        self._stepping &= len(requests) < self.num_envs
        return columns

    def _apply(self, calls: list[Call], harmless: type[Exception]) -> list[Any]:
        self._begin()
        shares = self._by_worker(calls)
        for worker, pickled in [(worker, cloudpickle.dumps(share)) for worker, share in shares.items()]:
            self._send(worker, "apply", pickled, harmless)
        results = {}
        for worker, (pickled, trace) in [(worker, self._receive(worker)) for worker in shares]:
            if trace is not None:
                raise pickle.loads(pickled) from WorkerError(f"a worker raised:\n{trace}")
            results[worker] = iter(pickle.loads(pickled))
        return [next(results[self._owner(index)]) for index, _ in calls]

    def _owner(self, index: int) -> _Handle:
        return self._workers[((index + 1) * len(self._workers) - 1) // self.num_envs]

    def _by_worker(self, requests: Sequence[tuple]) -> dict[_Handle, list[tuple]]:
        shares: dict[_Handle, list[tuple]] = {}
        for request in requests:
            shares.setdefault(self._owner(request[0]), []).append(request)
        return shares

    def _begin(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self.closed:
            raise gym.error.ClosedEnvironmentError("The env is closed. Make a new one.")
        self._serial, self._awaiting_step = self._serial + 1, False

    def _send(self, worker: _Handle, method: str, *arguments: Any) -> None:
        try:  # noqa: SIM105 (faster)
            worker.channel.send((self._serial, method, arguments), partial(self._check_on, worker))
        except ConnectionError:
            pass  # `_receive` comes next, and says what happened

    def _collect(self, worker: _Handle) -> Columns:
        columns, unshared = self._receive(worker)
        for leaf, values in zip(worker.unshared_outputs, unshared, strict=True):
            leaf[:] = values
        return columns

    def _receive(self, worker: _Handle) -> Any:
        while True:  # past the answer to a request that was interrupted
            try:
                serial, result = worker.channel.receive(partial(self._check_on, worker))
            except (EOFError, ConnectionError):
                worker.process.join(_DYING_SECONDS)
                self._fail(worker, f"died with {exit_status(worker.process.exitcode)}.")
            if serial == self._serial:
                return result
            if serial == FAILED:
                kind, message, trace = result
                if kind is None:
                    self._fail(worker, f"raised:\n{trace}")
                refusal = WorkerDataError if kind is DataError else WorkerConfigError
                self._stop(refusal(message, worker.busy[0]), WorkerError(f"its worker raised:\n{trace}"))

    def _check_on(self, worker: _Handle) -> None:
        """The time-out is for each env, so that it means the same whatever `workers` is."""
        if not worker.process.is_alive():
            raise BrokenPipeError  # a process that the env started holds the socket open
        progress, now = (self._serial, worker.busy[0]), time.monotonic()
        if progress != worker.progress:
            worker.progress, worker.progressed_at = progress, now - _CHECKING_SECONDS
        if self.timeout is not None and now - worker.progressed_at >= self.timeout:
            advice = "If it is only slow, raise worker_timeout."
            if self._forks:
                advice += " If it hangs after a fork, as one that renders with EGL does, set start_method=spawn."
            worker.process.kill()
            self._fail(worker, f"gave no answer in {self.timeout:g} s. {advice}")

    def _fail(self, worker: _Handle, what: str) -> NoReturn:
        index = worker.busy[0]
        self._stop(WorkerError(f"the worker of env {index} {what}", index))

    def _stop(self, failure: WorkerError, cause: Exception | None = None) -> NoReturn:
        self._failure = failure
        self.close_extras(timeout=_DYING_SECONDS)
        raise failure from cause

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        if terminate:
            timeout = 0
        deadline = time.monotonic() + (_CLOSING_SECONDS if timeout is None else timeout)
        for worker in self._workers:
            with contextlib.suppress(OSError):
                worker.channel.send((self._serial, CLOSE, ()), _give_up)
        while self._workers:
            self._workers[-1].stop(deadline)
            self._workers.pop()  # only now, so that a close that was interrupted can be repeated
        for shared in ("_outputs", "_shared_actions", "after_stages"):
            vars(self).pop(shared, None)
        if self._lease:
            self._lease.release()

    def __del__(self) -> None:
        """Not in a copy, forked or failed, and not at exit, when the workers end by themselves."""
        if not sys.is_finalizing() and getattr(self, "_pid", None) == os.getpid():
            self.close()


def _give_up() -> NoReturn:
    raise TimeoutError
