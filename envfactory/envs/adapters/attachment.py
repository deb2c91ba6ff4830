"""What every adapter holds: a plan's runners, their pipeline, and the config's seed."""

from typing import Any

import gymnasium as gym
import numpy as np

from envfactory.config.settings import Config
from envfactory.envs.seeds import env_seeds
from envfactory.errors import ConfigError
from envfactory.pipeline import Pipeline
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.runner import Runner, Watcher


class Attachment:
    def __init__(self, config: Config, plan: Plan, watcher: Watcher | None = None) -> None:
        self.config, self.plan = config, plan
        self._num_envs = config.num_envs or 1
        self.runners = [Runner(plan, group, self._num_envs, watcher=watcher) for group in plan.groups]
        self.state = Runner(plan, plan.state, self._num_envs) if plan.state else None
        self.pipeline = Pipeline(plan, self.runners)
        self.was_reset = False

    def seeds(self, given: Any) -> Any:
        """What to reset the envs with: `given`, or at the first reset one seed each drawn from the config's."""
        first, self.was_reset = not self.was_reset, True
        if given is not None or not first or self.config.seed is None:
            return int(given) if isinstance(given, np.integer) else given
        seeds = env_seeds(self.config.seed, self._num_envs)
        return seeds if self.config.num_envs else seeds[0]

    def require_reset(self) -> None:
        if not self.was_reset:
            raise gym.error.ResetNeeded("Call reset() first.")


def attachment_of(env: Any) -> Attachment:
    """Looks through whatever has been wrapped around one of our envs."""
    inner = env
    while held := getattr(inner, "__dict__", None):
        if "_attachment" in held:
            return held["_attachment"]
        inner = held.get("env", held.get("venv"))
    raise ConfigError(f"{env!r:.60} was not made by envfactory.make. Pass an env that was.")
