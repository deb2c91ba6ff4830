"""The stage protocol, and every stage. A module in this package registers its stages by being here."""

import importlib
import pkgutil

from envfactory.stages.base import REGISTRY, Context, Stage
from envfactory.stages.rows import Rows

__all__ = ["REGISTRY", "Context", "Rows", "Stage"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    if "._" not in _module.name:  # a private module may need an optional package
        importlib.import_module(_module.name)
