"""Other libraries' spaces as Gymnasium's."""

from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.spaces.structure import Space, box, dict_space


def gymnasium_space(space: Any) -> Space:
    """Of a space of gymnax, JaxMARL, mjlab or the old Gym. One of Gymnasium's stays as it is."""
    if isinstance(space, spaces.Space):
        return space
    if isinstance(inner := getattr(space, "spaces", None), dict):
        return dict_space({key: gymnasium_space(one) for key, one in inner.items()})
    if inner is not None:
        return spaces.Tuple([gymnasium_space(one) for one in inner])
    if hasattr(space, "low"):
        return box(space.low, space.high, np.dtype(space.dtype), tuple(np.atleast_1d(space.shape).tolist()))
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    return spaces.MultiDiscrete(np.array(space.nvec if hasattr(space, "nvec") else space.num_categories))
