"""Reading recorded data in the layouts that people have it in. docs/recorded-data.md lists them."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from envfactory.arrays import Arrays, Tree
from envfactory.errors import DataError, suggest
from envfactory.pipeline.recorded.names import (
    ACTIONS,
    DONE_FLAGS,
    END_FLAGS,
    EPISODE,
    FRAME,
    INFOS,
    NEXT,
    OBSERVATIONS,
    REWARDS,
    SPELLINGS,
    Fields,
    spelling,
)
from envfactory.spaces.nest import Nest


@dataclasses.dataclass
class Steps:
    """One agent's steps, of one episode or of many end to end. What the data lacks is None."""

    count: int
    observations: Tree  # before each step, and if `has_last` one more
    has_last: bool
    following: Tree  # the observation after each step
    actions: Tree
    rewards: np.ndarray | None
    ends: np.ndarray  # the steps that an episode is said to end with
    info: Arrays
    numbers: Arrays = dataclasses.field(default_factory=dict)  # each step's `EPISODE` and `FRAME`

    @property
    def starts(self) -> np.ndarray:
        return np.concatenate([[0], np.flatnonzero(self.ends[:-1]) + 1])

    @property
    def stops(self) -> np.ndarray:
        """Each episode's last step."""
        return np.append(self.starts[1:], self.count)[: self.count] - 1


def ends_by_number(numbers: Arrays) -> np.ndarray:
    """For each step but the last, whether the next is of another episode."""
    ends = numbers[EPISODE][1:] != numbers[EPISODE][:-1] if EPISODE in numbers else False
    return ends | (numbers[FRAME][1:] == 0) if FRAME in numbers else np.asarray(ends)


def is_episode(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, OBSERVATIONS) or _column_names(value) is not None


def _column_names(table: Any) -> Any:
    """Those of Arrow and of Hugging Face's datasets, or of pandas."""
    return getattr(table, "column_names", getattr(table, "columns", None))


def _column(values: Any) -> np.ndarray:
    """A table holds a vector as an object in each row."""
    column = np.asarray(values)
    shapes = {np.shape(entry) for entry in column} if column.dtype == object else set()
    return np.stack(list(column)) if len(shapes) == 1 and () not in shapes else column


def fields_of(data: Any) -> Fields:
    if isinstance(data, Mapping):
        return dict(data)
    if (columns := _column_names(data)) is not None:
        return {name: _column(data[name]) for name in columns}
    if not is_episode(data):
        raise DataError(f"recorded data is a mapping with {OBSERVATIONS}, or a Minari episode, and not {data!r:.60}")
    if dataclasses.is_dataclass(data):  # Minari's EpisodeData
        return {field.name: getattr(data, field.name) for field in dataclasses.fields(data)}
    names = *SPELLINGS, INFOS, *END_FLAGS, EPISODE, FRAME
    return {name: getattr(data, name) for name in names if hasattr(data, name)}


def by_agent(fields: Fields, agents: Sequence[Hashable]) -> dict[Any, Fields] | None:
    """From `{agent: {field: ...}}` or `{field: {agent: ...}}`. None if the data is one agent's."""
    names = fields[key] if (key := spelling(fields, OBSERVATIONS)) else fields
    if not (isinstance(names, Mapping) and any(name in agents for name in names)):
        return None
    if strangers := [name for name in names if name not in agents]:
        raise DataError(f"the data has entries by agent, but {strangers[0]!r} is none. {suggest(strangers[0], agents)}")
    if not key:
        return {agent: fields_of(data) for agent, data in fields.items()}
    parted = [one for one, value in fields.items() if isinstance(value, Mapping) and names.keys() & value.keys()]
    return {agent: fields | {one: fields[one].get(agent) for one in parted} for agent in names}


