"""Lets the policy of an `opponent` wrapper see and act through the env's own stages."""

from dataclasses import dataclass
from typing import Any

from envfactory.config.settings import Config
from envfactory.errors import ConfigError
from envfactory.pipeline.hand import ByHand
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.row_layout import RowLayout
from envfactory.spaces.encoding import digest
from envfactory.spaces.structure import Space
from envfactory.stages.wrappers.opponent import is_random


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

    def __call__(self, observation_space: Space, action_space: Space) -> ByHand | None:
        group = self.plan.groups[0]
        ours = digest(group.raw_observation_space), digest(group.raw_action_space)
        if (digest(observation_space), digest(action_space)) != ours:
            return None
        self.check()
        layout = RowLayout(self.plan, {group: group.agents})
        layout.link(layout.library, learn=False)
        return ByHand(layout)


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
