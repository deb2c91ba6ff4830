"""`mjlab/<task>`. Its `env_kwargs` are fields of the task's config, nested as they are there."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks import registry

from envfactory.arrays import Array, Tree
from envfactory.compiler import trees
from envfactory.envs.accelerated.simulator import Frame, Info, Order, Simulator, World
from envfactory.envs.simulators.foreign_spaces import gymnasium_space
from envfactory.envs.simulators.random_streams import RandomStreams
from envfactory.errors import ConfigError, suggest

_OURS = {"seed": "seed", "scene.num_envs": "num_envs", "auto_reset": "autoreset"}


class Mjlab(Simulator):
    def __init__(self, order: Order) -> None:
        order.check_task(registry.list_tasks())
        cfg = registry.load_env_cfg(order.task)
        if order.limit:  # it rounds the number of steps up
            cfg.episode_length_s = (order.limit - 1e-6) * cfg.sim.mujoco.timestep * cfg.decimation
        cfg = _changed(cfg, order.arguments)
        cfg.scene.num_envs, cfg.auto_reset, cfg.seed = order.count, False, None
        self.library = order.torch_library("cuda" if torch.cuda.is_available() else "cpu")
        self._streams = RandomStreams(order.seed)
        with self._apart():
            self.env = ManagerBasedRlEnv(cfg, str(self.library.device))
        self.observation_space = gymnasium_space(self.env.single_observation_space)
        self.action_space = gymnasium_space(self.env.single_action_space)
        self.max_steps = self.env.max_episode_length if 0 < self.env.max_episode_length < 2**31 else None
        self._log: dict[str, Any] = {}

    def reset(self, world: World, rows: Array, seed: Any) -> tuple[World, Tree, Info]:
        if seed is not None:
            self._streams.seed(seed)
        with self._apart():
            observations, extras = self.env.reset(env_ids=rows.nonzero()[:, 0])
        self._log |= extras["log"]
        return None, trees.mapped(torch.clone, observations), {}

    def step(self, world: World, actions: Tree) -> tuple[World, Frame]:
        self.env._manual_reset_pending.zero_()  # or it would refuse the rest of a frame skip
        with self._apart():
            *results, extras = self.env.step(actions)
        self._log |= extras["log"]
        observations, rewards, terminated, truncated = trees.mapped(torch.clone, tuple(results))
        if self.env.cfg.is_finite_horizon:  # nothing follows its time limit
            terminated = terminated | truncated
        return None, Frame(observations, rewards, terminated, truncated, {})

    def notes(self) -> dict[str, Any]:
        log, self._log = self._log, {}
        return {"log": log}

    def close(self) -> None:
        self.env.close()

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """Warp prints whenever it compiles a kernel, which must not get into a command's JSON."""
        with self._streams.in_use(), contextlib.redirect_stdout(sys.stderr):
            yield


def _changed(part: Any, changes: Any, path: str = "") -> Any:
    """A part of the config, which is dataclasses and dicts, with these changes."""
    if path in _OURS:
        raise ConfigError(f"env_kwargs.{path} follows from our own {_OURS[path]}. Remove it.")
    if not isinstance(changes, dict) or not (isinstance(part, dict) or dataclasses.is_dataclass(part)):
        return tuple(changes) if isinstance(part, tuple) and isinstance(changes, list) else changes
    entries = part if isinstance(part, dict) else vars(part)
    for name, change in changes.items():
        at = f"{path}.{name}".lstrip(".")
        if name not in entries and not dataclasses.is_dataclass(change):  # a whole term may be added
            raise ConfigError(f"env_kwargs.{at} is not in the task's config. {suggest(name, entries)}")
        entries[name] = _changed(entries.get(name), change, at)
    return part
