"""From the text in `env` to something that makes that simulator."""

import contextlib
import importlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from envfactory.envs.simulators.answers import SHIMMY
from envfactory.envs.simulators.batched import is_batched
from envfactory.envs.simulators.quirks import usual_arguments
from envfactory.envs.simulators.rllib import as_pettingzoo, taking_keywords
from envfactory.envs.simulators.step_limits import lift_limits
from envfactory.errors import ConfigError, located, suggest
from envfactory.imports import install_hint, require
from envfactory.stages.params import read_arguments

# Ids that exist only once their package is imported.
_PACKAGES = {
    r"ALE/.*|.*NoFrameskip-v\d": ["ale_py"],
    r"mpe/.*": ["mpe2"],
    r"(MiniGrid|BabyAI)-.*": ["minigrid"],
    r"(atari|butterfly|classic|sisl)/.*": ["pettingzoo"],
    r"dm_control/.*": ["dm_control", "shimmy"],
    r"Foraging-.*\dp-\d+f.*": ["lbforaging"],
    r"(mo-|deep-sea-|minecart|fruit-tree|four-room|fishwood|breakable-|resource-|water-reservoir).*": ["mo_gymnasium"],
    r"rware-.*": ["rware"],
}
_FRAMES_SHOWN = 3
_MAKE_ARGUMENTS = {"max_episode_steps", "disable_env_checker", "max_cycles"}  # taken by a registry's own `make`


@dataclass(frozen=True)
class Simulator:
    """Holds the registry's entry and not just the id, so that a spawned worker need not register it again."""

    id: str
    creator: Callable[..., Any]
    spec: Any = None  # Gymnasium's or PettingZoo's; None for a plain callable

    def takes(self, argument: str) -> bool:
        declared = inspect.signature(self.creator).parameters
        return argument in declared or any(entry.kind is entry.VAR_KEYWORD for entry in declared.values())

    @property
    def takes_num_envs(self) -> bool:
        """As a function that makes a vector env does."""
        return self.spec is None and "num_envs" in inspect.signature(self.creator).parameters

    def arguments(self, env_kwargs: dict[str, Any]) -> dict[str, Any]:
        env_kwargs = usual_arguments(self.id) | env_kwargs
        for_make = {name: value for name, value in env_kwargs.items() if self.spec and name in _MAKE_ARGUMENTS}
        own = {name: value for name, value in env_kwargs.items() if name not in for_make}
        return read_arguments(self.creator, own, "env_kwargs") | read_arguments(dict_of, for_make, "env_kwargs")

    def check_index_argument(self, name: str, env_kwargs: dict[str, Any]) -> None:
        if name in env_kwargs:
            raise ConfigError(f"env_index_kwarg is {name}, which env_kwargs.{name} also sets. Remove one of them.")
        read_arguments(self.creator, {name: 0}, "env_index_kwarg")

    def make(self, arguments: dict[str, Any], registered_limit: bool, number: dict[str, int] | None = None) -> Any:
        """`number` is the argument that `env_index_kwarg` names, if any."""
        with blaming_config(self.id, arguments):
            arguments = arguments | (number or {})
            if isinstance(self.spec, EnvSpec):
                # We check every shape ourselves, so Gymnasium's checker would only cost time.
                settings: dict[str, Any] = {
                    "disable_env_checker": True,
                    "max_episode_steps": None if registered_limit else -1,
                }
                env = gym.make(self.spec, **settings | arguments)
            else:
                env = (self.spec.make if self.spec else self.creator)(**arguments)
            env = as_pettingzoo(env)
        if kind_of(env) != "batched" and not registered_limit:
            lift_limits(env, arguments)
        return env


def dict_of(**arguments: Any) -> dict[str, Any]:
    return arguments


