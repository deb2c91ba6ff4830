"""The wrapper protocol."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import gymnasium as gym

from envfactory.errors import ConfigError
from envfactory.stages.base import Registered, registry

LIFE_LOST = "life_lost"  # in `info` when an episode ends but its game goes on
MADE_BY = "_envfactory_made_by"  # on the layer that a wrapper put on: the wrapper's path, and the env that it was given


@dataclass(frozen=True)
class Site:
    """Which env a wrapper is put on."""

    index: int = 0
    evaluation: bool = False
    types: frozenset[str] = frozenset()  # of every wrapper in the stack


class Wrapper(Registered):
    # True if what follows an action is not what the bare simulator would show. Data recorded without such a
    # wrapper can't be transformed, and statistics gathered without it can't be restored.
    alters_steps = False
    only_ends_episodes = False  # though it alters steps, statistics hold with it and without
    may_skip = False  # one step of it may be several of what it wraps
    live = tuple[str, ...]()  # the parameters that an update may change, through `prepare`
    spec = cast(Any, None)  # that it was made from

    def around(self, env: Any, kind: str, site: Site) -> Any:
        """The env with this wrapper on. `kind` is "single", "parallel" or "turn_based"."""
        by_kind = {"single": self.wrap, "parallel": self.wrap_parallel, "turn_based": self.wrap_turn_based}
        wrapped = by_kind[kind](env, site)
        if wrapped is not env and self.spec:
            vars(wrapped)[MADE_BY] = self.spec.path, env
        return wrapped

    def prepare(self, layer: Any) -> Callable[[], None]:
        """Check these parameters for a layer that was put on with others, and return what gives them to it."""
        raise NotImplementedError

    def wrap(self, env: gym.Env, site: Site) -> Any:
        raise NotImplementedError

    def wrap_parallel(self, env: Any, site: Site) -> Any:
        names = [name for name, cls in registry()["wrapper"].items() if cls.wrap_parallel is not Wrapper.wrap_parallel]
        raise ConfigError(f"needs a single-agent env. A multi-agent env takes {', '.join(sorted(names))}.")

    def wrap_turn_based(self, env: Any, site: Site) -> Any:
        raise ConfigError(
            "can't wrap a turn-based env, where a step is one agent's move. Remove it, or put it after an opponent."
        )

    def step_limit(self, inner: int | None) -> int | None:
        """The most steps an episode has outside this wrapper, given the most inside."""
        return inner

    def env_kwargs(self) -> dict[str, Any]:
        """What the simulator must be made with, unless the config says otherwise."""
        return {}


def still_playing(env: Any, terminations: dict, truncations: dict) -> list[Any]:
    """The agents of a parallel env after a step. Some envs go on listing those that were cut off."""
    return [agent for agent in env.agents if not (terminations.get(agent) or truncations.get(agent))]


def shorter(limit: int | None, other: int | None) -> int | None:
    return min(filter(None, [limit, other]), default=None)


def limit_when_skipping(limit: int | None, skip: int) -> int | None:
    return limit and -(-limit // skip)
