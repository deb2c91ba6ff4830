"""Random numbers as a function of a row's stream and its count of draws, and so the same in every array library."""

import zlib
from collections.abc import Sequence

import numpy as np

from envfactory.arrays import Array, Library

# The multipliers of Chris Wellons's lowbias32 hash, as int32, which is all that JAX has by default.
_FIRST, _SECOND = 0x7FEB352D, 0x846CA68B - 2**32
_BITS = 24  # as many as a float32 holds


def streams(seeds: Sequence[int], agents: np.ndarray, path: str) -> np.ndarray:
    """One for each row, from its env's seed, its agent's place and the stage."""
    folded = np.array([(seed ^ zlib.crc32(f"{path}{seed >> 32}".encode())) % 2**32 for seed in seeds], np.uint32)
    return _mix(_mix(folded.view(np.int32)) + agents.astype(np.int32))


def uniform(library: Library, stream: Array, draws: Array, width: int) -> Array:
    """float32 in [0, 1), with `width` columns."""
    columns = library.xp.arange(1, width + 1, dtype=library.xp.int32, device=library.device)
    bits = _mix(_mix(stream + _mix(draws + 1))[:, None] ^ _mix(columns))
    return library.cast(bits & (2**_BITS - 1), "float32") * 2.0**-_BITS


def _mix(x: Array) -> Array:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _SECOND
    return x ^ ((x >> 16) & 0xFFFF)
