"""The learner protocol."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from envfactory.arrays import Tree
from envfactory.errors import ConfigError, located, suggest
from envfactory.factory import Env
from envfactory.imports import locate
from envfactory.stages.params import Declared, parameters, read_parameters

LEARNERS: dict[str, Any] = {}


@dataclass(slots=True)
class Turn:
    """What one agent sees now, in every env at once. A learner's `act` is given one.

    Attributes:
        agent: Its name, or None in a single-agent env.
        observations: With a leading axis of envs, as the next two have.
        starting: True where this is the first observation since the env's reset.
        action_mask: The legal moves, if the env gives them.

    Examples:
        >>> envfactory.Turn(None, np.zeros((4, 3)), np.ones(4, bool), None).observations.shape
        (4, 3)
    """

    agent: Hashable
    observations: Tree
    starting: np.ndarray
    action_mask: np.ndarray | None


class Learner(Declared):
    """Subclass this for a learner of your own. Annotated class attributes are its parameters.

    Examples:
        >>> class Idle(envfactory.Learner):
        ...     def learn(self, env, steps, progress):
        ...         progress(steps)
        ...
        ...     def act(self, turn):
        ...         return np.zeros(len(turn.starting), int)
    """

    _resets_each_env = False  # needs a vector env that can reset some of its envs

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name:
            LEARNERS[name] = cls

    def setup(self, env: Env, seed: int | None) -> None:
        """Get ready to learn, taking no step, or raise `ConfigError`.

        Args:
            env: What `make` gives for the run's config.
            seed: For the learner's own random numbers.
        """

    def learn(self, env: Env, steps: int, progress: Callable[[int], None]) -> None:
        """Train.

        Args:
            env: The one that `setup` was given.
            steps: About how many agent steps to take.
            progress: Call it with the total so far, whenever `act` may be called.
        """
        raise NotImplementedError(f"{type(self).__name__} must define learn(env, steps, progress)")

    def act(self, turn: Turn) -> Tree:
        """The actions to be scored on, one for each env.

        Args:
            turn: What one agent sees.
        """
        raise NotImplementedError(f"{type(self).__name__} must define act(turn)")

    def weights(self) -> dict[str, np.ndarray]:
        """What to keep in the run's `policy.safetensors`."""
        return {}

    def load_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """The inverse of `weights`: after `setup` and this, `act` plays as the learner that gave them did.

        Args:
            weights: What `weights` returned.
        """
        raise ConfigError(
            f"{type(self).__name__} does not define load_weights(weights), so it can't be put back as it was trained. "
            "Define it as the inverse of weights(); it may be empty if the learner keeps nothing."
        )

    def export_onnx(self, path: Path, agent: Hashable = None) -> None:
        """Write the policy that `act` plays as an ONNX graph, for `envfactory export`.

        Args:
            path: Of the file to write.
            agent: Whose policy, if the command named one.
        """
        raise ConfigError(f"the learner {type(self).__name__} has no export_onnx method. Give a graph with --policy.")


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
