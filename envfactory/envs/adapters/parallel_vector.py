"""A pipeline on many copies of a parallel env. Values are dicts by agent, with a leading axis of envs."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envfactory.envs.adapters.attachment import Attachment
from envfactory.envs.adapters.episodes import Tally, episode_info
from envfactory.envs.adapters.vector_base import VectorAdapter
from envfactory.envs.backends.agents import INFOS, OBSERVED, REPORT, REWARD, STAYING, TERMINATED, TRUNCATED
from envfactory.errors import DataError
from envfactory.pipeline.runner import Runner
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import dict_space


class _GroupRows:
    """One group's rows across all envs."""

    def __init__(self, runner: Runner, everyone: list[Any]) -> None:
        self.runner, count = runner, runner.num_envs
        self.places = [everyone.index(agent) for agent in runner.agents]
        self.slices = {agent: slice(row * count, (row + 1) * count) for row, agent in enumerate(runner.agents)}
        self.playing = np.zeros(runner.count, bool)
        self.active = np.zeros(runner.count, bool)
        self.shown = runner.observations.zeros(runner.count)
        self.raw = runner.raw_observations.zeros(runner.count)
        self.tally = Tally(runner.count)

    def of(self, report: np.ndarray, line: int) -> np.ndarray:
        """One line of the envs' reports, by row."""
        return report[:, line, self.places].T.flatten()

    def by_row(self, envs: np.ndarray) -> np.ndarray:
        return np.tile(envs, len(self.places))

    def act(self, actions: Any, env_actions: list[Any]) -> None:
        runner, nest = self.runner, self.runner.actions
        for agent, rows in self.slices.items():
            if agent not in actions and self.playing[rows].any():
                raise DataError(f"there is no action for {agent}, which is present")
        count = runner.num_envs
        given = nest.concatenate(
            [nest.read(actions[agent], count) if agent in actions else nest.zeros(count) for agent in runner.agents]
        )
        batch = runner.raw_actions.zeros(runner.count)
        if len(index := self.playing.nonzero()[0]):
            runner.raw_actions.put(batch, index, runner.act(nest.take(given, index), runner.rows(index)))
        for place, rows in zip(self.places, self.slices.values(), strict=True):
            env_actions[place] = runner.raw_actions.export(runner.raw_actions.take(batch, rows))

    def welcome(self, report: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """Start an episode in each row of these envs whose agent has just appeared."""
        starting = self.by_row(envs) & ~self.playing & (self.of(report, OBSERVED) + self.of(report, STAYING) > 0)
        if starting.any():
            self.runner.restart(starting.nonzero()[0])
            self.tally.finish(starting)
        return starting

    def pay(self, report: np.ndarray, starting: np.ndarray) -> np.ndarray:
        raw, rewards = self.of(report, REWARD), np.zeros(self.runner.count)
        self.tally.add(raw, starting, starting, ~self.playing)
        # Appearing is no transition, so a newcomer's reward counts only if there is one.
        greeted = starting & (raw != 0)
        self.tally.pay(greeted, raw[greeted])
        if len(index := (self.playing | greeted).nonzero()[0]):
            rewards[index] = self.runner.reward(raw[index], self.runner.rows(index))
        return rewards

    def observe(self, observations: Any, report: np.ndarray, envs: np.ndarray) -> None:
        """Replace what the rows of these envs show."""
        runner, nest, rows = self.runner, self.runner.raw_observations, self.by_row(envs)
        self.raw = nest.concatenate([nest.read(observations[place], runner.num_envs) for place in self.places])
        self.active[rows] = self.of(report, OBSERVED)[rows]
        self.playing[rows] = self.of(report, STAYING)[rows]
        if len(absent := (rows & ~self.active).nonzero()[0]):
            runner.observations.put(self.shown, absent, runner.observations.zeros(len(absent)))
        if len(index := (rows & self.active).nonzero()[0]):
            runner.observations.put(self.shown, index, runner.observe(nest.take(self.raw, index), runner.rows(index)))

    def split(self, values: np.ndarray) -> dict[Any, np.ndarray]:
        return {agent: values[rows].copy() for agent, rows in self.slices.items()}

    def split_nest(self, raw: bool) -> dict[Any, Any]:
        nest, batch = (self.runner.raw_observations, self.raw) if raw else (self.runner.observations, self.shown)
        return {agent: nest.export(nest.copy(nest.take(batch, rows))) for agent, rows in self.slices.items()}


class MultiAgentVectorEnv(VectorAdapter):
    def __init__(self, env: VectorEnv, attachment: Attachment) -> None:
        plan = attachment.plan
        self.possible_agents = agents = list(plan.blueprint.agents)
        super().__init__(
            env,
            attachment,
            dict_space({agent: plan.group_of(agent).observation_space for agent in agents}),
            dict_space({agent: plan.group_of(agent).action_space for agent in agents}),
        )
        self._groups = [_GroupRows(runner, agents) for runner in attachment.runners]
        self._teams = nest_of(env.single_observation_space)
        self._everywhere = np.ones(self._count, bool)
        self.state_space = plan.state.observation_space if plan.state else plan.blueprint.state_space
        self._state = attachment.state and attachment.state.observations.zeros(self._count)

    def reset(self, *, seed: Any = None, options: dict | None = None) -> Any:
        observations, team_info, mask = self._reset_envs(seed, options)
        self._start(observations, team_info[REPORT], mask)
        return self._shown(), self._infos(team_info)

    def step(self, actions: Any) -> Any:
        self._check_ready()
        env_actions: list[Any] = [None] * len(self.possible_agents)
        for group in self._groups:
            group.act(actions, env_actions)
        observations, _, over, _, team_info = self.env.step(tuple(env_actions))
        restarts = self._autoreset == "same_step" and over.any()
        filler, self._done = self._done, over & (not restarts)
        last, report = (
            self._with_finals(observations, team_info, over) if restarts else (observations, team_info[REPORT])
        )

        rewards: dict = {}
        episodes: dict = {}
        for group in self._groups:
            starting = group.welcome(report, self._everywhere)
            rewards |= group.split(group.pay(report, starting))
            ended = (group.playing | starting) & (group.of(report, STAYING) == 0)
            group.observe(last, report, self._everywhere)
            if ended.any():
                returns, lengths = group.tally.finish(ended)
                episodes |= {
                    one: (returns[rows], lengths[rows], ended[rows])
                    for one, rows in group.slices.items()
                    if ended[rows].any()
                }
        self._advance_state(last, self._everywhere, starting=filler)

        final = {}
        if restarts:
            final_info = self._infos(team_info["final_info"], episodes)
            final = {"final_obs": self._shown(), "_final_obs": over.copy()}
            final |= {"final_info": final_info, "_final_info": over.copy()}
            self._start(observations, team_info[REPORT], over)
        infos = self._infos(team_info, episodes) | final | {"filler": filler, "_filler": filler.copy()}
        for place, agent in enumerate(self.possible_agents) if self._raw_info else ():
            infos[agent]["raw_reward"] = report[:, REWARD, place].copy()
        terminations, truncations = (
            {agent: report[:, line, place] != 0 for place, agent in enumerate(self.possible_agents)}
            for line in (TERMINATED, TRUNCATED)
        )
        return self._shown(), self._in_order(rewards), terminations, truncations, infos

    def playing(self) -> dict[Any, np.ndarray]:
        """In which envs each agent's next action counts."""
        return {agent: flags for group in self._groups for agent, flags in group.split(group.playing).items()}

    def state(self) -> Any:
        """The global state of each env, after `state_filters`."""
        self._attachment.require_reset()
        if runner := self._attachment.state:
            return runner.observations.export(runner.observations.copy(self._state))
        return (
            np.array(self.call("state"))
            if self.state_space is None
            else nest_of(self.state_space).read_rows(self.call("state"))
        )

    def _start(self, observations: Any, report: np.ndarray, envs: np.ndarray) -> None:
        for group in self._groups:
            group.playing[group.by_row(envs)] = False
            group.welcome(report, envs)
            group.observe(observations, report, envs)
        self._advance_state(observations, envs, starting=envs)

    def _advance_state(self, observations: Any, envs: np.ndarray, starting: np.ndarray) -> None:
        if runner := self._attachment.state:
            index, nest = envs.nonzero()[0], runner.raw_observations
            runner.restart(starting.nonzero()[0])
            raw = nest.take(nest.read(observations[-1], self._count), index)
            runner.observations.put(self._state, index, runner.observe(raw, runner.rows(index)))

    def _with_finals(self, observations: Any, team_info: dict, over: np.ndarray) -> tuple[Any, np.ndarray]:
        """The step as it was before the envs that ended were reset."""
        teams, index = self._teams, over.nonzero()[0]
        last = teams.copy(teams.read(observations, self._count))
        teams.put(last, index, teams.read_rows([team_info["final_obs"][env] for env in index]))
        return last, np.where(over[:, None, None], team_info["final_info"][REPORT], team_info[REPORT])

    def _in_order(self, by_agent: dict) -> dict:
        return {agent: by_agent[agent] for agent in self.possible_agents}

    def _shown(self, raw: bool = False) -> dict:
        return self._in_order({agent: one for group in self._groups for agent, one in group.split_nest(raw).items()})

    def _infos(self, team_info: dict, episodes: dict | None = None) -> dict:
        infos = {agent: dict(team_info.get(INFOS, {}).get(agent, {})) for agent in self.possible_agents}
        for agent, episode in (episodes or {}).items():
            infos[agent] |= episode_info(*episode)
        for agent, raw in self._shown(raw=True).items() if self._raw_info else ():
            infos[agent]["raw_obs"] = raw
        active = {agent: flags for group in self._groups for agent, flags in group.split(group.active).items()}
        return infos | {"active": self._in_order(active)}
