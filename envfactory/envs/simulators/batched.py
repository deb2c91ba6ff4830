"""Simulators that step many envs by themselves, as Isaac Lab's, ManiSkill's and mjlab's do."""

import contextlib
import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from envfactory.arrays import Array, Library, Tree
from envfactory.config.settings import Config
from envfactory.envs.simulators.foreign_spaces import gymnasium_space
from envfactory.envs.simulators.layers import holder, layers
from envfactory.envs.simulators.random_streams import RandomStreams
from envfactory.envs.simulators.robotics import ISAAC_LAB, MANISKILL, MJLAB, is_from, known_autoreset
from envfactory.errors import ConfigError, DataError
from envfactory.spaces.nest import nest_of
from envfactory.stages.spec import Spec

FINAL_KEYS = ("final_obs", "final_observation")  # Gymnasium's and ManiSkill's
# Some simulators leave these in `info` long after an episode's end, or give them in every step.
ENDING_KEYS = frozenset(mark + key for key in (*FINAL_KEYS, "final_info") for mark in ("", "_"))
# The words for the envs that a reset is of: Gymnasium's option, ManiSkill's, and Isaac Lab's and mjlab's argument.
_MASK, _ENV_IDX, _ENV_IDS = "reset_mask", "env_idx", "env_ids"


def is_batched(env: object) -> bool:
    """Not all of them derive from Gymnasium's `VectorEnv`."""
    if isinstance(env, VectorEnv):
        return True
    core: Any = getattr(env, "unwrapped", env)
    if is_from(core, ISAAC_LAB) and hasattr(core, "possible_agents"):
        raise ConfigError("this Isaac Lab env has many agents. Pass it through its multi_agent_to_single_agent first.")
    if not (hasattr(core, "num_envs") and hasattr(core, "single_action_space")):
        return False
    if getattr(env, "action_space", None) != core.single_action_space:
        return True
    # A wrapper has taken one env out, unless it shows a batch of one and takes a lone action, as ManiSkill does.
    return is_from(core, MANISKILL) and getattr(env, "observation_space", None) == core.observation_space


