"""Stages that add to an observation: the time, the last action and reward, the agent."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from envfactory.arrays import Array, Arrays, Library, Tree
from envfactory.errors import ConfigError, RowError
from envfactory.spaces.flat import Columns, Flattener
from envfactory.spaces.structure import Space, box, describe, dict_space
from envfactory.stages.base import BuiltIn, Context, Peers
from envfactory.stages.params import param
from envfactory.stages.rows import Rows
from envfactory.stages.selection import Selection


class _Feature(NamedTuple):
    key: str
    space: Space  # of a vector
    parts: Sequence[tuple[str, int, str]]  # the name, width and kind of each run of its columns


class _Adding(BuiltIn):
    """Appends vectors to the flattened observation, or puts them beside it."""

    def add(self, space: Space, features: Sequence[_Feature], flatten: bool) -> Space:
        self._keys = [feature.key for feature in features]
        self._flatten: Flattener | None = None
        self._is_tuple, self._is_dict = isinstance(space, spaces.Tuple), isinstance(space, spaces.Dict)
        if flatten:
            return self._append(space, features)
        if self._is_tuple:
            return spaces.Tuple([*space.spaces, *(feature.space for feature in features)])
        entries = space.spaces if self._is_dict else {"obs": space}
        if taken := [key for key in self._keys if key in entries]:
            raise ConfigError(f"would add the key {taken[0]}, which the observation already has. Choose another.")
        return dict_space({**entries, **{feature.key: feature.space for feature in features}})

    def _append(self, space: Space, features: Sequence[_Feature]) -> Space:
        self._flatten = Flattener(space)
        layout, start = list(self._flatten.layout), self._flatten.width
        for name, width, kind in (part for feature in features for part in feature.parts):
            layout.append(Columns(name, start, start + width, kind))
            start += width
        self.layout = tuple(layout)
        parts = [self._flatten.space, *(feature.space for feature in features)]
        return box(np.concatenate([one.low for one in parts]), np.concatenate([one.high for one in parts]), np.float32)

    def joined(self, values: Tree, features: Sequence[Array], library: Library) -> Tree:
        if self._flatten:
            return library.xp.concat([self._flatten.apply(library, values), *features], axis=1)
        if self._is_tuple:
            return (*values, *features)
        return (values if self._is_dict else {"obs": values}) | dict(zip(self._keys, features, strict=True))


class TimeAware(_Adding, family="observation", name="time_aware"):
    """Show the agent steps taken so far in the episode, 0 at reset.

    With `t` steps and a limit `T`: `t`, or `T - t` if `remaining`, divided by `T` if `normalize`. The limit is
    read from the env and its wrappers, and `t` stops there.
    """

    normalize: bool = param("divide by the limit", default=False)
    remaining: bool = param("count down to the limit", default=False)
    flatten: bool = param(
        "append to the flattened observation; otherwise a Dict gains `key`, a Tuple an element, "
        "and anything else becomes `{obs, time}`",
        default=True,
    )
    key: str = param("the name of the new entry", default="time")
    max_steps: int | None = param("the limit, where the env has none to read", default=None, least=1)

    def step_limit(self, max_steps: int | None) -> int | None:
        if self.normalize or self.remaining:
            return self.max_steps or max_steps
        return None

    def setup(self, space: Space, context: Context) -> Space:
        limit = self.max_steps or context.max_steps
        if limit is None and (self.normalize or self.remaining):
            raise ConfigError(
                f"normalize and remaining need a step limit, and this env has none. Set {context.path}.max_steps, "
                "or wrappers.time_limit.steps."
            )
        self._limit = min(limit or np.iinfo(np.int32).max, np.iinfo(np.int32).max)
        self._dtype = "float32" if self.normalize or self.flatten else "int32"
        time = box(0, 1 if self.normalize else self._limit, self._dtype, (1,))
        return self.add(space, [_Feature(self.key, time, [(self.key, 1, "values")])], self.flatten)

    def initial_state(self) -> dict[str, np.ndarray]:
        return {"steps": np.array(0, np.int32)}

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        library = rows.library
        time = steps = state["steps"]
        if self.remaining:
            time = self._limit - time
        if self.normalize:
            time = library.cast(time, "float64") / self._limit
        following = steps + library.cast(steps < self._limit, "int32")
        return self.joined(values, [library.cast(time[:, None], self._dtype)], library), {"steps": following}


class Previous(_Adding, family="observation", name="previous"):
    """Append the policy's last action and the last raw reward to the flattened observation.

    A discrete action is one-hot. Both are zeros at reset. The action is shown as the policy gave it, before any
    clipping, so its continuous columns are unbounded.
    """

    action: bool = param("append the action", default=True)
    reward: bool = param("append the reward", default=True)
    flatten: bool = param(
        "false adds the entries `previous_action` and `previous_reward`, as `time_aware` adds one", default=True
    )

    sees_last_step = True

    def setup(self, space: Space, context: Context) -> Space:
        if not (self.action or self.reward):
            raise ConfigError(f"action and reward are both false. To switch it off, set {context.path}.enabled=false.")
        self.needs_action, self.needs_reward, features = self.action, self.reward, []
        if self.action:
            self._flatten_action = Flattener(context.action_space)
            features.append(_action_feature(self._flatten_action.layout))
        if self.reward:
            reward = box(-np.inf, np.inf, np.float32, (1,))
            features.append(_Feature("previous_reward", reward, [("previous reward", 1, "values")]))
        return self.add(space, features, self.flatten)

    def initial_state(self) -> dict[str, np.ndarray]:
        return {"started": np.array(False)}

    def memory(self) -> float:
        return 1

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        library, started, features = rows.library, state["started"], []
        if self.action:
            try:
                features.append(self._flatten_action.apply(library, rows.action))
            except RowError as error:
                raise RowError(error.entry, f"{error.problem}. It is the last action") from None
        if self.reward:
            features.append(library.cast(rows.reward[:, None], "float32"))
        features = [library.zero_unless(started, feature) for feature in features]
        return self.joined(values, features, library), {"started": rows.xp.ones_like(started)}


def _action_feature(layout: Sequence[Columns]) -> _Feature:
    parts = [
        ("previous action" + ("" if one.name == "observation" else f".{one.name}"), one.stop - one.start, one.kind)
        for one in layout
    ]
    one_hot = np.repeat([kind == "one-hot" for _, _, kind in parts], [width for _, width, _ in parts])
    space = box(np.where(one_hot, 0, -np.inf), np.where(one_hot, 1, np.inf), np.float32)
    return _Feature("previous_action", space, parts)


class AgentId(_Adding, family="observation", name="agent_id"):
    """Append a one-hot of the agent's place in `possible_agents` to the flattened observation."""

    flatten: bool = param("false adds the entry `agent_id`, as `time_aware` adds one", default=True)

    depends_on_agent = True

    def setup(self, space: Space, context: Context) -> Space:
        count = count_agents(context)
        self._one_hot, self._first_leaf = context.peers.once(_one_hot, count), first_leaf(space)
        feature = _Feature("agent_id", self._one_hot.space, [("agent", count, "agent id")])
        return self.add(space, [feature], self.flatten)

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        library = rows.library  # one place may stand for all rows
        agent = rows.agent + library.cast(zero_for_each_row(library, self._first_leaf.pick(values)[0]), "int64")
        return self.joined(values, [self._one_hot.apply(library, agent)], library), state


