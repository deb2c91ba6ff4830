"""What particular simulators need from us before they can be used."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

from envfactory.config.settings import Config
from envfactory.errors import ConfigError
from envfactory.pipeline.plan import STATE
from envfactory.stages.spec import Spec

# Their envs are Gymnasium envs by class, but pay a list of rewards, one for each agent.
_TUPLES_OF_AGENTS = ("lbforaging.", "rware.")
# What a vector env's `info` has beside an entry for each agent.
_BESIDE_AGENTS = ("acting", "active", "done", "filler", "final_info", "final_obs", "final_state", "raw_state")


def usual_arguments(env_id: str) -> dict[str, Any]:
    """What a simulator is made with unless the config says otherwise."""
    # PettingZoo's Atari games come without ROMs, and ale-py comes with them.
    if env_id.startswith("atari/") and (ale := importlib.util.find_spec("ale_py")):
        return {"auto_rom_install_path": str(Path(str(ale.origin)).parent)}
    return {}


def refuse_undivided_agents(env: Any, wrappers: Sequence[Spec]) -> None:
    """Such an env would fail at its first step, unless a wrapper of the user's own makes one agent of them all."""
    if not isinstance(env, gym.Env) or any(spec.target for spec in wrappers):
        return
    agents = env.action_space
    undivided = isinstance(agents, gym.spaces.Tuple) and len(agents) > 1
    if undivided and type(env.unwrapped).__module__.startswith(_TUPLES_OF_AGENTS):
        raise ConfigError(
            "env: this env holds several agents in Tuples, and pays each its own reward. "
            "Set wrappers.to_agents={} to make it a multi-agent env."
        )


def refuse_taken_names(agents: Sequence[Any], config: Config) -> None:
    """An agent's entry must not stand where we put something else."""
    taken: dict[Any, str] = {}
    if config.num_envs:
        keys = [*_BESIDE_AGENTS, *(f"_{name}" for name in (*_BESIDE_AGENTS, *agents))]
        taken |= dict.fromkeys(keys, "a vector env's info has another entry of that name")
    if config.stacks["state_filters"]:
        taken[STATE] = "with state_filters that is the name of the global state"
    for agent in agents:
        if agent in taken:
            raise ConfigError(f"env: an agent is named {agent}, but {taken[agent]}. Rename the agent.")
