"""Hindsight replay asks the env what a stored step would have paid for another goal."""

from typing import NoReturn

import numpy as np
from gymnasium import spaces

from envfactory.arrays import Tree
from envfactory.config.settings import Config
from envfactory.envs.wrappers.timing import Skipping
from envfactory.errors import ConfigError
from envfactory.interop.trainers.sb3.stored import Cut
from envfactory.spaces.structure import Space
from envfactory.stages.spec import Spec

METHOD = "compute_reward"
GOALS = ("achieved_goal", "desired_goal")


def are_in(space: Space) -> bool:
    return isinstance(space, spaces.Dict) and all(goal in space.spaces for goal in GOALS)


class Relabelling:
    """A new reward is right if the stored goals are the env's, and it goes through the stages that stored ones did."""

    def __init__(self, config: Config, observations: Cut, rewards: Cut) -> None:
        self._config, self._observations, self._rewards = config, observations, rewards
        self._raw = observations.watch(at_start=True)
        self._stored = observations.watch() if observations.after else None
        self._storing = observations.before + ([observations.window.bound] if observations.window else [])
        self._goals_differ = bool(observations.window and _is_given_goals(observations.window.bound.spec))

    def compare(self, shown: Tree) -> None:
        """The numbers decide, since a stage may be given the goals and leave them as they are."""
        raw, stored = self._raw.latest, self._stored.latest if self._stored else shown
        self._goals_differ |= not all(np.array_equal(np.float32(raw[key]), np.float32(stored[key])) for key in GOALS)

    def check(self) -> None:
        if self._goals_differ:
            given = [bound.spec.path for bound in self._storing if _is_given_goals(bound.spec)]
            _refuse(
                f"{' or '.join(dict.fromkeys(given))} changes the goals before they are stored",
                "Keep it off them with keys=[observation].",
            )
        for bound in self._observations.before:
            if bound.stage.sees_last_step and getattr(bound.stage, "reward", True):
                _refuse(f"{bound.spec.path} observes the reward for the old goal", "Leave the reward out of it.")
        stale = next((bound for bound in self._rewards.before if bound.statistics), None)
        if found := self._rewards.first_that_needs_more(self._rewards.before) or stale:
            _refuse(f"{found.spec.path} can't be run on a new reward alone", "Remove it.")
        for spec in self._config.stacks["wrappers"]:
            if isinstance(wrapper := spec.create(), Skipping) and wrapper.skip > 1:
                _refuse(f"{spec.path} sums several rewards, where {METHOD} gives one", "Remove it.")

    def as_stored(self, rewards: Tree) -> np.ndarray:
        return self._rewards.run(self._rewards.before, np.ravel(rewards)).reshape(np.shape(rewards))


def _is_given_goals(spec: Spec) -> bool:
    return not spec.keys or any(goal in spec.keys for goal in GOALS)


def _refuse(reason: str, fix: str) -> NoReturn:
    raise ConfigError(f"{METHOD} would relabel wrongly for hindsight replay, because {reason}. {fix}")
