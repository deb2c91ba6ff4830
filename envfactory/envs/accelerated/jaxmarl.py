"""JaxMARL, stepped beneath its own restart, which keeps no last observation."""

import inspect
import re

import jax.numpy as jnp
import jaxmarl
from gymnasium import spaces
from jaxmarl import registration
from jaxmarl.environments import SMAX, CoinGame, JaxNav, Overcooked, OvercookedV2, SimpleMPE

from envfactory.arrays import Array, Tree
from envfactory.envs.accelerated.pure import JaxSimulator
from envfactory.envs.accelerated.simulator import Frame, Info, Order, parameters_of, with_state
from envfactory.envs.simulators.foreign_spaces import gymnasium_space
from envfactory.errors import ConfigError

_NEVER = 2**31 - 1
# STORM's games have no dicts by agent, and MABrax's restart inside their step.
_FAMILIES = ("coin_game", "hanabi", "jaxnav", "mpe", "overcooked", "overcooked_v2", "smax", "switch_riddle")


class JaxMarl(JaxSimulator):
    """An agent leaves when it is done, as a unit of SMAX is once it has died."""

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        order.check_task(jaxmarl.registered_envs)
        order.check_arguments(_parameters(order.task))
        try:
            self.env = jaxmarl.make(order.task, **order.arguments)
        except (ImportError, TypeError, ValueError) as error:
            raise ConfigError(f"JaxMARL can't make it: {error}") from error
        self._take_over_limit(order)
        self.possible_agents = agents = tuple(self.env.agents)
        declared = [self.env.observation_space(agent) for agent in agents]
        self.observation_space = spaces.Tuple(map(self.fitted, [*declared, None], self.first_observation()))
        self.action_space = spaces.Tuple(gymnasium_space(self.env.action_space(agent)) for agent in agents)

    def _take_over_limit(self, order: Order) -> None:
        """JaxMARL calls its time limits `done`. Other games, such as the switch riddle, end by their rules."""
        core, self._is_timed = getattr(self.env, "_env", self.env), False
        replaced = order.limit and "max_steps" not in order.arguments
        if isinstance(core, SimpleMPE | SMAX):  # these compare before they count, and so last a step longer
            self.max_steps, core.max_steps = None if replaced else core.max_steps + 1, _NEVER
        elif isinstance(core, Overcooked | OvercookedV2 | JaxNav):  # these show their agents the time left
            self.max_steps = core.max_steps = order.limit if replaced else core.max_steps
            self._is_timed = True
        elif isinstance(core, CoinGame):
            self.max_steps = core.num_inner_steps * core.num_outer_steps

    def reset_one(self, key: Array) -> tuple[Tree, Tree, Info]:
        observations, state = self.env.reset(key)
        return state, self._observations(observations), self._info({}, state)

    def step_one(self, key: Array, state: Tree, action: Tree) -> tuple[Tree, Frame]:
        agents = self.env.agents
        observations, state, rewards, dones, info = self.env.step_env(
            key, state, dict(zip(agents, action, strict=True))
        )
        terminated = jnp.array([dones[agent] | dones["__all__"] for agent in agents], bool)
        if self._is_timed:
            terminated &= state.step < self.max_steps
        rewards = jnp.array([rewards[agent] for agent in agents]).reshape(len(agents))
        truncated = jnp.zeros_like(terminated)
        return state, Frame(self._observations(observations), rewards, terminated, truncated, self._info(info, state))

    def _observations(self, observations: dict[str, Array]) -> Tree:
        each = [observations[agent] for agent in self.env.agents]
        if "world_state" in observations:
            return *each, observations["world_state"]
        return tuple(one[0] for one in with_state(self.library, [one[None] for one in each]))

    def _info(self, given: Info, state: Tree) -> Info:
        """JaxMARL has the agents inside each entry, in a dict or along the first axis."""
        agents = self.env.agents
        info: Info = {agent: {} for agent in agents}
        for key, entry in (given | self._masks(state)).items():
            if getattr(entry, "shape", ())[:1] == (len(agents),):
                entry = dict(zip(agents, entry, strict=True))
            if isinstance(entry, dict) and entry.keys() >= {*agents}:
                info |= {agent: info[agent] | {key: entry[agent]} for agent in agents}
            else:
                info[key] = entry
        return info

    def _masks(self, state: Tree) -> Info:
        legal = getattr(self.env, "get_legal_moves", self.env.get_avail_actions)  # the first is Hanabi's
        if not all(hasattr(self.env.action_space(agent), "n") for agent in self.env.agents):
            return {}
        try:
            return {"action_mask": {agent: mask.astype(jnp.int8) for agent, mask in legal(state).items()}}
        except NotImplementedError:
            return {}


def _parameters(task: str) -> set[str]:
    """Its registry is a chain of `if`s, and most envs drop the names that they don't know."""
    found = re.search(rf'== "{re.escape(task)}":\s+env = (\w+)\(', inspect.getsource(registration))
    cls = found and getattr(registration, found[1], None)
    if not cls or cls.__module__.split(".")[-2] not in _FAMILIES:
        raise ConfigError(f"of JaxMARL's games, only those in {', '.join(_FAMILIES)} can be made by id.")
    return parameters_of(cls, *[SMAX] * task.endswith("SMAX"))
