"""Action stages. They run from the policy toward the env."""

import functools

import numpy as np
from gymnasium import spaces

from envfactory.arrays import HOST, Array, Arrays, Tree
from envfactory.errors import ConfigError
from envfactory.spaces.actions import Squashing, within_bounds
from envfactory.spaces.affine import Affine
from envfactory.spaces.structure import Space, bounds, box, describe, dotted, is_float_box, leaves, with_bounds
from envfactory.stages.base import BuiltIn, Context, Peers
from envfactory.stages.elementwise import Numbers, along_last_axis
from envfactory.stages.features import count_agents
from envfactory.stages.history import Lagging
from envfactory.stages.params import param
from envfactory.stages.rows import Rows
from envfactory.stages.selection import LeafMap, Leafwise, Selection


class OnBoxes(Leafwise):
    def setup(self, space: Space, context: Context) -> Space:
        # With nothing continuous there is nothing to do, so one recipe can serve discrete envs too.
        self.idle = context.keys is None and not any(isinstance(leaf, spaces.Box) for leaf in leaves(space))
        return space if self.idle else super().setup(space, context)

    def way_back(self, leaf: Space) -> LeafMap:
        raise NotImplementedError

    @functools.cached_property
    def _ways_back(self) -> list[LeafMap]:
        return [self.way_back(leaf) for leaf in self.selection.leaves]

    def invert(self, values: Tree) -> Tree:
        pairs = zip(self._ways_back, self.selection.pick(values), strict=True)
        return self.selection.replace(values, [way_back(HOST, batch) for way_back, batch in pairs])


class Unsquash(OnBoxes, family="action", name="unsquash"):
    """Let the policy act in `[-1, 1]`.

    A bounded float dimension gets `low + (a + 1) * (high - low) / 2`, clipped. Other float dimensions are only
    clipped. An integer Box is indexed from 0: `low + a`. Other leaves pass through.
    """

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        squashing = Squashing(leaf)
        return squashing.space, squashing.to_env(squashing.space.dtype).apply

    def way_back(self, leaf: Space) -> LeafMap:
        return Squashing(leaf).to_policy(leaf.dtype).apply


class ClipAction(OnBoxes, family="action", name="clip"):
    """Clip each Box to its bounds. The declared space stays as it is."""

    def plan(self, leaf: Space) -> tuple[Space, LeafMap]:
        return leaf, within_bounds(leaf, leaf.dtype).apply

    def way_back(self, leaf: Space) -> LeafMap:
        return within_bounds(leaf, leaf.dtype).apply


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

    def invert(self, values: Array) -> Array:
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
