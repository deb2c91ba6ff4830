"""One row, stepped by hand."""

from collections.abc import Mapping

import numpy as np

from envfactory.arrays import NamedArrays, Tree
from envfactory.errors import DataError
from envfactory.pipeline.driver import Driver
from envfactory.pipeline.row_layout import REWARDS, RowLayout


class ByHand:
    def __init__(self, layout: RowLayout) -> None:
        self.driver, self._layout, self._rows = Driver(layout), layout, layout.groups[0]
        self._showing_action = [link.bound.spec.path for link in layout.links if link.stage.needs_action]
        self._acted = True  # a checkpoint may have been taken after the action

    def reset(self, observation: Tree, seed: int | None = None) -> Tree:
        raw, self._acted = self._rows.raw_observations.read_one(observation), False
        if seed is not None:
            self._layout.seed(self.driver.state, [seed])
        return self._rows.observations.first(self.driver.start([raw])[0])

    def step(self, observation: Tree, reward: float, info: Mapping[str, object] | None = None) -> tuple[Tree, float]:
        if self.driver.episodes.over is not None:
            raise DataError("step was called before reset(obs), which starts the episode")
        if self._showing_action and not self._acted:
            raise DataError(f"{self._showing_action[0]} shows the last action, so call action(a) before each step")
        raw, rewards = self._rows.raw_observations.read_one(observation), REWARDS.read_one(reward)
        self._acted, columns = False, None
        if not self._layout.spans_agents and (info is not None or not self._layout.info_keys):
            columns = info_columns([info or {}], self._layout.info_keys)
        [shown], rewards, _ = self.driver.step([raw], rewards, None, columns)
        return self._rows.observations.first(shown), rewards.item()

    def action(self, action: Tree) -> Tree:
        sent = self.driver.act(self._rows, self._rows.actions.read_one(action))
        self._acted = True
        return self._rows.raw_actions.first(sent)


def info_columns(infos: list[Mapping[str, object]], keys: tuple[str, ...]) -> NamedArrays:
    """Each row's number under each key, or NaN. The other keys are there with None, for an error to offer."""
    if not keys:
        return {}
    columns: NamedArrays = {key: None for info in infos for key in info}
    for key in keys:
        try:
            columns[key] = REWARDS.read_rows([info.get(key, np.nan) for info in infos])
        except DataError:
            raise DataError(f"a reward stage needs one number under {key} in info, and the env gave more") from None
    return columns
