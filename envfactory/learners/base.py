"""The learner protocol."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from envfactory.errors import ConfigError, located, suggest
from envfactory.imports import locate
from envfactory.stages.params import Declared, parameters, read_parameters

LEARNERS: dict[str, Any] = {}


@dataclass(slots=True)
class Turn:
    """What one agent sees now, in every env at once. Each field has a leading axis of envs."""

    agent: Any  # None in a single-agent env
    observations: Any
    starting: np.ndarray  # true where this is the first observation since the env's reset
    action_mask: np.ndarray | None  # the legal moves, if the env gives them


class Learner(Declared):
    """Subclass this for a learner of your own. Annotated class attributes are its parameters."""

    _resets_each_env = False  # needs a vector env that can reset some of its envs

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name:
            LEARNERS[name] = cls

    def setup(self, env: Any, seed: int | None) -> None:
        """Get ready to learn on `env`, taking no step, or raise `ConfigError`."""

    def learn(self, env: Any, steps: int, progress: Callable[[int], None]) -> None:
        """Take about `steps` agent steps. Call `progress` with the total so far, whenever `act` may be called."""
        raise NotImplementedError(f"{type(self).__name__} must define learn(env, steps, progress)")

    def act(self, turn: Turn) -> Any:
        """The actions to be scored on, one for each env."""
        raise NotImplementedError(f"{type(self).__name__} must define act(turn)")

    def weights(self) -> dict[str, np.ndarray]:
        """What to keep in the run's `policy.safetensors`."""
        return {}

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """The inverse of `weights`: after `setup` and this, `act` plays as the learner that gave them did."""
        raise ConfigError(
            f"{type(self).__name__} does not define load_weights(weights), so it can't be put back as it was trained. "
            "Define it as the inverse of weights(); it may be empty if the learner keeps nothing."
        )


def read_learner(written: Mapping[str, Any]) -> tuple[Learner, dict[str, Any]]:
    """A new learner from a config's `learner`, and that section with every default spelt out."""
    given = {key: value for key, value in written.items() if key not in ("type", "_target_")}
    if target := written.get("_target_"):
        with located("learner._target_"):
            cls = locate(str(target))
        if Learner not in getattr(cls, "__mro__", ()):
            raise ConfigError(f"learner._target_ is {target}, which is not a subclass of envfactory.Learner.")
        identity = {"_target_": target}
    else:
        identity = {"type": (name := str(written.get("type")).lower())}
        if name not in LEARNERS:
            raise ConfigError(f"learner.type is {name}, which is not a learner. {suggest(name, LEARNERS)}")
        cls = LEARNERS[name]
        if given and not parameters(cls):
            raise ConfigError(f"learner.{next(iter(given))} is set, but {name} has no parameters. Choose learner=ars.")
    settings = read_parameters(cls, given, "learner", ("type", "_target_"))
    with located("learner"):
        return cls(**settings), identity | settings
