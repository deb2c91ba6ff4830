"""Stages that show earlier values of the same episode."""

import math
from typing import Literal

import numpy as np

from envfactory import limits
from envfactory.arrays import HOST, Array, Arrays, Library, Tree
from envfactory.errors import ConfigError
from envfactory.spaces.structure import Space, bounds, dotted, with_bounds
from envfactory.stages.base import BuiltIn, Context
from envfactory.stages.params import param
from envfactory.stages.rows import Rows
from envfactory.stages.selection import Selection


class Window:
    """The last `depth` values of one leaf, oldest first. Without `padding`, the first stands for those before it."""

    def __init__(self, leaf: Space, depth: int, padding: np.ndarray | None) -> None:
        self._repeats_first = padding is None
        self.low, self.high = bounds(leaf)
        if padding is None:
            padding = np.zeros((), leaf.dtype)
        else:
            self.low, self.high = np.asarray(np.minimum(self.low, padding)), np.asarray(np.maximum(self.high, padding))
        self._padding, self._shape = padding, (depth, *leaf.shape)

    def empty(self) -> np.ndarray:
        return np.full(self._shape, self._padding)

    def push(self, library: Library, frames: Array, started: Array, batch: Array) -> Array:
        newest = batch[:, None, ...]
        if self._repeats_first:
            frames = library.where(started, frames, newest)
        return library.xp.concat([frames[:, 1:, ...], newest], axis=1)


class Windowed(BuiltIn):
    selects_keys = True

    def open_windows(self, space: Space, context: Context, depth: int) -> None:
        self.selection, self._depth = Selection(space, context.keys, lambda leaf: True, "numbers"), depth
        values = sum(math.prod(leaf.shape) for leaf in self.selection.leaves)
        limits.check_observation_size(depth * values, f"Keep fewer than {depth:,} steps.")
        self.windows = self.selection.each(lambda leaf: Window(leaf, depth, self.padding_of(leaf)))
        self._names = [dotted(("frames", *path)) for path in self.selection.paths]

    def padding_of(self, leaf: Space) -> np.ndarray | None:
        raise NotImplementedError

    def show(self, frames: Array, state: Arrays, library: Library) -> Array:
        """From (rows, depth, *shape) to the stage's output."""
        raise NotImplementedError

    def initial_state(self) -> dict[str, np.ndarray]:
        frames = {name: window.empty() for name, window in zip(self._names, self.windows, strict=True)}
        return frames | {"started": np.array(False)}

    def memory(self) -> float:
        return self._depth - 1

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        library, started, shown = rows.library, state["started"], []
        new = {**state, "started": rows.xp.ones_like(started)}
        for place, batch in enumerate(self.selection.pick(values)):
            name = self._names[place]
            new[name] = frames = self.windows[place].push(library, state[name], started, batch)
            shown.append(self.show(frames, state, library))
        return self.selection.replace(values, shown), new


class FrameStack(Windowed, family="observation", name="frame_stack"):
    """Show the last `size` observations, oldest first.

    A nest is stacked leaf by leaf, and a scalar leaf always gains a new axis. Padding widens the declared space.
    """

    size: int = param("how many observations", default=4, least=1)
    padding: Literal["reset", "zero"] | float = param(
        "what stands before the episode's start; `reset` is its first observation", default="reset"
    )
    axis: Literal["new"] | int = param("a new leading axis, or an axis to join along", default="new")
    dilation: int = param("show every `dilation`-th observation, the newest among them", default=1, least=1)

    def setup(self, space: Space, context: Context) -> Space:
        self.open_windows(space, context, (self.size - 1) * self.dilation + 1)
        self.selection.each(self._check_axis)
        pairs = zip(self.selection.leaves, self.windows, strict=True)
        return self.selection.space(
            with_bounds(leaf, self.repeated(one.low), self.repeated(one.high)) for leaf, one in pairs
        )

    def padding_of(self, leaf: Space) -> np.ndarray | None:
        if self.padding == "reset":
            return None
        padding = 0.0 if self.padding == "zero" else self.padding
        with np.errstate(all="ignore"):
            value = np.array(padding).astype(leaf.dtype)
        if value != padding and (leaf.dtype.kind != "f" or np.isinf(value)):
            raise ConfigError(f"padding is {padding:g}, which {leaf.dtype} can't hold. Choose one that it can.")
        return value

    def repeated(self, frame: np.ndarray) -> np.ndarray:
        """One row's output if every frame were this one."""
        return self.show(np.broadcast_to(frame, (1, self._depth, *frame.shape)), {}, HOST)[0]

    def _check_axis(self, leaf: Space) -> None:
        axes = len(leaf.shape)
        if self.axis != "new" and axes and not -axes <= self.axis < axes:
            raise ConfigError(f"axis is {self.axis}; give one from {-axes} to {axes - 1}, or new.")

    def show(self, frames: Array, state: Arrays, library: Library) -> Array:
        if self.dilation > 1:
            frames = frames[:, :: self.dilation, ...]
        if self.axis == "new" or frames.ndim == 2:
            return frames
        shape = list(frames.shape[2:])
        axis = self.axis % len(shape)
        shape[axis] *= self.size
        if axis:
            order = (0, *range(2, axis + 2), 1, *range(axis + 2, frames.ndim))
            frames = library.xp.permute_dims(frames, order)
        return library.xp.reshape(frames, (-1, *shape))


class Lagging(Windowed):
    """Gives the value of some steps ago."""

    steps: int = param("how many steps late it arrives", least=0)
    max_steps: int | None = param(
        "each row draws its lag for the episode, evenly from `steps` to this", default=None, least=0
    )

    def __post_init__(self) -> None:
        self._longest = self.steps if self.max_steps is None else self.max_steps
        if self._longest < self.steps:
            raise ConfigError(f"max_steps is {self.max_steps}, below steps, {self.steps}. Swap them.")
        self.draws_random = self._longest > self.steps

    def setup(self, space: Space, context: Context) -> Space:
        self.open_windows(space, context, self._longest + 1)
        pairs = zip(self.selection.leaves, self.windows, strict=True)
        return self.selection.space(with_bounds(leaf, window.low, window.high) for leaf, window in pairs)

    def initial_state(self) -> dict[str, np.ndarray]:
        return super().initial_state() | ({"place": np.array(0, np.int32)} if self.draws_random else {})

    def memory(self) -> float:
        return math.inf if self.draws_random else self.steps

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        if self.draws_random:
            drawn = rows.library.cast(rows.uniform() * (self._longest - self.steps + 1), "int32")
            state = state | {"place": rows.where(state["started"], state["place"], drawn)}
        return super().forward(values, state, statistics, rows)

    def show(self, frames: Array, state: Arrays, library: Library) -> Array:
        if not self.draws_random:
            return frames[:, 0, ...]
        xp, place = library.xp, library.cast(state["place"], "int64")
        all_frames = xp.reshape(frames, (-1, *frames.shape[2:]))
        return xp.take(all_frames, library.row_numbers(place) * self._depth + place, axis=0)


class Delay(Lagging, family="observation", name="delay"):
    """Show the observation of `steps` steps ago, and `padding` until there is one.

    Zeros widen the declared space, and a later `mean_std` counts them as it does any observation.
    """

    padding: Literal["zero", "reset"] = param(
        "what stands before the episode's start; `reset` is its first observation", default="zero"
    )

    def padding_of(self, leaf: Space) -> np.ndarray | None:
        return np.zeros((), leaf.dtype) if self.padding == "zero" and self._depth > 1 else None