class Batched(VectorEnv):
    """Any such simulator as a `VectorEnv`."""

    streams: RandomStreams | None = None

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, int(_attribute(env, "num_envs"))
        self.single_observation_space = gymnasium_space(_attribute(env, "single_observation_space"))
        self.single_action_space = gymnasium_space(_attribute(env, "single_action_space"))
        self.metadata, self.render_mode = dict(getattr(env, "metadata", {})), getattr(env, "render_mode", None)
        self._word = _word_for_partial_reset(env)
        self.resets_partly = self._word is not None
        self._is_isaac_lab = is_from(self.unwrapped, ISAAC_LAB)
        # A vector env of single envs, such as Gymnasium's, knows their attributes.
        self.singles = next((layer for layer in layers(env) if hasattr(layer, "set_attr")), None)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    @property
    def simulator(self) -> Any:
        """The library's own env, also where we have made a vector env of it."""
        core = self.unwrapped
        return core.simulator.env if getattr(core, "applies_wrappers", False) else core

    def holder_of(self, name: str) -> Any:
        found = holder(self.env, name)
        return found if hasattr(found, name) else self.simulator

    def read_options(self, options: dict | None, env_ids: Array = None) -> dict:
        """The options for `reset`, with a `reset_mask` if they or `env_ids` name envs in any simulator's words."""
        options = dict(options or {})
        # The caller may know options of the simulator's that we don't.
        in_own_words = (_ENV_IDX in options or _ENV_IDS in options) and not _ignores_options(self.unwrapped)
        if env_ids is not None:
            options[_ENV_IDS] = env_ids
        match [word for word in (_MASK, _ENV_IDX, _ENV_IDS) if word in options]:
            case []:
                return options
            case [word] if word != _MASK:
                options[_MASK] = _mask_of(options[word], word, self.num_envs)
            case [first, second, *_]:
                raise DataError(f"{first} and {second} both say which envs to reset. Give one.")
        if not (self.resets_partly or in_own_words or on_host(options[_MASK]).all()):
            raise ConfigError(
                f"{type(self.unwrapped).__name__} is not known to reset only some of its envs. Name them in its own "
                "option, env_idx or env_ids, if it has one. If it obeys reset_mask, give it resets_partly = True. "
                "If a wrapper hides the env_ids of its reset, wrap its .unwrapped. Otherwise reset all."
            )
        return options

    def reset(self, *, seed: Any = None, options: dict | None = None) -> Any:
        """Takes what `read_options` gave, with any `reset_mask` in the simulator's own kind of array."""
        options = dict(options or {})
        arguments: dict[str, Array] = {}
        mask = options.pop(_MASK, None)
        if self._word:
            named = {word: options.pop(word) for word in (_ENV_IDX, _ENV_IDS) if word in options}
            if mask is not None and self._word not in named:
                named[self._word] = mask if self._word == _MASK else Library.of(mask).xp.nonzero(mask)[0]
            if self._word in named:
                (arguments if self._word == _ENV_IDS else options)[self._word] = named[self._word]
        env = _beneath_checkers(self.env) if arguments else self.env
        with self._own_streams():
            observations, info = env.reset(seed=self._fitted(seed), options=options or None, **arguments)
        return observations, {key: value for key, value in info.items() if key not in ENDING_KEYS}

    def _fitted(self, seed: Any) -> Any:
        """In 31 bits, even once the simulator has added the index of an env to it."""
        if isinstance(seed, list | tuple):
            return [one if one is None or one < 2**31 else self._fitted(one) for one in seed]
        return seed % (2**31 - self.num_envs + 1) if isinstance(seed, int) and seed > 0 else seed

    def step(self, actions: Any) -> Any:
        with self._own_streams():
            return self.env.step(self._in_columns(actions) if self._is_isaac_lab else actions)

    def _own_streams(self) -> contextlib.AbstractContextManager[None]:
        return self.streams.in_use() if self.streams else contextlib.nullcontext()

    def _in_columns(self, actions: Tree) -> Tree:
        """Isaac Lab takes a batch of discrete actions as a column."""
        nest = nest_of(self.single_action_space, "action")
        pairs = zip(nest.leaves, nest.split(actions), strict=True)
        return nest.join([batch[:, None] if isinstance(leaf, spaces.Discrete) else batch for leaf, batch in pairs])

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """One simulator is called once, and answers for all its envs."""
        if self.singles is not None:
            return self.singles.call(name, *args, **kwargs)
        found = getattr(self.holder_of(name), name)
        return (found(*args, **kwargs) if callable(found) else found,) * self.num_envs

    get_attr = call

    def set_attr(self, name: str, values: Any) -> None:
        if self.singles is not None:
            return self.singles.set_attr(name, values)
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(each) != self.num_envs or any(one is not each[0] for one in each):
            raise DataError(f"one simulator has one {name} for all its envs. Give that, or a list that repeats it.")
        return setattr(self.holder_of(name), name, each[0])

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **options: Any) -> None:
        self.env.close(**options)

    def __del__(self) -> None:
        """Gymnasium 1.2 would close the simulator, which is its owner's, also after a refused `wrap`."""

    def __getattr__(self, name: str) -> Any:
        """Also those beneath its wrappers, such as `possible_agents`, `state_space` and `max_steps`."""
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(holder(self.env, name), name)


def on_host(values: Any) -> np.ndarray:
    """A NumPy copy of a few values, which may lie on a GPU."""
    return np.array(values.tolist() if hasattr(values, "tolist") else values)


def _mask_of(indices: Array, word: str, count: int) -> np.ndarray:
    mask = np.zeros(count, bool)
    try:
        mask[on_host(indices)] = True
    except IndexError:
        raise DataError(f"{word} is {indices!r:.60}; give the indices of one or more of the {count} envs") from None
    return mask


