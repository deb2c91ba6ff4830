"""Action stages. They run from the policy toward the env."""

import functools
from typing import Literal

import numpy as np
from gymnasium import spaces

from envfactory.arrays import HOST, Array, Arrays, Library, Mask, Tree
from envfactory.errors import ConfigError
from envfactory.spaces.actions import Squashing, lacks_range, within_bounds
from envfactory.spaces.affine import Affine, clipper
from envfactory.spaces.structure import (
    Space,
    bounds,
    box,
    describe,
    dotted,
    is_float_box,
    leaves,
    rearranged,
    with_bounds,
)
from envfactory.stages.base import BuiltIn, Context, Peers
from envfactory.stages.columns import Moments, OnColumns, as_matrix, merged_moments
from envfactory.stages.elementwise import Numbers, along_last_axis
from envfactory.stages.features import count_agents
from envfactory.stages.history import Lagging
from envfactory.stages.normalize import finite_rows
from envfactory.stages.params import format_value, param
from envfactory.stages.rows import Rows
from envfactory.stages.selection import LeafMap, Leafwise, Selection


class _Invertible(Leafwise):
    def way_back(self, leaf: Space) -> LeafMap:
        raise NotImplementedError

    @functools.cached_property
    def _ways_back(self) -> list[LeafMap]:
        return [self.way_back(leaf) for leaf in self.selection.leaves]

    def invert(self, values: Tree, statistics: Arrays) -> Tree:
        pairs = zip(self._ways_back, self.selection.pick(values), strict=True)
        return self.selection.replace(values, [way_back(HOST, batch) for way_back, batch in pairs])


class OnBoxes(_Invertible):
    def setup(self, space: Space, context: Context) -> Space:
        # With nothing continuous there is nothing to do, so one recipe can serve discrete envs too.
        self.idle = context.keys is None and not any(isinstance(leaf, spaces.Box) for leaf in leaves(space))
        return space if self.idle else super().setup(space, context)


class Unsquash(OnBoxes, family="action", name="unsquash"):
    """Let the policy act in `[-1, 1]`.

    A bounded float dimension gets `low + (a + 1) * (high - low) / 2`, clipped. Other float dimensions are only
    clipped, and a Box that has no bounded one is refused. An integer Box is indexed from 0: `low + a`. Other leaves
    pass through.
    """

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        if lacks_range(leaf):
            self.objection = (
                f"needs bounds to map [-1, 1] onto, but the actions here are {describe(leaf)}. Put a clip with low and "
                "high after it, as in actions.clip={low:-1,high:1}, or remove it."
            )
        squashing = Squashing(leaf)
        return squashing.space, squashing.to_env(squashing.space.dtype).apply

    def way_back(self, leaf: Space) -> LeafMap:
        return Squashing(leaf).to_policy(leaf.dtype).apply


class ClipAction(OnBoxes, family="action", name="clip"):
    """Clip each Box to its bounds. `low` and `high` narrow those, or give it some, and the policy is told so."""

    low: Numbers | None = param("the least to send; a list runs along the last axis", default=None, infinite=True)
    high: Numbers | None = param("the greatest to send", default=None, infinite=True)

    @property
    def narrows(self) -> bool:
        return self.low is not None or self.high is not None

    def setup(self, space: Space, context: Context) -> Space:
        return Leafwise.setup(self, space, context) if self.narrows else super().setup(space, context)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        return self._narrowed(leaf), self.way_back(leaf)

    def way_back(self, leaf: Space) -> LeafMap:
        return within_bounds(self._narrowed(leaf), leaf.dtype).apply

    def _narrowed(self, leaf: Space) -> Space:
        if not self.narrows:
            return leaf
        low = along_last_axis("low", -np.inf if self.low is None else self.low, leaf)
        high = along_last_axis("high", np.inf if self.high is None else self.high, leaf)
        if not is_float_box(leaf):
            low, high = np.ceil(low), np.floor(high)
        if (np.maximum(low, leaf.low) > np.minimum(high, leaf.high)).any():
            raise ConfigError(
                f"none of its actions lies between low, {format_value(self.low)}, and high, {format_value(self.high)}. "
                "Swap them, or move them within its bounds."
            )
        return clipper(leaf.dtype, leaf.dtype, low, high).image(leaf)


class TakeAction(_Invertible, family="action", name="take"):
    """Put the action in the env's order: entry `i` of the command is entry `indices[i]` of the action."""

    indices: tuple[int, ...] = param("each position on the last axis, once; negative ones count from the end")

    needs = "a vector"

    def accepts(self, leaf: Space) -> bool:
        return bool(leaf.shape)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        size, written = leaf.shape[-1], f"indices is {format_value(self.indices)}"
        fix = f"Give each of 0 to {size - 1} once."
        if len(self.indices) != size:
            raise ConfigError(f"{written}, which has {len(self.indices)} entries, but the command has {size}. {fix}")
        if outside := [index for index in self.indices if not -size <= index < size]:
            raise ConfigError(f"{written}, but the action has no entry {outside[0]}. {fix}")
        self._order = np.array(self.indices) % size
        if (uses := np.bincount(self._order)).max() > 1:
            raise ConfigError(f"{written}, which repeats entry {uses.argmax()}. {fix}")
        return rearranged(leaf, functools.partial(self.way_back(leaf), HOST)), functools.partial(_take, self._order)

    def way_back(self, leaf: Space) -> LeafMap:
        return functools.partial(_take, self._order.argsort())


