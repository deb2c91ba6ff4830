"""All that the wrappers of one simulator remember, as a flat dict of arrays, for a checkpoint.

A key is `<wrapper>/<path>`, and a second wrapper of a kind is `<wrapper>.2`. An env has the same keys, shapes and
dtypes at all times, but the envs of a vector may differ from one another.
"""

import collections
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import tree

from envfactory.arrays import Tree
from envfactory.envs.backends.agents import AgentsAsEnv
from envfactory.envs.simulators.layers import layers
from envfactory.envs.wrappers.memory import Remembering, recalled_value, value_memory
from envfactory.errors import ConfigError
from envfactory.spaces.structure import dotted


def take(env: Any) -> dict[str, np.ndarray]:
    """Copies. Taking them changes nothing that the env will do."""
    arrays: dict[str, np.ndarray] = {}
    for name, wrapper in _remembering(env).items():
        arrays |= _flat(name, wrapper.memory())
    return arrays


def put_back(env: Any, arrays: Mapping[str, np.ndarray], only_check: bool = False) -> None:
    """Everything is checked before anything changes.

    A wrapper that only one side has is passed over, since a run may go on with a `record_video` or a `time_limit` more
    or less.
    """
    recalled = []
    for name, wrapper in _remembering(env).items():
        if not (given := {key for key in arrays if key.startswith(f"{name}/")}):
            continue
        wanted = _flat(name, memory := wrapper.memory())
        if odd := given ^ wanted.keys():
            raise _refusal(f"only one of the two has {min(odd)}")
        for key, array in wanted.items():
            if np.shape(arrays[key]) != array.shape:
                raise _refusal(f"{key} has the shape {np.shape(arrays[key])} there and {array.shape} here")
        copies = [np.array(arrays[key], array.dtype) for key, array in wanted.items()]
        recalled.append((wrapper, tree.unflatten_as(memory, copies)))
    for wrapper, memory in () if only_check else recalled:
        wrapper.recall(memory)


def _refusal(reason: str) -> ConfigError:
    return ConfigError(f"the state dict does not fit these wrappers: {reason}. Use the config that it was taken with.")


def _flat(name: str, memory: dict[str, Tree]) -> dict[str, np.ndarray]:
    return {f"{name}/{dotted(path)}": np.array(leaf) for path, leaf in tree.flatten_with_path(memory)}


def _remembering(env: Any) -> dict[str, Remembering]:
    """From the simulator outward."""
    found, counts = {}, collections.Counter[str]()
    for layer in reversed([*layers(env)]):
        if isinstance(layer, gym.wrappers.TimeLimit):
            layer = _Clock(layer)
        elif isinstance(layer, AgentsAsEnv) and layer._with_state:
            layer = _LastState(layer)
        if isinstance(layer, Remembering):
            counts[name := layer.name_in_checkpoints] += 1
            found[name if counts[name] == 1 else f"{name}.{counts[name]}"] = layer
    return found


class _Clock(Remembering):
    """Of Gymnasium's `TimeLimit`, whoever put it on."""

    name_in_checkpoints = "time_limit"

    def __init__(self, limit: gym.wrappers.TimeLimit) -> None:
        self._limit: Any = limit

    def memory(self) -> dict[str, Tree]:
        return {"elapsed": self._limit._elapsed_steps or 0}

    def recall(self, memory: dict[str, Tree]) -> None:
        self._limit._elapsed_steps = int(memory["elapsed"])


class _LastState(Remembering):
    """What a vector env repeats if a game has no global state after its last step."""

    name_in_checkpoints = "last_state"

    def __init__(self, env: AgentsAsEnv) -> None:
        self._env, self._space = env, env.observation_space[-1]  # type: ignore[index]

    def memory(self) -> dict[str, Tree]:
        return value_memory(self._space, next(iter(self._env._state), None))

    def recall(self, memory: dict[str, Tree]) -> None:
        self._env._state = [recalled_value(self._space, memory)] if memory["held"] else []
