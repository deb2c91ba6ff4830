"""Unrelated raw transitions from a replay buffer, with no history, under any leading axes."""

import dataclasses
import math
from typing import Any

import numpy as np

from envfactory.arrays import Library, Tree, lies_on_host
from envfactory.compiler import trees
from envfactory.errors import ConfigError, DataError
from envfactory.pipeline.functional import Functional
from envfactory.pipeline.lineup import Lineup
from envfactory.pipeline.plan import REWARDS
from envfactory.pipeline.recorded.layouts import Steps
from envfactory.pipeline.recorded.replay import Replay, reward_together
from envfactory.spaces.nest import Nest
from envfactory.spaces.structure import is_array


class Draws:
    """Gives a new seed in each call, from the config's. A state dict has their count, once there are any."""

    KEY = "normalize/draws"

    def __init__(self, seed: int | None) -> None:
        self._entropy, self.count = np.random.SeedSequence(seed).entropy, 0

    def __call__(self) -> int:
        self.count += 1
        return int(np.random.SeedSequence(self._entropy, spawn_key=[self.count]).generate_state(1)[0])

    def saved(self) -> dict[str, np.ndarray]:
        return {self.KEY: np.array(self.count)} if self.count else {}


def sampling(one_row: Lineup, training: bool, draws: Draws) -> Replay:
    """With or without the stages of training, whatever the pipeline's env runs."""
    group, runs = one_row.parts[0].group, one_row.plan.runs
    stages = (*group.observations, *group.rewards)
    only = [bound for bound in stages if (training if bound.spec.when == "training" else runs(bound))]
    return Replay(dataclasses.replace(one_row, only=only), draws)


def run_transitions(replay: Replay, observations: Tree, rewards: Any) -> Any:
    """They come back in the library, and on the device, of the observations."""
    if needy := replay.needing_history(with_rewards=rewards is not None):
        raise ConfigError(
            f"normalize works on single transitions, but {', '.join(needy)} needs the episode's history. "
            "Store whole episodes, and use transform."
        )
    raw, shown = replay.part.raw_observations, replay.part.observations
    batch, axes = _as_batch(raw, observations)
    count, like = math.prod(axes), raw.split(batch)[0]
    if rewards is not None:
        rewards = rewards if hasattr(rewards, "reshape") else np.asarray(rewards)
        if (size := math.prod(rewards.shape)) != count:
            raise DataError(f"normalize was given {count} observations but {size} rewards")
    run = _on_host if lies_on_host(like) else _on_device
    seen, paid = run(replay, batch, None if rewards is None else rewards.reshape(count), count)
    library = Library.of(like)
    if not library.host:
        seen, paid = trees.mapped(library.adopt, (seen, paid))
    seen = shown.export(shown.map(lambda x: x.reshape(*axes, *x.shape[1:]), seen)) if axes else shown.first(seen)
    if rewards is None:
        return seen
    return seen, (paid if library.host else library.like_float(paid, library.adopt(rewards))).reshape(rewards.shape)


def _on_host(replay: Replay, batch: Tree, rewards: Any, count: int) -> tuple[Tree, Any]:
    batch = replay.part.raw_observations.read(batch, count)
    seen = replay.observe(batch, np.arange(count))
    if rewards is None:
        return seen, None
    steps = Steps(count, batch, False, None, None, REWARDS.read(rewards, count), np.ones(count, bool), {})
    return seen, reward_together([(replay, steps)])[0]


def _on_device(replay: Replay, batch: Tree, rewards: Any, count: int) -> tuple[Tree, Any]:
    lineup, like = replay.lineup, replay.part.raw_observations.split(batch)[0]
    if rewards is not None and (lineup.info_keys or lineup.spans_agents):
        raise ConfigError("a reward stage needs info or other agents' rewards, which normalize lacks. Use transform.")
    library, functional = Library.of(like), Functional(lineup)
    nobody = library.xp.zeros(count, dtype=library.xp.bool, device=library.device)
    given = library.cast(nobody, "float32") if rewards is None else library.adopt(rewards)
    seed = replay.new_seed() if replay.new_seed and any(bound.stage.draws_random for bound in lineup.stages) else None
    _, seen, paid = functional.observe(functional.init(count, like, seed), batch, given, nobody)
    return seen, None if rewards is None else paid


def _as_batch(nest: Nest, values: Tree) -> tuple[Tree, tuple[int, ...]]:
    """With its leading axes made one, and what they were."""
    if isinstance(values, list) and not values:
        return nest.zeros(0), (0,)
    given = [
        value if hasattr(value, "reshape") else np.array(value, None if is_array(leaf) else object)
        for leaf, value in zip(nest.leaves, nest.split(values), strict=True)
    ]
    axes = tuple(given[0].shape[: max(given[0].ndim - len(nest.leaves[0].shape or ()), 0)])
    for name, value in zip(nest.names, given, strict=True):
        if tuple(value.shape[: len(axes)]) != axes:
            raise DataError(f"the {name} has shape {tuple(value.shape)}, but {nest.names[0]} has leading axes {axes}")
    return nest.join([value.reshape(math.prod(axes), *value.shape[len(axes) :]) for value in given]), axes
