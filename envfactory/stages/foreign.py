"""Holding a user's own stage to the promises that ours keep by construction."""

from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.errors import ConfigError
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space
from envfactory.stages.base import Context, Rows, Stage


class Foreign(Stage):
    """Copies what goes in and what comes out, checks its shape, and never shows the stage one row twice."""

    stage: Stage
    acts: bool

    fresh = True

    def setup(self, space: Space, context: Context) -> Space:
        self.stage.path = self.path
        result = self.stage.setup(space, context)
        if not isinstance(result, spaces.Space):
            raise ConfigError(f"{type(self.stage).__name__}.setup returned {result!r}; it must return a space.")
        source, target = (result, space) if self.acts else (space, result)
        self._source = nest_of(source, f"input of {self.path}")
        self._target = nest_of(target, f"output of {self.path}")
        return result

    def apply(self, values: Any, rows: Rows, state: Any) -> Any:
        count = len(rows.index)
        if state is None or len(np.unique(rows.index)) == count:
            result = self.stage.apply(self._source.copy(values), rows, state)
            return self._target.copy(self._target.read(result, count))
        steps = [slice(entry, entry + 1) for entry in range(count)]
        return self._target.concatenate(
            [
                self.apply(
                    self._source.take(values, step), Rows(rows.index[step], rows.agent, rows.labels, rows.learn), state
                )
                for step in steps
            ]
        )

    def invert(self, values: Any) -> Any:
        count = len(self._target.split(values)[0])
        return self._source.copy(self._source.read(self.stage.invert(self._target.copy(values)), count))

    def new_state(self, rows: int) -> Any:
        return self.stage.new_state(rows)

    def restart(self, state: Any, index: np.ndarray) -> None:
        self.stage.restart(state, index)
