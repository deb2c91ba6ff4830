"""The outermost wrapper of an env that has `reset_options`, or holds a number of `env_index_kwarg`."""

import copy
from typing import Any

import gymnasium as gym

from envfactory.envs.simulators.numbers import Lease


class Assigned:
    """Mixed into the plain wrapper of each kind of env."""

    env: Any

    def __init__(self, env: Any, options: dict[str, Any], lease: Lease | None) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._reset_options, self._lease = options, lease

    def reset(self, seed: int | None = None, options: dict | None = None) -> Any:
        if self._reset_options:
            options = copy.deepcopy(self._reset_options) | (options or {})  # an env may pop what it reads
        return self.env.reset(seed=seed, options=options)

    def close(self) -> None:
        self.env.close()
        if self._lease:
            self._lease.release()


class AssignedEnv(Assigned, gym.Wrapper):
    pass