def read_steps(fields: Fields, observations: Nest, actions: Nest | None, info_keys: Sequence[str]) -> Steps:
    """Actions are left out if there is no nest for them."""
    given = {key: value for key, value in fields.items() if value is not None}
    if OBSERVATIONS not in given:
        demos = " Of a robomimic file, give the groups in file['data'].values()." if "data" in given else ""
        raise DataError(f"the data lacks {OBSERVATIONS}. It has {', '.join(map(str, given)) or 'nothing'}.{demos}")
    if FRAME in given and not np.ndim(given[FRAME]):
        raise DataError("this is one frame, and an episode has many. Of a LeRobotDataset, give its hf_dataset.")
    numbers = {name: np.asarray(given[name]).reshape(-1) for name in (EPISODE, FRAME) if np.ndim(given.get(name, 0))}
    columns = {REWARDS: np.asarray(given[REWARDS], np.float64).reshape(-1)} if REWARDS in given else {}
    columns |= {name: np.asarray(given[name], bool).reshape(-1) for name in END_FLAGS if name in given}
    lengths = {name: len(column) for name, column in (columns | numbers).items()}
    if ACTIONS in given and actions:
        lengths[ACTIONS] = _length(actions, given[ACTIONS])
    if NEXT in given:
        lengths[NEXT] = _length(observations, given[NEXT])
    seen = _length(observations, given[OBSERVATIONS])
    first, count = next(iter(lengths.items()), (OBSERVATIONS, seen))
    if other := next((name for name, length in lengths.items() if length != count), None):
        raise DataError(f"the data has {count} {first} but {lengths[other]} {other}; they must be equally many")
    if seen not in (count, count + 1):
        raise DataError(
            f"the data has {seen} observations. An episode of {count} steps has {count + 1} raw observations, "
            f"or {count} without its last."
        )
    rewards, ends = columns.pop(REWARDS, None), np.zeros(count, bool)
    if numbers:  # they outrank `done`, which robots' datasets leave on in every step of success
        columns = {name: flags for name, flags in columns.items() if name not in DONE_FLAGS}
        columns[f"the end of an episode, by {' and '.join(numbers)},"] = np.append(ends_by_number(numbers), False)[
            :count
        ]
    for name, flags in columns.items():
        if seen > count and flags[:-1].any():
            raise DataError(
                f"{name} is true at step {flags.argmax()} of {count}, but there is only one last observation. "
                "Split the data into single episodes, or give one observation for each step."
            )
        ends |= flags
    return Steps(
        count,
        _read_observations(observations, given[OBSERVATIONS], seen),
        seen > count,
        _read_observations(observations, given[NEXT], count) if NEXT in given else None,
        _read(actions, given[ACTIONS], count) if ACTIONS in given and actions else None,
        rewards,
        ends,
        {key: column for key in info_keys if (column := _info_column(given, key, count)) is not None},
        numbers,
    )


def _length(nest: Nest, values: Tree) -> int:
    if isinstance(values, list) and not values:
        return 0
    try:
        return len(nest.split(values)[0])
    except TypeError:
        raise DataError(f"the {nest.what}s are {values!r:.60}, but must have an entry for each step") from None


def _read(nest: Nest, values: Tree, count: int) -> Tree:
    return nest.read(values, count) if count else nest.zeros(0)


def _read_observations(nest: Nest, values: Tree, count: int) -> Tree:
    """Datasets keep float32 for a space of float64. The first stage widens it, which saves a copy of all the data."""
    is_narrow = type(values) is np.ndarray and (values.dtype, nest.space.dtype) == (np.float32, np.float64)
    return values if is_narrow and values.shape == (count, *nest.space.shape) else _read(nest, values, count)


def _info_column(given: Fields, key: str, count: int) -> np.ndarray | None:
    """Minari has the reset's info first, and D4RL has flat names."""
    infos = given.get(INFOS)
    values = given.get(f"{INFOS}/{key}", infos.get(key) if isinstance(infos, Mapping) else None)
    if values is None:
        return None
    column = np.asarray(values, np.float64).reshape(-1)
    if len(column) not in (count, count + 1):
        raise DataError(f"the data has {count} steps, but {len(column)} numbers under {key} in its {INFOS}")
    return column[len(column) - count :]
