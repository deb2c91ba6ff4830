"""Composing and checking every variant before any job runs."""

import contextlib
import dataclasses
import difflib
import os

from envfactory.config import overrides
from envfactory.config.advice import Advice
from envfactory.config.compose import Request
from envfactory.config.settings import Config
from envfactory.config.yaml_file import as_yaml
from envfactory.envs.records.metrics import LENGTH, RETURN
from envfactory.envs.simulators.meter import SIMULATOR_RETURN
from envfactory.errors import ConfigError, suggest
from envfactory.lab.runs.run import Run, resolved
from envfactory.lab.runs.wording import unknown_group
from envfactory.lab.sweeps.directory import Job, Sweep, label
from envfactory.lab.sweeps.grid import Grid, expand
from envfactory.stages.spec import STACKS
from envfactory.stages.stack import stacks_in_brief

_MOST_MISTAKES = 5
_NEAR_MISS = 0.75  # as alike as cots and cost
_FLAGS = {"True": "true", "False": "false"}  # as Hydra writes them, and as they are typed


@dataclasses.dataclass(frozen=True)
class Checked:
    sweep: Sweep
    first: Config
    notes: list[str]
    warnings: dict[Advice, list[str]]  # the variants that each is about


def check_sweep(request: Request, metric: str = RETURN, group: str | None = None) -> Checked:
    """`metric` and `group` are what its report is to rank on."""
    grid = expand(request)
    jobs: dict[str, Job] = {}  # by config
    notes, variants, teams = list[str](), dict[str, Config](), list[str]()
    warnings: dict[Advice, list[str]] = {}
    mistakes: dict[str, str] = {}
    for point in grid.points:
        values = dict(line.lstrip("+").partition("=")[::2] for line in point)
        swept = {key: _FLAGS.get(values[key], values[key]) for key in grid.swept if key.lower() != "seed"}
        name = label(swept)
        try:
            config = resolved(Request(grid.source, tuple(point)).config())
            if name not in variants:
                variants[name] = config
                with contextlib.closing(Run(config)) as run:
                    teams += run.teams
                    for advice in run.warnings:
                        warnings.setdefault(advice, []).append(name)
        except ConfigError as error:
            mistakes.setdefault(str(error), name if swept else "")
            if len(mistakes) == _MOST_MISTAKES:
                break
            continue
        text = as_yaml(config.as_mapping())
        if twin := jobs.get(text):
            same = (
                f"seed={config.seed} is given twice"
                if twin.swept == swept
                else f"{name} comes out the same as {label(twin.swept)}"
            )
            notes.append(f"{same}, so only the first is run.")
        else:
            stages = stacks_in_brief(config.stacks)
            jobs[text] = Job(len(jobs), point, swept, config.seed, str(config.env), stages, text)
    if mistakes:
        listed = [f"With {name}: {error}" if name else error for error, name in mistakes.items()]
        raise ConfigError("no job was run. " + ("\n- ".join(["", *listed]) if len(listed) > 1 else listed[0]))
    if group and group not in teams:
        raise ConfigError(f"no job was run. {unknown_group(group, teams)}")
    notes += _check_baselines(grid) + _unused_hydra_sections(grid) + _check_metric(metric, [*variants.values()])
    arguments = [*([] if request.source is None else [str(request.source)]), *request.overrides]
    python_path = [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    sweep = Sweep(arguments, list(jobs.values()), grid.hydra, grid.hydra_overrides, os.getcwd(), python_path)
    return Checked(sweep, next(iter(variants.values())), list(dict.fromkeys(notes)), warnings)


def _check_metric(metric: str, variants: list[Config]) -> list[str]:
    """A random episode shows the keys of `info`. Another may come only with skill, so only a near miss is refused."""
    known = [RETURN, LENGTH, SIMULATOR_RETURN, *(key for config in variants for key in config.metrics)]
    for config in variants:
        if metric in known:
            break
        once = config.replace(learner={"type": "random"}, evaluation=dataclasses.replace(config.evaluation, episodes=1))
        with contextlib.closing(Run(once)) as run:
            known += run.score()["metrics"]
    if metric in known:
        return []
    doubt = f"--metric is {metric}, which is not among the metrics, nor in the last info of a random episode."
    if difflib.get_close_matches(metric.lower(), [name.lower() for name in known], cutoff=_NEAR_MISS):
        raise ConfigError(
            f"no job was run. {doubt} {suggest(metric, known)} If the env gives it only at times, declare it, as in "
            f"metrics.{metric}={{how:last,default:0}}."
        )
    return [f"{doubt} Those are {', '.join(dict.fromkeys(known))}."]


def _check_baselines(grid: Grid) -> list[str]:
    """Setting a parameter appends its stage, also to the swept option that was meant to lack it."""
    notes = []
    for stack in (key for key in grid.swept if key in STACKS):
        lines = dict.fromkeys(line for point in grid.points for line in point)
        parsed = [overrides.parse(line) for line in lines if line.lstrip("+").startswith(stack)]
        options = {
            str(one.input_line): _stage_names(grid, stack, str(one.input_line))
            for one in parsed
            if one.key_or_group == stack
        }
        if any(one.key_or_group == f"{stack}.order" for one in parsed):
            continue
        for edit in parsed:
            name = [*edit.key_or_group.split("."), ""][1]
            if not name or edit.is_delete() or edit.value() is False:
                continue
            lacking = [option for option, names in options.items() if name.lower() not in names]
            if lacking and len(lacking) < len(options):
                raise ConfigError(
                    f"no job was run. {edit.input_line} would add {name} to {lacking[0]}, which is meant to lack it. "
                    f"Choose the option that has it, and sweep {stack}.{name}.enabled=true,false or {stack}.order."
                )
            notes += [
                f"{edit.input_line} adds {name} to every variant, {option} too."
                for option in lacking
                if not options[option]
            ]
    return notes


def _unused_hydra_sections(grid: Grid) -> list[str]:
    """A sweep has one grid and one launcher, so the experiments that it sweeps over can't bring their own."""
    if "experiment" not in grid.swept:
        return []
    points = {line: point for point in grid.points for line in point if line.lstrip("+").startswith("experiment=")}
    return [
        f"{line} has a hydra section, which is not used when experiments are swept."
        for line, point in points.items()
        if Request(None, tuple(point)).compose(interpolate=False).hydra
    ]


def _stage_names(grid: Grid, stack: str, choice: str) -> set[str]:
    point = next(point for point in grid.points if choice in point)
    finding = [line for line in point if line.lstrip("+").startswith(("experiment=", overrides.SEARCH_PATH))]
    return set(Request(grid.source, (*finding, choice)).compose(interpolate=False).config.get(stack, {}))
