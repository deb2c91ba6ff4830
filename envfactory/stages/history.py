"""Stages that show earlier observations of the same episode."""

import math
from typing import Any, Literal

import numpy as np

from envfactory import limits
from envfactory.errors import ConfigError
from envfactory.jit import kernel
from envfactory.spaces.structure import Space, bounds, row_bytes, with_bounds
from envfactory.stages.base import Context, Rows, Stage
from envfactory.stages.params import param
from envfactory.stages.selection import Selection


class _Window:
    """The last `depth` values of one leaf, of which the oldest `shown` are given out."""

    def __init__(self, leaf: Space, depth: int, shown: int, padding: float | None) -> None:
        self._leaf, self._depth, self._shown = leaf, depth, shown
        self.low, self.high = bounds(leaf)
        self._bytes = row_bytes(leaf)
        # Kernels move plain words, so a few compiled versions serve every dtype.
        self._word = np.dtype(f"u{math.gcd(self._bytes, 8)}")
        self._padding = np.empty(0, self._word)
        if padding is not None:
            with np.errstate(all="ignore"):
                value = np.array(padding).astype(leaf.dtype)
            if value != padding and (leaf.dtype.kind != "f" or np.isinf(value)):
                raise ConfigError(f"padding is {padding:g}, which {leaf.dtype} can't hold. Choose one that it can.")
            self._padding = np.full(leaf.shape, value).ravel().view(self._word)
            self.low, self.high = np.asarray(np.minimum(self.low, value)), np.asarray(np.maximum(self.high, value))

    def new_ring(self, rows: int) -> np.ndarray:
        return np.empty((rows, self._depth, self._bytes // self._word.itemsize), self._word)

    def push(self, batch: np.ndarray, index: np.ndarray, ring: np.ndarray, seen: np.ndarray) -> np.ndarray:
        out = np.empty((len(index), self._shown, *self._leaf.shape), self._leaf.dtype)
        _slide(batch.ravel().view(self._word), index, ring, seen, self._padding, out.ravel().view(self._word))
        return out


class _Windowed(Stage):
    selects_keys = True

    def open_windows(self, space: Space, context: Context, depth: int, shown: int, padding: float | None) -> None:
        self._selection = Selection(space, context.keys, lambda leaf: True, "numbers")
        values = sum(math.prod(leaf.shape) for leaf in self._selection.leaves)
        limits.check_observation_size(depth * values, f"Keep fewer than {depth:,} steps.")
        self._windows = self._selection.each(lambda leaf: _Window(leaf, depth, shown, padding))
        self._state_bytes = depth * sum(map(row_bytes, self._selection.leaves))
        self.fresh = self._selection.whole

    def arrange(self, frames: np.ndarray) -> np.ndarray:
        """From (rows, frames, *shape) to the stage's output."""
        raise NotImplementedError

    def new_state(self, rows: int) -> Any:
        return [(window.new_ring(rows), np.zeros(rows, np.int64)) for window in self._windows]

    def restart(self, state: Any, index: np.ndarray) -> None:
        for _, seen in state:
            seen[index] = 0

    def needs_history(self) -> bool:
        return True

    def state_bytes(self) -> int:
        return self._state_bytes

    def apply(self, values: Any, rows: Rows, state: Any) -> Any:
        if self._selection.lone:
            return self.arrange(self._windows[0].push(values, rows.index, *state[0]))
        parts = zip(self._windows, self._selection.pick(values), state, strict=True)
        return self._selection.replace(
            values, [self.arrange(window.push(leaf, rows.index, *kept)) for window, leaf, kept in parts]
        )


class FrameStack(_Windowed, family="observation", name="frame_stack"):
    """Show the last `size` observations, oldest first.

    A nest is stacked leaf by leaf, and a scalar leaf always gains a new axis. Padding widens the declared space.
    """

    size: int = param("how many observations", default=4, least=1)
    padding: Literal["reset", "zero"] | float = param(
        "what stands before the episode's start; `reset` is its first observation", default="reset"
    )
    axis: Literal["new"] | int = param("a new leading axis, or an axis to join along", default="new")

    def setup(self, space: Space, context: Context) -> Space:
        padding = {"reset": None, "zero": 0.0}[self.padding] if isinstance(self.padding, str) else self.padding
        self.open_windows(space, context, self.size, self.size, padding)
        self._selection.each(self._check_axis)
        pairs = zip(self._selection.leaves, self._windows, strict=True)
        return self._selection.space(
            with_bounds(leaf, self.repeated(one.low), self.repeated(one.high)) for leaf, one in pairs
        )

    def repeated(self, frame: np.ndarray) -> np.ndarray:
        """One row's output if every frame were this one."""
        return self.arrange(np.broadcast_to(frame, (1, self.size, *frame.shape)))[0]

    def _check_axis(self, leaf: Space) -> None:
        axes = len(leaf.shape)
        if self.axis != "new" and axes and not -axes <= self.axis < axes:
            raise ConfigError(f"axis is {self.axis}; give one from {-axes} to {axes - 1}, or new.")

    def arrange(self, frames: np.ndarray) -> np.ndarray:
        if self.axis == "new" or frames.ndim == 2:
            return frames
        shape = list(frames.shape[2:])
        axis = self.axis % len(shape)
        shape[axis] *= self.size
        moved = np.moveaxis(frames, 1, axis + 1) if axis else frames
        return np.ascontiguousarray(moved.reshape(len(frames), *shape))


class Delay(_Windowed, family="observation", name="delay"):
    """Show the observation of `steps` steps ago, and zeros until there is one.

    The zeros widen the declared space.
    """

    steps: int = param("how late observations arrive", least=0)

    def setup(self, space: Space, context: Context) -> Space:
        self.open_windows(space, context, self.steps + 1, 1, 0.0 if self.steps else None)
        pairs = zip(self._selection.leaves, self._windows, strict=True)
        return self._selection.space(with_bounds(leaf, window.low, window.high) for leaf, window in pairs)

    def arrange(self, frames: np.ndarray) -> np.ndarray:
        return frames[:, 0]


@kernel
def _slide(
    values: np.ndarray, index: np.ndarray, ring: np.ndarray, seen: np.ndarray, padding: np.ndarray, out: np.ndarray
) -> None:
    """`values` and `out` are flat. An empty `padding` repeats the episode's first value."""
    _, depth, width = ring.shape
    if width == 0:
        return
    shown = len(out) // len(values)
    for entry in range(len(index)):
        row = index[entry]
        step = seen[row]
        seen[row] = step + 1
        _copy(values[entry * width :], ring[row, step % depth], width)
        for frame in range(shown):
            time = step - (depth - 1) + frame
            source = padding if time < 0 and len(padding) else ring[row, max(time, 0) % depth]
            _copy(source, out[(entry * shown + frame) * width :], width)


@kernel
def _copy(source: np.ndarray, target: np.ndarray, count: int) -> None:
    for i in range(count):  # much faster in Numba than assigning a slice
        target[i] = source[i]
