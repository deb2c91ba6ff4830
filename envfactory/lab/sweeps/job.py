"""One job, in a process of its own, so that a simulator's crash is a row of the results and not the sweep's end."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import traceback
from pathlib import Path

import filelock

from envfactory.envs.records.pool import PIPELINE
from envfactory.envs.records.record import MANIFEST
from envfactory.errors import exit_status
from envfactory.files import write_atomically
from envfactory.lab.runs.directory import CONFIG, LOCK, OK, UNFINISHED, failure, read_result, set_aside, write_result

LOG = "job.log"


@dataclasses.dataclass(frozen=True)
class Conditions:
    """What all the jobs of a sweep run under."""

    environment: dict[str, str]
    working_directory: str
    timeout: float | None


def supervise(directory: Path, config: bytes, conditions: Conditions) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    # A killed sweep's launcher may have left a worker that is still on this job.
    with filelock.FileLock(directory / LOCK):
        if read_result(directory).get("status") == OK:
            return
        if (directory / MANIFEST).exists() or (
            directory / PIPELINE
        ).exists():  # the learner starts anew, and so must the record
            set_aside(directory)
        write_result(directory, {"status": UNFINISHED})
        write_atomically(directory / CONFIG, config)
        ending = _run_process(directory, conditions)
        if (result := read_result(directory))["status"] == UNFINISHED:
            write_result(directory, result | failure(f"the job's process {ending}. See its {LOG}."))


def _run_process(directory: Path, conditions: Conditions) -> str:
    """Returns how it ended, in words."""
    with (
        (directory / LOG).open("wb") as log,
        # Leaving this block, even by Ctrl-C, closes the job's input, which ends it.
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(directory)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | conditions.environment,
            # Another machine may lack it.
            cwd=conditions.working_directory if os.path.isdir(conditions.working_directory) else None,
            start_new_session=True,
        ) as process,
    ):
        try:
            return f"ended with {exit_status(process.wait(conditions.timeout))}"
        except subprocess.TimeoutExpired:
            return f"was stopped at the limit of --job-timeout {conditions.timeout:g}"


def _end_with_supervisor() -> None:
    """Kill this job and its workers when its input closes. A thread could not, while C code holds the interpreter."""
    subprocess.Popen(["sh", "-c", f"read line; kill -s KILL -- -{os.getpid()}"])


def _work(directory: Path) -> None:
    from envfactory.config.load import read_config
    from envfactory.lab.runs.run import Run

    config = read_config(directory / CONFIG)
    # Jobs would mix their records and videos in one folder.
    config.record = False
    wrappers = tuple(
        dataclasses.replace(spec, params=spec.params | {"folder": str(directory / "videos")})
        if spec.type == "record_video"
        else spec
        for spec in config.stacks["wrappers"]
    )
    with contextlib.closing(Run(config.replace(stacks=config.stacks | {"wrappers": wrappers}))) as run:
        run.execute(directory)


def main(directory: Path) -> None:
    _end_with_supervisor()
    try:
        _work(directory)
    except Exception as error:
        traceback.print_exc()
        if (result := read_result(directory))["status"] == UNFINISHED:
            write_result(directory, result | failure(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
