"""What the simulators' own vector envs have in common."""

from typing import Any

from envfactory.config.settings import Config
from envfactory.errors import ConfigError


def refusal(config: Config, what: str, why: str = "") -> ConfigError:
    why = why or f"It has no single envs to wrap, and no setting for {config.env} that does the same."
    return ConfigError(
        f"{what}: backend={config.backend} can't give this. {why} Change it, or use backend=sync or async."
    )


class OneSimulator:
    """`call` and `get_attr` where one simulator stands for all the envs."""

    num_envs: int
    simulator: Any

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        found = getattr(self.simulator, name)
        return (found(*args, **kwargs) if callable(found) else found,) * self.num_envs

    get_attr = call
