"""`envfactory sweep`."""

import argparse
import dataclasses
import shlex
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from envfactory.cli.output import Output, progress_bar, say, warning
from envfactory.config.compose import Request
from envfactory.config.hydra_settings import load_hydra, output_directory
from envfactory.errors import ConfigError
from envfactory.lab.runs.directory import OK
from envfactory.lab.runs.wording import number
from envfactory.lab.sweeps.directory import Job, Sweep, claim, label, read_sweep
from envfactory.lab.sweeps.launch import launch, unfinished
from envfactory.lab.sweeps.preflight import check_sweep


def execute(options: argparse.Namespace) -> Output:
    sweep, directory, settings = _reopen(options) if options.resume else _start(options)
    total = len(sweep.jobs)
    done = total - len(unfinished(sweep, directory))
    say(f"{total} jobs{f', {done} of them finished,' if done else ''} in {directory}")
    try:
        with progress_bar("jobs", total, done) as (screen, update):

            def announce(job: Job, result: dict[str, Any]) -> None:
                nonlocal done
                update(done := done + 1)
                outcome = number(result["mean_return"]) if result["status"] == OK else f"failed. {result['error']}"
                screen.print(f"[{done}/{total}] {label(job.swept)} seed={job.seed}: {outcome}", soft_wrap=True)

            launch(sweep, directory, settings, announce)
    except KeyboardInterrupt:
        say(f"To go on: {shlex.join(['envfactory', 'sweep', '--resume', str(directory)])}")
        raise
    from envfactory.cli.report_command import report  # SciPy and Matplotlib would delay every refusal

    output = report(directory, options)
    return dataclasses.replace(output, status=int(bool(output.data["without_result"])))


def _start(options: argparse.Namespace) -> tuple[Sweep, Path, DictConfig]:
    request = Request.of(*options.arguments)
    checked = check_sweep(request, options.metric.removeprefix("-"), options.group)
    sweep = dataclasses.replace(checked.sweep, job_timeout=options.job_timeout)
    settings = load_hydra(sweep.hydra, sweep.hydra_overrides)
    say(*(f"note: {note}" for note in checked.notes))
    for advice, variants in checked.warnings.items():
        everywhere = len(variants) >= len({label(job.swept) for job in sweep.jobs})
        others = f" and {len(variants) - 1} more" if len(variants) > 1 else ""
        say(warning(dataclasses.asdict(advice), "" if everywhere else f" (with {variants[0]}{others})"))
    wanted = output_directory(settings, "sweep", checked.first.as_mapping(), request.overrides)
    return sweep, claim(sweep, *wanted), settings


def _reopen(options: argparse.Namespace) -> tuple[Sweep, Path, DictConfig]:
    directory, typed = Path(options.resume).expanduser().absolute(), options.arguments
    if others := [word for word in typed if not word.lstrip("+~").startswith(("hydra/launcher", "hydra.launcher."))]:
        raise ConfigError(
            f"--resume finishes a sweep as it was, so it can't take {others[0]}. "
            "Only the launcher and --job-timeout can change."
        )
    sweep = read_sweep(directory)
    sweep = dataclasses.replace(sweep, job_timeout=options.job_timeout or sweep.job_timeout)
    section, lines = sweep.hydra, sweep.hydra_overrides
    if any(word.startswith("hydra/launcher") for word in typed):  # the old launcher's settings go with it
        section = {key: value for key, value in section.items() if key != "launcher"}
        lines = [line for line in lines if "hydra.launcher." not in line]
    return sweep, directory, load_hydra(section, [*lines, *typed])
