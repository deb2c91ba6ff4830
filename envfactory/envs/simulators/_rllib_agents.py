"""RLlib's `MultiAgentEnv` as a PettingZoo env.

It shows observations only to the agents that act next. Every such env can be played in turns, and one in which no
agent ever waits can also be played in parallel. In both forms an agent joins when the env first names it.
"""

import copy
from typing import Any

from pettingzoo import AECEnv, ParallelEnv

from envfactory.envs.simulators import answers
from envfactory.errors import ConfigError, DataError
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space

ByAgent = dict[Any, Any]
_ALL, _PARALLEL = "__all__", "is_parallelizable"  # the second is PettingZoo's key of `metadata`
_IN_TURNS = f"To have it played in turns, give it metadata = {{{_PARALLEL!r}: False}}."


def dressed(env: Any) -> ParallelEnv | AECEnv:
    """Unless its metadata says which it is, one reset shows whether all its agents start together."""
    agents = list(env.possible_agents or env.agents or getattr(env, "_agent_ids", ()) or env.observation_spaces or ())
    if not agents:
        raise ConfigError("it has no possible_agents. Declare them, so that spaces are known beforehand.")
    if (together := env.metadata.get(_PARALLEL)) is None:
        ready = answers.reset(env)[0].keys()
        together = ready >= set(env.agents or agents) and len(ready) >= min(len(agents), 2)
    return (_Together if together else _InTurns)(env, agents)


class _Dressed:
    def __init__(self, env: Any, possible_agents: list[Any]) -> None:
        self.env, self.possible_agents, self.render_mode = env, possible_agents, env.render_mode
        self.metadata = {"name": type(env).__name__, **env.metadata}
        self.agents: list[Any] = []
        self._seen: ByAgent = {}  # the last observation of each agent, for an ending that brings none
        self._gone: set[Any] = set()

    @property
    def unwrapped(self) -> Any:
        return self.env

    def observation_space(self, agent: Any) -> Space:
        return self.env.get_observation_space(agent)

    def action_space(self, agent: Any) -> Space:
        return self.env.get_action_space(agent)

    def observe(self, agent: Any) -> Any:
        if agent in self._seen:
            return self._seen[agent]
        nest = nest_of(self.observation_space(agent))
        return nest.first(nest.zeros(1))

    def state(self) -> Any:
        if not callable(getattr(self.env, "state", None)):
            raise NotImplementedError(f"{self.metadata['name']} has no state()")
        return self.env.state()

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _start(self, seed: int | None, options: dict | None) -> tuple[ByAgent, ByAgent]:
        observations, infos = answers.reset(self.env, seed=seed, options=options)
        self.agents, self._seen, self._gone = [], {}, set()
        return observations, infos

    def _admit(self, observations: ByAgent, rewards: ByAgent, ended: ByAgent, cut: ByAgent) -> dict[Any, list[bool]]:
        """Adds the newcomers to `agents`, and gives each agent's two flags. Its own come before those of "__all__"."""
        paid, flags = [agent for agent, reward in rewards.items() if reward], {}
        for agent in dict.fromkeys([*self.agents, *observations, *paid]):
            own = [bool(ended.get(agent)), bool(cut.get(agent))]
            own = own if any(own) else [bool(ended.get(_ALL)), bool(cut.get(_ALL))]
            if agent not in self.possible_agents:
                raise DataError(
                    f"the env has an observation or a reward for {agent!r}, which is not in possible_agents"
                )
            if agent not in self._gone or (agent in observations and not any(own)):
                flags[agent] = own
                (self._gone.add if any(own) else self._gone.discard)(agent)
            elif agent in paid:
                raise DataError(f"the env pays {agent!r} after its episode. End an agent only with its last reward.")
        self.agents = list(flags)
        self._seen |= {agent: copy.deepcopy(observations[agent]) for agent in flags if agent in observations}
        return flags

    def _by_agent(self, infos: ByAgent) -> ByAgent:
        """With the entries that belong to no agent, such as "__common__"."""
        common = {key: info for key, info in infos.items() if key not in self.possible_agents}
        return {agent: infos.get(agent, {}) for agent in self.agents} | common


class _Together(_Dressed, ParallelEnv):
    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[ByAgent, ByAgent]:
        observations, infos = self._start(seed, options)
        self._admit(observations, {}, {}, {})
        self._welcome: dict[Any, float] = {}  # paid to an agent as it appeared, and so due with its first move
        return dict(self._seen), self._by_agent(infos)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        acted = set(self.agents)
        observations, rewards, ended, cut, infos = self.env.step(actions)
        flags, paid = self._admit(observations, rewards, ended, cut), {}
        for agent, own in flags.items():
            paid[agent] = self._welcome.pop(agent, 0.0) + answers.read_reward(rewards.get(agent, 0.0))
            if (agent not in observations and not any(own)) or (agent not in acted and any(own) and paid[agent]):
                raise DataError(f"the env's agents began by moving together, but {agent!r} waits. {_IN_TURNS}")
            if agent not in acted:
                self._welcome[agent], paid[agent] = paid[agent], 0.0
        terminations, truncations = ({agent: own[which] for agent, own in flags.items()} for which in range(2))
        shown, infos = {agent: self.observe(agent) for agent in flags}, self._by_agent(infos)
        self.agents = [agent for agent, own in flags.items() if not any(own)]
        return shown, paid, terminations, truncations, infos


class _InTurns(_Dressed, AECEnv):
    """Agents that act in the same step choose one after another, and none sees what the others chose."""

    def reset(self, seed: int | None = None, options: dict | None = None) -> None:
        observations, infos = self._start(seed, options)
        self._cumulative_rewards: ByAgent = {}
        self.rewards: ByAgent = {}
        self.infos: ByAgent = {}
        self._follow(observations, {}, {}, {}, infos)
        self._select()

    def step(self, action: Any) -> None:
        agent, self.rewards = self._due.pop(0), dict.fromkeys(self.agents, 0.0)
        if agent in self._gone:
            self.agents.remove(agent)
            for by_agent in (self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos):
                del by_agent[agent]
        else:
            self._actions[agent], self._cumulative_rewards[agent], self.infos[agent] = action, 0.0, {}
        self._select()

    def _select(self) -> None:
        while self.agents and not self._due:
            self._follow(*self.env.step(self._actions))
        if self._due:
            self.agent_selection = self._due[0]

    def _follow(self, observations: ByAgent, rewards: ByAgent, ended: ByAgent, cut: ByAgent, infos: ByAgent) -> None:
        flags = self._admit(observations, rewards, ended, cut)
        for agent in flags:
            for sums in (self.rewards, self._cumulative_rewards):
                sums[agent] = sums.get(agent, 0.0) + answers.read_reward(rewards.get(agent, 0.0))
        self.terminations, self.truncations = (
            {agent: own[which] for agent, own in flags.items()} for which in range(2)
        )
        heard = {agent: {**self.infos.get(agent, {}), **infos.get(agent, {})} for agent in flags}  # since its move
        self.infos = self._by_agent(infos | heard)
        self._actions: ByAgent = {}
        leaving = [agent for agent in flags if agent in self._gone]
        self._due = leaving + [agent for agent in observations if agent not in self._gone]
