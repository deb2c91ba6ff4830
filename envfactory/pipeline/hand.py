"""One row: the step of a lone env, and stepping by hand."""

from collections.abc import Mapping

import numpy as np

from envfactory.arrays import Array, Arrays, Tree
from envfactory.errors import DataError
from envfactory.pipeline import step
from envfactory.pipeline.lineup import Lineup, State
from envfactory.pipeline.metrics import read_number
from envfactory.pipeline.plan import REWARDS
from envfactory.pipeline.runner import Runner

YES, NO = np.ones(1, bool), np.zeros(1, bool)

# These take one value, as an env has it, and give a batch of one row.


def start(lineup: Lineup, state: State, observation: Tree) -> tuple[State, Tree]:
    return show(lineup, step.restart(lineup, state, YES), observation)


def show(lineup: Lineup, state: State, observation: Tree) -> tuple[State, Tree]:
    state, (shown,) = step.show(lineup, state, (lineup.parts[0].raw_observations.as_batch(observation),))
    return state, shown


def act(lineup: Lineup, state: State, action: Tree) -> tuple[State, Tree]:
    state, (sent,) = step.act(lineup, state, (lineup.parts[0].actions.as_batch(action),))
    return state, sent


def observe(
    lineup: Lineup, state: State, observation: Tree, reward: Array, info: Arrays | None = None
) -> tuple[State, tuple[Tree, Array]]:
    given = step.Step((lineup.parts[0].raw_observations.as_batch(observation),), reward[None], info)
    state, ((shown,), paid) = step.observe(lineup, state, given)
    return state, (shown, paid)


def _observe_unpaid(lineup: Lineup, state: State, observation: Tree, reward: Array) -> tuple[State, Tree]:
    return observe(lineup, state, observation, reward)


def add_readers(runner: Runner) -> None:
    observation, action = runner.lineup.parts[0].raw_observations.read_alone, runner.lineup.parts[0].actions.read_alone
    runner.readers |= {start: [observation], show: [observation], act: [action]}
    runner.readers |= dict.fromkeys((observe, _observe_unpaid), (observation, REWARDS.read_alone))


class ByHand:
    def __init__(self, one_row: Lineup) -> None:
        self.runner, self._part = Runner(one_row), one_row.parts[0]
        add_readers(self.runner)
        self._showing_action = [bound.spec.path for bound in one_row.stages if bound.stage.needs_action]
        self._acted = True  # a checkpoint may have been taken after the action

    def reset(self, observation: Tree, seed: int | None = None) -> Tree:
        if seed is not None:
            self.runner.seed([seed])
        shown, self._acted = self.runner.run(start, observation), False
        return self._part.observations.first(shown)

    def step(self, observation: Tree, reward: float, info: Mapping[str, object] | None = None) -> tuple[Tree, float]:
        runner, lineup = self.runner, self.runner.lineup
        if runner.over():
            raise DataError("step was called before reset(obs), which starts the episode")
        if self._showing_action and not self._acted:
            raise DataError(f"{self._showing_action[0]} shows the last action, so call action(a) before each step")
        if lineup.spans_agents or (info is None and lineup.info_keys):
            shown, paid = runner.run(_observe_unpaid, observation, reward)
        else:
            shown, paid = runner.run(observe, observation, reward, info_columns([info or {}], lineup.info_keys))
        self._acted = False
        return self._part.observations.first(shown), paid.item()

    def action(self, action: Tree) -> Tree:
        sent, self._acted = self.runner.run(act, action), True
        return self._part.raw_actions.first(sent)


def info_columns(infos: list[Mapping[str, object]], keys: tuple[str, ...]) -> Arrays:
    """Each row's number under each key, or NaN. The other keys are there with None, for an error to offer."""
    if not keys:
        return {}
    columns: Arrays = {key: None for info in infos for key in info}
    return columns | {key: np.array([read_number(key, info.get(key)) for info in infos]) for key in keys}
