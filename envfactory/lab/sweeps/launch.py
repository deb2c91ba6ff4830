"""Handing a sweep's unfinished jobs to a Hydra launcher."""

import copy
import functools
import os
import sys
import threading
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from envfactory.config.hydra_internals import Callbacks
from envfactory.config.yaml_file import escaped
from envfactory.envs.records import record
from envfactory.files import write_atomically
from envfactory.lab.runs.directory import EARLIER, OK, RESULT, UNFINISHED, holding, read_result, set_aside, write_result
from envfactory.lab.sweeps.directory import Job, Sweep, job_directory
from envfactory.lab.sweeps.job import Conditions, supervise

_POLL_SECONDS = 0.25
_LAUNCH = ".launch"  # a job that finds this launch's token in it shares our disk


class _Loader:
    """As much of Hydra's config loader as a launcher asks for. Our jobs are composed already."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: Sequence[str]) -> DictConfig:
        number, text = sweep_overrides
        job = copy.deepcopy(master_config)
        with open_dict(job):
            job.number, job.config = number, text.encode()  # bytes, in which OmegaConf sees no interpolation
            job.hydra.sweep.subdir = number
        return job


def unfinished(sweep: Sweep, directory: Path) -> list[Job]:
    """Jobs that failed are tried again."""
    return [job for job in sweep.jobs if read_result(job_directory(directory, job)).get("status") != OK]


def launch(
    sweep: Sweep, directory: Path, settings: DictConfig, on_result: Callable[[Job, dict[str, Any]], None]
) -> None:
    with holding(directory, "hydra.sweep.dir"):
        if not (jobs := unfinished(sweep, directory)):
            return
        for job in jobs:
            write_result(job_directory(directory, job), {"status": UNFINISHED})
        settings.hydra.sweep.dir, settings.hydra.mode = escaped(str(directory)), RunMode.MULTIRUN
        _allow_joining_ray(settings)
        callbacks = Callbacks(settings)
        write_atomically(directory / _LAUNCH, token := uuid.uuid4().bytes)
        launcher = Plugins.instance().instantiate_launcher(
            HydraContext(_Loader(), callbacks),  # type: ignore[arg-type]
            functools.partial(_task, directory, token, _conditions(sweep)),
            settings,
        )
        over = threading.Event()
        watcher = threading.Thread(target=_watch, args=(directory, jobs, over, on_result))
        watcher.start()
        try:
            callbacks.on_multirun_start(config=settings, config_name=None)
            returned = launcher.launch([[str(job.number), job.config] for job in jobs], initial_job_idx=0)
            for job, outcome in zip(jobs, returned, strict=True):
                _receive(job_directory(directory, job), outcome.return_value)
            callbacks.on_multirun_end(config=settings, config_name=None)
        finally:
            over.set()
            watcher.join()


def _conditions(sweep: Sweep) -> Conditions:
    """A resumed job finds modules and files where the first ones did, from whatever folder it is resumed."""
    here, path = os.getcwd(), sys.path
    started_in = sweep.working_directory or here
    if started_in != here:  # a module of the same name here must not stand in
        path = [folder for folder in path if os.path.abspath(folder) != here]
    folders = dict.fromkeys([*map(os.path.abspath, path), *sweep.python_path, started_in, here])
    environment = {
        "PYTHONPATH": os.pathsep.join(folders),
        # The same number of threads under every launcher, since it changes the order of sums.
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }
    return Conditions(environment, started_in, sweep.job_timeout)


def _allow_joining_ray(settings: DictConfig) -> None:
    """Hydra's launcher sizes Ray's object store unless told not to, and Ray refuses that for a running cluster."""
    init = OmegaConf.select(settings, "hydra.launcher.ray.init")
    if init and (init.get("address") or os.environ.get("RAY_ADDRESS") or "local") != "local":
        with open_dict(init):
            init.setdefault("object_store_memory", None)


def _task(directory: Path, token: bytes, conditions: Conditions, job: DictConfig) -> dict[str, bytes]:
    """Returns the job's files, if it ran on a machine that does not share the sweep's disk."""
    own = directory / job.number
    if (directory / _LAUNCH).exists() and (directory / _LAUNCH).read_bytes() == token:
        supervise(own, job.config, conditions)
        return {}
    if (own / RESULT).exists():  # it may be another sweep's
        set_aside(own)
    supervise(own, job.config, conditions)
    names = [path.relative_to(own).as_posix() for path in own.rglob("*") if path.is_file()]
    return {name: (own / name).read_bytes() for name in names if not name.startswith((".", EARLIER))}


def _receive(directory: Path, files: dict[str, bytes]) -> None:
    if files and (directory / record.MANIFEST).exists():  # of an attempt that failed
        set_aside(directory)
    for name in sorted(files, key=lambda name: name == RESULT):  # last, since it says that the job is whole
        write_atomically(directory / name, files[name])


def _watch(directory: Path, jobs: list[Job], over: threading.Event, on_result: Callable[[Job, dict], None]) -> None:
    """Launchers say nothing until all is done, so progress is read from the disk."""
    waiting, last_look = list(jobs), False
    while waiting and not last_look:
        last_look = over.wait(_POLL_SECONDS * (1 + len(waiting) / 100))
        results = [(job, read_result(job_directory(directory, job)) or {"status": UNFINISHED}) for job in waiting]
        waiting = [job for job, result in results if result["status"] == UNFINISHED]
        for job, result in results:
            if result["status"] != UNFINISHED:
                on_result(job, result)
