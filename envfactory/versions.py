"""The versions that stored files record."""

import functools
import platform
from importlib import metadata

_PACKAGES = (
    "envfactory",
    "gymnasium",
    "numpy",
    "llvmlite",
    "hydra-core",
    "pettingzoo",
    "mpe2",
    "ale-py",
    "mujoco",
    "minigrid",
    "envpool",
    "stable-baselines3",
    "torch",
)


@functools.cache
def installed_versions() -> dict[str, str]:
    found = {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **found}
