"""The first observation stages, run by workers or threads where they leave the main thread much less to read."""

import itertools
from collections.abc import Callable, Sequence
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

    def __init__(
        self, plan: Plan, raw_space: Space, runs_stages: bool = True, prepare: Callable[[Tree], Tree] | None = None
    ) -> None:
        """`prepare` is array code that lays a batch out as the space has it."""
        self._by_agent, self._function = bool(plan.blueprint.agents), partial(_run, prepare)
        self._naming: list[Any] = [None, None]  # the `blame` and the `envs` of the present call
        groups = [plan.group_of(agent) for agent in plan.blueprint.agents or [SOLE_AGENT]]
        runners: dict[Group, Runner] = {}
        for group in dict.fromkeys(groups):
            if (stages := group.observations[: stages_ahead(group) * runs_stages]) or prepare:
                one_row = Lineup(plan, {group: group.agents[:1]}, only=stages, name_row=partial(_name, self._naming))
                runners[group] = Runner(one_row, gil=False)
        self._runners, shown = [], []
        for group, space in itertools.zip_longest(groups, raw_space if self._by_agent else [raw_space]):
            self._runners.append(runner := runners.get(group))
            shown.append(runner.lineup.stages[-1].after if runner and runner.lineup.stages else space)
        self.space = spaces.Tuple(shown) if self._by_agent else shown[0]
        self.nest, self._raw = nest_of(self.space), nest_of(raw_space)

    def run(self, batch: Tree, envs: Sequence[int], blame: Callable[[int], str] = "row {}".format) -> Tree:
        """`blame` is given the env whose observation a stage refuses, and names it."""
        self._naming[:] = blame, envs
        pairs = zip(self._runners, batch if self._by_agent else [batch], strict=True)
        shown = [runner.run(self._function, values) if runner else values for runner, values in pairs]
        return tuple(shown) if self._by_agent else shown[0]

    def run_on_final(self, final: np.ndarray, envs: np.ndarray) -> None:
        """In place, on Gymnasium's array of an observation for each env that ended. One by one, so one program does."""
        for env in envs:
            final[env] = self.nest.first(self.run(self._raw.read_one(final[env]), [env]))


def _run(prepare: Callable[[Tree], Tree] | None, lineup: Lineup, state: State, values: Tree) -> tuple[State, Tree]:
    return state, run_stages(lineup, lineup.parts[0], lineup.stages, state, prepare(values) if prepare else values)


def _name(naming: list[Any], row: int) -> str:
    blame, envs = naming
    return blame(envs[row])


class AfterStagesAhead(VectorWrapper):
    """Shows an adapter what the workers made of the observations. `unwrapped` goes on giving raw ones."""

    env: Any
    runs_stages_ahead = True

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