def _word_for_partial_reset(env: Any) -> str | None:
    """None where nothing shows that it can reset some envs alone: most simulators ignore options they don't know."""
    if (says := _attribute(env, "resets_partly")) is not None:
        return _MASK if says else None
    if _takes_env_ids(_beneath_checkers(env)):
        return _ENV_IDS
    if is_from(core := getattr(env, "unwrapped", env), MANISKILL):
        return _ENV_IDX
    obeys = isinstance(core, SyncVectorEnv | AsyncVectorEnv) or is_from(core, "ale_py")
    # Gymnasium defines that mode by `reset_mask`.
    promises = getattr(env, "metadata", {}).get("autoreset_mode") in (AutoresetMode.DISABLED, "Disabled")
    return _MASK if obeys or promises else None


def _beneath_checkers(env: Any) -> Any:
    """`gymnasium.make` adds these, which change nothing and don't pass `env_ids` on."""
    while isinstance(env, wrappers.OrderEnforcing | wrappers.PassiveEnvChecker):
        env = env.env
    return env


def _takes_env_ids(env: Any) -> bool:
    return _ENV_IDS in inspect.signature(env.reset).parameters


def _ignores_options(core: Any) -> bool:
    return _takes_env_ids(core) or is_from(core, ISAAC_LAB) or type(core).__module__.startswith("gymnasium.")


def _declared_autoreset(env: Any) -> AutoresetMode | None:
    """Its metadata, unless that is a dict of its class's, which the last simulator made has written to."""
    metadata, core = getattr(env, "metadata", {}), getattr(env, "unwrapped", env)
    if (declared := metadata.get("autoreset_mode")) is None:
        return None
    if metadata is getattr(core, "metadata", None):
        declared = getattr(core, "autoreset_mode", declared)
    return next((mode for mode in AutoresetMode if declared in (mode, mode.value)), None)


def _attribute(env: Any, name: str) -> Any:
    return getattr(holder(env, name), name, None)


def refuse_work_on_single_envs(config: Config, wrappers: Iterable[Spec], hint: str = "") -> None:
    """Those wrappers, and the keys that only a backend of single envs can obey."""
    lacking = {spec.path: hint for spec in wrappers}
    lacking |= {key: "" for key in ("reset_options", "per_env", "env_index_kwarg") if getattr(config, key)}
    lacking |= {} if config.backend == "sync" else {f"backend={config.backend}": ""}
    for name, more in lacking.items():
        raise ConfigError(
            f"{name} works on each env alone, and this simulator steps them all at once. Remove it{more}."
        )


def config_for(env: Batched, config: Config, evaluation: bool) -> Config:
    """With the simulator's own number of envs and its way of resetting them."""
    wrappers = [] if getattr(env, "applies_wrappers", False) else config.stacks["wrappers"]
    refuse_work_on_single_envs(config, [spec for spec in wrappers if spec.runs(evaluation)])
    if config.num_envs not in (None, env.num_envs):
        raise ConfigError(
            f"num_envs is {config.num_envs}, but {config.env} made {env.num_envs} envs. "
            "Give it an argument called num_envs, or set num_envs=null."
        )
    name, known = type(env.unwrapped).__name__, known_autoreset(env.env)
    mode = (
        AutoresetMode[config.autoreset.upper()] if config.autoreset_is_given else known or _declared_autoreset(env.env)
    )
    if known and known is not mode:
        raise ConfigError(
            f"autoreset is {config.autoreset}, but this {name} works as {known.name.lower()}. Remove it. mjlab and "
            "ManiSkillVectorEnv choose with their own auto_reset."
        )
    if mode is None:
        raise ConfigError(
            f"{name} has no AutoresetMode in metadata['autoreset_mode'] to say when it resets an env. Set "
            "autoreset=same_step if it does so in the step that ends the episode, autoreset=next_step if in the step "
            "after, or autoreset=disabled if never."
        )
    if evaluation and is_from(env.unwrapped, MJLAB, ISAAC_LAB):  # its seed would restart the training env's streams
        env.streams = RandomStreams()
    env.metadata["autoreset_mode"] = mode
    return config.replace(num_envs=env.num_envs, autoreset=mode.name.lower())
