"""Stages that add columns to an observation: the time, the last action and reward, the agent."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envfactory.errors import ConfigError, RowError
from envfactory.jit import kernel
from envfactory.spaces.flat import Columns, Flattener
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, box, describe, dict_space
from envfactory.stages.base import Context, Rows, Stage
from envfactory.stages.params import param


class _Appending(Stage):
    def append(self, space: Space, added: Sequence[tuple[str, str, Any, Any]]) -> Space:
        """Plan to flatten `space` and follow it with columns given as (name, kind, lows, highs)."""
        self._flatten = Flattener(space, spare=sum(len(low) for _, _, low, _ in added))
        self._start = start = self._flatten.width
        self.layout = layout = list(self._flatten.layout)
        for name, kind, low, _ in added:
            layout.append(Columns(name, start, start + len(low), kind))
            start += len(low)
        self.fresh = True
        flat = self._flatten.space
        lows, highs = [low for _, _, low, _ in added], [high for _, _, _, high in added]
        return box(np.concatenate([flat.low, *lows]), np.concatenate([flat.high, *highs]), np.float32)


class _Counting(_Appending):
    def new_state(self, rows: int) -> Any:
        return np.zeros(rows, np.int64)

    def count(self, state: np.ndarray, rows: Rows) -> np.ndarray:
        _count_steps(state, rows.index, steps := np.empty_like(rows.index))
        return steps


class TimeAware(_Counting, family="observation", name="time_aware"):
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

    def setup(self, space: Space, context: Context) -> Space:
        limit = self.max_steps or context.max_steps
        if limit is None and (self.normalize or self.remaining):
            raise ConfigError(
                f"normalize and remaining need a step limit, and this env has none. Set {self.path}.max_steps, "
                "or wrappers.time_limit.steps."
            )
        self._limit = min(limit or np.iinfo(np.int32).max, np.iinfo(np.int32).max)
        high = 1 if self.normalize else self._limit
        if self.flatten:
            return self.append(space, [(self.key, "values", [0], [high])])
        time = box(0, high, np.float32 if self.normalize else np.int32, (1,))
        self._dtype, self._container = time.dtype, type(space)
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple([*space.spaces, time])
        entries = space.spaces if isinstance(space, spaces.Dict) else {"obs": space}
        if self.key in entries:
            raise ConfigError(f"key is {self.key}, which the observation already has. Choose another.")
        return dict_space({**entries, self.key: time})

    def apply(self, values: Any, rows: Rows, state: Any) -> Any:
        out = self._flatten(values) if self.flatten else np.empty((len(rows.index), 1), self._dtype)
        _tell_time(self.count(state, rows), self._limit, self.remaining, self.normalize, out)
        if self.flatten:
            return out
        if issubclass(self._container, spaces.Tuple):
            return (*values, out)
        return (values if issubclass(self._container, spaces.Dict) else {"obs": values}) | {self.key: out}


class Previous(_Counting, family="observation", name="previous"):
    """Append the policy's last action and the last raw reward to the flattened observation.

    A discrete action is one-hot. Both are zeros at reset. The action is shown as the policy gave it, before any
    clipping, so its continuous columns are unbounded.
    """

    action: bool = param("append the action", default=True)
    reward: bool = param("append the reward", default=True)

    remembers = True

    def setup(self, space: Space, context: Context) -> Space:
        if context.action_space is None:
            raise ConfigError("the global state has no action or reward of its own. Remove the stage.")
        if not (self.action or self.reward):
            raise ConfigError(f"action and reward are both false. To switch it off, set {self.path}.enabled=false.")
        added = []
        if self.action:
            self._actions, self._flatten_action = nest_of(context.action_space), Flattener(context.action_space)
            for part in self._flatten_action.layout:
                low, high = (0, 1) if part.kind == "one-hot" else (-np.inf, np.inf)
                name = "action" if part.name == "observation" else f"action.{part.name}"
                width = part.stop - part.start
                added.append((f"previous {name}", part.kind, [low] * width, [high] * width))
        if self.reward:
            added.append(("previous reward", "values", [-np.inf], [np.inf]))
        return self.append(space, added)

    def apply(self, values: Any, rows: Rows, state: Any) -> Any:
        out = self._flatten(values)
        later = self.count(state, rows).nonzero()[0]
        if self.action and len(later):
            try:
                action = self._flatten_action(self._actions.take(rows.action, later))
            except RowError as error:
                raise RowError(later[error.entry], f"{error.problem}. It is the last action") from None
            out[later, self._start : self._start + action.shape[1]] = action
        if self.reward:
            out[later, -1] = rows.reward[later]
        return out


class AgentId(_Appending, family="observation", name="agent_id"):
    """Append a one-hot of the agent's place in `possible_agents` to the flattened observation."""

    def setup(self, space: Space, context: Context) -> Space:
        count = _count_agents(context)
        return self.append(space, [("agent", "agent id", [0] * count, [1] * count)])

    def apply(self, values: Any, rows: Rows, state: Any) -> Any:
        out = self._flatten(values)
        _mark_agents(rows.agent, rows.index, self._start, out)
        return out


class Pad(_Appending, family="observation", name="pad"):
    """Pad each agent's vector with zeros to the width of the widest.

    All padded agents then declare the same float32 space, so one policy can serve them.
    """

    def setup(self, space: Space, context: Context) -> Space:
        _count_agents(context)
        for peer in context.peers:
            if not isinstance(peer, spaces.Box) or len(peer.shape) != 1:
                raise ConfigError(f"needs vectors, but an agent's space is {describe(peer)}. Put flatten before it.")
        widest = max(peer.shape[0] for peer in context.peers)
        missing = [0] * (widest - space.shape[0])
        self.append(space, [("padding", "padding", missing, missing)] if missing else [])
        lows = [np.pad(peer.low, (0, widest - peer.shape[0])) for peer in context.peers]
        highs = [np.pad(peer.high, (0, widest - peer.shape[0])) for peer in context.peers]
        return box(np.min(lows, axis=0), np.max(highs, axis=0), np.float32)

    def apply(self, values: Any, rows: Rows, state: Any) -> Any:
        return self._flatten(values)


def _count_agents(context: Context) -> int:
    if not context.agents:
        raise ConfigError("is for the agents of a multi-agent env, and there are none here. Remove the stage.")
    return len(context.agents)


@kernel
def _count_steps(seen: np.ndarray, index: np.ndarray, steps: np.ndarray) -> None:
    """For each entry, how many observations its row had before it."""
    for entry in range(len(index)):
        steps[entry] = seen[index[entry]]
        seen[index[entry]] += 1


@kernel
def _tell_time(steps: np.ndarray, limit: int, remaining: bool, normalize: bool, out: np.ndarray) -> None:
    for entry in range(len(steps)):
        time = limit - min(steps[entry], limit) if remaining else min(steps[entry], limit)
        out[entry, -1] = time / limit if normalize else time


@kernel
def _mark_agents(agent: np.ndarray, index: np.ndarray, start: int, out: np.ndarray) -> None:
    for entry in range(len(index)):
        out[entry, start + agent[index[entry]]] = 1
