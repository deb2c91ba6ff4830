"""An env as the wrappers that it is made of."""

from collections.abc import Iterator
from typing import Any


def layers(env: Any) -> Iterator[Any]:
    """The env and all that it wraps, outermost first, of whatever kinds they are."""
    while hasattr(env, "step"):
        yield env
        held = getattr(env, "__dict__", {})
        env = held.get("env", held.get("aec_env"))
