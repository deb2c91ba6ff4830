"""What `gymnasium.make` and `make_vec` call, given one of our specs. Stored specs name these functions."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from envfactory.config.load import read_config
from envfactory.config.settings import Config
from envfactory.envs.adapters import adapter_of, plan_of
from envfactory.factory import Env, build, checked_plan


def make_one(**arguments: Any) -> gym.Env:
    arguments.pop("num_envs", None)  # a vector env's spec has it
    config, make = _read(**arguments)
    return _BeforeItsLimit(config.for_one_env(), make)


def make_many(num_envs: int, max_episode_steps: int | None = None, **arguments: Any) -> Env:
    config, make = _read(**arguments)
    config = config.replace(num_envs=num_envs)
    if max_episode_steps not in (None, checked_plan(config).blueprint.max_steps):
        config = _limited(config, None if max_episode_steps == -1 else max_episode_steps)
    return make(config)


class _BeforeItsLimit(gym.Wrapper):
    """`gymnasium.make` tells an entry point nothing of `max_episode_steps`. It shows in the wrapper that comes next."""

    def __init__(self, config: Config, make: Callable[[Config], Env]) -> None:
        super().__init__(make(config))
        self._ours, self._make = config, make

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """One with no wrappers, or `take_over_limit` would count as done."""
        return self.unwrapped.spec

    def with_limit(self, steps: int | None) -> gym.Env:
        if steps == plan_of(self.env).blueprint.max_steps:
            return self.env
        self.env.close()
        env = self._make(_limited(self._ours, steps))
        env.unwrapped.spec = self.spec
        return env


def take_over_limit(env: gym.Wrapper) -> gym.Env:
    """Move Gymnasium's limit inside our env, where the stages and the episode's report can see it."""
    steps = env._max_episode_steps if isinstance(env, gym.wrappers.TimeLimit) else None
    return env.get_wrapper_attr("with_limit")(steps)


def _read(
    config: dict[str, Any],
    index: int,
    evaluation: bool,
    lost_statistics: Sequence[str],
    restore: str | None = None,
    frozen: bool | None = None,
    **env_kwargs: Any,
) -> tuple[Config, Callable[[Config], Env]]:
    given = {name: value for name, value in {"restore": restore, "frozen": frozen}.items() if value is not None}
    read = read_config(config | given | {"env_kwargs": config["env_kwargs"] | env_kwargs})
    if lost_statistics and not restore and "lost_statistics" not in read.silence:
        warnings.warn(
            f"lost_statistics: a spec can't carry what {', '.join(lost_statistics)} learnt, so this env lacks it. Save "
            "env.pipeline, and pass restore=FILE beside the spec. If it is meant, set silence=[lost_statistics].",
            UserWarning,
            stacklevel=4,
        )
    return read, functools.partial(_make, index=index, evaluation=evaluation)


def _make(config: Config, index: int, evaluation: bool) -> Env:
    if evaluation:
        env = build(config.replace(restore=None, frozen=False), training=checked_plan(config), start=index)
    else:
        env = build(config, start=index)
    adapter_of(env)._starts.gives_way = True  # `make_vec` calls this for each env, and says nothing of the others
    return env


def _limited(config: Config, steps: int | None) -> Config:
    """With one `time_limit`, outside the other wrappers, where it counts the agent's steps."""
    others = tuple(spec for spec in config.stacks["wrappers"] if spec.type != "time_limit")
    limit = read_config(f"wrappers.time_limit.steps={steps or sys.maxsize}").stacks["wrappers"]
    return config.replace(stacks=config.stacks | {"wrappers": (*others, *limit)})
