"""Gymnasium's `AsyncVectorEnv`, made to survive workers that raise, die or hang."""

import contextlib
import copy
import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.utils import write_to_shared_memory

from envfactory.errors import WorkerError, exit_status
from envfactory.spaces.structure import Space, is_array, leaves

_CLOSING_SECONDS = 5.0  # for envs to close by themselves, and finish a video, say
_DYING_SECONDS = 1.0


class SupervisedVectorEnv(AsyncVectorEnv):
    """After a failure every worker is stopped, and each later call raises the same `WorkerError`."""

    def __init__(
        self,
        makers: Sequence[Callable[[], gym.Env]],
        observation_space: Space,
        mode: AutoresetMode,
        start_method: str | None,
        timeout: float | None,
    ) -> None:
        self.timeout, self._pid = timeout, os.getpid()
        self._failure: WorkerError | None = None
        self.processes, self.parent_pipes = [], []
        shareable = all(map(is_array, leaves(observation_space)))
        try:
            super().__init__(makers, shareable, copy=False, context=start_method, worker=_work, autoreset_mode=mode)  # type: ignore[arg-type]
        except BaseException:
            self.close(terminate=True)
            raise

    def _check_spaces(self) -> None:
        """The constructor's last step and its first word to the workers, so the place to guard the pipes."""
        self.parent_pipes = [_Guarded(self, index, pipe) for index, pipe in enumerate(self.parent_pipes)]  # type: ignore[misc]
        for pipe in self.parent_pipes:
            pipe.recv()  # each says when its env is made

    def _assert_is_running(self) -> None:
        if self._failure is not None:
            raise self._failure
        super()._assert_is_running()

    def call_wait(self, timeout: Any = None) -> tuple[Any, ...]:
        results = super().call_wait(timeout)
        for result in results:
            if isinstance(result, _NoSuchAttribute):
                raise AttributeError(*result.args)
        return results

    def fail(self, index: int, what: str) -> NoReturn:
        self._failure = WorkerError(f"the worker of env {index} {what}", index)
        self.processes[index].kill()
        self.close_extras(timeout=_DYING_SECONDS)
        raise self._failure

    def close_extras(self, timeout: Any = None, terminate: bool = False) -> None:
        pipes = [getattr(pipe, "pipe", pipe) for pipe in self.parent_pipes]
        for pipe in pipes:
            with contextlib.suppress(OSError):
                pipe.send(("close", None))
        deadline = time.monotonic() + (0 if terminate else _CLOSING_SECONDS if timeout is None else timeout)
        for process in self.processes:
            if process.pid is not None:
                process.join(max(deadline - time.monotonic(), 0))
                process.kill()
                process.join()
        for pipe in pipes:
            pipe.close()

    def __del__(self) -> None:
        if self._pid == os.getpid():  # not in a forked copy
            super().__del__()


class _Guarded:
    """A pipe to one worker that never waits for ever, and never fails without saying whose fault it is."""

    def __init__(self, owner: SupervisedVectorEnv, index: int, pipe: Connection) -> None:
        self._owner, self._index, self.pipe = owner, index, pipe
        self._process = owner.processes[index]

    def send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `recv` comes next, and says what happened
            self.pipe.send(message)

    def recv(self) -> Any:
        ready = wait([self.pipe, self._process.sentinel], self._owner.timeout)
        if not ready:
            self._owner.fail(
                self._index, f"gave no answer in {self._owner.timeout:g} s. If it is only slow, raise worker_timeout."
            )
        with contextlib.suppress(EOFError, OSError):
            if self.pipe in ready or self.pipe.poll():
                result, succeeded = self.pipe.recv()
                return (result, True) if succeeded else self._owner.fail(self._index, f"raised:\n{result}")
        self._process.join(_DYING_SECONDS)
        return self._owner.fail(self._index, f"died with {exit_status(self._process.exitcode)}.")


class _NoSuchAttribute(Exception):
    """Sent as a result, since asking for an attribute that is not there is no reason to stop a worker."""


def _work(
    index: int, make: Any, pipe: Connection, parent_pipe: Connection, memory: Any, _: Any, mode: AutoresetMode, *__: Any
) -> None:
    parent_pipe.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent decides
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        with contextlib.closing(make()) as env:
            worker = _Worker(env, index, memory, mode)
            pipe.send((None, True))
            while (request := pipe.recv())[0] != "close":
                pipe.send((worker.answer(*request), True))
    except Exception:
        with contextlib.suppress(OSError):
            pipe.send((traceback.format_exc(), False))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class _Worker:
    """Answers the commands that `AsyncVectorEnv` sends."""

    def __init__(self, env: gym.Env, index: int, memory: Any, mode: AutoresetMode) -> None:
        self._env, self._index, self._memory, self._mode = env, index, memory, mode
        self._over, self._observation = False, None

    def answer(self, command: str, data: Any) -> Any:
        if command == "step":
            observation, *rest = self._step(data)
            return self._publish(observation), *rest
        if command == "reset":
            observation, info = self._env.reset(**data)
            self._over = False
            return self._publish(observation), info
        if command == "reset-noop":
            return self._observation, {}
        if command == "_setattr":
            return self._env.set_wrapper_attr(*data)
        name, args, kwargs = data
        try:
            found = self._env.get_wrapper_attr(name)
        except AttributeError as error:
            return _NoSuchAttribute(str(error))
        return found(*args, **kwargs) if callable(found) else found

    def _step(self, action: Any) -> Any:
        if self._over and self._mode is AutoresetMode.NEXT_STEP:
            observation, info = self._env.reset()
            self._over = False
            return observation, 0.0, False, False, info
        observation, reward, terminated, truncated, info = self._env.step(action)
        self._over = terminated or truncated
        if self._over and self._mode is AutoresetMode.SAME_STEP:
            final = copy.deepcopy({"final_obs": observation, "final_info": info})
            observation, info = self._env.reset()
            info = final | info
        return observation, reward, terminated, truncated, info

    def _publish(self, observation: Any) -> Any:
        if self._memory is None:
            self._observation = observation
        else:
            write_to_shared_memory(self._env.observation_space, self._index, observation, self._memory)
        return self._observation
