"""How an opponent's policy is found, what it is shown, and how it is called."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from envfactory.arrays import Tree
from envfactory.errors import ConfigError, DataError
from envfactory.imports import locate
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import ACTION_MASK, Space

RANDOM = "random"
Policy = Callable[..., Any]


class Turn(NamedTuple):
    """What an opponent has to choose its move by."""

    agent: Any
    observation: Tree
    mask: Tree  # None if the env gives none


Player = Callable[[Turn], Tree]


def find_policy(policy: Policy | str, batched: bool) -> Policy | None:
    """None stands for random moves."""
    if isinstance(policy, str) and policy.strip().lower() == RANDOM:
        return None
    found = locate(policy) if isinstance(policy, str) else policy
    if not callable(found):
        raise ConfigError(f"{policy!r:.60} is no policy. Give random, or a function from observation to action.")
    try:
        inspect.signature(found).bind(*range(3 if batched else 1), **dict.fromkeys(_mask_name(found) * (not batched)))
    except TypeError:
        call = "policy(agent, observations, action_masks)" if batched else "policy(observation[, action_mask])"
        raise ConfigError(
            f"{policy!r:.60} can't be called as {call}. Change it, or set wrappers.opponent.batched={not batched}."
        ) from None
    except ValueError:  # it has no signature
        pass
    return found


def _mask_name(policy: Policy) -> list[str]:
    """The later argument that is named for a mask, or else the next one that must be given. There may be none."""
    try:
        later = list(inspect.signature(policy).parameters.values())[1:]
    except ValueError:
        return []
    needed = [one.name for one in later[:1] if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD]
    return [one.name for one in later if one.name.startswith(ACTION_MASK)][:1] or needed


def one_by_one(policy: Policy) -> Player:
    return partial(_move, policy, _mask_name(policy))


def _move(policy: Policy, mask_name: list[str], turn: Turn) -> Tree:
    return policy(turn.observation, **dict.fromkeys(mask_name, turn.mask))


def moves(policy: Policy, spaces: tuple[Space, Space], turns: Sequence[Turn]) -> list[Tree]:
    """One call of a batched policy, on one agent's turns in some envs."""
    seen, given, agent = nest_of(spaces[0]), nest_of(spaces[1], "action"), turns[0].agent
    observations = seen.export(seen.read_rows([turn.observation for turn in turns]))
    actions = policy(agent, observations, _stacked([turn.mask for turn in turns]))
    try:
        return given.rows(given.copy(given.read(actions, len(turns))), len(turns))
    except DataError as error:
        raise DataError(
            f"wrappers.opponent: the policy must give {agent} an action for each row, but {error}"
        ) from None


def _stacked(masks: list[Tree]) -> Tree:
    """Where only some envs give a mask, the others allow every move."""
    if (like := next((mask for mask in masks if mask is not None), None)) is None:
        return None
    if isinstance(like, tuple):
        return tuple(_stacked([mask and mask[place] for mask in masks]) for place in range(len(like)))
    return np.array([np.ones_like(like) if mask is None else mask for mask in masks])


def mask_in(observation: Tree, info: dict) -> Tree:
    """A copy of the legal moves, wherever the env has them. Those of a MultiDiscrete may be a tuple of arrays."""
    holder = observation if isinstance(observation, Mapping) and ACTION_MASK in observation else info
    if (mask := holder.get(ACTION_MASK)) is None:
        return None
    return tuple(map(np.array, mask)) if isinstance(mask, tuple) and np.ndim(mask[0]) else np.array(mask)


class View(Protocol):
    """One player's way through the stages, with a history of its own."""

    spaces: tuple[Space, Space]  # of what the policy sees and gives

    def reset(self, obs: Any, seed: int, /) -> Any: ...

    def step(self, obs: Any, reward: float, /) -> tuple[Any, float]: ...

    def action(self, a: Any, /) -> Any: ...

    def memory(self) -> dict[str, Tree]: ...

    def recall(self, memory: dict[str, Tree], /) -> None: ...


@dataclass
class RawView:
    spaces: tuple[Space, Space]

    def reset(self, obs: Any, seed: int) -> Any:
        return copy.deepcopy(obs)

    def step(self, obs: Any, reward: float) -> tuple[Any, float]:
        return copy.deepcopy(obs), reward

    def action(self, a: Any) -> Any:
        return a

    def memory(self) -> dict[str, Tree]:
        return {}

    def recall(self, memory: dict[str, Tree]) -> None:
        pass