def _take(order: np.ndarray, library: Library, batch: Array) -> Array:
    return library.xp.take(batch, library.constant(order), axis=batch.ndim - 1)


class Standardize(OnColumns, family="action", name="standardize"):
    """Let the policy act in units that `fit` learns from recorded actions. It never learns from the policy's own.

    It sends `mean + a * sqrt(var)`, or with `min_max` `min + (a + 1) * (max - min) / 2`, held within the env's bounds.
    An entry that never varied in the data is sent as it was recorded.
    """

    by: Literal["mean_std", "min_max"] = param("`min_max` puts the recorded range on `[-1, 1]`", default="mean_std")

    learns_in_fit = True

    def setup(self, space: Space, context: Context) -> Space:
        self._width = self.open_columns(Selection(space, context.keys, is_float_box, "a Box of floats"))
        self._holds = [within_bounds(leaf, np.float64).apply for leaf in self.selection.leaves]
        reach = 1 if self.by == "min_max" else np.inf
        return self.selection.space(box(-reach, reach, leaf.dtype, leaf.shape) for leaf in self.selection.leaves)

    def initial_statistics(self) -> Moments:
        return dict.fromkeys(("mean", "var", "min", "max"), np.zeros(self._width))

    def usable(self, values: Tree, rows: Rows) -> Mask:
        return finite_rows(self.selection.pick(values), rows, "Mend the data.")

    def update(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> Arrays:
        x = self._floats(values, HOST)
        gaps = x - x[0]  # so that a constant has exactly its own mean, and no variance
        found = {"mean": x[0] + gaps.mean(axis=0), "var": gaps.var(axis=0), "min": x.min(axis=0), "max": x.max(axis=0)}
        return self.merge(statistics, found | {"count": np.array(len(x))})

    def merge(self, one: Moments, other: Moments) -> Moments:
        if not one["count"]:
            return other
        ends = {"min": np.minimum(one["min"], other["min"]), "max": np.maximum(one["max"], other["max"])}
        return merged_moments(one, other) | ends

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        library, xp = rows.library, rows.xp
        origin, unit = self._units(statistics, library)
        # A functional state from before `fit` can't be refused, and must not give numbers.
        origin = xp.where(statistics["count"] > 0, origin, xp.full_like(origin, np.nan))
        sent = self.as_leaves(origin + self._floats(values, library) * unit, library)
        return self.selection.replace(
            values, [hold(library, x) for hold, x in zip(self._holds, sent, strict=True)]
        ), state

    def invert(self, values: Tree, statistics: Arrays) -> Tree:
        origin, unit = self._units(statistics, HOST)
        found = self.as_leaves((self._floats(values, HOST) - origin) / np.where(unit > 0, unit, np.inf), HOST)
        pairs = zip(found, self.selection.leaves, strict=True)
        return self.selection.replace(values, [x.astype(leaf.dtype) for x, leaf in pairs])

    def _floats(self, values: Tree, library: Library) -> Array:
        return library.cast(as_matrix(library, self.selection.pick(values)), "float64")

    def _units(self, statistics: Arrays, library: Library) -> tuple[Array, Array]:
        """What an action of 0 sends, and what each 1 adds."""
        if self.by == "min_max":
            return (statistics["max"] + statistics["min"]) / 2, (statistics["max"] - statistics["min"]) / 2
        return statistics["mean"], library.xp.sqrt(statistics["var"])


class _OnFloats(OnBoxes):
    needs = "a Box of floats"

    def accepts(self, leaf: Space) -> bool:
        return is_float_box(leaf)


class ScaleAction(_OnFloats, family="action", name="scale"):
    """Send `factor * a + offset`. The policy's bounds are those that lead to the env's."""

    factor: Numbers = param("multiplies the action; a list runs along the last axis", default=1.0)
    offset: Numbers = param("is added after that, as a robot's resting pose is", default=0.0)

    def __post_init__(self) -> None:
        if not np.all(self.factor):
            raise ConfigError("factor has a 0, which would leave the policy no say. Give another number.")

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        factor, offset = self._terms(leaf)
        return self._inverse(leaf).image(leaf), Affine(leaf.dtype, scale=factor, offset=offset).apply

    def way_back(self, leaf: Space) -> LeafMap:
        return self._inverse(leaf).apply

    def _terms(self, leaf: Space) -> tuple[np.ndarray, np.ndarray]:
        return along_last_axis("factor", self.factor, leaf), along_last_axis("offset", self.offset, leaf)

    def _inverse(self, leaf: Space) -> Affine:
        factor, offset = self._terms(leaf)
        return Affine(leaf.dtype, shift=offset, scale=1 / factor)


class Discretize(_OnFloats, family="action", name="discretize"):
    """Let the policy choose, for each dimension, one of `bins` evenly spaced values from its lower bound to its upper.

    A recorded action is mapped back to the nearest of them.
    """

    bins: int | tuple[int, ...] = param("how many values; a list runs along the last axis", least=2, most=2**24)

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        if not leaf.is_bounded():
            raise ConfigError("needs finite bounds to space its values between. Bound the env's action space.")
        last, step = self._grid(leaf)
        choices = with_bounds(spaces.Discrete(1), np.zeros_like(last), last)
        return choices, Affine(leaf.dtype, leaf.low, leaf.high, scale=step, offset=leaf.low).apply

    def way_back(self, leaf: Space) -> LeafMap:
        last, step = self._grid(leaf)
        per_step = np.divide(1, step, out=np.zeros_like(step), where=step > 0)
        return Affine(np.int64, 0, last, shift=leaf.low, scale=per_step, offset=0.5, refuses_nan=True).apply

    def _grid(self, leaf: Space) -> tuple[np.ndarray, np.ndarray]:
        last = np.asarray(along_last_axis("bins", self.bins, leaf) - 1)
        return last, np.asarray((leaf.high.astype(np.float64) - leaf.low) / last)


class Smooth(BuiltIn, family="action", name="smooth"):
    """Send a moving average of the actions: `y += rate * (a - y)`, starting from the episode's first action."""

    rate: float = param("the weight of the newest action; 1 does not smooth", least=0, most=1)

    selects_keys = True

    def __post_init__(self) -> None:
        if not self.rate:
            raise ConfigError("rate is 0, which would repeat the first action for ever. For no smoothing, give 1.")

    def setup(self, space: Space, context: Context) -> Space:
        self.selection = Selection(space, context.keys, is_float_box, "a Box of floats")
        self._names = [dotted(("sent", *path)) for path in self.selection.paths]
        return space

    def initial_state(self) -> dict[str, np.ndarray]:
        pairs = zip(self._names, self.selection.leaves, strict=True)
        return {name: np.zeros(leaf.shape, leaf.dtype) for name, leaf in pairs} | {"started": np.array(False)}

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        started = state["started"]
        sent = {
            name: rows.where(started, state[name] + self.rate * (action - state[name]), action)
            for name, action in zip(self._names, self.selection.pick(values), strict=True)
        }
        return self.selection.replace(values, sent.values()), sent | {"started": rows.xp.ones_like(started)}


class DelayAction(Lagging, family="action", name="delay"):
    """Send the action of `steps` steps ago. Until there is one, it sends zeros, held within the bounds."""

    def setup(self, space: Space, context: Context) -> Space:
        super().setup(space, context)
        return space

    def padding_of(self, leaf: Space) -> np.ndarray | None:
        return np.asarray(np.clip(0, *bounds(leaf)), leaf.dtype)


class PadAction(BuiltIn, family="action", name="pad"):
    """Let every agent act in the widest of their action spaces, so that one policy can serve them all.

    A Box's extra entries are cut. A Discrete's extra moves are sent as its first, and are 0 in the `action_mask`,
    which is in the observation if the env has one there, and otherwise in `info`.
    """

    def setup(self, space: Space, context: Context) -> Space:
        count_agents(context)
        self._own, self._widest = space, context.peers.once(_widest)
        return self._widest

    def forward(self, values: Array, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Array, Arrays]:
        own, library = self._own, rows.library
        if isinstance(own, spaces.Box):
            return library.cast(values[:, : own.shape[0]], own.dtype.name), state
        return library.cast(library.zero_unless(values < int(own.n), values) + int(own.start), own.dtype.name), state

    def invert(self, values: Array, statistics: Arrays) -> Array:
        if isinstance(self._own, spaces.Box):
            return np.pad(values, ((0, 0), (0, self._widest.shape[0] - values.shape[1]))).astype(self._widest.dtype)
        return values.astype(np.int64) - self._own.start

    def legal_moves(self) -> np.ndarray | None:
        if isinstance(self._own, spaces.Box):
            return None
        return (np.arange(self._widest.n) < self._own.n).astype(np.int8)


def _widest(peers: Peers) -> Space:
    if all(isinstance(peer, spaces.Discrete) for peer in peers):
        return spaces.Discrete(max(int(peer.n) for peer in peers))
    if not all(isinstance(peer, spaces.Box) and len(peer.shape) == 1 for peer in peers):
        found = " and ".join(dict.fromkeys(map(describe, peers)))
        raise ConfigError(f"needs all Discrete or all vectors, but agents act in {found}. Set agents to one kind.")
    places = range(max(peer.shape[0] for peer in peers))
    low = [min(peer.low[place] for peer in peers if place < peer.shape[0]) for place in places]
    high = [max(peer.high[place] for peer in peers if place < peer.shape[0]) for place in places]
    return box(low, high, np.result_type(*{peer.dtype for peer in peers}))
