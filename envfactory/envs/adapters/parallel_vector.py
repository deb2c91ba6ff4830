"""A pipeline on many copies of a parallel env. Values are dicts by agent, with a leading axis of envs."""

from time import time_ns
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envfactory.arrays import NamedArrays, Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters.base import Seeds
from envfactory.envs.adapters.vector_base import VectorAdapter, batched_info_columns
from envfactory.envs.backends.agents import INFOS, LAST_STATE, OBSERVED, REPORT, REWARD, STAYING, TERMINATED, TRUNCATED
from envfactory.envs.record import Recorder
from envfactory.errors import DataError, WorkerError
from envfactory.pipeline.driver import Boundaries, Ended
from envfactory.pipeline.plan import Plan
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import dict_space

ByAgent = dict[Any, Any]


class MultiAgentVectorEnv(VectorAdapter):
    """The backend's observations and actions are tuples by agent, and its `info[REPORT]` has the rest."""

    def __init__(self, env: VectorEnv, config: Config, plan: Plan) -> None:
        self.possible_agents = agents = list(plan.blueprint.agents)
        super().__init__(
            env,
            config,
            plan,
            dict_space({agent: plan.group_of(agent).observation_space for agent in agents}),
            dict_space({agent: plan.group_of(agent).action_space for agent in agents}),
        )
        self._groups, by_row, count = self._driver.groups, self._driver.layout.agents, self._count
        self._places = {agent: agents.index(agent) for agent in by_row}
        self._spans = {agent: slice(by_row.index(agent) * count, (by_row.index(agent) + 1) * count) for agent in agents}
        self._tuples = nest_of(env.single_observation_space)
        self._active = np.zeros(len(agents) * count, bool)  # rows that have an observation
        self.state_space = plan.state.observation_space if plan.state else plan.blueprint.state_space

    def reset(self, *, seed: Seeds = None, options: dict | None = None) -> tuple[ByAgent, ByAgent]:
        observations, info, envs = self._reset_envs(seed, options)
        self._start(observations, info[REPORT], envs)
        self._ready = True
        return self._by_agent(self._shown), self._infos(info, observations)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        self._require_ready()
        playing = self._playing_rows()
        filler = ~np.asarray(playing.reshape(-1, self._count).any(axis=0))
        self._refuse_ended(filler)
        sent = self._act(actions, playing)
        self._ready = False
        try:
            observations, _, over, _, info = self.env.step(sent)
        except WorkerError:
            self._ready = True  # the workers are stopped, and each later call is to say why
            raise
        restarts = self._autoreset == "same_step" and over.any()
        last, report = self._with_finals(observations, info, over) if restarts else (observations, info[REPORT])

        self._active, staying = self._line(report, OBSERVED) != 0, self._line(report, STAYING) != 0
        first = ~playing & (self._active | staying)
        ending = (playing | first) & ~staying
        boundaries = Boundaries(
            first, ending if ending.any() else None, absent=~(playing | first), waiting=first, unseen=~self._active
        )
        columns = self._info_columns(info, over if restarts else None)
        self._shown[:], rewards, ended = self._driver.step(
            self._raw(last), self._line(report, REWARD), boundaries, columns
        )
        self._advance_state(last, first=filler)

        final: ByAgent = {"filler": filler, "_filler": filler.copy()}
        if restarts:
            final |= {"final_obs": self._by_agent(self._shown), "_final_obs": over.copy()}
            final |= {"final_info": self._infos(info["final_info"], last, ended), "_final_info": over.copy()}
            if self._state_driver:
                final |= {"final_state": self.state(), "_final_state": over.copy()}
            elif LAST_STATE in (ending := info["final_info"]):
                final |= {"final_state": ending[LAST_STATE], "_final_state": ending[f"_{LAST_STATE}"]}
            self._start(observations, info[REPORT], over)
        infos = self._infos(info, observations, ended) | final
        if ended and self._recorder:
            self._record(self._recorder, infos, ended)
        for agent, place in self._places.items() if self._raw_info else ():
            infos[agent]["raw_reward"] = report[:, REWARD, place].copy()
        terminations, truncations = (self._split(self._line(report, line) != 0) for line in (TERMINATED, TRUNCATED))
        self._ready = True
        return self._by_agent(self._shown), self._split(rewards), terminations, truncations, infos

    def playing(self) -> dict[Any, np.ndarray]:
        """In which envs each agent's next action counts."""
        return self._split(self._playing_rows())

    def state(self) -> Tree:
        """The global state of each env, after `state_filters`."""
        self._require_reset()
        if (driver := self._state_driver) and driver.shown:
            nest = driver.groups[0].observations
            return nest.export(nest.copy(driver.shown[0]))
        if self.state_space is None:
            return np.array(self.call("state"))
        return nest_of(self.state_space).read_rows(self.call("state"))

    def _record(self, recorder: Recorder, infos: ByAgent, ended: Ended) -> None:
        moment = time_ns()
        restarted = np.tile(infos.get("_final_info", np.zeros(self._count, bool)), len(self._spans))
        for rows, source in ((ended.rows & ~restarted, infos), (ended.rows & restarted, infos.get("final_info", {}))):
            for agent, span in self._spans.items() if rows.any() else ():
                own = Ended(rows, ended.returns, ended.lengths).part(span)
                recorder.add_batch(agent, source[agent], own, self._driver.layout.library, moment)

    def _playing_rows(self) -> np.ndarray:
        over = self._episodes.over
        return np.ones_like(self._active) if over is None else ~over

    def _act(self, actions: ByAgent, playing: np.ndarray) -> tuple[Tree, ...]:
        if missing := [agent for agent, span in self._spans.items() if agent not in actions and playing[span].any()]:
            raise DataError(f"there is no action for {missing[0]}, which is present")
        batches, count = [], self._count
        for rows in self._groups:
            nest = rows.actions
            parts = [
                nest.read(actions[agent], count) if agent in actions else nest.zeros(count) for agent in rows.agents
            ]
            batches.append(nest.concatenate(parts))
        self._ready = self._actions_can_be_retried
        pairs = zip(self._groups, batches, strict=True)
        sent = [self._driver.act(rows, batch, playing[rows.span]) for rows, batch in pairs]
        return tuple(self._by_agent(sent, "raw_actions").values())

    def _start(self, observations: Tree, report: np.ndarray, envs: np.ndarray) -> None:
        resetting, seen = np.tile(envs, len(self._places)), self._line(report, OBSERVED) != 0
        self._episodes.abandon(resetting)
        first = resetting & (seen | (self._line(report, STAYING) != 0))
        started = self._driver.start(self._raw(observations), first, unseen=~seen)
        for place, rows in enumerate(self._groups):
            self._shown[place] = self._replaced(
                rows.observations, self._shown[place], resetting[rows.span], started[place]
            )
        self._active = np.where(resetting, seen, self._active)
        if (driver := self._state_driver) and driver.shown:
            rows = driver.groups[0]
            [state] = driver.start([rows.raw_observations.read(observations[-1], self._count)], envs)
            driver.shown = [self._replaced(rows.observations, driver.shown[0], envs, state)]

    def _advance_state(self, observations: Tree, first: np.ndarray) -> None:
        if driver := self._state_driver:
            raw = driver.groups[0].raw_observations.read(observations[-1], self._count)
            driver.shown = driver.step([raw], np.zeros(self._count), Boundaries(first))[0]

    def _with_finals(self, observations: Tree, info: ByAgent, over: np.ndarray) -> tuple[Tree, np.ndarray]:
        """The step as it was before the envs that ended were reset."""
        nest, index = self._tuples, over.nonzero()[0]
        last = nest.copy(nest.read(observations, self._count))
        nest.put(last, index, nest.read_rows([info["final_obs"][env] for env in index]))
        return last, np.where(over[:, None, None], info["final_info"][REPORT], info[REPORT])

    def _line(self, report: np.ndarray, line: int) -> np.ndarray:
        """One line of the envs' reports, by row."""
        return report[:, line, [*self._places.values()]].T.flatten()

    def _raw(self, observations: Tree) -> list[Tree]:
        return [
            rows.raw_observations.concatenate(
                [rows.raw_observations.read(observations[self._places[agent]], self._count) for agent in rows.agents]
            )
            for rows in self._groups
        ]

    def _split(self, values: np.ndarray) -> dict[Any, np.ndarray]:
        return {agent: values[span].copy() for agent, span in self._spans.items()}

    def _by_agent(self, batches: list[Tree], kind: str = "observations") -> ByAgent:
        """Copies. `kind` names the nest of a group's rows that the batches are of."""
        found, count = {}, self._count
        for rows, batch in zip(self._groups, batches, strict=True):
            nest = getattr(rows, kind)
            for place, agent in enumerate(rows.agents):
                found[agent] = nest.export(nest.copy(nest.take(batch, slice(place * count, (place + 1) * count))))
        return {agent: found[agent] for agent in self.possible_agents}

    def _info_columns(self, info: ByAgent, restarted: np.ndarray | None) -> NamedArrays:
        if not self._info_keys:
            return {}
        library, by_agent = self._driver.layout.library, info.get(INFOS, {})
        each = [
            batched_info_columns(library, by_agent.get(one, {}), self._info_keys, self._count) for one in self._places
        ]
        columns = each[0] | {key: np.concatenate([one[key] for one in each]) for key in self._info_keys}
        if restarted is not None:
            final, rows = self._info_columns(info["final_info"], None), np.tile(restarted, len(self._places))
            columns |= {key: np.where(rows, final[key], columns[key]) for key in self._info_keys}
        return columns

    def _infos(self, info: ByAgent, observations: Tree, ended: Ended | None = None) -> ByAgent:
        given, masks = info.get(INFOS, {}), {f"_{agent}" for agent in self._spans}
        infos = {agent: dict(given.get(agent, {})) for agent in self.possible_agents}
        infos |= {key: value for key, value in given.items() if key not in infos and key not in masks}
        for rows in self._groups:
            for agent in rows.agents:
                rows.group.mask_moves(infos[agent], (self._count,))
        for agent, span in self._spans.items():
            if ended and ended.rows[span].any():
                self._report_episodes(infos[agent], ended.part(span))
        if self._raw_info:
            for agent, raw in self._by_agent(self._raw(observations), "raw_observations").items():
                infos[agent]["raw_obs"] = raw
            if driver := self._state_driver:
                nest = driver.groups[0].raw_observations
                infos["raw_state"] = nest.export(nest.copy(nest.read(observations[-1], self._count)))
        return infos | {"active": self._split(self._active)}
