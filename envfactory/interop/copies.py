"""Envs for another library to put in a vector env of its own."""

import functools
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path

from envfactory import limits
from envfactory.config.compose import Source
from envfactory.config.load import read_config
from envfactory.config.settings import Config
from envfactory.envs.adapters import plan_of
from envfactory.envs.records.attempts import watch
from envfactory.factory import Env, build
from envfactory.pipeline.plan import Plan
from envfactory.stages.params import Parameter

# By family. Functions that were pickled one by one find each other's statistics here.
_plans: "weakref.WeakValueDictionary[str, Plan]" = weakref.WeakValueDictionary()


def copies(n: int, *config: Source) -> list[Callable[[], Env]]:
    """Functions that each make one env, for another library's vector env. They can be pickled.

    Copy `i` has the seed and the `per_env` entry of env `i` in a vector env of ours. The copies that are made in one
    process share their statistics.

    Args:
        n: How many. It takes the place of the config's `num_envs` and `backend`.
        *config: What `make` takes.

    Examples:
        >>> envs = gymnasium.vector.SyncVectorEnv(envfactory.copies(3, "env=Pendulum-v1", "filters=mean_std"))
        >>> envs.reset()[0].shape
        (3, 3)
    """
    count = Parameter("n", int, least=1, most=limits.NUM_ENVS).read(n, "the number of copies")
    each = read_config(*config).for_one_env()
    if isinstance(each.record, str):
        watch(Path(each.record))  # the copies may all be made in workers, which can't tell how the trainer ends
    family = _Family(each, uuid.uuid4().hex)
    return [functools.partial(family.make, index) for index in range(count)]


class _Family:
    def __init__(self, config: Config, name: str) -> None:
        self._config, self._name = config, name
        self._plan: Plan | None = None  # held, so that the statistics outlive an env that is closed and made again

    def __reduce__(self) -> tuple[object, ...]:
        return _Family, (self._config, self._name)

    def make(self, index: int) -> Env:
        env = build(self._config, sharing=_plans.get(self._name), start=index, warn=index == 0)
        self._plan = _plans[self._name] = plan_of(env)
        return env
