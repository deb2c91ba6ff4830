"""Simulators that step many envs by themselves, as Isaac Lab's, ManiSkill's and mjlab's do."""

import inspect
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from envfactory.arrays import Array, Library
from envfactory.config.settings import Config
from envfactory.envs.simulators.layers import layers
from envfactory.errors import ConfigError, DataError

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
    if not (hasattr(core, "num_envs") and hasattr(core, "single_action_space")):
        return False
    return getattr(env, "action_space", None) != core.single_action_space  # or a wrapper has taken one env out


class Batched(VectorEnv):
    """Any such simulator as a `VectorEnv`."""

    def __init__(self, env: Any) -> None:
        read = getattr(env, "get_wrapper_attr", partial(getattr, env))
        self.env, self.num_envs = env, int(read("num_envs"))
        self.single_observation_space = read("single_observation_space")
        self.single_action_space = read("single_action_space")
        self.metadata, self.render_mode = dict(getattr(env, "metadata", {})), getattr(env, "render_mode", None)
        self._word = _word_for_partial_reset(env)
        self.resets_partly = self._word is not None

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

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
        observations, info = self.env.reset(seed=self._fitted(seed), options=options or None, **arguments)
        return observations, {key: value for key, value in info.items() if key not in ENDING_KEYS}

    def _fitted(self, seed: Any) -> Any:
        """In 31 bits, even once the simulator has added the index of an env to it."""
        if isinstance(seed, list | tuple):
            return [one if one is None or one < 2**31 else self._fitted(one) for one in seed]
        return seed % (2**31 - self.num_envs + 1) if isinstance(seed, int) and seed > 0 else seed

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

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
        return getattr(self.env, "get_wrapper_attr", partial(getattr, self.env))(name)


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
    if _takes_env_ids(env):
        return _ENV_IDS
    if _is_from(core := getattr(env, "unwrapped", env), "mani_skill"):
        return _ENV_IDX
    obeys = isinstance(core, SyncVectorEnv | AsyncVectorEnv) or _is_from(core, "ale_py")
    # Gymnasium defines that mode by `reset_mask`.
    promises = getattr(env, "metadata", {}).get("autoreset_mode") in (AutoresetMode.DISABLED, "Disabled")
    return _MASK if obeys or promises else None


def _takes_env_ids(env: Any) -> bool:
    return _ENV_IDS in inspect.signature(env.reset).parameters


def _ignores_options(core: Any) -> bool:
    return _takes_env_ids(core) or type(core).__module__.startswith("gymnasium.")


def _declared_autoreset(env: Any) -> AutoresetMode | None:
    """Its metadata, unless that is a dict of its class's, which the last simulator made has written to."""
    metadata, core = getattr(env, "metadata", {}), getattr(env, "unwrapped", env)
    if (declared := metadata.get("autoreset_mode")) is None:
        return None
    if _is_from(core, "mani_skill"):  # it declares the same whether or not it restarts
        return AutoresetMode.SAME_STEP if _attribute(env, "auto_reset") else AutoresetMode.DISABLED
    if metadata is getattr(core, "metadata", None):
        declared = getattr(core, "autoreset_mode", declared)
    return next((mode for mode in AutoresetMode if declared in (mode, mode.value)), None)


def _attribute(env: Any, name: str) -> Any:
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)


def _is_from(core: object, package: str) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(core).__mro__)


def config_for(env: Batched, config: Config, evaluation: bool) -> Config:
    """With the simulator's own number of envs and its way of resetting them."""
    wrappers = [] if getattr(env, "applies_wrappers", False) else config.stacks["wrappers"]
    lacking = [spec.path for spec in wrappers if spec.runs(evaluation)]
    lacking += [key for key in ("reset_options", "per_env", "env_index_kwarg") if getattr(config, key)]
    lacking += [f"backend={config.backend}"] * (config.backend != "sync")
    if lacking:
        raise ConfigError(
            f"{lacking[0]} works on each env alone, and this simulator steps them all at once. Remove it."
        )
    if config.num_envs not in (None, env.num_envs):
        raise ConfigError(
            f"num_envs is {config.num_envs}, but {config.env} made {env.num_envs} envs. "
            "Give it an argument called num_envs, or set num_envs=null."
        )
    mode = AutoresetMode[config.autoreset.upper()] if config.autoreset_is_given else _declared_autoreset(env.env)
    if mode is None:
        raise ConfigError(
            f"{type(env.unwrapped).__name__} has no AutoresetMode in metadata['autoreset_mode'] to say when it resets "
            "an env. Set autoreset=same_step if it does so in the step that ends the episode, as Isaac Lab and mjlab "
            "do, autoreset=next_step if in the step after, or autoreset=disabled if never."
        )
    env.metadata["autoreset_mode"] = mode
    return config.replace(num_envs=env.num_envs, autoreset=mode.name.lower())
