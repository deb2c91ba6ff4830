"""`backend=native`: an env's own vector entry point."""

import inspect
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from envfactory.config import Config
from envfactory.envs.attachment import derived_seed
from envfactory.envs.backends import autoreset_mode
from envfactory.envs.maker import Maker
from envfactory.envs.simulators import blaming_config
from envfactory.errors import ConfigError
from envfactory.stages.params import read_arguments


def make_native(config: Config, maker: Maker) -> VectorEnv:
    spec = maker.simulator.spec
    entry = getattr(spec, "vector_entry_point", None)
    if entry is None:
        raise ConfigError(f"backend is native, but {maker.simulator.id} has no vector entry point. Use backend=sync.")
    creator = entry if callable(entry) else load_env_creator(entry)
    takes = inspect.signature(creator).parameters
    arguments = read_arguments(creator, config.env_kwargs, "env_kwargs")
    for wrapper_spec, wrapper in maker.wrappers:
        if wrapper_spec.type != "time_limit" or "max_episode_steps" not in takes:
            raise refusal(wrapper_spec.path, config)
        arguments["max_episode_steps"] = wrapper.step_limit(arguments.get("max_episode_steps"))
    mode = autoreset_mode(config)
    if "autoreset_mode" in takes:
        arguments["autoreset_mode"] = mode
    with blaming_config(spec.id, arguments):
        env = gym.make_vec(spec, config.num_envs or 1, "vector_entry_point", **arguments)
    if (own := AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))) is not mode:
        env.close()
        raise ConfigError(
            f"autoreset is {config.autoreset}, but the native {spec.id} can only do {own.name.lower()}. "
            "Use that, or backend=sync."
        )
    return Native(env, resets_partly="autoreset_mode" in takes or mode is AutoresetMode.DISABLED)


def refusal(path: str, config: Config) -> ConfigError:
    return ConfigError(
        f"{path}: backend={config.backend} has no single envs to wrap, and {config.env} has no setting that does "
        "the same. Remove the wrapper, or use backend=sync or async."
    )


class Native(VectorWrapper):
    """Gives a simulator's own vector env the manners of `SyncVectorEnv`."""

    def __init__(self, env: VectorEnv, resets_partly: bool) -> None:
        super().__init__(env)
        self.resets_partly = resets_partly
        self.step = env.step  # type: ignore[method-assign]

    def reset(self, *, seed: Any = None, options: dict | None = None) -> Any:
        if options and "reset_mask" in options and not self.resets_partly:
            raise ConfigError(f"the native {self.unwrapped} can only reset all its envs at once. Use backend=sync.")
        if isinstance(seed, list):  # it takes one seed for all
            seed = derived_seed(seed[0], "native")
        return self.env.reset(seed=seed, options=options)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """One simulator stands for all the envs, so it is called once."""
        found = getattr(self.unwrapped, name)
        return (found(*args, **kwargs) if callable(found) else found,) * self.num_envs

    get_attr = call

    def set_attr(self, name: str, values: Any) -> None:
        each = values if isinstance(values, list | tuple) else [values]
        if any(value is not each[0] and value != each[0] for value in each):
            raise ConfigError(
                f"a native vector env has one {name} for all its envs. Give one value, or use backend=sync."
            )
        setattr(self.unwrapped, name, each[0])
