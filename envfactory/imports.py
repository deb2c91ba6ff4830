"""Importing what a config names, and optional packages."""

import importlib
import pkgutil
from types import ModuleType
from typing import Any

from envfactory.errors import ConfigError

_EXTRAS = {
    "ale_py": "atari",
    "envpool": "envpool",
    "hydra_plugins.hydra_joblib_launcher": "joblib",
    "hydra_plugins.hydra_ray_launcher": "ray",
    "imageio": "mujoco",
    "minigrid": "minigrid",
    "moviepy": "video",
    "mpe2": "multiagent",
    "mujoco": "mujoco",
    "pettingzoo": "multiagent",
    "stable_baselines3": "sb3",
}


def install_hint(module: str | None) -> str:
    extra = _EXTRAS.get(module or "") or _EXTRAS.get((module or "").partition(".")[0])
    if extra is None:
        return "Check the spelling, and that its package is installed or on PYTHONPATH."
    return f'Install the extra envfactory[{extra}]: in a checkout, pip install ".[{extra}]".'


def require(module: str) -> ModuleType:
    """Import a module, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f"{module} can't be imported ({error}). {install_hint(module)}") from error


def locate(target: str) -> Any:
    """The object named by `package.module.Name` or `package.module:Name`."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"{target} can't be imported ({error}). {install_hint(target)}") from error
