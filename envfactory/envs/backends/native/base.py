"""What the simulators' own vector envs have in common."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from envfactory.config.settings import Config
from envfactory.errors import ConfigError
from envfactory.stages.spec import Spec
from envfactory.stages.stack import step_limit


def refusal(config: Config, what: str, why: str = "") -> ConfigError:
    why = why or f"It has no single envs to wrap, and no setting for {config.env} that does the same."
    return ConfigError(
        f"{what}: backend={config.backend} can't give this. {why} Change it, or use backend=sync or async."
    )


class OneSimulator:
    """`call` and `get_attr` where one simulator stands for all the envs."""

    num_envs: int
    simulator: Any
    limit_lies_in: tuple[Any, str] | None = None  # the object and the attribute, if a time limit can be changed

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        found = getattr(self.simulator, name)
        return (found(*args, **kwargs) if callable(found) else found,) * self.num_envs

    get_attr = call

    def prepare_wrappers(self, specs: Sequence[Spec], touched: Sequence[str]) -> tuple[int | None, Callable[[], None]]:
        """For an update. Where the limit can be changed, there are no other wrappers."""
        if not self.limit_lies_in:
            raise ConfigError(
                f"{touched[0]} can't change on this backend, whose simulator takes its settings only as it is made. "
                "Use backend=sync or async."
            )
        limit = step_limit(specs, None)
        return limit, partial(setattr, *self.limit_lies_in, limit)
