"""Lets the policy of an `opponent` wrapper see and act through the env's own stages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from envfactory.arrays import Tree
from envfactory.config.settings import Config
from envfactory.envs.wrappers.opponent import is_random
from envfactory.errors import ConfigError
from envfactory.pipeline import checkpoint
from envfactory.pipeline.hand import ByHand
from envfactory.pipeline.lineup import Lineup
from envfactory.pipeline.plan import Plan
from envfactory.spaces.encoding import digest
from envfactory.spaces.structure import Space

_NO_FINGERPRINT = np.zeros(0, np.uint8)  # the env's own pipeline checks its stacks, and holds the statistics


class _View(ByHand):
    def __init__(self, one_row: Lineup, check: Callable[[], None]) -> None:
        super().__init__(one_row)
        self._check = check

    def reset(self, observation: Tree, seed: int | None = None) -> Tree:
        self._check()  # only now, since a checkpoint also holds the views that no policy uses
        return super().reset(observation, seed)

    def memory(self) -> dict[str, np.ndarray]:
        return checkpoint.take(_NO_FINGERPRINT, {}, {"rows": self.runner})

    def recall(self, memory: dict[str, np.ndarray]) -> None:
        checkpoint.put_back(memory, _NO_FINGERPRINT, {}, {"rows": self.runner}, with_statistics=False)


@dataclass(frozen=True)
class _Views:
    plan: Plan
    in_worker: bool

    def check(self) -> None:
        learning = [bound.path for bound in self.plan.groups[0].observations if bound.statistics]
        if self.in_worker and learning:
            raise ConfigError(
                f"wrappers.opponent: the policy would run in workers, which lack the statistics of {learning[0]}. "
                "Set backend=sync."
            )

    def __call__(self, observation_space: Space, action_space: Space) -> _View | None:
        group = self.plan.groups[0]
        ours = digest(group.raw_observation_space), digest(group.raw_action_space)
        if (digest(observation_space), digest(action_space)) != ours:
            return None
        return _View(Lineup(self.plan, {group: group.agents}, learn=False), self.check)


def share_stages(env: Any, config: Config, plan: Plan) -> None:
    """`env` is what an adapter wraps. Without an `opponent`, this does nothing."""
    for spec in config.stacks["wrappers"]:
        if spec.type == "opponent" and not plan.blueprint.agents:
            views = _Views(plan, config.backend == "async")
            if not is_random(spec.params["policy"]):
                views.check()
            if config.num_envs is None:
                env.unwrapped.see_through(views)
            else:
                env.call("see_through", views)
