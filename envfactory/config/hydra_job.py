"""What Hydra does not tell a job: how it ends, and what the other jobs of its multirun are."""

import sys
import traceback
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus, run_job
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

Listener = Callable[[BaseException | None], None]


class _AtEnd(Callback):
    def __init__(self, listener: Listener) -> None:
        self._listeners = [listener]

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        while self._listeners:  # the later jobs of a multirun have the same callbacks
            self._listeners.pop()(job_return._return_value if job_return.status is JobStatus.FAILED else None)


def when_job_ends(listener: Listener) -> bool:
    """Have it called with the job's error, or with None. False if no job's function is running in this process.

    Hydra catches the error and tells only the callbacks in the app's own config, so one is added to the running job.
    """
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code is BaseProcess._bootstrap.__code__:  # type: ignore[attr-defined]
                break  # the frames beyond it came with a fork
            if frame.f_code is run_job.__code__:
                frame.f_locals["callbacks"].callbacks.append(_AtEnd(listener))
                return True
    return False


def swept_options(key: str) -> dict[str, list[Any]] | None:
    """The stages of each option that the multirun gives this group. None if its sweeper does not say."""
    hydra, loader = HydraConfig.get(), GlobalHydra.instance().config_loader()
    saved = (folder / "multirun.yaml" for folder in Path(hydra.runtime.output_dir).parents)
    lines = [f"{name}={value}" for name, value in (hydra.sweeper.get("params") or {}).items()]
    if path := next(filter(Path.is_file, saved), None):
        lines += OmegaConf.load(path).hydra.overrides.task
    if not (given := [line for line in lines if line.startswith(f"{key}=")]):
        return None
    [choice] = OverridesParser.create(loader).parse_overrides(given[-1:])
    names = choice.sweep_string_iterator() if choice.is_sweep_override() else ()
    files = {name: f"{choice.key_or_group}/{name}" for name in names}
    return {
        name: list(source.load_config(file).config)
        for name, file in files.items()
        for source in reversed(loader.get_sources())  # so that the first one wins, as in Hydra
        if source.is_config(file)
    }
