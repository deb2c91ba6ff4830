"""An env's own vector entry point, such as CartPole's."""

import inspect
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from envfactory.config.settings import Config
from envfactory.envs.backends.base import autoreset_mode
from envfactory.envs.backends.native.base import OneSimulator, refusal
from envfactory.envs.seeds import derived_seed
from envfactory.envs.simulators.lookup import blaming_config
from envfactory.envs.simulators.maker import Maker
from envfactory.errors import ConfigError
from envfactory.stages.params import read_arguments


def from_entry_point(config: Config, maker: Maker) -> VectorEnv:
    spec = maker.simulator.spec
    entry = getattr(spec, "vector_entry_point", None)
    if entry is None:
        raise ConfigError(f"backend is native, but {maker.simulator.id} has no vector entry point. Use backend=sync.")
    creator = entry if callable(entry) else load_env_creator(entry)
    takes = inspect.signature(creator).parameters
    arguments = read_arguments(creator, config.env_kwargs, "env_kwargs")
    for wrapper_spec, wrapper in maker.wrappers:
        if wrapper_spec.type != "time_limit" or "max_episode_steps" not in takes:
            raise refusal(config, wrapper_spec.path)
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
    native = Native(env, resets_partly="autoreset_mode" in takes or mode is AutoresetMode.DISABLED)
    if type(native.simulator).__name__ == "CartPoleVectorEnv" and "max_episode_steps" not in config.env_kwargs:
        native.limit_lies_in = native.simulator, "max_episode_steps"  # which it is known to read in every step
    return native


class Native(OneSimulator, VectorWrapper):
    """Gives a simulator's own vector env the manners of `SyncVectorEnv`."""

    def __init__(self, env: VectorEnv, resets_partly: bool) -> None:
        super().__init__(env)
        self.resets_partly, self.simulator = resets_partly, env.unwrapped
        self.step = env.step  # type: ignore[method-assign]

    def reset(self, *, seed: Any = None, options: dict | None = None) -> Any:
        if options and "reset_mask" in options and not self.resets_partly:
            raise ConfigError(f"the native {self.unwrapped} can only reset all its envs at once. Use backend=sync.")
        if isinstance(seed, list):  # it takes one seed for all
            seed = derived_seed(seed[0], "native")
            if seed and not type(self.simulator).__module__.startswith("gymnasium."):
                seed %= 2**31 - self.num_envs  # others may keep it, with an env's index added, in an int32
        return self.env.reset(seed=seed, options=options)

    def set_attr(self, name: str, values: Any) -> None:
        if not hasattr(self.simulator, name):
            raise ConfigError(f"setting {name} would have no effect, since {self.simulator} has no such attribute.")
        each = values if isinstance(values, list | tuple) else [values]
        if any(value is not each[0] and value != each[0] for value in each):
            raise ConfigError(f"this backend has one {name} for all its envs. Give one value, or use backend=sync.")
        setattr(self.simulator, name, each[0])
