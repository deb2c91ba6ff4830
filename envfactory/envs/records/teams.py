"""From each agent's episodes to each team's games. docs/reports.md gives the rules."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from envfactory.envs.records.episodes import Episodes
from envfactory.envs.records.metrics import LENGTH, RETURN
from envfactory.envs.simulators.meter import SIMULATOR_RETURN
from envfactory.pipeline.metrics import Metrics

Agents = Sequence[Mapping[str, str | None]]  # the `name` and the `group` of each, as a record lists them

_PER_AGENT = RETURN, LENGTH, SIMULATOR_RETURN


class Games(NamedTuple):
    """One team's, in the order of their numbers."""

    last: np.ndarray  # the place among the episodes of the team's last in each game
    values: np.ndarray  # by game and metric


def teams(episodes: Episodes, agents: Agents, declared: Metrics) -> Iterator[tuple[str | None, Games]]:
    """All agents together under None, then each agent and each group that played."""
    members: dict[str | None, list[int]] = {None: list(range(len(agents)))}
    for key in ("name", "group"):
        for place, agent in enumerate(agents):
            if agent["name"] is not None:
                members.setdefault(agent[key], []).append(place)
    # Until a game is over, only those who left early have spoken. Where none ever ends, each episode counts alone.
    ended = np.isin(episodes.games, episodes.games[episodes.done == 1])
    alone = np.isnan(episodes.games) | ~ended.any()
    games = np.where(alone, np.arange(-len(alone), 0), episodes.games)
    for team, places in members.items():
        if len(rows := np.flatnonzero((ended | alone) & np.isin(episodes.agents, places))):
            yield team, _games(episodes, rows[np.argsort(games[rows], kind="stable")], games, declared)


def means(values: np.ndarray, starts: Sequence[int] | np.ndarray = (0,)) -> np.ndarray:
    """Of each column's finite values, over the rows from each start to the next."""
    return _weighted(values, np.isfinite(values), starts)


def _games(episodes: Episodes, rows: np.ndarray, games: np.ndarray, declared: Metrics) -> Games:
    _, starts, game = np.unique(games[rows], return_index=True, return_inverse=True)
    values, times, last = episodes.values[rows], episodes.times[rows], np.maximum.reduceat(rows, starts)
    if len(starts) == len(rows):
        return Games(last, values)
    is_new = np.zeros(len(rows), bool)  # an agent may come back, for another episode of the same game
    is_new[np.unique(game * (episodes.agents.max() + 1) + episodes.agents[rows], return_index=True)[1]] = True
    lengths = values[:, episodes.metrics.index(LENGTH)].clip(1)

    def of_team(metric: str, column: np.ndarray) -> np.ndarray:
        how, given = declared[metric].how if metric in declared else "last", np.isfinite(column)
        if metric in _PER_AGENT:
            return np.add.reduceat(column, starts) / np.add.reduceat(is_new, starts, dtype=int)
        if how == "sum":
            return _weighted(column, given, starts) * np.add.reduceat(given, starts, dtype=int)
        if how == "mean":
            return _weighted(column, given * lengths, starts)
        if how == "last":
            return _weighted(column, given & (times == np.maximum.reduceat(given * times, starts)[game]), starts)
        return (np.fmin if how == "min" else np.fmax).reduceat(column, starts)

    return Games(last, np.column_stack([*map(of_team, episodes.metrics, values.T)]))


def _weighted(values: np.ndarray, weights: np.ndarray, starts: Sequence[int] | np.ndarray) -> np.ndarray:
    totals = np.add.reduceat(weights, starts, dtype=float)
    return np.add.reduceat(np.where(weights, values, 0) * weights, starts) / np.where(totals, totals, np.nan)
