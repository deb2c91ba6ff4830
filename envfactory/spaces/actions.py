"""Clipping and unsquashing the Box leaves of an action."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.errors import DataError
from envfactory.spaces.affine import Affine
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, box


def clipper(leaf: spaces.Box) -> Affine:
    return Affine(leaf.dtype, leaf.low, leaf.high, refuses_nan=True)


class Squashing:
    """The space a policy acts in for one Box of the env, and the maps between the two."""

    def __init__(self, leaf: Any) -> None:
        low, high = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
        if leaf.dtype.kind == "f":
            bounded = np.isfinite(low) & np.isfinite(high)
            low_half, high_half = np.where(bounded, low / 2, -0.5), np.where(bounded, high / 2, 0.5)
            origin, unit = high_half + low_half, high_half - low_half
            self.space = box(np.where(bounded, -1, low), np.where(bounded, 1, high), leaf.dtype)
        else:
            # A span too wide to count from 0 in int64 is an unbounded Box, and stays as it is.
            origin, unit = np.where(high - low < 2**62, low, 0), np.ones_like(low)
            first = origin.astype(np.int64)
            least, greatest = leaf.low.astype(np.int64) - first, leaf.high.astype(np.int64) - first
            fits = (greatest.astype(leaf.dtype) == greatest).all()
            self.space = box(least, greatest, leaf.dtype if fits else np.int64)
        self.to_env = Affine(leaf.dtype, low, high, scale=unit, offset=origin, refuses_nan=True)
        inverse_unit = np.divide(1, unit, out=np.zeros_like(unit), where=unit > 0)
        self.to_policy = Affine(self.space.dtype, self.space.low, self.space.high, shift=origin, scale=inverse_unit)


def clip_action(a: Any, space: Space) -> Any:
    """The action with each Box leaf clipped to its bounds, as the `clip` action stage gives it."""
    return _map_boxes(a, space, clipper)


def unsquash_action(a: Any, space: Space) -> Any:
    """A policy's action as the env with this action space takes it, as the `unsquash` stage gives it."""
    return _map_boxes(a, space, lambda leaf: Squashing(leaf).to_env)


def normalize_action(a: Any, space: Space) -> Any:
    """The inverse of `unsquash_action`. A dimension of zero width gives 0."""
    return _map_boxes(a, space, lambda leaf: Squashing(leaf).to_policy)


def _map_boxes(action: Any, space: Space, map_for: Callable[[spaces.Box], Affine]) -> Any:
    def convert(item: Any, leaf: Space) -> Any:
        if not isinstance(leaf, spaces.Box):
            return item.copy() if isinstance(item, np.ndarray) else item
        array = np.asarray(item, leaf.dtype if leaf.dtype.kind == "f" else np.float64)
        if array.shape[array.ndim - len(leaf.shape) :] != leaf.shape:
            raise DataError(f"the action has shape {array.shape}, but its space asks for {leaf.shape}")
        rows = np.ascontiguousarray(array.reshape(-1, *leaf.shape))
        return map_for(leaf)(rows).reshape(array.shape)

    nest = nest_of(space, "action")
    return nest.join([convert(item, leaf) for item, leaf in zip(nest.split(action), nest.leaves, strict=True)])
