"""What real steps show: dead features, clipping that eats the signal, and an env that breaks its own bounds."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from envfactory.config.advice import Advice, unsilenced
from envfactory.config.advice.layout import Layout
from envfactory.config.settings import WarningName
from envfactory.pipeline.lineup import Look
from envfactory.pipeline.plan import REWARD_SPACE, BoundStage, Group
from envfactory.pipeline.runner import Runner
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Path, Space, bounds, describe, dotted, is_array, row_bytes
from envfactory.stages.elementwise import Clip
from envfactory.stages.normalize import MeanStd, Statistical
from envfactory.stages.params import format_value
from envfactory.stages.rewards import ClipReward

_ENOUGH = 100  # samples before saying that something never, or mostly, happens
_HELD_ROWS, _HELD_BYTES = 1024, 2**20
_MOST_LISTED = 8


class _Tap:
    """Keeps each element's range, and how often it was beyond `cut`. Batches are gathered, and looked at together."""

    def __init__(self, space: Space) -> None:
        self.nest, self._held = nest_of(space), list[Any]()
        self._room = self._capacity = min(_HELD_ROWS, _HELD_BYTES // max(row_bytes(space), 1))
        self.count = 0
        self.cut: tuple[float, float] | None = None
        self.low: dict[Path, Any] = {}
        self.high: dict[Path, Any] = {}
        self.beyond: dict[Path, Any] = {}

    def look(self, values: Any, rows: np.ndarray) -> None:
        self._held.append(values)
        self._room -= len(rows)
        if self._room <= 0:
            self.settle()

    def settle(self) -> None:
        if not self._held:
            return
        leaves = self.nest.split(self.nest.concatenate(self._held))
        self._held, self._room, self.count = [], self._capacity, self.count + len(leaves[0])
        for path, leaf, batch in zip(self.nest.paths, self.nest.leaves, leaves, strict=True):
            if is_array(leaf):
                self.low[path] = np.minimum(batch.min(axis=0), self.low.get(path, batch[0]))
                self.high[path] = np.maximum(batch.max(axis=0), self.high.get(path, batch[0]))
                if self.cut:
                    outside = (batch < self.cut[0]) | (batch > self.cut[1])
                    self.beyond[path] = self.beyond.get(path, 0) + outside.sum(axis=0)


class _Watch:
    """One group's taps, and what they show."""

    def __init__(self, group: Group, start: int) -> None:
        """Observations are seen from after `start` stages, which workers have run."""
        self._group, self._layout, self._start = group, Layout(group), start
        self.observations: dict[int, _Tap] = {}
        self.rewards: dict[int, _Tap] = {}
        steps = group.observations
        # A running mean makes even a constant wobble, so features are judged before the first.
        self._features = next(
            (place for place, step in enumerate(steps) if isinstance(step.stage, MeanStd)), len(steps)
        )
        for place in (start, self._features):
            self._tap(self.observations, steps, place, group.raw_observation_space)
        for place in range(len(group.rewards) + 1) if group.rewards else ():
            self._tap(self.rewards, group.rewards, place, REWARD_SPACE)
        self._clipping = [
            *self._tap_clips(self.observations, steps, group.raw_observation_space),
            *self._tap_clips(self.rewards, group.rewards, REWARD_SPACE),
        ]

    @staticmethod
    def _tap(taps: dict[int, _Tap], steps: Sequence[BoundStage], place: int, raw: Space) -> _Tap:
        return taps.setdefault(place, _Tap(steps[place - 1].after if place else raw))

    def _tap_clips(
        self, taps: dict[int, _Tap], steps: Sequence[BoundStage], raw: Space
    ) -> Iterator[tuple[BoundStage, _Tap]]:
        for place, step in enumerate(steps):
            stage = step.stage
            if isinstance(stage, Clip | ClipReward):
                tap, cut = self._tap(taps, steps, place, raw), stage.interval
            elif isinstance(stage, Statistical) and stage.clip is not None and math.isfinite(stage.clip):
                tap, cut = self._tap(taps, steps, place + 1, raw), (-stage.clip * (1 - 1e-6), stage.clip * (1 - 1e-6))
            else:
                continue
            if tap.cut is None:
                tap.cut = cut
                yield step, tap

    def findings(self) -> Iterator[Advice]:
        for tap in [*self.observations.values(), *self.rewards.values()]:
            tap.settle()
        yield from self._outside_space()
        if self.observations[self._start].count >= _ENOUGH:
            yield from self._constant_features()
            yield from self._mostly_clipped()
            yield from self._equal_rewards()

    def _outside_space(self) -> Iterator[Advice]:
        tap = self.observations[self._start]
        for path, leaf in zip(tap.nest.paths, tap.nest.leaves, strict=True):
            if path in tap.low:
                least, most = tap.low[path], tap.high[path]
                if (outside := ~((least >= bounds(leaf)[0]) & (most <= bounds(leaf)[1]))).any():
                    yield Advice(
                        "outside_space",
                        f"The env declares {describe(leaf)}, but {_elements(path, outside)} ranged from "
                        f"{least[outside].min():.6g} to {most[outside].max():.6g}. Stages and learners trust the "
                        "declared bounds: mend the env's space.",
                    )

    def _constant_features(self) -> Iterator[Advice]:
        tap, layout = self.observations[self._features], self._layout
        for path, labels in layout.labels[self._features].items():
            constant = np.asarray(tap.low[path] == tap.high[path])
            # Some pixels and categories are always still. That is news only when a whole part is.
            varying = np.isin(labels, labels[~constant])
            dead = (
                constant
                & (layout.where(labels, ("values",)) | ~varying)
                & ~layout.where(labels, ("agent id", "padding"))
            )
            if dead.any():
                yield Advice(
                    "constant_features",
                    f"{_elements(path, dead)} never varied in {tap.count:,} observations, so a policy learns nothing "
                    "from it. If that is no accident, drop it with take or select.",
                )

    def _mostly_clipped(self) -> Iterator[Advice]:
        for step, tap in self._clipping:
            is_reward = step.spec.stack == "rewards"
            for path in [()] if is_reward else step.stage.selection.paths:  # type: ignore[attr-defined]
                share = np.asarray(tap.beyond.get(path, 0) / max(tap.count, 1))
                if (mostly := share > 0.5).any():
                    what = "the reward" if is_reward else _elements(path, mostly)
                    fix = f"{step.spec.path}.clip=null" if isinstance(step.stage, Statistical) else f"~{step.spec.path}"
                    reason = f"{step.spec.path} held {what} at its bound {share[mostly].min():.0%} of the time or more."
                    yield Advice("mostly_clipped", reason, (fix,))

    def _equal_rewards(self) -> Iterator[Advice]:
        for place, step in enumerate(self._group.rewards):
            before, after = self.rewards[place], self.rewards[place + 1]
            if after.count and before.low[()] < before.high[()] and after.low[()] == after.high[()]:
                reason = (
                    f"{step.spec.path} turned every reward, from {before.low[()]:.4g} to {before.high[()]:.4g}, into "
                    f"{after.low[()]:.4g}. A learner can't tell good steps from bad."
                )
                yield Advice("equal_rewards", reason, (f"~{step.spec.path}",))


def _elements(path: Path, chosen: np.ndarray) -> str:
    name, places = dotted(("observation", *path)), np.flatnonzero(chosen).tolist()
    if chosen.all():
        return name
    if chosen.ndim > 1 or len(places) > _MOST_LISTED:
        return f"{name}, in {len(places):,} of its {chosen.size:,} values,"
    return name + format_value(places)


class Health:
    """Give `watch` to an env as its watcher, step the env, then ask for the `findings`."""

    def __init__(self) -> None:
        self._watches: dict[str, _Watch] = {}

    def watch(self, runner: Runner) -> None:
        looks: dict[tuple[Group, str, int], Look] = {}
        for part in runner.lineup.parts:
            watch = self._watches[part.group.name] = _Watch(part.group, part.ahead)
            for stack, taps in (("observations", watch.observations), ("rewards", watch.rewards)):
                looks |= {(part.group, stack, place): tap.look for place, tap in taps.items()}
        runner.change(taps=looks)

    def findings(self, silence: Sequence[WarningName]) -> list[Advice]:
        several = len(self._watches) > 1
        found = [
            Advice(one.name, f"For {name}: {one.reason}", one.fix) if several else one
            for name, watch in self._watches.items()
            for one in watch.findings()
        ]
        return unsilenced(found, silence)
