"""One job, in a process of its own, so that a simulator's crash is a row of the results and not the sweep's end."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import filelock

from envfactory.errors import exit_status
from envfactory.files import write_atomically
from envfactory.runs.directory import CONFIG, OK, UNFINISHED, failure, read_result, write_result

LOG = "job.log"


def supervise(directory: Path, config: bytes, environment: dict[str, str]) -> dict[str, Any]:
    directory.mkdir(parents=True, exist_ok=True)
    # A killed sweep's launcher may have left a worker that is still on this job.
    with filelock.FileLock(directory / ".lock"):
        if (result := read_result(directory)).get("status") == OK:
            return result
        write_result(directory, {"status": UNFINISHED})
        write_atomically(directory / CONFIG, config)
        command = [sys.executable, "-P", "-m", __name__, str(directory)]
        with (
            (directory / LOG).open("wb") as log,
            # Leaving this block, even by Ctrl-C, closes the job's input, which ends it.
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | environment,
                start_new_session=True,
            ) as process,
        ):
            code = process.wait()
        if read_result(directory)["status"] == UNFINISHED:
            write_result(directory, failure(f"the job's process ended with {exit_status(code)}. See its {LOG}."))
        return read_result(directory)


def _exit_with_supervisor() -> None:
    os.read(0, 1)
    os._exit(1)


def _work(directory: Path) -> None:
    from envfactory.config.load import read_config
    from envfactory.runs.run import Run

    config = read_config(directory / CONFIG)
    # Jobs would record over one another's videos.
    wrappers = tuple(
        dataclasses.replace(spec, params=spec.params | {"folder": str(directory / "videos")})
        if spec.type == "record_video"
        else spec
        for spec in config.stacks["wrappers"]
    )
    with contextlib.closing(Run(config.replace(stacks=config.stacks | {"wrappers": wrappers}))) as run:
        run.execute(directory)


def main(directory: Path) -> None:
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    try:
        _work(directory)
    except Exception as error:
        traceback.print_exc()
        if (result := read_result(directory))["status"] == UNFINISHED:
            write_result(directory, result | failure(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
