"""`--cfg`: the config that a command would use, and nothing run."""

import argparse
from typing import Any

from omegaconf import OmegaConf

from envfactory.cli.output import Output
from envfactory.config.compose import Request
from envfactory.config.hydra_settings import load_hydra
from envfactory.config.yaml_file import as_yaml, without_blanks
from envfactory.errors import ConfigError
from envfactory.lab.runs.run import resolved
from envfactory.lab.sweeps.grid import expand


def execute(options: argparse.Namespace) -> Output:
    request = Request.of(*options.arguments)
    if options.command != "sweep":
        config = _shown(request, options.cfg)
        return Output(config, as_yaml(config))
    if options.resume:
        raise ConfigError("--cfg can't go with --resume. The jobs' configs are in the directory's sweep.json.")
    grid = expand(request)
    hydra = [line for line in request.overrides if line in grid.hydra_overrides]
    configs = [_shown(Request(grid.source, (*point, *hydra)), options.cfg) for point in grid.points]
    return Output(configs, "---\n".join(map(as_yaml, configs)))


def _shown(request: Request, part: str) -> dict[str, Any]:
    shown = {} if part == "hydra" else without_blanks(resolved(request.config()).as_mapping())
    if part != "job":
        composed = request.compose()
        settings = load_hydra(composed.hydra, composed.hydra_overrides)
        hydra: Any = OmegaConf.to_container(settings.hydra, enum_to_str=True)
        shown["hydra"] = {key: value for key, value in hydra.items() if key not in ("help", "hydra_help")}
    return shown
