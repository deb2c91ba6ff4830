"""MuJoCo Playground, whose envs step as Brax's do."""

import dataclasses
from typing import Any

import jax
from mujoco_playground import MjxEnv, registry

from envfactory.arrays import Array, Tree
from envfactory.envs.accelerated.brax import Brax
from envfactory.envs.accelerated.simulator import Order
from envfactory.errors import ConfigError


class Playground(Brax):
    """`env_kwargs` override the task's config, and may be nested as it is."""

    def _load(self, order: Order) -> tuple[MjxEnv, int]:
        order.check_task(registry.ALL_ENVS)
        config, overrides = registry.get_default_config(order.task), _dotted(order.arguments)
        dataclasses.replace(order, arguments=overrides).check_arguments(_dotted(config.to_dict()))
        if "impl" in config and (self.device or jax.devices()[0]).platform != "gpu":
            config.impl = "jax"  # its default, MuJoCo Warp, is for NVIDIA's GPUs
        try:
            config.update_from_flattened_dict(({"episode_length": order.limit} if order.limit else {}) | overrides)
        except TypeError as error:
            raise ConfigError(f"env_kwargs: {error}") from None
        if config.get("action_repeat", 1) != 1:
            raise ConfigError(
                f"its action_repeat is {config.action_repeat}, which only Playground's trainers read. "
                f"Set env_kwargs.action_repeat=1 and wrappers.frame_skip.skip={config.action_repeat}."
            )
        return registry.load(order.task, config), config.episode_length

    def chosen(self, row: Array, new: Tree, old: Tree) -> Tree:
        """Under MuJoCo Warp, some of the data are shared by all envs."""
        rest = super().chosen(row, new.replace(data=None), old.replace(data=None))
        return rest.replace(data=old.data.where(row, new.data))


def _dotted(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
