"""What an Atari id and its arguments say about a game, without making it."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from envfactory.spaces.structure import Space, box

_SHAPES = {"rgb": (210, 160, 3), "grayscale": (210, 160), "ram": (128,)}
_RETIRED_ID = re.compile(r"(?P<game>[\w:/]+?)(?P<ram>-ram)?(?P<kind>Deterministic|NoFrameskip)?(?P<version>-v[045])")


def is_atari(env_id: str) -> bool:
    if re.search(r"(^|:)ALE/|NoFrameskip-v\d$", env_id, re.IGNORECASE):
        return True
    with contextlib.suppress(ImportError):
        import ale_py  # noqa: F401 (registers ids such as Pong-v4)
        import gymnasium

        return env_id in gymnasium.registry and "AtariEnv" in str(gymnasium.registry[env_id].entry_point)
    return False


def current_id(env_id: str) -> tuple[str, dict[str, Any]]:
    """The id and the arguments that give today what a `-ram` or `Deterministic` id once did."""
    found = _RETIRED_ID.fullmatch(env_id)
    if not found or not (found["ram"] or found["kind"] == "Deterministic"):
        return env_id, {}
    current = found["game"] + ("NoFrameskip" if found["kind"] == "NoFrameskip" else "") + found["version"]
    if not is_atari(current):
        return env_id, {}
    arguments: dict[str, Any] = {"obs_type": "ram"} if found["ram"] else {}
    if found["kind"] == "Deterministic":
        arguments["frameskip"] = 3 if found["game"].endswith("SpaceInvaders") else 4  # its lasers blink
    return current, arguments


def observation_space(env_kwargs: Mapping[str, Any]) -> Space:
    return box(0, 255, np.uint8, _SHAPES.get(str(env_kwargs.get("obs_type")), _SHAPES["rgb"]))


def shows_colour(env_kwargs: Mapping[str, Any]) -> bool:
    return observation_space(env_kwargs).shape == _SHAPES["rgb"]
