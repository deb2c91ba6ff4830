"""Learning how the Hydra job that we are called from ends.

Hydra catches a job's error, and tells only the callbacks in the app's own config. So one is added to the running job.
"""

import sys
import traceback
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from hydra.core.utils import JobReturn, JobStatus, run_job
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

Listener = Callable[[BaseException | None], None]


class _AtEnd(Callback):
    def __init__(self, listener: Listener) -> None:
        self._listeners = [listener]

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        while self._listeners:  # the later jobs of a multirun have the same callbacks
            self._listeners.pop()(job_return._return_value if job_return.status is JobStatus.FAILED else None)


def when_job_ends(listener: Listener) -> bool:
    """Have it called with the job's error, or with None. False if no job's function is running in this process."""
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code is BaseProcess._bootstrap.__code__:  # type: ignore[attr-defined]
                break  # the frames beyond it came with a fork
            if frame.f_code is run_job.__code__:
                frame.f_locals["callbacks"].callbacks.append(_AtEnd(listener))
                return True
    return False
