"""A multi-agent env as one agent's Gymnasium env, with a policy playing all the others."""

import fnmatch
from typing import Any

import gymnasium as gym

from envfactory.envs.wrappers._games import ParallelGame, TurnBasedGame, spaces_of
from envfactory.envs.wrappers.players import RANDOM
from envfactory.errors import ConfigError
from envfactory.spaces.structure import describe
from envfactory.stages.params import param
from envfactory.stages.wrapper import Site, Wrapper


class Opponent(Wrapper, family="wrapper", name="opponent"):
    """Turn a multi-agent env into the Gymnasium env of one agent. `policy` plays all the others.

    A policy is a function from one observation to one action, and may take an `action_mask` too. It sees and acts
    through the same stages as the agent. The env's `set_opponent(policy)` swaps it.
    """

    agent: str = param("whom you play; if it is a glob, one of its matches is drawn for each episode")
    policy: str = param("`random` for random legal moves, or a function, as `package.module:name`", default=RANDOM)
    batched: bool = param("call it once for all envs, as `policy(agent, observations, action_masks)`", default=False)

    def wrap(self, env: gym.Env, site: Site) -> Any:
        raise ConfigError("needs a multi-agent env. Remove the wrapper, or put to_agents before it.")

    def wrap_parallel(self, env: Any, site: Site) -> Any:
        return ParallelGame(env, self._seats(env), self.policy, self.batched)

    def wrap_turn_based(self, env: Any, site: Site) -> Any:
        return TurnBasedGame(env, self._seats(env), self.policy, self.batched)

    def _seats(self, env: Any) -> list[Any]:
        seats = [one for one in env.possible_agents if fnmatch.fnmatchcase(str(one), self.agent)]
        if not seats:
            raise ConfigError(f"agent is {self.agent}, but the agents are {', '.join(map(str, env.possible_agents))}.")
        first, *others = seats
        for other in others:
            if spaces_of(env, other) != spaces_of(env, first):
                one, another = (" and ".join(map(describe, spaces_of(env, seat))) for seat in (first, other))
                raise ConfigError(f"{first} has {one}, but {other} has {another}. Set agent to one of them.")
        return seats
