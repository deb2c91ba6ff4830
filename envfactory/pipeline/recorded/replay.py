"""One agent's stages on recorded steps, one stage after another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from envfactory.arrays import HOST, Tree
from envfactory.errors import ConfigError, DataError, RowError
from envfactory.pipeline.groups import BoundStage
from envfactory.pipeline.lineup import Lineup, repeated
from envfactory.pipeline.recorded.batches import Batches
from envfactory.pipeline.recorded.layouts import Steps
from envfactory.pipeline.recorded.names import ACTIONS
from envfactory.stages.rows import Rows


class Replay:
    """Takes episodes end to end on the first axis. `starts` are the places of their first steps, in order.

    `lineup` has one row, and says whether to learn. Without `new_seed`, equal data gets equal random numbers.
    """

    def __init__(self, lineup: Lineup, new_seed: Callable[[], int] | None = None) -> None:
        self.new_seed = new_seed
        self.lineup, self.part, self.learns = lineup, lineup.parts[0], bool(lineup.learn)
        self.batches = {bound: Batches(lineup, bound, new_seed) for bound in self.stages(with_rewards=True)}
        self.fitted = [bound for bound in self.part.acting if bound.stage.learns_in_fit]
        self.raw_actions = self.part.raw_actions if self.part.group is not lineup.plan.state else None

    def stages(self, with_rewards: bool) -> list[BoundStage]:
        return [*self.part.observing, *(self.part.rewarding if with_rewards else ())]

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
        part = self.part
        count, last = len(part.raw_observations.split(values)[0]), {}
        if not count:
            return part.observations.zeros(0)
        if part.keeps_last:
            later, last = np.delete(np.arange(count), starts), repeated(part.initial_last(), count)
            if rewards is not None:
                last["reward"][later] = rewards
            if actions is not None:
                part.actions.put(part.actions.join([last[name] for name in part.actions.names]), later, actions)
        for bound in part.observing:
            values = self.batches[bound].run(values, starts, last if bound.stage.sees_last_step else None)
        return values if part.observing else part.observations.copy(part.observations.read(values, count))

    def invert(self, actions: Tree) -> Tree:
        """Recorded actions, from the env's side to the policy's."""
        for bound in reversed(self.part.acting):
            actions = _inverted(bound, actions)
        return self.part.actions.copy(actions)

    def fit(self, actions: Tree, count: int) -> None:
        """Each stage that `learns_in_fit` learns from recorded actions as they reach it from the env."""
        rows, acting = Rows(HOST, self.part.places.repeat(count), count, np.ones(count, bool)), self.part.acting
        for bound in reversed(acting[acting.index(self.fitted[0]) :]):
            if bound.statistics and bound.stage.learns_in_fit:
                values = actions if bound.entry is None else actions[bound.entry]
                with _naming(bound):
                    bound.statistics.fit(values, repeated(bound.stage.initial_state(), count), rows)
            actions = _inverted(bound, actions)


def _inverted(bound: BoundStage, actions: Tree) -> Tree:
    statistics = bound.statistics.arrays(bound.statistics.snapshot()[0], HOST) if bound.statistics else {}
    with _naming(bound):
        if (key := bound.entry) is None:
            return bound.stage.invert(actions, statistics)
        return actions | {key: bound.stage.invert(actions[key], statistics)}


@contextmanager
def _naming(bound: BoundStage) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{bound.spec.path} {error}") from None
    except RowError as error:
        raise DataError(f"{bound.spec.path}: the action of step {error.entry} {error.problem}") from None


def reward_together(parts: Sequence[tuple[Replay, Steps]]) -> list[np.ndarray]:
    """The rewards of each of several agents, stage by stage, since a stage may pool them."""
    rewards = [np.array(steps.rewards) for _, steps in parts]
    for spec in parts[0][0].lineup.plan.blueprint.stacks["rewards"] if parts else ():
        bounds = {
            place: bound
            for place, (replay, _) in enumerate(parts)
            for bound in replay.part.rewarding
            if bound.spec is spec and len(rewards[place])
        }
        if any(bound.stage.spans_agents for bound in bounds.values()):
            pooled = _pool(
                next(iter(bounds.values())), [parts[place] for place in bounds], [rewards[at] for at in bounds]
            )
            for place, own in zip(bounds, pooled, strict=True):
                rewards[place] = own
            continue
        for place, bound in bounds.items():
            replay, steps = parts[place]
            if missing := [key for key in bound.stage.info_keys if key not in steps.info]:
                raise ConfigError(f"{spec.path} needs {missing[0]} from each step's info. Add it to the data's infos.")
            rewards[place] = replay.batches[bound].run(rewards[place], steps.starts, info=steps.info)
    return rewards


def _pool(bound: BoundStage, parts: Sequence[tuple[Replay, Steps]], rewards: Sequence[np.ndarray]) -> np.ndarray:
    """Each step stands in for an env."""
    lineup, spec, count = parts[0][0].lineup, bound.spec, len(rewards[0])
    team = [agent for group in lineup.plan.groups if spec in group.specs for agent in group.agents]
    if len(parts) < len(team):
        raise ConfigError(
            f"{spec.path} needs the rewards of {', '.join(map(str, team))}. Give transform all of them, in dicts by "
            "agent, or switch it off."
        )
    if not all(np.array_equal(steps.ends, parts[0][1].ends) for _, steps in parts):
        raise DataError(f"{spec.path} needs agents that are present in the same steps, and these come or go apart.")
    places = np.repeat([replay.part.places[0] for replay, _ in parts], count)
    return bound.stage.forward(np.concatenate(rewards), {}, {}, Rows(HOST, places, count))[0].reshape(-1, count)
