"""What `gymnasium.make` and `make_vec` call, given one of our specs. Stored specs name these functions."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from envfactory.arrays import Tree
from envfactory.config.load import read_config
from envfactory.config.settings import Config
from envfactory.envs.adapters import adapter_of, plan_of
from envfactory.envs.adapters.specs import VERSION, from_json
from envfactory.errors import located
from envfactory.factory import Env, build, checked_plan
from envfactory.files import refuse_newer
from envfactory.interop.time_limits import limited, with_true_limit
from envfactory.pipeline import Pipeline


def make_one(**arguments: Any) -> gym.Env:
    arguments.pop("num_envs", None)  # a vector env's spec has it
    config, make = _read(**arguments)
    return _BeforeItsLimit(config.for_one_env(), make)


def make_many(num_envs: int, max_episode_steps: int | None = None, **arguments: Any) -> Env:
    config, make = _read(**arguments)
    config = config.replace(num_envs=num_envs)
    if max_episode_steps not in (None, checked_plan(config).blueprint.max_steps):
        config = limited(config, None if max_episode_steps == -1 else max_episode_steps)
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
        env = self._make(limited(self._ours, steps))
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
    spec_version: int = 1,
    statistics: dict[str, Tree] | None = None,
    restore: str | None = None,
    frozen: bool | None = None,
    **env_kwargs: Any,
) -> tuple[Config, Callable[[Config], Env]]:
    refuse_newer("this spec", spec_version, VERSION)
    # Version 1 has no statistics, and only names the stages that had learnt some.
    left_out = env_kwargs.pop("lost_statistics") if spec_version == 1 else ()
    if left_out and not restore and "lost_statistics" not in config["silence"]:
        warnings.warn(
            f"envfactory 0.1.0 stored this spec without what {', '.join(left_out)} learnt, so this env lacks it. "
            "Pass restore=FILE beside the spec, with the pipeline that was saved then.",
            UserWarning,
            stacklevel=4,
        )
    carried = {} if restore else statistics or {}
    given = {} if carried else {"restore": restore, "frozen": frozen}
    given = {name: value for name, value in given.items() if value is not None}
    read = read_config(config | given | {"env_kwargs": config["env_kwargs"] | env_kwargs}).replace(is_stored=True)
    read = with_true_limit(read) if spec_version == 1 else read
    return read, functools.partial(_make, index=index, evaluation=evaluation, statistics=carried, frozen=bool(frozen))


def _make(config: Config, index: int, evaluation: bool, statistics: dict[str, Tree], frozen: bool) -> Env:
    if evaluation:
        training = checked_plan(config)
        _fill(Pipeline(training), statistics, frozen)
        env = build(config.replace(restore=None, frozen=False), training=training, start=index)
    else:
        with contextlib.ExitStack() as on_error:
            env = on_error.enter_context(contextlib.closing(build(config, start=index)))
            _fill(env.pipeline, statistics, frozen)
            on_error.pop_all()
    adapter_of(env)._starts.gives_way = True  # `make_vec` calls this for each env, and gives them all the spec's seed
    return env


def _fill(pipeline: Pipeline, statistics: dict[str, Tree], frozen: bool) -> None:
    with located("the spec's statistics, which statistics=None leaves out"):
        pipeline.set_statistics(from_json(statistics, pipeline.statistics()))
    if frozen:
        pipeline.freeze()
