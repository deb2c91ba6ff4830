"""Spaces as JSON and arrays, for files and for exact comparison."""

import hashlib
import json
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.spaces.structure import Opaque, Space, bounds, dict_space, is_array, kind_name


def encode(space: Space, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Describe a space in JSON's types, adding its bounds to `arrays`."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "entries": [[key, encode(entry, arrays)] for key, entry in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "entries": [encode(entry, arrays) for entry in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": space.n}
    if not is_array(space):
        return {"kind": "Opaque", "name": kind_name(space)}
    name = f"bounds/{len(arrays)}"
    arrays[name] = np.stack(bounds(space))
    kind = next(kind for kind in ("Box", "Discrete", "MultiDiscrete") if isinstance(space, getattr(spaces, kind)))
    return {"kind": kind, "bounds": name}


def decode(data: dict[str, Any], arrays: dict[str, np.ndarray]) -> Space:
    kind = data["kind"]
    if kind == "Dict":
        return dict_space({key: decode(entry, arrays) for key, entry in data["entries"]})
    if kind == "Tuple":
        return spaces.Tuple([decode(entry, arrays) for entry in data["entries"]])
    if kind == "MultiBinary":
        return spaces.MultiBinary(data["n"])
    if kind == "Opaque":
        return Opaque(data["name"])
    low, high = arrays[data["bounds"]][0, ...], arrays[data["bounds"]][1, ...]
    if kind == "Box":
        return spaces.Box(low, high, low.shape, low.dtype.type)
    if kind == "Discrete":
        return spaces.Discrete(int(high) - int(low) + 1, start=int(low), dtype=low.dtype.type)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(high - low + 1, dtype=low.dtype.type, start=low)
    raise ValueError(f"unknown kind of space {kind!r}")


def digest(space: Space) -> str:
    """Equal only for exactly equal spaces. Gymnasium's `==` lets Box bounds differ a little, and Dict keys in order."""
    arrays: dict[str, np.ndarray] = {}
    found = hashlib.sha256(json.dumps(encode(space, arrays), default=str).encode())
    for pair in arrays.values():
        found.update(f"{pair.dtype}{pair.shape}".encode() + (pair + False).tobytes())  # the sum turns -0.0 to 0.0
    return found.hexdigest()
