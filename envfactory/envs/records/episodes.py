"""Episodes as columns, whether they are read from a record or come straight from a log."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from envfactory.envs.records.attempts import EPISODES
from envfactory.envs.records.log import DONE, GAME, STEPS, Episode
from envfactory.envs.records.metrics import LENGTH, RETURN
from envfactory.envs.records.record import COLUMNS, INFO_PREFIX, column_name
from envfactory.errors import ConfigError

_Columns = dict[str, np.ndarray]  # by their names in a file


@dataclass(frozen=True)
class Episodes:
    """Those of every env with one role, in the order in which they ended. What an episode did not give is NaN."""

    times: np.ndarray
    agents: np.ndarray
    games: np.ndarray
    done: np.ndarray
    steps: np.ndarray  # of training, at a run's evaluation
    metrics: list[str]
    values: np.ndarray  # by episode and metric
    seconds: float  # during which some env was recording


def read_episodes(directory: Path, role: str, since: float = 0) -> Episodes:
    paths = sorted((directory / EPISODES).glob(f"{role}-*.csv"))
    return _joined([table for table in map(_read_file, paths) if table and table["time"][0] >= since])


def logged_episodes(episodes: Sequence[Episode]) -> Episodes:
    rows = np.array([(moment // 1000, *rest) for moment, *rest, _, _ in episodes], float).reshape(-1, len(COLUMNS))
    keys = dict.fromkeys(key for episode in episodes for key in episode[4])
    numbers = {column_name(key): np.array([one[4].get(key, np.nan) for one in episodes], float) for key in keys}
    return _joined([dict(zip(COLUMNS, rows.T, strict=True)) | numbers] if episodes else [])


def _joined(tables: list[_Columns]) -> Episodes:
    order = np.argsort(np.concatenate([[], *(table["time"] for table in tables)]), kind="stable")

    def column(name: str) -> np.ndarray:
        return np.concatenate([[], *(table.get(name, table["time"] * np.nan) for table in tables)])[order]

    names = [RETURN, LENGTH, *dict.fromkeys(name for table in tables for name in table if name.startswith(INFO_PREFIX))]
    microseconds = reached = 0.0
    for start, end in sorted((table["time"][0], table["time"][-1]) for table in tables):
        microseconds, reached = microseconds + max(end - max(start, reached), 0), max(reached, end)
    times, agents, games, done, steps = map(column, ["time", "agent", *map(column_name, (GAME, DONE, STEPS))])
    metrics, values = [name.removeprefix(INFO_PREFIX) for name in names], np.column_stack([*map(column, names)])
    return Episodes(times, agents, games, done, steps, metrics, values, microseconds / 1e6)


def _read_file(path: Path) -> _Columns:
    try:
        header, _, body = path.read_text(encoding="utf-8-sig").partition("\n")
        if not (whole_lines := body[: body.rfind("\n") + 1]).strip():  # a kill may have cut the last line short
            return {}
        names = next(csv.reader([header]))
        columns = np.loadtxt(io.StringIO(whole_lines), delimiter=",", comments=None, ndmin=2).T
        if tuple(names[: len(COLUMNS)]) != COLUMNS:
            raise ValueError(f"its columns do not start with {', '.join(COLUMNS)}")
        return dict(zip(names, columns, strict=True))
    except (OSError, ValueError, csv.Error) as error:
        raise ConfigError(f"{path} is damaged ({error}). Mend the file or remove it.") from None