def _one_hot(peers: Peers, count: int) -> Flattener:
    return Flattener(spaces.Discrete(count))


class Pad(_Adding, family="observation", name="pad"):
    """Pad each agent's vector with zeros to the width of the widest.

    All padded agents then declare the same float32 space, so one policy can serve them.
    """

    def setup(self, space: Space, context: Context) -> Space:
        count_agents(context)
        widest = context.peers.once(_widest)
        self._zeros = np.zeros(widest.shape[0] - space.shape[0], np.float32)
        parts = [("padding", len(self._zeros), "padding")] if len(self._zeros) else []
        self.add(space, [_Feature("padding", box(self._zeros, self._zeros, np.float32), parts)], True)
        self._pads = bool(parts)
        return widest

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        library, padding = rows.library, []
        if self._pads:
            zeros = library.cast(zero_for_each_row(library, values), "float32")
            padding.append(zeros[:, None] + library.constant(self._zeros))
        return self.joined(values, padding, library), state


def _widest(peers: Peers) -> Space:
    for peer in peers:
        if not isinstance(peer, spaces.Box) or len(peer.shape) != 1:
            raise ConfigError(f"needs vectors, but an agent's space is {describe(peer)}. Put flatten before it.")
    width = max(peer.shape[0] for peer in peers)
    lows = [np.pad(peer.low, (0, width - peer.shape[0])) for peer in peers]
    highs = [np.pad(peer.high, (0, width - peer.shape[0])) for peer in peers]
    return box(np.min(lows, axis=0), np.max(highs, axis=0), np.float32)


def first_leaf(space: Space) -> Selection:
    return Selection(space, None, lambda leaf: math.prod(leaf.shape) > 0, "numbers")


def zero_for_each_row(library: Library, batch: Array) -> Array:
    """A graph with a free batch axis has no number of rows to ask for."""
    return library.xp.zeros_like(batch[(slice(None),) + (0,) * (batch.ndim - 1)])


def count_agents(context: Context) -> int:
    if not context.agents:
        raise ConfigError("is for the agents of a multi-agent env, and there are none here. Remove the stage.")
    return len(context.agents)
