"""What trainers that end an agent's episode as it leaves can't use."""

from envfactory.errors import ConfigError
from envfactory.pipeline.plan import Plan
from envfactory.stages.rewards import Team


def refuse_paying_the_absent(plan: Plan, trainer: str) -> None:
    for bound in plan.stages:
        if isinstance(bound.stage, Team) and bound.stage.absent:
            raise ConfigError(
                f"{bound.spec.path}.absent pays an agent that has left, but {trainer} has ended its episode by then. "
                "Set it to false."
            )
