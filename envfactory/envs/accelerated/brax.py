"""Brax's envs, bare: its own wrappers keep no last observation, and replay one start."""

import jax.numpy as jnp
import numpy as np
from brax import envs

from envfactory.arrays import Array, Tree
from envfactory.envs.accelerated.pure import JaxSimulator
from envfactory.envs.accelerated.simulator import Frame, Info, Order, parameters_of
from envfactory.spaces.structure import box

_EPISODE_LENGTH = 1000  # as `brax.envs.create` has it


class Brax(JaxSimulator):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self.env, self.max_steps = self._load(order)
        self.observation_space = self.fitted(None, self.first_observation())
        self.action_space = box(-1, 1, np.float32, (self.env.action_size,))

    def _load(self, order: Order) -> tuple[envs.Env, int | None]:
        order.check_task(envs._envs)
        order.check_arguments(parameters_of(envs._envs[order.task]) - {"sys"} | {"episode_length"})
        arguments = dict(order.arguments)
        limit = arguments.pop("episode_length", None if order.limit else _EPISODE_LENGTH)
        return envs.get_environment(order.task, **arguments), limit

    def reset_one(self, key: Array) -> tuple[Tree, Tree, Info]:
        state = self.env.reset(key)
        return state, state.obs, dict(state.metrics)

    def step_one(self, key: Array, state: Tree, action: Tree) -> tuple[Tree, Frame]:
        state = self.env.step(state, action)
        return state, Frame(state.obs, state.reward, jnp.bool(state.done), False, dict(state.metrics))
