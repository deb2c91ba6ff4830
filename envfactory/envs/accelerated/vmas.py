"""VMAS, whose games never restart by themselves."""

import contextlib
import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import vmas
from gymnasium import spaces
from vmas.simulator.environment.environment import Environment, local_seed

from envfactory.arrays import Array, Tree
from envfactory.envs.accelerated.simulator import Frame, Info, Order, Simulator, World, with_state
from envfactory.envs.simulators.foreign_spaces import gymnasium_space
from envfactory.spaces.structure import box

_OPTIONS = {"max_steps", "continuous_actions", "multidiscrete_actions", "clamp_actions"}


class Vmas(Simulator):
    """`env_kwargs` are the scenario's, and those of `vmas.make_env` that leave the layout as it is."""

    def __init__(self, order: Order) -> None:
        files = {file.stem: file for file in Path(vmas.__file__).parent.glob("scenarios/**/[!_]*.py")}
        order.check_task(files)
        # A scenario declares its parameters nowhere, and at most warns of one that it does not take.
        order.check_arguments(
            {*_OPTIONS, *re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', files[order.task].read_text())}
        )
        self.library = order.torch_library("cpu")
        arguments = dict(order.arguments)
        self.max_steps = arguments.pop("max_steps", None)
        self._random = copy.copy(Environment.vmas_random_state)
        with self._own_random():
            if order.seed is not None:  # `make_env` would seed only once the world is made
                local_seed(Environment.vmas_random_state)(Environment._seed)(None, order.seed % 2**32)
            self.env = vmas.make_env(order.task, order.count, self.library.device, **arguments)
        self.possible_agents = tuple(agent.name for agent in self.env.agents)
        seen = gymnasium_space(self.env.observation_space)
        self.observation_space = spaces.Tuple([*seen, box(-np.inf, np.inf, np.float32, (spaces.flatdim(seen),))])
        self.action_space = gymnasium_space(self.env.action_space)

    def reset(self, world: World, rows: Array, seed: Any) -> tuple[World, Tree, Info]:
        with self._own_random():
            if seed is not None:
                self.env.seed(seed)
            if rows.all():
                observations, infos = self.env.reset(return_info=True)
            else:
                observations, infos = self._reset_some(rows.nonzero()[:, 0].tolist())
        return None, with_state(self.library, observations), dict(zip(self.possible_agents, infos, strict=True))

    def _reset_some(self, indices: list[int]) -> Any:
        for index in indices[:-1]:
            self.env.reset_at(index, return_observations=False)
        return self.env.reset_at(indices[-1], return_info=True)

    def step(self, world: World, actions: Tree) -> tuple[World, Frame]:
        with self._own_random():  # it would reshape a vector of actions in place
            observations, rewards, over, infos = self.env.step([one.reshape(len(one), -1) for one in actions])
        terminated, info = over[:, None].expand(-1, len(rewards)), dict(zip(self.possible_agents, infos, strict=True))
        rewards = torch.stack(rewards, 1).reshape(terminated.shape)
        return None, Frame(with_state(self.library, observations), rewards, terminated, False, info)

    @contextlib.contextmanager
    def _own_random(self) -> Iterator[None]:
        """All of VMAS's envs share one random state, so seeding one for evaluation would reseed the one that trains."""
        shared = Environment.vmas_random_state
        others, shared[:] = shared[:], self._random
        try:
            yield
        finally:
            self._random, shared[:] = shared[:], others
