"""Clipping and unsquashing the Box leaves of an action."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from envfactory.arrays import HOST, Tree
from envfactory.errors import DataError
from envfactory.spaces.affine import Affine, WholeClip, clipper
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, box


def within_bounds(leaf: spaces.Box, source: DTypeLike) -> Affine | WholeClip:
    return clipper(source, leaf.dtype, leaf.low, leaf.high, refuses_nan=True)


class Squashing:
    """The space a policy acts in for one Box of the env, and the maps between the two, from values of any dtype."""

    def __init__(self, leaf: Space) -> None:
        self._leaf = leaf
        low, high = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
        if leaf.dtype.kind == "f":
            bounded = np.isfinite(low) & np.isfinite(high)
            low_half, high_half = np.where(bounded, low / 2, -0.5), np.where(bounded, high / 2, 0.5)
            self._origin, self._unit = high_half + low_half, high_half - low_half
            self.space: Space = box(np.where(bounded, -1, low), np.where(bounded, 1, high), leaf.dtype)
        else:
            # A span too wide to count from 0 in int64 is an unbounded Box, and stays as it is.
            self._origin, self._unit = np.where(high - low < 2**62, leaf.low, 0).astype(np.int64), np.ones_like(low)
            least, greatest = leaf.low.astype(np.int64) - self._origin, leaf.high.astype(np.int64) - self._origin
            fits = (greatest.astype(leaf.dtype) == greatest).all()
            self.space = box(least, greatest, leaf.dtype if fits else np.int64)

    def to_env(self, source: np.dtype) -> Affine | WholeClip:
        leaf = self._leaf
        if source.kind in "iu":
            return WholeClip(source, leaf.dtype, self.space.low, self.space.high, self._origin)
        return Affine(leaf.dtype, leaf.low, leaf.high, scale=self._unit, offset=self._origin, refuses_nan=True)

    def to_policy(self, source: np.dtype) -> Affine | WholeClip:
        space = self.space
        if source.kind in "iu":
            return WholeClip(source, space.dtype, self._leaf.low, self._leaf.high, -self._origin)
        inverse_unit = np.divide(1, self._unit, out=np.zeros_like(self._unit), where=self._unit > 0)
        return Affine(space.dtype, space.low, space.high, shift=self._origin, scale=inverse_unit)


def clip_action(a: Tree, space: spaces.Space) -> Tree:
    """The action with each Box leaf clipped to its bounds, as the `clip` action stage gives it.

    Args:
        a: An action, or a batch of them.
        space: The env's action space.

    Examples:
        >>> envfactory.spaces.clip_action([3.0], gymnasium.spaces.Box(-1, 1, (1,)))
        array([1.], dtype=float32)
    """
    return _map_boxes(a, space, within_bounds)


def unsquash_action(a: Tree, space: spaces.Space) -> Tree:
    """A policy's action as the env takes it, as the `unsquash` stage gives it.

    Args:
        a: An action in `[-1, 1]`, or a batch of them.
        space: The env's action space.

    Examples:
        >>> envfactory.spaces.unsquash_action([0.5], gymnasium.spaces.Box(10, 30, (1,)))
        array([25.], dtype=float32)
    """
    return _map_boxes(a, space, lambda leaf, source: Squashing(leaf).to_env(source))


def normalize_action(a: Tree, space: spaces.Space) -> Tree:
    """The inverse of `unsquash_action`. A dimension of zero width gives 0.

    Args:
        a: An action as the env takes it, or a batch of them.
        space: The env's action space.

    Examples:
        >>> envfactory.spaces.normalize_action([25.0], gymnasium.spaces.Box(10, 30, (1,)))
        array([0.5], dtype=float32)
    """
    return _map_boxes(a, space, lambda leaf, source: Squashing(leaf).to_policy(source))


def _map_boxes(action: Tree, space: Space, map_for: Callable[[Space, np.dtype], Affine | WholeClip]) -> Tree:
    def convert(item: Tree, leaf: Space) -> Tree:
        if not isinstance(leaf, spaces.Box):
            return item.copy() if isinstance(item, np.ndarray) else item
        array = np.asarray(item)
        if np.dtype(leaf.dtype).kind == "f":
            array = array.astype(leaf.dtype)
        elif array.dtype.kind in "iu" and array.dtype != np.uint64:
            array = array.astype(np.int64)
        else:
            array = array.astype(np.float64)
        if array.shape[array.ndim - len(leaf.shape) :] != leaf.shape:
            raise DataError(f"the action has shape {array.shape}, but its space asks for {leaf.shape}")
        return map_for(leaf, array.dtype).apply(HOST, array.reshape(-1, *leaf.shape)).reshape(array.shape)

    nest = nest_of(space, "action")
    return nest.join([convert(item, leaf) for item, leaf in zip(nest.split(action), nest.leaves, strict=True)])


def lacks_range(leaf: spaces.Box) -> bool:
    """No entry has two bounds. Envs often write the largest float32 where they mean none."""
    return bool(leaf.low.size and (leaf.high / 2 - leaf.low / 2 >= np.finfo(np.float32).max / 2).all())
