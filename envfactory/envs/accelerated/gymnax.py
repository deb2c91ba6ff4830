"""gymnax, stepped beneath its own restart."""

import dataclasses

import gymnax
import jax.numpy as jnp
from gymnax.registration import _registry

from envfactory.arrays import Array, Tree
from envfactory.envs.accelerated.pure import JaxSimulator
from envfactory.envs.accelerated.simulator import Frame, Info, Order, parameters_of
from envfactory.envs.simulators.foreign_spaces import gymnasium_space

_LIMIT = "max_steps_in_episode"


class Gymnax(JaxSimulator):
    """`env_kwargs` go to the env's constructor or to its `params`, whichever has the name."""

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        order.check_task(gymnax.registered_envs)
        taken = parameters_of(_registry[order.task])
        self.env, params = gymnax.make(order.task, **{k: v for k, v in order.arguments.items() if k in taken})
        order.check_arguments(taken | {field.name for field in dataclasses.fields(params)})
        changes = {k: jnp.array(v) if isinstance(v, list) else v for k, v in order.arguments.items() if k not in taken}
        default = getattr(params, _LIMIT)  # in one env it is a float, and must stay one
        self.params = params.replace(**changes | {_LIMIT: type(default)(changes.get(_LIMIT, order.limit or default))})
        self.max_steps = int(getattr(self.params, _LIMIT))
        self.observation_space = self.fitted(self.env.observation_space(self.params), self.first_observation())
        self.action_space = gymnasium_space(self.env.action_space(self.params))

    def reset_one(self, key: Array) -> tuple[Tree, Tree, Info]:
        observation, state = self.env.reset_env(key, self.params)
        return state, observation, {}

    def step_one(self, key: Array, state: Tree, action: Tree) -> tuple[Tree, Frame]:
        observation, state, reward, terminated, info = self.env.step_env(key, state, action, self.params)
        truncated = self.env.is_truncated(state, self.params)
        return state, Frame(observation, jnp.reshape(reward, ()), jnp.bool(terminated), truncated, info)
