"""How a wrapper gives what it remembers to a checkpoint, and takes it back."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from envfactory.arrays import Tree
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, is_array

Random = np.random.Generator | np.random.RandomState  # dm_control has the second


class Remembering:
    """Mixed into each wrapper that remembers anything from one step or episode to the next."""

    name_in_checkpoints: str

    def memory(self) -> dict[str, Tree]:
        """Numbers and arrays, in dicts and lists, with the same nesting and shapes at all times."""
        raise NotImplementedError

    def recall(self, memory: dict[str, Tree]) -> None:
        """Go on from what `memory` gave. Each number is now an array, which the wrapper may keep."""
        raise NotImplementedError


def random_memory(random: Random) -> dict[str, Tree]:
    return _as_numbers(_state_of(random))


def recall_random(random: Random, memory: dict[str, Tree]) -> None:
    state = _as_state(memory, like=_state_of(random))
    if isinstance(random, np.random.RandomState):
        random.set_state(state)
    else:
        random.bit_generator.state = state


def _state_of(random: Random) -> Any:
    return random.get_state(legacy=False) if isinstance(random, np.random.RandomState) else random.bit_generator.state


def _as_numbers(state: Any) -> Tree:
    """Without the generator's name. Its whole numbers have up to 128 bits, so each becomes bytes."""
    if isinstance(state, dict):
        return {key: _as_numbers(entry) for key, entry in state.items() if not isinstance(entry, str)}
    return np.frombuffer(state.to_bytes(16, "little"), np.uint8) if isinstance(state, int) else state


def _as_state(memory: Tree, like: Any) -> Any:
    if isinstance(like, dict):
        return like | {key: _as_state(entry, like[key]) for key, entry in memory.items()}
    return int.from_bytes(memory.tobytes(), "little") if isinstance(like, int) else memory[()]


def value_memory(space: Space, value: Tree) -> dict[str, Tree]:
    """Of a value of this space, or of None. A leaf that is no array, such as text, comes back as None."""
    nest = nest_of(space, "remembered value")
    batch = nest.split(nest.zeros(1) if value is None else nest.read_one(value))
    return {
        "held": value is not None,
        "leaves": {str(place): batch[place][0] for place, leaf in enumerate(nest.leaves) if is_array(leaf)},
    }


def recalled_value(space: Space, memory: dict[str, Tree]) -> Tree:
    if not memory["held"]:
        return None
    nest = nest_of(space)
    batch = nest.split(nest.zeros(1))
    for place, leaf in memory["leaves"].items():
        batch[int(place)] = leaf[None]
    return nest.first(nest.join(batch))


def agents_memory(possible_agents: Sequence[Any], agents: Iterable[Any]) -> np.ndarray:
    """Each agent's place among `agents`, or -1. Their order decides who gets which random draw."""
    places = {agent: place for place, agent in enumerate(agents)}
    return np.array([places.get(agent, -1) for agent in possible_agents])


def recalled_agents(possible_agents: Sequence[Any], memory: np.ndarray) -> list[Any]:
    return [possible_agents[index] for index in np.argsort(memory) if memory[index] >= 0]
