"""Any Gymnasium or PettingZoo wrapper, named by `_target_`."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from envfactory.errors import ConfigError
from envfactory.imports import instantiated
from envfactory.stages.wrapper import Site, Wrapper, limit_when_skipping, shorter

# Well-known wrappers that change an episode's length, and the argument that says how.
_SKIP_ARGUMENTS = {
    "AtariPreprocessing": "frame_skip",
    "AtariWrapper": "frame_skip",
    "FrameSkip": "skip",
    "MaxAndSkipEnv": "skip",
    "MaxAndSkipObservation": "skip",
}


class ForeignWrapper(Wrapper):
    target: Callable[..., Any]
    arguments: dict[str, Any]

    alters_steps = may_skip = True  # for all we know

    def wrap(self, env: Any, site: Site) -> Any:
        arguments = instantiated(self.arguments)  # anew for each env, so that no two share an object
        try:
            wrapped = self.target(env, **{name: _with_tuples(value) for name, value in arguments.items()})
        except (TypeError, ValueError, AssertionError, AttributeError, gym.error.Error) as error:
            raise ConfigError(f"{self._name} refused this env or {self.arguments}: {error!r}") from error
        if not (hasattr(wrapped, "step") and hasattr(wrapped, "reset")):
            raise ConfigError(f"{self._name} returned {wrapped!r:.60}. A wrapper takes an env and returns one.")
        return wrapped

    wrap_parallel = wrap_turn_based = wrap

    @property
    def _name(self) -> str:
        return getattr(self.target, "__name__", repr(self.target))

    def step_limit(self, inner: int | None) -> int | None:
        if self.target is gym.wrappers.TimeLimit:
            return shorter(inner, self.arguments.get("max_episode_steps"))
        declared = inspect.signature(self.target).parameters if self._name in _SKIP_ARGUMENTS else {}
        if (name := _SKIP_ARGUMENTS.get(self._name, "")) in declared:
            return limit_when_skipping(inner, self.arguments.get(name, declared[name].default))
        return inner


def _with_tuples(value: Any) -> Any:
    """YAML has only lists, and Gymnasium's wrappers ask for tuples."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