@contextlib.contextmanager
def blaming_config(env_id: str, arguments: dict[str, Any]) -> Iterator[None]:
    """A simulator that can't be made is a fault of the config or the install, whatever it raises."""
    try:
        yield
    except ConfigError:
        raise
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        missing = getattr(error, "name", None) or getattr(error.__cause__, "name", None)
        raise ConfigError(
            f"env: {env_id} needs a package that is missing ({error}). {install_hint(missing)}"
        ) from error
    except Exception as error:
        given = f" with env_kwargs={arguments}" if arguments else ""
        raise ConfigError(f"env: {env_id} can't be made{given}: {error!r}{_origin(error)}") from error


def _origin(error: BaseException) -> str:
    """The innermost lines of the simulator's own that led to an error."""
    if isinstance(error, TypeError) and isinstance(error.__context__, TypeError):
        error = error.__context__  # `gym.make` raises a constructor's TypeError anew
    calling = (__file__, contextlib.__file__, gym.envs.registration.__file__)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename not in calling]
    return "".join(
        f"\n  {one.filename}, line {one.lineno}, in {one.name}: {one.line}" for one in frames[-_FRAMES_SHOWN:]
    )


def existing(env: Any) -> Simulator:
    return Simulator(type(env).__name__, lambda: env)


def find(name: str | None) -> Simulator:
    if name is None:
        raise ConfigError("env is not set. Write env=CartPole-v1, or name an experiment; `envfactory list` shows them.")
    module_name, _, env_id = name.strip().rpartition(":")
    with located(f"env: {name}"):
        module = require(module_name) if module_name else None
        if callable(creator := getattr(module, env_id, None)):
            return Simulator(name, taking_keywords(creator))
        for pattern, packages in _PACKAGES.items():
            if re.fullmatch(pattern, env_id, re.IGNORECASE) and env_id not in gym.registry:
                for package in packages:
                    require(package)
        spec = _registered(env_id)
    with blaming_config(spec.id, {}):
        entry = spec.entry_point or spec.vector_entry_point
        return Simulator(spec.id, entry if callable(entry) else load_env_creator(entry), spec)


def _registered(env_id: str) -> Any:
    if env_id in gym.registry:
        return gym.registry[env_id]
    specs: dict[str, Any] = {}
    with contextlib.suppress(ImportError):
        pettingzoo = importlib.import_module("pettingzoo")
        specs = pettingzoo.aec_registry | pettingzoo.parallel_registry  # parallel wins
    specs |= gym.registry
    wanted = re.sub(r"_v(?=\d+$)", "-v", env_id).lower()
    if same := [known for known in specs if known == env_id] or [known for known in specs if known.lower() == wanted]:
        return specs[same[0]]
    if versions := [known for known in specs if re.fullmatch(rf"{re.escape(wanted)}-v\d+", known.lower())]:
        raise ConfigError(f"the id has no version, and versions differ in their numbers. Write {versions[-1]}.")
    raise ConfigError(
        f"no env is registered with this id. {suggest(env_id, specs)} For one that a package registers, "
        f"write package:{env_id}."
    )


def kind_of(env: Any) -> str:
    """ "single", "batched", "parallel" or "turn_based"."""
    if is_batched(env):
        return "batched"
    if isinstance(env, gym.Env):
        return "single"
    pettingzoo: Any = sys.modules.get("pettingzoo")
    if pettingzoo and isinstance(env, pettingzoo.ParallelEnv | pettingzoo.AECEnv):
        if not hasattr(env, "possible_agents"):
            raise ConfigError(f"env: {env} has no possible_agents. Declare them, so that spaces are known beforehand.")
        return "parallel" if isinstance(env, pettingzoo.ParallelEnv) else "turn_based"
    if any(base.__module__.startswith("gym.") for base in type(env).__mro__):
        raise ConfigError(f"env: {env!r:.60} is built on the old gym package, and not on Gymnasium. {SHIMMY}")
    raise ConfigError(f"env: got {env!r:.60}, but need a Gymnasium Env or VectorEnv, or a PettingZoo env.")
