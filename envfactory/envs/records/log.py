"""Noting an env's finished episodes, in memory."""

import itertools
import uuid
from collections.abc import Mapping
from time import time_ns
from typing import Any

import numpy as np

from envfactory.arrays import Array, to_numpy
from envfactory.envs.records.metrics import NOT_METRICS, numbers_in, numbers_in_batch, on_host
from envfactory.pipeline.plan import SOLE_AGENT, Plan
from envfactory.pipeline.step import Ended

# Our own numbers stand beside the metrics, whose names never start with an underscore.
GAME, DONE, STEPS = "_game", "_done", "_steps"

# The time in nanoseconds, the agent's place, the return, the length, the other numbers, and the env's index.
Episode = tuple[int, int, float, int, Mapping[str, float], int]
_NO_NUMBERS: dict[str, float] = {}


class Log:
    """Agents that end together share a `moment`. With many agents, each episode also says which game it is part of."""

    def __init__(self, plan: Plan) -> None:
        self._places = {agent: place for place, agent in enumerate(plan.blueprint.spaces)}
        self._start_anew()

    def _start_anew(self) -> None:
        self.episodes: list[Episode] = []
        self._games: dict[int, tuple[int, int]] = {}  # by env: its game, and the moment of its end or 0
        self._numbers = itertools.count(uuid.uuid4().int >> 80)  # no other env's, and exact as floats

    def reset(self, envs: np.ndarray | None = None) -> None:
        """These envs, or all, begin new games."""
        self._games = {} if envs is None else {env: game for env, game in self._games.items() if not envs[env]}

    def unplayed(self, seeds: list[int]) -> list[int]:
        return seeds

    def close(self) -> None:
        pass

    def add(
        self,
        agent: Any,
        info: Mapping[Any, Any],
        earned: float,
        length: int,
        moment: int = 0,
        metrics: Mapping[str, float] = _NO_NUMBERS,
        done: bool = True,
    ) -> None:
        """One agent's episode, with its last `info` and its declared `metrics`. `done` says that the game ended too."""
        moment = moment or time_ns()
        numbers = metrics if NOT_METRICS.issuperset(info) else {**numbers_in(info), **metrics}
        if agent is not SOLE_AGENT:
            numbers = {**numbers, **self._game(0, moment, done)}
        self.episodes.append((moment, self._places[agent], earned, length, numbers, 0))
        self._added()

    def add_batch(self, agent: Any, info: Mapping[Any, Any], ended: Ended, moment: int = 0, done: Array = None) -> None:
        """One agent's episodes that a vector env's step ended. `ended` and `done` have a row for each env."""
        rows, returns, lengths = map(to_numpy, ended[:3])
        moment, place, has_numbers = moment or time_ns(), self._places[agent], not NOT_METRICS.issuperset(info)
        if has_numbers and rows.any():
            info = on_host(info, rows.shape)
        metrics = {key: to_numpy(column) for key, column in ended.metrics.items()}
        done = rows if done is None else to_numpy(done)
        for env in rows.nonzero()[0].tolist():
            numbers = numbers_in_batch(info, env) if has_numbers else _NO_NUMBERS
            if metrics:
                numbers = numbers | {key: float(column[env]) for key, column in metrics.items()}
            if agent is not SOLE_AGENT:
                numbers = numbers | self._game(env, moment, bool(done[env]))
            self.episodes.append((moment, place, returns.item(env), lengths.item(env), numbers, env))
        self._added()

    def take(self, envs: np.ndarray) -> list[Episode]:
        """The episodes of these envs since the last call."""
        episodes, self.episodes = self.episodes, []
        return [episode for episode in episodes if envs[episode[5]]]

    def _game(self, env: int, moment: int, done: bool) -> dict[str, float]:
        game, end = self._games.get(env, (0, -1))
        if end not in (0, moment):
            game = next(self._numbers)
        self._games[env] = game, moment if done else 0
        return {GAME: game, DONE: int(done)}

    def _added(self) -> None:
        pass
