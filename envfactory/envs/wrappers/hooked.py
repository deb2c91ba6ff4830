"""A wrapper that is only hooks, and so suits any kind of env."""

from typing import Any

import gymnasium as gym

from envfactory.envs.wrappers.hooks import CallsHooks, Hooks
from envfactory.stages.wrapper import Site, Wrapper


class Hooked(Wrapper):
    def hooks(self, env: Any, site: Site) -> Hooks | None:
        """None leaves this env as it is."""
        raise NotImplementedError

    def wrap(self, env: gym.Env, site: Site) -> Any:
        hooks = self.hooks(env, site)
        return _SingleWithHooks(env, hooks) if hooks else env

    def wrap_parallel(self, env: Any, site: Site) -> Any:
        from envfactory.envs.wrappers._parallel import ParallelWithHooks

        hooks = self.hooks(env, site)
        return ParallelWithHooks(env, hooks) if hooks else env

    def wrap_turn_based(self, env: Any, site: Site) -> Any:
        from envfactory.envs.wrappers._parallel import TurnsWithHooks

        hooks = self.hooks(env, site)
        return TurnsWithHooks(env, hooks) if hooks else env


class _SingleWithHooks(CallsHooks, gym.Wrapper):
    def __init__(self, env: gym.Env, hooks: Hooks) -> None:
        super().__init__(env, hooks)
        self._inner_space = env.observation_space
        self.observation_space = hooks.shown_space(env.observation_space)

    def _added_to(self, result: Any) -> Any:
        return self.hooks.shown(result[0], self._inner_space), *result[1:-1], self.hooks.noted(result[-1])
