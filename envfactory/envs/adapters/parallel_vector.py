"""A pipeline on many copies of a parallel env."""

from operator import itemgetter
from time import time_ns
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envfactory.arrays import Array, Arrays, Library, Tree, to_numpy
from envfactory.compiler import trees
from envfactory.config.settings import Config
from envfactory.envs.adapters import agents_step
from envfactory.envs.adapters.agents_info import AgentsInfo
from envfactory.envs.adapters.agents_layout import LAYOUTS, Info, Stacked
from envfactory.envs.adapters.agents_step import Moved
from envfactory.envs.adapters.base import Seeds
from envfactory.envs.adapters.vector_base import VectorAdapter, read_batch
from envfactory.envs.backends.agents import LAST_STATE, REPORT, REWARD
from envfactory.errors import WorkerError
from envfactory.pipeline import step
from envfactory.pipeline.lineup import ADAPTER
from envfactory.pipeline.plan import Plan
from envfactory.pipeline.step import Batches, Ended
from envfactory.spaces.nest import nest_of

_OURS = frozenset(["acting", "active", "done", "filler", "final_info", "final_obs", "final_state"])


class MultiAgentVectorEnv(VectorAdapter):
    """The backend's observations and actions are tuples by agent, and its `info[REPORT]` has the rest."""

    def __init__(self, env: VectorEnv, config: Config, plan: Plan) -> None:
        self.possible_agents = agents = list(plan.blueprint.agents)
        super().__init__(env, config, plan, *LAYOUTS[config.agent_layout].spaces(plan))
        self._stacked = config.agent_layout == "stacked"
        if self._stacked:
            self.agent_observation_space, self.agent_action_space = Stacked.agent_spaces(plan)
        self._tuples = nest_of(env.single_observation_space)
        self._kept = self._runner.state[ADAPTER] = {"active": np.zeros(self._runner.lineup.count, bool)}
        self.state_space = plan.state.observation_space if plan.state else plan.blueprint.state_space
        carries_state = len(env.single_observation_space.spaces) > len(agents)  # type: ignore[attr-defined]
        self._states = nest_of(env.single_observation_space[-1]) if carries_state else None  # type: ignore[index]
        self._use(self._runner.lineup.library)

    def _use(self, library: Library) -> None:
        self._library, self._layout = library, LAYOUTS[self._config.agent_layout](self._runner.lineup)
        self._info = AgentsInfo(self._runner.lineup, self._layout, self._tally_keys)

    def reset(self, *, seed: Seeds = None, options: dict | None = None) -> tuple[Tree, Info]:
        observations, info, envs = self._reset_envs(seed, options)
        shown = self._layout.observations(self._start(observations, info, self._library.from_numpy(envs)))
        infos = self._infos(info, observations, reset=envs)
        self._add_outlook(infos, shown, observations, self._library.from_numpy(np.zeros_like(envs)))
        self._ready = True
        return shown, infos

    def step(self, actions: Tree) -> tuple[Tree, Tree, Tree, Tree, Info]:
        self._require_steppable()
        runner, layout, library, playing = self._runner, self._layout, self._library, ~self._episodes["over"]
        sent = layout.dealt(runner.run(step.act, layout.actions(actions, playing), playing), "raw_actions")
        self._ready = False
        try:
            observations, _, over, _, info = self._simulate(tuple(sent.values()))
        except WorkerError:
            self._ready = True  # the workers are stopped, and each later call is to say why
            raise
        restarts = self._autoreset == "same_step" and library.any(over)
        last, report, columns = observations, info[REPORT], self._info.columns(info)
        if restarts:
            last, report, columns = self._before_restart(observations, info, columns, over)
        moved = Moved(*runner.run(agents_step.move_games, layout.gathered(last), report, columns))
        self._show_state(last, moved.filler, library.xp.ones_like(moved.filler))
        ended = Ended(*moved.ended) if library.any(moved.ended[0]) else None
        if ended:
            self._note(ended, moved.done, info, restarts)

        shown = layout.observations(moved.shown)
        final: Info = {"filler": moved.filler, "_filler": library.copy(moved.filler)}
        if restarts or self._stacked:
            final |= {"final_obs": trees.mapped(library.copy, shown), "_final_obs": library.copy(moved.done)}
            final |= self._final_state(last, info, library.copy(moved.done))
        if restarts:
            final |= {"final_info": self._infos(info["final_info"], last, ended), "_final_info": library.copy(over)}
            shown = layout.observations(self._start(observations, info, over))
        infos = self._infos(info, observations, ended, report) | final
        self._add_outlook(infos, shown, observations, moved.done)
        self._ready = True
        return shown, *map(layout.rows, (moved.rewards, moved.terminated, moved.truncated)), infos  # type: ignore[return-value]

    def playing(self) -> Tree:
        """In which envs each agent's next action counts, as `info["acting"]` has it."""
        return self._layout.rows(~self._episodes["over"])

    def state(self) -> Tree:
        """The global state of each env, after `state_filters`."""
        self._require_reset()
        return self._filtered_state() if self._state_runner else self._read_states(self.call("state"))

    def _filtered_state(self) -> Tree:
        assert self._state_runner
        return self._state_runner.lineup.parts[0].observations.export(self._state_runner.shown())

    def _read_states(self, states: Any) -> Tree:
        if self.state_space is None:
            return np.array(states)
        return nest_of(self.state_space).export(nest_of(self.state_space).read_rows(states))

    def _raw_state(self, observations: Tree) -> Tree:
        assert self._states
        return self._states.map(
            self._library.copy, read_batch(self._library, self._count, self._states, observations[-1])
        )

    def _state_in(self, observations: Tree) -> Tree:
        """As `state()` gives it, with no call of the envs."""
        return self._filtered_state() if self._state_runner else self._raw_state(observations)

    def _final_state(self, last: Tree, info: Info, done: Array) -> Info:
        if self._states:
            return {"final_state": self._state_in(last), "_final_state": done}
        if LAST_STATE not in (final := info.get("final_info", {})):
            return {}
        given, states = final[f"_{LAST_STATE}"], final[LAST_STATE]
        rows = self._read_states([states[env if has else given.argmax()] for env, has in enumerate(given)])
        return {"final_state": trees.mapped(lambda x: self._library.zero_unless(given, x), rows), "_final_state": given}

    def _add_outlook(self, infos: Info, shown: Tree, observations: Tree, done: Array) -> None:
        """What a trainer needs to choose the next actions."""
        acting = ~self._episodes["over"]
        self._layout.mask_moves(shown, infos, acting)
        infos |= {"acting": self._layout.rows(acting), "done": done}
        if self._stacked and self._states:
            infos["state"] = self._state_in(observations)

    def _start(self, observations: Tree, info: Info, envs: Array) -> Batches:
        self._show_state(observations, envs, envs)
        return self._runner.run(agents_step.start_games, self._layout.gathered(observations), info[REPORT], envs)

    def _show_state(self, observations: Tree, first: Array, seen: Array) -> None:
        if self._state_runner:
            self._state_runner.run(agents_step.show_state, self._raw_state(observations), first, seen)

    def _before_restart(
        self, observations: Tree, info: Info, columns: Arrays, over: Array
    ) -> tuple[Tree, Array, Arrays]:
        """The step as it was before the envs that ended were reset."""
        library, final = self._library, self._info.columns(info["final_info"])
        if self._info_keys:
            rows = library.xp.concat([over] * len(self.possible_agents))
            columns = columns | {key: library.where(rows, final[key], columns[key]) for key in self._info_keys}
        report = library.where(over, info["final_info"][REPORT], info[REPORT])
        return self._last_observations(observations, info, over), report, columns

    def _last_observations(self, observations: Tree, info: Info, over: Array) -> Tree:
        nest, index = self._tuples, over.nonzero()[0]
        last = nest.copy(nest.read(observations, self._count))
        nest.put(last, index, nest.read_rows([info["final_obs"][env] for env in index]))
        return last

    def _note(self, ended: Ended, done: Array, info: Info, restarts: bool) -> None:
        """Check and record the episodes that ended."""
        if not (self._recorder or self._config.metrics):
            return
        now = self._info.heard(info)
        last = self._info.heard(info["final_info"]) if restarts else now
        self._require_metrics(done, last.values())
        if self._recorder:
            ended, done, moment = _mapped(to_numpy, ended), to_numpy(done), time_ns()
            restarted = np.tile(done & restarts, len(now))
            for rows, source in ((ended.rows & ~restarted, now), (ended.rows & restarted, last)):
                for agent, span in self._layout.spans.items() if rows.any() else ():
                    own = _mapped(itemgetter(span), ended._replace(rows=rows))
                    self._recorder.add_batch(agent, source[agent], own, moment, done)

    def _infos(
        self,
        info: Info,
        observations: Tree,
        ended: Ended | None = None,
        report: Array = None,
        reset: np.ndarray | None = None,
    ) -> Info:
        library, layout, active = self._library, self._layout, self._kept["active"]
        by_agent = self._info.by_agent(info, active, reset)
        if self._raw_info:
            raw = layout.dealt(layout.gathered(observations), "raw_observations")
            for place, (agent, own) in enumerate(by_agent.items()):
                own["raw_obs"] = raw[agent]
                if report is not None:
                    own["raw_reward"] = library.copy(report[:, REWARD, place])
        if ended and not self._stacked:
            rows = to_numpy(ended.rows)
            for agent, span in layout.spans.items():
                if rows[span].any():
                    self._report_episodes(by_agent[agent], _mapped(lambda x, span=span: library.copy(x[span]), ended))
        infos = layout.infos(by_agent, self._info.of_no_agent(info), _OURS | {"state"} if self._stacked else _OURS)
        if ended and self._stacked:
            self._report_episodes(infos, _mapped(layout.rows, ended))
        if self._raw_info and self._state_runner:
            infos["raw_state"] = self._raw_state(observations)
        return infos | {"active": layout.rows(library.copy(active))}


def _mapped(function: Any, ended: Ended) -> Ended:
    return Ended(*trees.mapped(function, tuple(ended)))
