"""Whether the spaces of different envs can share a batch, and the space that holds them all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tree
from gymnasium import spaces

from envfactory.errors import ConfigError
from envfactory.spaces.structure import Space, bounds, compose, describe, is_array, kind_name, struct, with_bounds


def layout(space: Space) -> list[tuple[Any, ...]]:
    """What must be equal for values to share a batch."""
    return [(path, kind_name(leaf), leaf.shape, leaf.dtype) for path, leaf in tree.flatten_with_path(struct(space))]


def misfit(what: str, space: Space, expected: Space) -> ConfigError:
    return ConfigError(
        f"the {what} space is {describe(space)}, but the first env's is {describe(expected)}. "
        "The envs of one config must have spaces of the same shapes and dtypes."
    )


def check_fit(what: str, space: Space, expected: Space) -> None:
    if layout(space) != layout(expected):
        raise misfit(what, space, expected)


def check_actions(space: Space, expected: Space, has_action_stages: bool) -> None:
    """One policy acts in all envs, so an action that is right for one must not be wrong for another."""
    check_fit("action", space, expected)
    both = f"the action space is {describe(space)}, but the first env's is {describe(expected)}."
    for leaf, other in zip(tree.flatten(struct(space)), tree.flatten(struct(expected)), strict=True):
        if not is_array(leaf) or np.array_equal(bounds(leaf), bounds(other)):
            continue
        if not isinstance(leaf, spaces.Box):
            raise ConfigError(f"{both} Give them the same moves; in Atari, with env_kwargs.full_action_space=true.")
        if has_action_stages:
            raise ConfigError(
                f"{both} The stages in `actions` know only one pair of bounds. Set actions=none, or give every env "
                "the same bounds with a wrapper such as gymnasium.wrappers.RescaleAction."
            )


def widest(alike: Sequence[Space]) -> Space:
    """The least space that holds these, which have one layout."""
    if len(alike) == 1:
        return alike[0]
    return compose(tree.map_structure(_widest_leaf, *map(struct, alike)))


def _widest_leaf(*leaves: Space) -> Space:
    if not is_array(leaves[0]):
        return leaves[0]
    lows, highs = zip(*map(bounds, leaves), strict=True)
    low, high = np.asarray(np.min(lows, axis=0)), np.asarray(np.max(highs, axis=0))
    if np.array_equal(low, lows[0]) and np.array_equal(high, highs[0]):
        return leaves[0]
    return with_bounds(leaves[0], low, high)
