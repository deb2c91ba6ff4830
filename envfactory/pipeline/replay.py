"""The live chains on recorded steps. Pieces of episodes stand in for envs, so that many are stepped at once."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from envfactory.arrays import NamedArrays, Tree
from envfactory.errors import ConfigError, DataError
from envfactory.pipeline.chain import LAST, RANDOM, Chain, Link
from envfactory.pipeline.groups import BoundStage
from envfactory.pipeline.recorded import ACTIONS, Steps
from envfactory.pipeline.row_layout import REWARDS, RowLayout
from envfactory.spaces.nest import Nest, nest_of
from envfactory.spaces.structure import is_array
from envfactory.stages import random
from envfactory.stages.rows import Rows

_PIECE = 16  # steps; a stage with a short memory is given an episode in pieces, each after the steps before it
_FEWEST_PIECES = 256  # in a smaller batch, a call costs more than its arithmetic, so pieces are cut shorter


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
        self.learns, self.info_keys = bool(layout.learn), layout.info_keys
        self.raw_actions = self.rows.raw_actions if self.rows.group is not layout.plan.state else None

    def stages(self, with_rewards: bool) -> list[BoundStage]:
        return [link.bound for link in (*self.rows.observing.links, *(self._rewarding if with_rewards else ()))]

    def needing_history(self, with_rewards: bool) -> list[str]:
        return [bound.spec.path for bound in self.stages(with_rewards) if bound.stage.memory()]

    def showing(self, field: str) -> list[str]:
        """The stages that show the last of the `actions`, or of the `rewards`."""
        return [
            bound.spec.path
            for bound in self.stages(with_rewards=False)
            if (bound.stage.needs_action if field == ACTIONS else bound.stage.needs_reward)
        ]

    def observe(self, values: Tree, starts: np.ndarray, actions: Tree = None, rewards: Tree = None) -> Tree:
        """The policy's `actions` and the raw `rewards` lead to every observation but an episode's first."""
        count, last = len(self.rows.raw_observations.split(values)[0]), {}
        if not count:
            return self.rows.observations.zeros(0)
        if self.rows.keeps_last:
            later, given = np.delete(np.arange(count), starts), {"reward": rewards}
            if actions is not None:
                given |= zip(self.rows.actions.names, self.rows.actions.split(actions), strict=True)
            for name, initial in self.rows.initial_last().items():
                last[name] = np.repeat(initial[None], count, axis=0)
                if given.get(name) is not None:
                    last[name][later] = given[name]
        for link, source, target in self._observing:
            values = self._run(link, source, target, values, starts, last, {})
        return values if self._observing else self.rows.observations.copy(values)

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


def reward_together(parts: Sequence[tuple[Replay, Steps]]) -> list[np.ndarray]:
    """The rewards of each of several agents, stage by stage, since a stage may pool them."""
    rewards = [np.array(steps.rewards) for _, steps in parts]
    for spec in parts[0][0]._layout.plan.blueprint.stacks["rewards"] if parts else ():
        links = {
            place: link
            for place, (replay, _) in enumerate(parts)
            for link in replay._rewarding
            if link.bound.spec is spec and len(rewards[place])
        }
        if any(link.stage.spans_agents for link in links.values()):
            pooled = _pool(next(iter(links.values())), [parts[place] for place in links], [rewards[at] for at in links])
            for place, own in zip(links, pooled, strict=True):
                rewards[place] = own
            continue
        for place, link in links.items():
            replay, steps = parts[place]
            if missing := [key for key in link.stage.info_keys if key not in steps.info]:
                raise ConfigError(f"{spec.path} needs {missing[0]} from each step's info. Add it to the data's infos.")
            rewards[place] = replay._run(link, REWARDS, REWARDS, rewards[place], steps.starts, {}, steps.info)
    return rewards


def _pool(link: Link, parts: Sequence[tuple[Replay, Steps]], rewards: Sequence[np.ndarray]) -> np.ndarray:
    """Each step stands in for an env."""
    layout, spec, count = parts[0][0]._layout, link.bound.spec, len(rewards[0])
    team = [agent for group in layout.plan.groups if spec in group.specs for agent in group.agents]
    if len(parts) < len(team):
        raise ConfigError(
            f"{spec.path} needs the rewards of {', '.join(map(str, team))}. Give transform all of them, in dicts by "
            "agent, or switch it off."
        )
    if not all(np.array_equal(steps.ends, parts[0][1].ends) for _, steps in parts):
        raise DataError(f"{spec.path} needs agents that are present in the same steps, and these come or go apart.")
    places = np.repeat([replay.rows.places[0] for replay, _ in parts], count)
    rows = Rows(layout.library, np.arange(len(places)), places, count)
    return Chain([link.bound], REWARDS, REWARDS, rows).run(np.concatenate(rewards), {}).reshape(-1, count)


def _pieces(starts: np.ndarray, count: int, memory: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each begins, where its outputs start to count, and where it stops. The longest comes first."""
    kept_from = begins = starts = np.unique(starts[starts < count])
    if memory < math.inf:
        length = max(min(_PIECE, count // _FEWEST_PIECES), 2 * int(memory))
        kept_from = np.union1d(starts, np.arange(0, count, length))
        episodes = starts[np.searchsorted(starts, kept_from, side="right") - 1]
        begins = np.maximum(kept_from - int(memory), episodes)
    stops = np.append(kept_from[1:], count)
    order = np.argsort(begins - stops, kind="stable")
    return begins[order], kept_from[order], stops[order]


def _digest(nest: Nest, values: Tree) -> int:
    """Other data gets other random numbers, and yet no state changes."""
    pairs = zip(nest.leaves, nest.split(values), strict=True)
    return zlib.crc32(b"".join(batch[:_PIECE].tobytes() for leaf, batch in pairs if is_array(leaf)))
