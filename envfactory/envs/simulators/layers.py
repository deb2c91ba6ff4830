"""An env as the wrappers that it is made of."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym


def layers(env: Any) -> Iterator[Any]:
    """The env and all that it wraps, outermost first, of whatever kinds they are."""
    while hasattr(env, "step"):
        yield env
        held = getattr(env, "__dict__", {})
        env = held.get("env", held.get("aec_env"))


def holder(env: Any, name: str) -> Any:
    """The outermost layer that has this attribute, or else the innermost."""
    core = getattr(env, "unwrapped", env)
    return next((layer for layer in layers(env) if hasattr(layer, name)), core)


class Transparent(gym.Wrapper):
    """A layer that we put beneath someone else's wrapper."""

    def __getattr__(self, name: str) -> Any:
        """The wrapper above was written for the env beneath, and may read its attributes."""
        if name == "env" or name.startswith("__"):  # as when it is being copied
            raise AttributeError(name)
        return getattr(self.env, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        return self.env.set_wrapper_attr(name, value, force=force)
