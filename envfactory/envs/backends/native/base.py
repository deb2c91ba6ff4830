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
    """`call`, `get_attr` and `set_attr` where one simulator stands for all the envs."""

    num_envs: int
    simulator: Any

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        found = getattr(self.simulator, name)
        return (found(*args, **kwargs) if callable(found) else found,) * self.num_envs

    get_attr = call

    def set_attr(self, name: str, values: Any) -> None:
        each = values if isinstance(values, list | tuple) else [values]
        if any(value is not each[0] and value != each[0] for value in each):
            raise ConfigError(f"this backend has one {name} for all its envs. Give one value, or use backend=sync.")
        setattr(self.simulator, name, each[0])
