"""Our PettingZoo envs as RLlib's `MultiAgentEnv`. Its own wrappers reset when they are made, which would be counted."""

from typing import Any

from ray.rllib.env.multi_agent_env import MultiAgentEnv

from envfactory.envs.adapters import config_of, plan_of
from envfactory.envs.adapters.episode_report import report_in
from envfactory.envs.records.episodes import logged_episodes
from envfactory.envs.records.log import Log
from envfactory.envs.records.record import agents_of
from envfactory.envs.records.teams import teams
from envfactory.envs.simulators.lookup import kind_of
from envfactory.spaces.structure import dict_space

_ALL = "__all__"
# In the last infos of a game: the sum of the raw returns of all its agents, and their metrics as one team's.
GAME_RETURN, GAME_METRICS = "game_return", "game_metrics"


class Agents(MultiAgentEnv):
    def __init__(self, env: Any, episode_key: str | None) -> None:
        self._episode_key, self._declared, self._log = episode_key, config_of(env).metrics, Log(plan_of(env))
        self._moment = 0
        self.env, self.pipeline, self._takes_turns = env, env.pipeline, kind_of(env) == "turn_based"
        self.possible_agents = list(env.possible_agents)
        self.agents = list(self.possible_agents)  # RLlib wants an agent listed in the step in which it leaves, too
        self.observation_spaces = {agent: env.observation_space(agent) for agent in self.agents}
        self.action_spaces = {agent: env.action_space(agent) for agent in self.agents}
        self.observation_space = dict_space(self.observation_spaces)
        self.action_space = dict_space(self.action_spaces)
        self.render_mode = getattr(env, "render_mode", None)
        self.metadata = {**self.metadata, "is_parallelizable": not self._takes_turns}
        super().__init__()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        started, self._log.episodes = self.env.reset(seed=seed, options=options), []
        if not self._takes_turns:
            return tuple(map(self._of_agents, started))
        observations, *_, infos = self._until_a_move()
        return observations, infos

    def step(self, action_dict: dict) -> Any:
        if self._takes_turns:
            self.env.step(action_dict[self.env.agent_selection])
        outcome = self._until_a_move() if self._takes_turns else self.env.step(action_dict)
        observations, rewards, terminated, truncated, infos = map(self._of_agents, outcome)
        over = not self.env.agents
        if self._episode_key:  # summed here, since a piece of RLlib's episode lacks the agents that left before it
            self._note([agent for agent in infos if terminated.get(agent) or truncated.get(agent)], infos)
            if over:
                scores = self._scores()
                infos = {agent: info | scores for agent, info in infos.items()}
        cut = over and any(flag and not terminated.get(agent) for agent, flag in truncated.items())
        return observations, rewards, terminated | {_ALL: over and not cut}, truncated | {_ALL: cut}, infos

    def _note(self, ended: list[Any], infos: dict) -> None:
        self._moment += 1000  # a microsecond, by which those that stayed longer are known
        for agent in ended:
            if report := report_in(infos[agent], self._episode_key):
                metrics = {key: report[key] for key in self._declared}
                self._log.add(agent, {}, report["r"], report["l"], self._moment, metrics, done=not self.env.agents)

    def _scores(self) -> dict[str, Any]:
        scores: dict[str, Any] = {GAME_RETURN: sum(episode[2] for episode in self._log.episodes)}
        if self._declared and self._log.episodes:
            episodes = logged_episodes(self._log.episodes)
            games = next(teams(episodes, agents_of(plan_of(self.env)), self._declared))[1]
            values = dict(zip(episodes.metrics, games.values[-1].tolist(), strict=True))
            scores[GAME_METRICS] = {key: values[key] for key in self._declared}
        return scores

    def _of_agents(self, values: dict) -> dict:
        return {agent: value for agent, value in values.items() if agent in self.possible_agents}

    def _until_a_move(self) -> tuple[dict, ...]:
        """What each agent meets at its turn, up to the first that is still playing."""
        env, turns = self.env, {}
        while env.agents:
            _, _, terminated, truncated, _ = turns[env.agent_selection] = env.last()
            if not (terminated or truncated):
                break
            env.step(None)
        return tuple({agent: turn[part] for agent, turn in turns.items()} for part in range(5))

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
