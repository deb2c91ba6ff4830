"""What the JAX simulators share: pure functions of one env, mapped over the batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from envfactory.arrays import Array, Library, Tree
from envfactory.envs.accelerated.simulator import Carry, Frame, Info, Order, Simulator, World
from envfactory.envs.simulators.foreign_spaces import gymnasium_space
from envfactory.errors import ConfigError
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, box


class JaxSimulator(Simulator):
    """Its world is a random key and the states of all envs."""

    def __init__(self, order: Order) -> None:
        self.library, self._count = Library(jnp, live=False), order.count
        self.device = _device(order.device) if order.device else None

    def reset_one(self, key: Array) -> tuple[Tree, Tree, Info]:
        """The state, the observation and the info."""
        raise NotImplementedError

    def step_one(self, key: Array, state: Tree, action: Tree) -> tuple[Tree, Frame]:
        raise NotImplementedError

    def chosen(self, row: Array, new: Tree, old: Tree) -> Tree:
        """One env's state: the new one if its flag is true."""
        return jax.tree.map(partial(jnp.where, row), new, old)

    def reset(self, world: World, rows: Array, seed: Any) -> tuple[World, Tree, Info]:
        key, each = self._split(world[0] if seed is None else self._key(seed))
        states, observations, info = settled(jax.vmap(self.reset_one)(each), key)
        if world is not None:
            states = jax.vmap(self.chosen)(rows, states, world[1])
        return (key, states), self._conformed(observations), info

    def step(self, world: World, actions: Tree) -> tuple[World, Frame]:
        key, each = self._split(world[0])
        states, frame = settled(jax.vmap(self.step_one)(each, world[1], actions), key)
        observations, rewards = self._conformed(frame.observations), frame.rewards.astype(self.library.real)
        return (key, states), frame._replace(observations=observations, rewards=rewards)

    def first_observation(self) -> Tree:
        """Its shapes and dtypes, for which nothing is compiled."""
        return jax.eval_shape(self.reset_one, jax.random.key(0))[1]

    def fitted(self, declared: Any, given: Tree) -> Space:
        """The space that the library declares, if it holds what the env gives. Otherwise an unbounded one."""
        if hasattr(given, "items"):
            inner = getattr(declared, "spaces", {})
            return spaces.Dict({key: self.fitted(inner.get(key), one) for key, one in given.items()})
        space: Any = declared and gymnasium_space(declared)
        if declared and space.shape == given.shape and (given.dtype.kind != "f" or space.dtype.kind == "f"):
            return space
        return box(-np.inf, np.inf, np.dtype(self.library.real), given.shape)

    def compiled(self, function: Callable[..., Carry]) -> Callable[..., Carry]:
        return jax.jit(function)

    def repeat(self, times: int, body: Callable[[Carry], Carry], carry: Carry) -> Carry:
        return jax.lax.scan(lambda held, _: (body(held), None), carry, length=times)[0]

    def if_any(self, flags: Array, body: Callable[[Carry], Carry], carry: Carry) -> Carry:
        return jax.lax.cond(flags.any(), body, lambda held: held, carry)

    def _conformed(self, observations: Tree) -> Tree:
        return nest_of(self.observation_space).conform(self.library, observations)

    def _key(self, seed: Any) -> Array:
        is_key = jnp.ndim(seed) or jnp.issubdtype(jnp.result_type(seed), jax.dtypes.prng_key)
        key = seed if is_key else jax.random.key(seed)
        if self.device:  # all that follows from the key is then there too; `device_put` would do nothing under `jit`
            return jax.lax.with_sharding_constraint(key, jax.sharding.SingleDeviceSharding(self.device))
        return key

    def _split(self, key: Array) -> tuple[Array, Array]:
        key, used = jax.random.split(key)
        return key, jax.random.split(used, self._count)


def settled(values: Tree, key: Array) -> Tree:
    """The same values, with the types that a loop must carry, at no cost once compiled.

    What begins as a constant is weakly typed, and under `shard_map` the same on all devices. Later it is neither.
    """
    either = jax.random.key_data(key)[0] > 0
    strong = jax.tree.map(lambda x: jnp.asarray(x, x.dtype) if jax.typeof(x).weak_type else x, values)
    return jax.tree.map(lambda x: jnp.where(either, x, x), strong)


def _device(name: str) -> Any:
    platform, _, index = name.partition(":")
    try:
        return jax.devices(platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        raise ConfigError(f"device is {name}, but JAX has only {', '.join(map(str, jax.devices()))}.") from None
