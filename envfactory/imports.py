"""Importing what a config names, and optional packages."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from envfactory.errors import ConfigError

_EXTRAS = {
    "ale_py": "atari",
    "brax": "brax",
    "dm_control": "dmc",
    "envpool": "envpool",
    "gymnax": "gymnax",
    "hydra_plugins.hydra_joblib_launcher": "joblib",
    "hydra_plugins.hydra_ray_launcher": "ray",
    "imageio": "mujoco",
    "jaxmarl": "jaxmarl",
    "lbforaging": "foraging",
    "minigrid": "minigrid",
    "mjlab": "mjlab",
    "moviepy": "video",
    "mpe2": "multiagent",
    "mujoco": "mujoco",
    "mujoco_playground": "playground",
    "multi_agent_ale_py": "multiagent-atari",
    "ndonnx": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "pettingzoo": "multiagent",
    "pymunk": "multiagent",
    "ray.rllib": "rllib",
    "rsl_rl": "rsl-rl",
    "sb3_contrib": "sb3",
    "shimmy": "dmc",
    "stable_baselines3": "sb3",
    "vmas": "vmas",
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


def instantiated(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with a new object from Hydra's `instantiate` for each mapping in them that has a `_target_`."""
    return {name: _instantiated(value, name) for name, value in arguments.items()}


def _instantiated(value: Any, path: str) -> Any:
    if type(value) is list:
        return [_instantiated(item, f"{path}.{place}") for place, item in enumerate(value)]
    if type(value) is not dict:
        return value
    if "_target_" not in value:
        return {key: _instantiated(item, f"{path}.{key}") for key, item in value.items()}
    # Imported here, so that a deployed pipeline never loads Hydra.
    from hydra.errors import HydraException
    from hydra.utils import instantiate
    from omegaconf.errors import OmegaConfBaseException

    try:
        made = instantiate(value)
    except (HydraException, OmegaConfBaseException, TypeError, ValueError) as error:
        reason = " ".join(str(error).partition(", set env var")[0].split())
        raise ConfigError(f"{path} can't be made from its _target_. {reason}") from error
    if isinstance(made, functools.partial):
        # Hydra's subclass vets its target again at each call, which costs as much as dozens of CartPole steps.
        return functools.partial(made.func, *made.args, **made.keywords)
    return made
