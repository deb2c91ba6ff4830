"""A simulator's frames as episodes: the time limit, the frame skip and the restart, as pure functions."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from envfactory.arrays import Array, Mask, Tree, both, either
from envfactory.compiler import trees
from envfactory.envs.accelerated.simulator import Frame, Info, Simulator, World
from envfactory.envs.backends.agents import INFOS, REPORT
from envfactory.pipeline import metrics
from envfactory.stages.wrapper import limit_when_skipping


class Progress(NamedTuple):
    world: World
    elapsed: Array  # frames since each env started
    playing: Array | None  # in a game, a flag for each env and agent


class Sight(NamedTuple):
    observations: Tree
    info: Info


class Outcome(NamedTuple):
    """A game is dressed as `AgentsAsEnv` has it: its rewards and flags are in `info`, and it terminates when over."""

    now: Sight
    last: Sight  # before any env restarted
    rewards: Array
    terminated: Array
    truncated: Array


@dataclass(eq=False)
class Episodes:
    simulator: Simulator
    count: int
    limit: int | None  # the most frames in an episode
    skip: int  # frames for each action
    summed: Collection[str]  # the entries of `info` that add up over a skip
    scored: metrics.Metrics

    def __post_init__(self) -> None:
        self._library, self._agents = self.simulator.library, self.simulator.possible_agents
        self._xp, self.max_steps = self._library.xp, limit_when_skipping(self.limit, self.skip)

    def start(self, seed: Any) -> tuple[Progress, Sight]:
        return self._started(None, self._xp.ones(self.count, dtype=self._xp.bool, device=self._library.device), seed)

    def restart(self, progress: Progress, sight: Sight, rows: Array, seed: Any = None) -> tuple[Progress, Sight]:
        """These envs start anew. The others stay as they are, as do the entries of `info` that a start lacks."""
        new, first = self._started(progress.world, rows, seed)
        playing = None if progress.playing is None else progress.playing | rows[:, None]
        sight = Sight(*self.overlaid(rows, first, sight))
        return Progress(new.world, self._library.zero_unless(~rows, progress.elapsed), playing), sight

    def step(self, progress: Progress, actions: Tree) -> tuple[Progress, Outcome]:
        acting = True if progress.playing is None else progress.playing
        progress, frame = self._frame(progress, actions, acting)
        if self.skip > 1:
            frame = frame._replace(info=self._added(frame.info, None))
            progress, frame = self.simulator.repeat(self.skip - 1, partial(self._go_on, actions), (progress, frame))
        observations, rewards, terminated, truncated, info = frame
        if progress.playing is not None:
            info = self._dressed(info, rewards, terminated, truncated, acting, progress.playing)
            terminated = ~self._xp.any(progress.playing, axis=1)
            rewards, truncated = self._xp.zeros_like(rewards[:, 0]), self._xp.zeros_like(terminated)
        last, over = Sight(observations, info), terminated | truncated
        progress, now = self.simulator.if_any(over, lambda held: self.restart(*held, over), (progress, last))
        return progress, Outcome(now, last, rewards, terminated, truncated)

    def _started(self, world: World, rows: Array, seed: Any) -> tuple[Progress, Sight]:
        world, observations, info = self.simulator.reset(world, rows, seed)
        elapsed, playing = self._xp.zeros_like(rows, dtype=self._xp.int32), None
        if self._agents:
            playing = self._xp.stack([self._xp.ones_like(rows)] * len(self._agents), axis=1)
            info = self._dressed(info, ~playing, ~playing, ~playing, playing, playing)
        return Progress(world, elapsed, playing), Sight(observations, info)

    def _frame(self, progress: Progress, actions: Tree, acting: Mask) -> tuple[Progress, Frame]:
        """Those that are not `acting` are paid nothing, and don't end again."""
        world, frame = self.simulator.step(progress.world, actions)
        elapsed = progress.elapsed + 1
        late = self._xp.zeros_like(frame.terminated)
        if self.limit:
            late = late | ((elapsed[:, None] if self._agents else elapsed) >= self.limit)
        terminated, truncated = both(acting, frame.terminated), both(acting, either(frame.truncated, late))
        playing = acting & ~(terminated | truncated) if self._agents else None
        rewards = self._library.zero_unless(acting, frame.rewards)
        return Progress(world, elapsed, playing), Frame(frame.observations, rewards, terminated, truncated, frame.info)

    def _go_on(self, actions: Tree, held: tuple[Progress, Frame]) -> tuple[Progress, Frame]:
        """A later frame of a skip. Whoever has ended keeps the observation and the `info` of that moment."""
        progress, old = held
        acting = ~(old.terminated | old.truncated) if progress.playing is None else progress.playing
        progress, new = self._frame(progress, actions, acting)
        summed = self._added(new.info, old.info)
        if self._agents:
            envs, own = self._xp.any(acting, axis=1), {one: acting[:, at] for at, one in enumerate(self._agents)}
            observations = tuple(map(self.overlaid, [*own.values(), envs], new.observations, old.observations))
            info = {key: self.overlaid(own.get(key, envs), summed[key], entry) for key, entry in old.info.items()}
        else:
            observations, info = self.overlaid(acting, (new.observations, summed), (old.observations, old.info))
        flags = old.terminated | new.terminated, old.truncated | new.truncated
        return progress, Frame(observations, old.rewards + new.rewards, *flags, info)

    def _added(self, info: Info, earlier: Info | None) -> Info:
        """With the sums and the tallies of a skip's frames so far."""
        added, library = dict(info), self._library
        for key, entry in info.items():
            if key in self._agents:
                added[key] = self._added(entry, earlier and earlier[key])
            if key in self.summed:
                added[key] = library.cast(entry, "float64") + (earlier[key] if earlier else 0)
            if key in self.scored and math.prod(entry.shape) == self.count:  # otherwise the adapter refuses it
                column = library.cast(self._xp.reshape(entry, (-1,)), "float64")
                tally = earlier or dict.fromkeys(metrics.parts_of(key), self._xp.zeros_like(column))
                added |= metrics.added(library, {key: self.scored[key]}, tally, {key: column})
        return added

    def overlaid(self, rows: Array, new: Tree, old: Tree) -> Tree:
        """Laid out as `old`, with these rows of whatever `new` has too."""
        fresh = dict(trees.leaves(new))
        chosen = [self._library.where(rows, fresh[at], leaf) if at in fresh else leaf for at, leaf in trees.leaves(old)]
        return trees.refilled(old, chosen)

    def _dressed(self, info: Info, *report: Array) -> Info:
        return {REPORT: self._xp.stack([self._library.cast(row, "float32") for row in report], axis=1), INFOS: info}
