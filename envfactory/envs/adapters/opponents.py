"""Lets the policy of an `opponent` wrapper see and act through the env's own stages."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import VectorWrapper

from envfactory.arrays import Arrays, Tree
from envfactory.config.settings import Config
from envfactory.errors import ConfigError
from envfactory.pipeline import checkpoint
from envfactory.pipeline.hand import ByHand
from envfactory.pipeline.lineup import Lineup
from envfactory.pipeline.plan import Plan
from envfactory.spaces.encoding import digest
from envfactory.spaces.structure import Space

_NO_FINGERPRINT = np.zeros(0, np.uint8)  # the env's own pipeline checks its stacks, and holds the statistics


class _View(ByHand):
    def __init__(self, one_row: Lineup) -> None:
        super().__init__(one_row)
        self.spaces = self._part.observations.space, self._part.actions.space

    def memory(self) -> dict[str, np.ndarray]:
        return checkpoint.take(_NO_FINGERPRINT, {}, {"rows": self.runner})

    def recall(self, memory: dict[str, np.ndarray]) -> None:
        checkpoint.put_back(memory, _NO_FINGERPRINT, {}, {"rows": self.runner}, with_statistics=False)


@dataclass(frozen=True)
class _Views:
    plan: Plan

    def __call__(self, observation_space: Space, action_space: Space) -> _View | None:
        group = self.plan.groups[0]
        ours = digest(group.raw_observation_space), digest(group.raw_action_space)
        if (digest(observation_space), digest(action_space)) != ours:
            return None
        return _View(Lineup(self.plan, {group: group.agents}, learn=False))

    def totals(self) -> list[Arrays]:
        """The statistics that a policy's observations and actions go through."""
        group = self.plan.groups[0]
        return [bound.statistics.total for bound in (*group.observations, *group.actions) if bound.statistics]


class _SendingStatistics(VectorWrapper):
    """The views in workers have copies of the plan, which this keeps up to date while a policy looks through them."""

    env: Any

    def __init__(self, env: Any, views: _Views, always: bool) -> None:
        """`always` is for envs with a wrapper that might swap the policy by itself."""
        super().__init__(env)
        self._always = always
        self._random_since: int | None = None  # the backend's count of calls, when all opponents were found random
        self._views, self.call, self.get_attr, self.set_attr = views, env.call, env.get_attr, env.set_attr

    def reset(self, **arguments: Any) -> Any:
        self._send()
        return self.env.reset(**arguments)

    def step(self, actions: Tree) -> Any:
        self._send()
        return self.env.step(actions)

    def _send(self) -> None:
        backend = self.env.unwrapped
        if self._random_since == backend.applied:
            return
        with self._views.plan.lock:
            totals = copy.deepcopy(self._views.totals())
        needed = any(backend.apply(partial(_receive, totals))) or self._always
        self._random_since = None if needed else backend.applied


def _receive(totals: list[Arrays], env: Any) -> bool:
    """Returns whether a policy plays."""
    for held, total in zip(env.get_wrapper_attr("new_view").totals(), totals, strict=True):
        held.update(total)
    return env.get_wrapper_attr("has_policy")


def share_stages(env: Any, config: Config, plan: Plan) -> Any:
    """`env` is what an adapter wraps, and the result is what it is to step. Without an `opponent`, they are one."""
    spec = next(
        (one for one in config.stacks["wrappers"] if one.type == "opponent" and one.runs(plan.evaluation)), None
    )
    if spec is None:
        return env
    if plan.blueprint.agents:
        if spec.params["batched"]:
            raise ConfigError(
                f"{spec.path}.batched needs one learner, but a later wrapper makes many. Set it to false."
            )
        return env
    views = _Views(plan)
    if config.num_envs is None:
        env.unwrapped.see_through(views)
        return env
    env.call("see_through", views)
    if spec.params["batched"]:
        from envfactory.envs.backends.pausing import WithBatchedOpponent  # it imports greenlet, which is optional

        env = WithBatchedOpponent(env, spec.params["policy"])
    if config.backend != "async" or not views.totals():
        return env
    wrappers = config.stacks["wrappers"]
    return _SendingStatistics(env, views, always=any(one.target for one in wrappers[wrappers.index(spec) :]))
