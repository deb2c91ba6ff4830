"""The first observation stages, run in the workers where they leave the main process much less to read."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorWrapper

from envfactory.arrays import Library, Tree
from envfactory.envs.backends.infos import FINAL_OBS
from envfactory.errors import DataError
from envfactory.pipeline.chain import Chain
from envfactory.pipeline.plan import SOLE_AGENT, BoundStage, Group, Plan
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, row_bytes
from envfactory.stages.rows import Rows
from envfactory.stages.selection import Leafwise, Stateless

_WORTH_SAVING = 4096  # bytes in a row; for less, one batch in the main process is cheaper than one in each worker


def stages_ahead(group: Group) -> int:
    """Of the leading stages that depend on their input alone, as many as leave the smallest observation."""

    def is_pure(bound: BoundStage) -> bool:
        return isinstance(bound.stage, Leafwise | Stateless) and bound.spec.when == "always"

    if "achieved_goal" in getattr(group.raw_observation_space, "spaces", ()):
        return 0  # `to_sb3` must see the env's own goals, to know whether they can be relabelled
    leading = itertools.takewhile(is_pure, group.observations)
    sizes = [row_bytes(group.raw_observation_space), *(row_bytes(bound.after) for bound in leading)]
    if sizes[0] - min(sizes) < _WORTH_SAVING:
        return 0
    return sizes.index(min(sizes))


class Ahead:
    """Runs them on a backend's observations. For many agents, those are tuples by agent with any global state last."""

    def __init__(self, plan: Plan, raw_space: Space) -> None:
        self._by_agent, self._library = bool(plan.blueprint.agents), Library()
        groups = [plan.group_of(agent) for agent in plan.blueprint.agents or [SOLE_AGENT]]
        self._parts = []
        for group, space in itertools.zip_longest(groups, raw_space if self._by_agent else [raw_space]):
            stages = group.observations[: stages_ahead(group)] if group else []
            self._parts.append((stages, nest_of(space), nest_of(stages[-1].after if stages else space)))
        shown = [target.space for _, _, target in self._parts]
        self.space = spaces.Tuple(shown) if self._by_agent else shown[0]
        self.nest, self._raw = nest_of(self.space), nest_of(raw_space)

    def run(self, batch: Tree, envs: np.ndarray, blame: Callable[[int], str] = "row {}".format) -> Tree:
        """`blame` is given the env whose observation a stage refuses, and names it."""
        rows = Rows(self._library, envs, np.zeros_like(envs), len(envs))
        chains = [Chain(*part, rows, name_row=blame) for part in self._parts]
        if not self._by_agent:
            return chains[0].run(batch, {})
        return tuple(chain.run(values, {}) for chain, values in zip(chains, batch, strict=True))

    def load_kernels(self) -> None:
        """Forked workers then share them, and spawned ones find them in the cache."""
        with contextlib.suppress(DataError):  # zeros need not be in the space
            self.run(self._raw.zeros(1), np.arange(1))

    def run_on_final(self, final: np.ndarray, envs: np.ndarray) -> None:
        """In place, on Gymnasium's array of an observation for each env that ended."""
        shown = self.run(self._raw.read_rows(list(final[envs])), envs)
        for place, env in enumerate(envs):
            final[env] = self.nest.row(shown, place)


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
