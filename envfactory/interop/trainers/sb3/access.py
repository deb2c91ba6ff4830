"""The half of a `VecEnv` that reaches into its envs. Row `r` lives in env `r` modulo the number of envs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from envfactory.envs.adapters import config_of, plan_of
from envfactory.envs.backends.agents import AgentsAsEnv
from envfactory.envs.simulators.batched import Batched
from envfactory.errors import ConfigError
from envfactory.interop.trainers.sb3 import masks


class EnvAccess(VecEnv):
    def __init__(self, env: Any) -> None:
        self.env, self._config, plan = env, config_of(env), plan_of(env)
        self._agents, self._vector = plan.blueprint.agents, self._config.num_envs is not None
        self._envs = self._config.num_envs or 1
        # In a native backend or a batched simulator, one object stands for all the envs.
        self._batched = env.env if isinstance(env.env, Batched) else None
        self._singles: Any = self._batched and self._batched.singles
        self._reachable = not self._vector or (not self._batched and hasattr(env.unwrapped, "apply"))
        self._reachable |= isinstance(self._singles, SyncVectorEnv)
        if not self._vector:
            self._lone = AgentsAsEnv(env, None) if self._agents else env
        group = plan.groups[0]
        super().__init__(self._envs * (len(self._agents) or 1), group.observation_space, group.action_space)
        self.metadata = {**getattr(env, "metadata", {}), **self.metadata}

    def _gives_masks(self) -> bool:
        """Whether the observation or `info` has the legal moves."""
        raise NotImplementedError

    def _masks(self) -> list[np.ndarray]:
        raise NotImplementedError

    def _apply(self, function: Callable[[Any], Any], indices: Any) -> list[Any]:
        """For each of these rows, `function` of its env. It is called once for all the agents of an env."""
        wanted = [range(self.num_envs)[row] % self._envs for row in self._get_indices(indices)]
        envs = list(dict.fromkeys(wanted))
        if self._singles:
            results = [function(self._singles.envs[env]) for env in envs]
        else:
            results = self.env.unwrapped.apply(function, envs) if self._vector else [function(self._lone) for _ in envs]
        by_env = dict(zip(envs, results, strict=True))
        return [by_env[env] for env in wanted]

    def _holder_of(self, name: str) -> Any:
        return self._batched.holder_of(name) if self._batched else self.env.env.simulator

    def _repeated(self, value: Any, indices: Any) -> list[Any]:
        return [value for _ in self._get_indices(indices)]

    def _require_all(self, indices: Any, what: str) -> None:
        if len(set(self._get_indices(indices))) < self.num_envs:
            simulator, fix = f"backend={self._config.backend}", "Set backend=sync."
            if self._batched:
                simulator, fix = type(self._batched.unwrapped).__name__, "Name all the envs."
            raise ConfigError(f"{simulator} is one simulator, and can't {what} for only some envs. {fix}")

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == masks.METHOD and self._gives_masks():
            return True
        if self._singles and not self._reachable:
            return all(self._singles.call("has_wrapper_attr", attr_name))
        if not self._reachable:
            return hasattr(self._holder_of(attr_name), attr_name)
        return all(self._apply(lambda env: _has(env, attr_name), None))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name == "render_mode":
            return self._repeated(getattr(self.env, attr_name, None), indices)
        if attr_name in ("observation_space", "action_space"):  # the envs' own lie before the stages
            return self._repeated(getattr(self, attr_name), indices)
        if self._singles and not self._reachable:
            if not self.has_attr(attr_name):  # an error in a worker would stop it
                raise AttributeError(attr_name)
            each = self._singles.call("get_wrapper_attr", attr_name)
            return [each[row] for row in self._get_indices(indices)]
        if not self._reachable:
            return self._repeated(getattr(self._holder_of(attr_name), attr_name), indices)
        return self._apply(lambda env: env.get_wrapper_attr(attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        if self._reachable:
            self._apply(lambda env: env.set_wrapper_attr(attr_name, value), indices)
        else:
            self._require_all(indices, f"set {attr_name}")
            self.env.set_attr(attr_name, [value] * self._envs)

    def env_method(self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any) -> list[Any]:
        if method_name == masks.METHOD and self._gives_masks():
            legal = self._masks()
            return [legal[row] for row in self._get_indices(indices)]
        # A batched opponent belongs to the vector env.
        if not self._reachable or (method_name == "set_opponent" and self._vector and indices is None):
            self._require_all(indices, f"call {method_name}")
            return list(self.env.call(method_name, *method_args, **method_kwargs))
        return self._apply(lambda env: env.get_wrapper_attr(method_name)(*method_args, **method_kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Our `episode` stands in for a `Monitor`, so that evaluation reports raw returns of whole games."""
        if wrapper_class is Monitor and self._config.episode_key:
            return self._repeated(True, indices)
        if self._agents or not self._reachable:
            return self._repeated(False, indices)
        return self._apply(lambda env: is_wrapped(env, wrapper_class), indices)

    def get_images(self) -> Sequence[Any]:
        frames = self.env.render()
        return [*frames] if self._vector else [frames]

    def close(self) -> None:
        self.env.close()


def _has(env: Any, name: str) -> bool:
    try:
        env.get_wrapper_attr(name)
    except AttributeError:
        return False
    return True
