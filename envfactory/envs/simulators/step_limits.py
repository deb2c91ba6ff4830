"""The limits that simulators put on their own episodes, wherever they keep them."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from envfactory.envs.simulators.layers import layers
from envfactory.errors import ConfigError
from envfactory.stages.spec import Spec
from envfactory.stages.stack import step_limit
from envfactory.stages.wrapper import limit_when_skipping


class CutShortError(ConfigError):
    steps: int | None = None  # after which the env ends an episode by itself


def lift_limits(env: Any, arguments: dict[str, Any]) -> None:
    """Take away those that do nothing but end an episode, unless the config set them in `arguments`."""
    core = env.unwrapped
    if hasattr(core, "max_cycles") and "max_cycles" not in arguments:  # PettingZoo's
        core.max_cycles = sys.maxsize
        if "max_cycles" in (remade_with := vars(core).get("_ezpickle_kwargs", {})):  # or a copy would have it back
            remade_with["max_cycles"] = sys.maxsize
    if type(core).__module__.startswith("lbforaging."):  # `gym.make` keeps its argument for itself
        core._max_episode_steps = sys.maxsize
    if hasattr(suite := vars(core).get("_env"), "_step_limit"):  # dm_control's
        suite._step_limit = math.inf


def episode_limit(env: Any, wrappers: Sequence[Spec]) -> int | None:
    """The most agent steps in an episode of a simulator with these wrappers on. A `time_limit` must come true."""
    paths = [spec.path for spec in wrappers if spec.type == "time_limit" and spec.params["steps"] < sys.maxsize]
    limits, core = _own_limits(env), env.unwrapped
    if paths and getattr(core, "fixed_max_steps", True) is False:  # BabyAI gives each mission a multiple of this
        limits.append((core.room_size**2 * core.num_rows * core.num_cols, "max_steps"))
    own, argument = min(limits, default=(None, ""))
    limit = step_limit(wrappers, own)
    if paths and limit != (promised := step_limit(wrappers, None)):
        error = CutShortError(
            f"{paths[0]} lets an episode last {promised:,} steps, but the env ends it by itself after {limit:,}. "
            f"Lower {paths[0]}.steps, or raise the env's {argument}: in env_kwargs, or where your code makes it."
        )
        error.steps = limit
        raise error
    return limit


def _own_limits(env: Any) -> list[tuple[int, str]]:
    """Each in steps, with the argument that sets it."""
    core = env.unwrapped
    found = [(getattr(core, name, None), name.lstrip("_")) for name in ("max_steps", "_max_episode_steps")]
    found += [(getattr(layer, "max_cycles", None), "max_cycles") for layer in layers(core)]
    if isinstance(steps := getattr(core, "_step_limit", None), float) and steps < math.inf:
        found.append((math.ceil(steps), "time_limit"))
    if hasattr(getattr(core, "ale", None), "getInt"):
        argument, skip = "max_num_frames_per_episode", getattr(core, "_frameskip", 1)  # PettingZoo's skip no frames
        found.append(
            (limit_when_skipping(core.ale.getInt(argument), skip[0] if type(skip) is tuple else skip), argument)
        )
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            found.append((env._max_episode_steps, "max_episode_steps"))
        env = env.env
    return [(steps, argument) for steps, argument in found if isinstance(steps, int) and 0 < steps < sys.maxsize]
