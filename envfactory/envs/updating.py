"""Overrides for an env that is running."""

import re

from envfactory.config.load import read_config
from envfactory.envs.adapters import config_of, plan_of
from envfactory.errors import ConfigError
from envfactory.pipeline import updates
from envfactory.stages.params import format_value
from envfactory.stages.spec import STACKS, Spec
from envfactory.stages.stack import changes


def update(env: object, *overrides: str) -> None:
    """Change parameters of stages and wrappers between two steps, as for a curriculum.

    Histories, random streams and statistics stay. The change reaches the env's workers, and the evaluation envs that
    follow it. One that the spaces, the stages' state or a wrapper can't take is refused, and then nothing changes.

    Args:
        env: One that `make` or `wrap` returned, with any wrappers round it.
        overrides: New values, such as `connectors.noise.std=0.2`.

    Examples:
        >>> noisy = envfactory.make("env=Pendulum-v1", "connectors.noise.std=0")
        >>> envfactory.update(noisy, "connectors.noise.std=0.2")
    """
    config = config_of(env)
    if hasattr(type(env), "fetch"):  # it came from make_functional
        raise ConfigError(
            "the functions of make_functional never change. Make another with the new values, and go on from the "
            "same state."
        )
    for override in overrides:
        key = re.split("[.=]", override.strip().lstrip("+~"))[0] if isinstance(override, str) else override
        if not isinstance(key, str) or key.lower() not in STACKS:
            raise ConfigError(
                f"{key!s:.60} can't change in a live env. update takes overrides of {', '.join(STACKS)}, "
                "such as connectors.noise.std=0.2."
            )
    stacks = read_config(config.as_mapping(), *overrides).stacks
    for stack, specs in stacks.items():
        old, new = ([spec.name for spec in one] for one in (config.stacks[stack], specs))
        if old != new:
            raise ConfigError(f"{stack} would be {format_value(new)}, but is {format_value(old)}. {updates.REMAKE}")
        for before, spec in zip(config.stacks[stack], specs, strict=True):
            if differing := _fixed(spec) ^ _fixed(before):
                raise ConfigError(f"{spec.path}.{min(differing)[0]} can't change in a live env. {updates.REMAKE}")
    updates.update(plan_of(env), changes(config.stacks, stacks))


def _fixed(spec: Spec) -> set[tuple[str, str]]:
    """What says which stage it is and where it runs, and the names of its parameters."""
    common = {"type": spec.type, "_target_": spec.target, "when": spec.when, "keys": spec.keys, "agents": spec.agents}
    return {*((key, format_value(value)) for key, value in common.items()), *((name, "") for name in spec.params)}
