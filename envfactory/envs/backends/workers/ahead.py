"""The first observation stages, run in the workers where they leave the main process much less to read."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorWrapper

from envfactory.arrays import Tree
from envfactory.envs.backends.infos import FINAL_OBS
from envfactory.pipeline.lineup import Lineup, State
from envfactory.pipeline.plan import SOLE_AGENT, BoundStage, Group, Plan
from envfactory.pipeline.runner import Runner
from envfactory.pipeline.step import run_stages
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, row_bytes

_WORTH_SAVING = 4096  # bytes in a row; for less, one batch in the main process is cheaper than one in each worker


def stages_ahead(group: Group) -> int:
    """Of the leading stages that depend on their input alone, as many as leave the smallest observation."""

    def needs_only_input(bound: BoundStage) -> bool:
        stage = bound.stage
        needs_more = stage.memory() or stage.draws_random or stage.depends_on_agent or bound.statistics
        return bound.spec.when == "always" and not needs_more

    if "achieved_goal" in getattr(group.raw_observation_space, "spaces", ()):
        return 0  # `to_sb3` must see the env's own goals, to know whether they can be relabelled
    leading = itertools.takewhile(needs_only_input, group.observations)
    sizes = [row_bytes(group.raw_observation_space), *(row_bytes(bound.after) for bound in leading)]
    if sizes[0] - min(sizes) < _WORTH_SAVING:
        return 0
    return sizes.index(min(sizes))


class Ahead:
    """Runs them on a backend's observations. For many agents, those are tuples by agent with any global state last."""

    def __init__(self, plan: Plan, raw_space: Space) -> None:
        self._plan, self._by_agent = plan, bool(plan.blueprint.agents)
        groups = [plan.group_of(agent) for agent in plan.blueprint.agents or [SOLE_AGENT]]
        self._parts, shown = [], []
        for group, space in itertools.zip_longest(groups, raw_space if self._by_agent else [raw_space]):
            self._parts.append((group, stages := group.observations[: stages_ahead(group)] if group else []))
            shown.append(stages[-1].after if stages else space)
        self.space = spaces.Tuple(shown) if self._by_agent else shown[0]
        self.nest, self._raw = nest_of(self.space), nest_of(raw_space)
        self._runners: dict[Group, Runner] = {}
        self._namer: list[Callable[[int], str]] = []

    def run(self, batch: Tree, envs: np.ndarray, blame: Callable[[int], str] = "row {}".format) -> Tree:
        """`blame` is given the env whose observation a stage refuses, and names it."""
        self._namer[:] = [lambda row: blame(envs[row])]
        pairs = zip(self._parts, batch if self._by_agent else [batch], strict=True)
        shown = [
            self._runner(group, stages).run(_run, values) if stages else values for (group, stages), values in pairs
        ]
        self._namer.clear()
        return tuple(shown) if self._by_agent else shown[0]

    def _runner(self, group: Group, stages: list[BoundStage]) -> Runner:
        if group not in self._runners:
            one_row = Lineup(self._plan, {group: group.agents[:1]}, only=stages, name_row=partial(_name, self._namer))
            self._runners[group] = Runner(one_row)
        return self._runners[group]

    def run_on_final(self, final: np.ndarray, envs: np.ndarray) -> None:
        """In place, on Gymnasium's array of an observation for each env that ended. One by one, so one program does."""
        for env in envs:
            final[env] = self.nest.first(self.run(self._raw.read_one(final[env]), env[None]))


def _run(lineup: Lineup, state: State, values: Tree) -> tuple[State, Tree]:
    return state, run_stages(lineup, lineup.parts[0], lineup.stages, state, values)


def _name(namer: list[Callable[[int], str]], row: int) -> str:
    return namer[0](row)


class AfterStagesAhead(VectorWrapper):
    """Shows an adapter what the workers made of the observations. `unwrapped` goes on giving raw ones."""

    env: Any

    def __init__(self, env: Any, ahead: Ahead) -> None:
        super().__init__(env)
        self._ahead, self.single_observation_space = ahead, ahead.space
        self.call, self.get_attr, self.set_attr = env.call, env.get_attr, env.set_attr

    def reset(self, **arguments: Any) -> Any:
        _, info = self.env.reset(**arguments)
        return self.env.after_stages, info

    def step(self, actions: Any) -> Any:
        _, rewards, terminated, truncated, info = self.env.step(actions)
        if FINAL_OBS in info:
            self._ahead.run_on_final(info[FINAL_OBS], info[f"_{FINAL_OBS}"].nonzero()[0])
        return self.env.after_stages, rewards, terminated, truncated, info
