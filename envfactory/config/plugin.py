"""Our experiments and options, in the form in which the Hydra plugin hands them to a user's app.

Stock Hydra can replace an option but not a stage that a file wrote inline. So an experiment is served as its settings
and one choice for each group, and a stack that it wrote itself is served as an option named after it.
"""

import functools
from typing import Any

from omegaconf import DictConfig, OmegaConf

from envfactory.config.compose import Request
from envfactory.config.layers import GROUPS
from envfactory.config.library import Library
from envfactory.config.presets import BASE, OF_EXPERIMENT, options
from envfactory.config.settings import check
from envfactory.config.yaml_file import without_blanks
from envfactory.stages.spec import STACKS
from envfactory.stages.stack import read_stack


def served(hydra_group: str, name: str) -> DictConfig:
    """The config `name` of the Hydra group `envfactory` or `envfactory/<group>`."""
    if group := hydra_group.partition("/")[2]:
        return OmegaConf.create(without_blanks(_spelt_out(group, _option(group, name))))
    composed = _experiment(name)
    settings = check({key: value for key, value in composed.items() if key not in GROUPS}).as_mapping()
    defaults = ["_self_", *({group: _choice(group, name)} for group in GROUPS)]
    # Where this flag is off, an override needs no `+`. Typos are left for `make` to find.
    return OmegaConf.create({"defaults": defaults, **settings}, flags={"struct": False})


@functools.cache
def _experiment(name: str) -> dict[str, Any]:
    return Request(None if name == BASE else name).compose(interpolate=False).config


@functools.cache
def _option(group: str, name: str) -> dict[str, Any]:
    if name in options(group):
        return Library().read_option(group, name).layer[group]
    return _experiment(name.removeprefix(OF_EXPERIMENT))[group]


def _choice(group: str, experiment: str) -> str:
    written = list(_experiment(experiment)[group].items())
    same = (name for name in options(group) if list(_option(group, name).items()) == written)
    return next(same, OF_EXPERIMENT + experiment)


def _spelt_out(group: str, written: dict[str, Any]) -> dict[str, Any]:
    """With every parameter, so that `--cfg job`, tab completion and interpolations see them."""
    if group not in STACKS:
        return written
    specs = read_stack(group, written, import_targets=False)
    return written | {spec.name: written.get(spec.name, {}) | spec.as_mapping() for spec in specs}
