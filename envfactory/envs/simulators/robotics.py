"""What Isaac Lab, mjlab and ManiSkill do without saying so, and how we keep raw values from their trainers."""

from typing import Any

from gymnasium.vector import AutoresetMode

from envfactory.envs.simulators.layers import holder
from envfactory.errors import ConfigError

ISAAC_LAB, MJLAB, MANISKILL = "isaaclab", "mjlab", "mani_skill"
_RAW_OBSERVATIONS = ("obs_buf", "observation_manager", "get_observations", "_get_observations")
_SPACES = ("single_observation_space", "single_action_space", "observation_space", "action_space")


def is_from(core: object, *packages: str) -> bool:
    return any(base.__module__.partition(".")[0] in packages for base in type(core).__mro__)


def known_autoreset(env: Any) -> AutoresetMode | None:
    """ManiSkill declares the same whether or not it restarts. mjlab declares nothing, nor does Isaac Lab before 3."""
    core = getattr(env, "unwrapped", env)
    if is_from(core, MANISKILL):
        restarts = getattr(holder(env, "auto_reset"), "auto_reset", False)
    elif is_from(core, MJLAB, ISAAC_LAB):
        restarts = getattr(core.cfg, "auto_reset", True)
    else:
        return None
    return AutoresetMode.SAME_STEP if restarts else AutoresetMode.DISABLED


def is_read_by_trainers(core: object) -> bool:
    """Whether it is of the kind whose wrappers for rsl_rl, rl_games and skrl read it through `unwrapped`."""
    names = dir(core)
    return is_from(core, ISAAC_LAB, MJLAB, MANISKILL) or any(name in names for name in _RAW_OBSERVATIONS)


class Unwrapped:
    """The simulator beneath `env` in all but this: it has the spaces of `env`, and withholds its raw observations."""

    def __init__(self, simulator: Any, env: Any) -> None:
        vars(self).update(_simulator=simulator, _env=env)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Those wrappers check it, and skrl chooses one by it."""
        return type(self._simulator)

    @property
    def unwrapped(self) -> "Unwrapped":
        return self

    def __getattr__(self, name: str) -> Any:
        if name in _RAW_OBSERVATIONS and hasattr(self._simulator, name):
            raise ConfigError(
                f"env.unwrapped.{name} has raw observations, which have passed none of the stages. For rsl_rl, use "
                f"envfactory.to_rsl_rl(env) in place of the simulator's wrapper. If you want them raw, read "
                f"env.simulator.{name}."
            )
        if name == "state_space" and getattr(self._simulator, name, None) is not None:  # Isaac Lab's critic
            return getattr(self._env.observation_space, "spaces", {}).get("critic")
        return getattr(self._env if name in _SPACES else self._simulator, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._simulator, name, value)
