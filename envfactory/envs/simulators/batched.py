"""Simulators that step many envs by themselves, as Isaac Lab's, ManiSkill's and mjlab's do."""

import warnings
from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from envfactory.config.settings import Config
from envfactory.errors import ConfigError


def is_batched(env: object) -> bool:
    """Not all of them derive from Gymnasium's `VectorEnv`."""
    if isinstance(env, VectorEnv):
        return True
    core: Any = getattr(env, "unwrapped", env)
    if not (hasattr(core, "num_envs") and hasattr(core, "single_action_space")):
        return False
    return getattr(env, "action_space", None) != core.single_action_space  # or a wrapper has taken one env out


class Batched(VectorEnv):
    """Any such simulator as a `VectorEnv`."""

    def __init__(self, env: Any) -> None:
        read = getattr(env, "get_wrapper_attr", partial(getattr, env))
        self.env, self.num_envs = env, int(read("num_envs"))
        self.single_observation_space = read("single_observation_space")
        self.single_action_space = read("single_action_space")
        self.metadata, self.render_mode = dict(getattr(env, "metadata", {})), getattr(env, "render_mode", None)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **options: Any) -> None:
        self.env.close(**options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)


def config_for(env: Batched, config: Config, evaluation: bool) -> Config:
    """With the simulator's own number of envs and its way of resetting them."""
    lacking = [spec.path for spec in config.stacks["wrappers"] if spec.runs(evaluation)]
    lacking += [key for key in ("reset_options", "per_env", "env_index_kwarg") if getattr(config, key)]
    lacking += [f"backend={config.backend}"] * (config.backend != "sync")
    if lacking:
        raise ConfigError(
            f"{lacking[0]} works on each env alone, and this simulator steps them all at once. Remove it."
        )
    if config.num_envs not in (None, env.num_envs):
        raise ConfigError(
            f"num_envs is {config.num_envs}, but {config.env} made {env.num_envs} envs. "
            "Give it an argument called num_envs, or set num_envs=null."
        )
    if (declared := env.metadata.get("autoreset_mode")) is None and config.autoreset == "next_step":
        warnings.warn(
            "the simulator has no metadata['autoreset_mode'], so it is taken to reset an env in the step after its "
            "last. If it resets in the same step, as Isaac Lab does, set autoreset=same_step.",
            stacklevel=2,
        )
    env.metadata["autoreset_mode"] = mode = AutoresetMode(declared or AutoresetMode[config.autoreset.upper()])
    return config.replace(num_envs=env.num_envs, autoreset=mode.name.lower())
