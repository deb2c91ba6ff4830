"""Hydra's own part of a config: output directories and launchers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from envfactory.config import overrides
from envfactory.config.hydra_internals import apply_overrides, hydra_defaults
from envfactory.config.yaml_file import without_blanks
from envfactory.errors import ConfigError
from envfactory.imports import require

_QUIET = ["hydra/job_logging=none", "hydra/hydra_logging=none"]
_LAUNCHER_PACKAGES = {"joblib": "hydra_plugins.hydra_joblib_launcher", "ray": "hydra_plugins.hydra_ray_launcher"}
# Each would change where results are written or which jobs there are.
_FIXED = {
    "job.chdir": "Runs stay in the working directory.",
    "sweep.subdir": "A job's directory is its number.",
    "sweeper._target_": "A sweep is a grid, so that it can be checked first and resumed.",
}


def load_hydra(section: Mapping[str, Any], lines: Sequence[str]) -> DictConfig:
    """`{hydra: ...}` from the files' `hydra` section and the overrides. Only for a process that is ours."""
    version.setbase("1.3")
    setup_globals()
    parsed = [overrides.parse(line) for line in lines]
    choices = {
        one.key_or_group: one for one in parsed if one.key_or_group.startswith(("hydra/", overrides.SEARCH_PATH))
    }
    if swept := [one.input_line for one in parsed if one.is_sweep_override()]:
        raise ConfigError(f"{swept[0]} has several values, but Hydra's own settings can't be swept. Give one.")
    if "hydra/launcher" in choices and (package := _LAUNCHER_PACKAGES.get(str(choices["hydra/launcher"].value()))):
        require(package)
    with _blaming_hydra():
        settings = hydra_defaults([*_QUIET, *(str(one.input_line) for one in choices.values())])
        with open_dict(settings):
            settings.merge_with({"hydra": without_blanks(dict(section))})
        apply_overrides(settings, [one for one in parsed if one.key_or_group not in choices])
    defaults = hydra_defaults(_QUIET)
    for key, reason in _FIXED.items():
        if (value := _written(settings, key)) and value != _written(defaults, key):
            raise ConfigError(f"hydra.{key} is {value}, but can't be changed. {reason} Leave it out.")
    settings.hydra.job.name, settings.hydra.output_subdir = "envfactory", None
    return settings


def _written(settings: DictConfig, key: str) -> Any:
    section, name = key.split(".")
    return (OmegaConf.to_container(settings.hydra[section]) or {}).get(name)  # type: ignore[union-attr]


def output_directory(
    settings: DictConfig, mode: str, config: Mapping[str, Any], typed: Sequence[str]
) -> tuple[Path, bool]:
    """`hydra.<mode>.dir`, which may refer to the config, and whether it is named after the time."""
    with _blaming_hydra():
        whole = OmegaConf.create(
            {**without_blanks(dict(config)), "hydra": settings.hydra}, flags={"allow_objects": True}
        )
        whole.hydra.job.override_dirname = ",".join(sorted(line for line in typed if not line.startswith("hydra")))
        directory = Path(str(whole.hydra[mode].dir)).expanduser().absolute()
    return directory, "${now:" in str(_written(settings, f"{mode}.dir"))


@contextmanager
def _blaming_hydra() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        reason = str(error) or str(error.__cause__)
        raise ConfigError("hydra: " + " ".join(reason.partition("Config search path")[0].split())) from None
