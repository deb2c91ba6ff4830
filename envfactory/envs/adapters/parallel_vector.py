"""A pipeline on many copies of a parallel env. Values are dicts by agent, with a leading axis of envs."""

from time import time_ns
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envfactory.arrays import HOST, Arrays, Tree
from envfactory.config.settings import Config
from envfactory.envs.adapters import agents_step
from envfactory.envs.adapters.base import Seeds
from envfactory.envs.adapters.vector_base import VectorAdapter, batched_info_columns
from envfactory.envs.backends.agents import INFOS, LAST_STATE, OBSERVED, REPORT, REWARD, STAYING, TERMINATED, TRUNCATED
from envfactory.envs.records.record import Recorder
from envfactory.errors import DataError, WorkerError
from envfactory.pipeline import step
from envfactory.pipeline.lineup import ADAPTER
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.step import Batches, Ended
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
        self._parts, count = self._runner.lineup.parts, self._count
        rows = {agent: row for row, agent in enumerate(self._runner.lineup.agents)}
        self._places = {agent: plan.places[agent] for agent in rows}
        self._spans = {agent: slice(rows[agent] * count, (rows[agent] + 1) * count) for agent in agents}
        self._tuples = nest_of(env.single_observation_space)
        self._kept = self._runner.state[ADAPTER] = {"active": np.zeros(len(agents) * count, bool)}  # has an observation
        self.state_space = plan.state.observation_space if plan.state else plan.blueprint.state_space

    def reset(self, *, seed: Seeds = None, options: dict | None = None) -> tuple[ByAgent, ByAgent]:
        observations, info, envs = self._reset_envs(seed, options)
        shown = self._start(observations, info[REPORT], envs)
        self._ready = True
        return self._by_agent(shown), self._infos(info, observations)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        self._require_steppable()
        playing, filler = ~self._episodes["over"], self._envs_over()
        sent = self._act(actions, playing)
        self._ready = False
        try:
            observations, _, over, _, info = self.env.step(sent)
        except WorkerError:
            self._ready = True  # the workers are stopped, and each later call is to say why
            raise
        restarts = self._autoreset == "same_step" and over.any()
        last, report = self._with_finals(observations, info, over) if restarts else (observations, info[REPORT])

        seen, staying = self._line(report, OBSERVED) != 0, self._line(report, STAYING) != 0
        first = ~playing & (seen | staying)
        given = self._raw(last), self._line(report, REWARD), self._info_columns(info, over if restarts else None)
        shown, rewards = self._runner.run(agents_step.observe, *given, first, ~(playing | first), seen)
        self._kept["active"], ending = seen, (playing | first) & ~staying
        ended = Ended(*self._runner.run(step.end, ending, False)) if ending.any() else None
        self._show_state(last, filler, np.ones_like(filler))

        final: ByAgent = {"filler": filler, "_filler": filler.copy()}
        if restarts:
            final |= {"final_obs": self._by_agent(shown), "_final_obs": over.copy()}
            final |= {"final_info": self._infos(info["final_info"], last, ended), "_final_info": over.copy()}
            if self._state_runner:
                final |= {"final_state": self.state(), "_final_state": over.copy()}
            elif LAST_STATE in (theirs := info["final_info"]):
                final |= {"final_state": theirs[LAST_STATE], "_final_state": theirs[f"_{LAST_STATE}"]}
            shown = self._start(observations, info[REPORT], over)
        infos = self._infos(info, observations, ended) | final
        if ended and self._recorder:
            self._record(self._recorder, infos, ended)
        for agent, place in self._places.items() if self._raw_info else ():
            infos[agent]["raw_reward"] = report[:, REWARD, place].copy()
        terminations, truncations = (self._split(self._line(report, line) != 0) for line in (TERMINATED, TRUNCATED))
        self._ready = True
        return self._by_agent(shown), self._split(rewards), terminations, truncations, infos

    def playing(self) -> dict[Any, np.ndarray]:
        """In which envs each agent's next action counts."""
        return self._split(~self._episodes["over"])

    def state(self) -> Tree:
        """The global state of each env, after `state_filters`."""
        self._require_reset()
        if runner := self._state_runner:
            return runner.lineup.parts[0].observations.export(runner.shown())
        if self.state_space is None:
            return np.array(self.call("state"))
        return nest_of(self.state_space).read_rows(self.call("state"))

    def _record(self, recorder: Recorder, infos: ByAgent, ended: Ended) -> None:
        moment = time_ns()
        restarted = np.tile(infos.get("_final_info", np.zeros(self._count, bool)), len(self._spans))
        for rows, source in ((ended.rows & ~restarted, infos), (ended.rows & restarted, infos.get("final_info", {}))):
            for agent, span in self._spans.items() if rows.any() else ():
                recorder.add_batch(agent, source[agent], _part(ended._replace(rows=rows), span), moment)

    def _act(self, actions: ByAgent, playing: np.ndarray) -> tuple[Tree, ...]:
        if missing := [agent for agent, span in self._spans.items() if agent not in actions and playing[span].any()]:
            raise DataError(f"there is no action for {missing[0]}, which is present")
        batches, count = [], self._count
        for part in self._parts:
            nest = part.actions
            each = [nest.read(actions[one], count) if one in actions else nest.zeros(count) for one in part.agents]
            batches.append(nest.concatenate(each))
        return tuple(self._by_agent(self._runner.run(step.act, tuple(batches), playing), "raw_actions").values())

    def _start(self, observations: Tree, report: np.ndarray, envs: np.ndarray) -> Batches:
        resetting, seen = np.tile(envs, len(self._places)), self._line(report, OBSERVED) != 0
        first = resetting & (seen | (self._line(report, STAYING) != 0))
        shown = self._runner.run(agents_step.start, self._raw(observations), resetting, first, seen)
        self._kept["active"] = np.where(resetting, seen, self._kept["active"])
        self._show_state(observations, envs, envs)
        return shown

    def _show_state(self, observations: Tree, first: np.ndarray, seen: np.ndarray) -> None:
        if runner := self._state_runner:
            raw = runner.lineup.parts[0].raw_observations.read(observations[-1], self._count)
            runner.run(agents_step.show_state, raw, first, seen)

    def _with_finals(self, observations: Tree, info: ByAgent, over: np.ndarray) -> tuple[Tree, np.ndarray]:
        """The step as it was before the envs that ended were reset."""
        nest, index = self._tuples, over.nonzero()[0]
        last = nest.copy(nest.read(observations, self._count))
        nest.put(last, index, nest.read_rows([info["final_obs"][env] for env in index]))
        return last, np.where(over[:, None, None], info["final_info"][REPORT], info[REPORT])

    def _line(self, report: np.ndarray, line: int) -> np.ndarray:
        """One line of the envs' reports, by row."""
        return report[:, line, [*self._places.values()]].T.flatten()

    def _raw(self, observations: Tree) -> Batches:
        return tuple(
            part.raw_observations.concatenate(
                [part.raw_observations.read(observations[self._places[agent]], self._count) for agent in part.agents]
            )
            for part in self._parts
        )

    def _split(self, values: np.ndarray) -> dict[Any, np.ndarray]:
        return {agent: values[span].copy() for agent, span in self._spans.items()}

    def _by_agent(self, batches: Batches, kind: str = "observations") -> ByAgent:
        """Copies. `kind` names the nest of a group's rows that the batches are of."""
        found, count = {}, self._count
        for part, batch in zip(self._parts, batches, strict=True):
            nest = getattr(part, kind)
            for place, agent in enumerate(part.agents):
                found[agent] = nest.export(nest.copy(nest.take(batch, slice(place * count, (place + 1) * count))))
        return {agent: found[agent] for agent in self.possible_agents}

    def _info_columns(self, info: ByAgent, restarted: np.ndarray | None) -> Arrays:
        if not self._info_keys:
            return {}
        by_agent = info.get(INFOS, {})
        each = [batched_info_columns(HOST, by_agent.get(one, {}), self._info_keys, self._count) for one in self._places]
        columns = each[0] | {key: np.concatenate([one[key] for one in each]) for key in self._info_keys}
        if restarted is not None:
            final, rows = self._info_columns(info["final_info"], None), np.tile(restarted, len(self._places))
            columns |= {key: np.where(rows, final[key], columns[key]) for key in self._info_keys}
        return columns

    def _infos(self, info: ByAgent, observations: Tree, ended: Ended | None = None) -> ByAgent:
        given, masks = info.get(INFOS, {}), {f"_{agent}" for agent in self._spans}
        infos = {agent: dict(given.get(agent, {})) for agent in self.possible_agents}
        infos |= {key: value for key, value in given.items() if key not in infos and key not in masks}
        for part in self._parts:
            for agent in part.agents:
                part.group.mask_moves(infos[agent], (self._count,))
        for agent, span in self._spans.items():
            if ended and ended.rows[span].any():
                self._report_episodes(infos[agent], _part(ended, span))
        if self._raw_info:
            for agent, raw in self._by_agent(self._raw(observations), "raw_observations").items():
                infos[agent]["raw_obs"] = raw
            if runner := self._state_runner:
                nest = runner.lineup.parts[0].raw_observations
                infos["raw_state"] = nest.export(nest.copy(nest.read(observations[-1], self._count)))
        return infos | {"active": self._split(self._kept["active"])}


def _part(ended: Ended, span: slice) -> Ended:
    return Ended(*(values[span].copy() for values in ended))
