"""Action masks as sb3-contrib's MaskablePPO takes them: one flat row of booleans."""

import contextlib
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.config.settings import Config
from envfactory.envs.simulators.maker import Maker
from envfactory.spaces.structure import ACTION_MASK, Space

METHOD = "action_masks"  # what MaskablePPO calls
MASKABLE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def is_in_first_info(config: Config) -> bool:
    """Only a reset can tell, so a spare simulator is made, which leaves the real ones as they are."""
    if config.env is None:  # it came from `wrap`
        return False
    wrappers = tuple(spec for spec in config.stacks["wrappers"] if spec.type != "record_video")
    spare = Maker(config.replace(num_envs=None, stacks=config.stacks | {"wrappers": wrappers})).first()[0]
    with contextlib.closing(spare):
        info = spare.reset()[1]
    return ACTION_MASK in info or any(isinstance(own, dict) and ACTION_MASK in own for own in info.values())


def flat(mask: Any) -> np.ndarray:
    """Gymnasium's mask for a MultiDiscrete is a tuple, with a part for each choice."""
    return np.hstack(mask) if isinstance(mask, tuple) else np.ravel(mask)


def is_in(space: Space) -> bool:
    return isinstance(space, spaces.Dict) and ACTION_MASK in space.spaces


def size(space: Any) -> int:
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum())
    return int(space.n) if isinstance(space, spaces.Discrete) else 2 * int(np.prod(space.shape))
