"""Recognises RLlib's `MultiAgentEnv`, without importing Ray."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym

_CONFIG_NAME = re.compile("conf|cfg|context|ctx")


def _is_multi_agent(cls: object) -> bool:
    module = sys.modules.get("ray.rllib.env.multi_agent_env")
    return module is not None and isinstance(cls, type) and issubclass(cls, module.MultiAgentEnv)


def taking_keywords(creator: Callable[..., Any]) -> Callable[..., Any]:
    """Where a `MultiAgentEnv` takes one config dict, `env_kwargs` are its entries. Other creators stay as they are."""
    names = list(inspect.signature(creator).parameters) if _is_multi_agent(creator) else []
    if len(names) == 1 and _CONFIG_NAME.search(names[0]):
        return functools.partial(_with_config, creator, names[0])
    return creator


def _with_config(creator: Callable[..., Any], name: str, /, **entries: Any) -> Any:
    context = sys.modules["ray.rllib.env.env_context"].EnvContext  # the dict that RLlib would pass
    return creator(context({**entries.pop(name, {}), **entries}, worker_index=0))


def as_pettingzoo(env: Any) -> Any:
    """Any other env comes back as it is."""
    bare = env.env if type(env) is gym.wrappers.OrderEnforcing else env  # what `gym.make` puts on
    if not _is_multi_agent(type(bare)):
        return env
    from envfactory.envs.simulators._rllib_agents import dressed  # it imports PettingZoo, which is optional

    return dressed(bare)
