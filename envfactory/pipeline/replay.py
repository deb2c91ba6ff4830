"""The live chains on recorded steps. Pieces of episodes stand in for envs, so that many are stepped at once."""

import math
import zlib

import numpy as np

from envfactory.arrays import NamedArrays, Tree
from envfactory.errors import ConfigError
from envfactory.pipeline.chain import LAST, RANDOM, Chain, Link
from envfactory.pipeline.row_layout import REWARDS, RowLayout
from envfactory.spaces.nest import Nest, nest_of
from envfactory.spaces.structure import is_array
from envfactory.stages import random
from envfactory.stages.rows import Rows

_PIECE = 16  # steps; a stage with a short memory is given an episode in pieces, each after the steps before it


class Replay:
    """Takes episodes end to end on the first axis. `starts` are the places of their first steps, in order.

    `layout` has one row, and says whether to learn.
    """

    def __init__(self, layout: RowLayout) -> None:
        self._layout, self.rows = layout, layout.groups[0]
        self._observing = [
            (link, nest_of(link.bound.before), nest_of(link.bound.after)) for link in self.rows.observing.links
        ]
        self._rewarding = [link for chain, _ in layout.rewarding for link in chain.links]

    def needing_history(self) -> list[str]:
        return [link.bound.spec.path for link in (*self.rows.observing.links, *self._rewarding) if link.stage.memory()]

    def observe(self, values: Tree, starts: np.ndarray, actions: Tree = None, rewards: Tree = None) -> Tree:
        """The policy's `actions` and the raw `rewards` lead to every observation but an episode's first."""
        count, last = len(self.rows.raw_observations.split(values)[0]), {}
        if self.rows.keeps_last:
            later = np.delete(np.arange(count), starts)
            given = dict(zip(self.rows.actions.names, self.rows.actions.split(actions), strict=True))
            for name, initial in self.rows.initial_last().items():
                last[name] = np.repeat(initial[None], count, axis=0)
                last[name][later] = given.get(name, rewards)
        for link, source, target in self._observing:
            values = self._run(link, source, target, values, starts, last, {})
        return values if self._observing else self.rows.observations.copy(values)

    def reward(self, rewards: np.ndarray, starts: np.ndarray, info: NamedArrays | None = None) -> np.ndarray:
        for link in self._rewarding if len(rewards) else ():
            path = link.bound.spec.path
            if link.stage.spans_agents:
                raise ConfigError(f"{path} needs the rewards of all agents, and this data has one's. Switch it off.")
            if missing := [key for key in link.stage.info_keys if key not in (info or {})]:
                raise ConfigError(f"{path} needs {missing[0]} from each step's info, which the data lacks. Add it.")
            rewards = self._run(link, REWARDS, REWARDS, rewards, starts, {}, info or {})
        return rewards if self._rewarding else rewards.copy()

    def invert(self, actions: Tree) -> Tree:
        """Recorded actions, from the env's side to the policy's."""
        for link in reversed(self.rows.acting.links):
            try:
                if (key := link.bound.entry) is None:
                    actions = link.stage.invert(actions)
                else:
                    actions = actions | {key: link.stage.invert(actions[key])}
            except ConfigError as error:
                raise ConfigError(f"{link.bound.spec.path} {error}") from None
        return self.rows.actions.copy(actions)

    def _run(
        self,
        link: Link,
        source: Nest,
        target: Nest,
        values: Tree,
        starts: np.ndarray,
        last: NamedArrays,
        info: NamedArrays,
    ) -> Tree:
        count, memory = len(source.split(values)[0]), link.stage.memory()
        if self._layout.learn and link.bound.statistics and link.initial:
            memory = math.inf  # its state feeds its statistics
        if memory:
            begins, kept_from, stops = _pieces(starts, count, memory)
        places, lanes = np.arange(count), len(begins) if memory else count
        rows = Rows(self._layout.library, places[:lanes], np.broadcast_to(self.rows.places, lanes), lanes)
        chain = Chain(
            [link.bound], source, target, rows, "", lambda row: f"row 0, step {places[row]}", self.rows.actions
        )
        chain.learn, state = self._layout.learn, link.new_state(lanes)
        if link.stage.numpy_only:
            link.stage.restart(state[link.key]["state"], rows.index)
        if link.stage.draws_random:
            seed = (self._layout.plan.seed or 0) + _digest(source, values)
            state[link.key + RANDOM]["key"] = random.streams([seed], rows.index, link.bound.path)
        if not memory:
            return chain.run(values, state | {LAST: last}, None, info)
        out, lengths = target.zeros(count), stops - begins
        for time in range(lengths[0]):
            while lengths[lanes - 1] <= time:
                lanes -= 1
            places = begins[:lanes] + time
            state[LAST] = {name: array[places] for name, array in last.items()}
            now = {key: array[places] for key, array in info.items()}
            index = rows.index[:lanes] if lanes < len(begins) else None
            result = chain.run(source.take(values, places), state, None, now, index)
            if time < memory < math.inf:
                kept = places >= kept_from[:lanes]
                places, result = places[kept], target.take(result, kept)
            target.put(out, places, result)
        return out


def _pieces(starts: np.ndarray, count: int, memory: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each begins, where its outputs start to count, and where it stops. The longest comes first."""
    kept_from = begins = starts = np.unique(starts[starts < count])
    if memory < math.inf:
        kept_from = np.union1d(starts, np.arange(0, count, max(_PIECE, 2 * int(memory))))
        episodes = starts[np.searchsorted(starts, kept_from, side="right") - 1]
        begins = np.maximum(kept_from - int(memory), episodes)
    stops = np.append(kept_from[1:], count)
    order = np.argsort(begins - stops, kind="stable")
    return begins[order], kept_from[order], stops[order]


def _digest(nest: Nest, values: Tree) -> int:
    """Other data gets other random numbers, and yet no state changes."""
    pairs = zip(nest.leaves, nest.split(values), strict=True)
    return zlib.crc32(b"".join(batch[:_PIECE].tobytes() for leaf, batch in pairs if is_array(leaf)))
