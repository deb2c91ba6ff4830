"""What a replay buffer holds: the values that enter the first stage with statistics, which never go stale."""

import numpy as np

from envfactory.arrays import Tree
from envfactory.errors import ConfigError
from envfactory.pipeline.chain import Chain
from envfactory.pipeline.plan import REWARD_SPACE, BoundStage
from envfactory.pipeline.row_layout import RowLayout
from envfactory.spaces.nest import Nest, nest_of
from envfactory.stages.normalize import MeanStd, NormalizeReward
from envfactory.stages.rows import Rows

OBSERVATIONS, REWARDS = "observations", "rewards"


class Cut:
    """A stack in two parts. `before` runs as a value is stored, and `after` as it is sampled.

    Where `obstacle` says why it can't be cut at the first statistics, all of it is `before`.
    """

    def __init__(self, layout: RowLayout, stack: str) -> None:
        self._layout, self._stack, rows = layout, stack, layout.groups[0]
        self._all: list[BoundStage] = getattr(rows.group, stack)
        running = [bound for bound in self._all if layout.runs(bound) and not bound.stage.idle]
        place = next((place for place, bound in enumerate(running) if bound.statistics), len(running))
        self.before, self.after = running[:place], running[place:]
        self.shown = nest_of(rows.group.observation_space if stack == OBSERVATIONS else REWARD_SPACE)
        self.entering = nest_of(self.after[0].before) if self.after else self.shown
        self.obstacle = self._find_obstacle()
        if self.obstacle:
            self.before, self.after, self.entering = running, [], self.shown

    def _find_obstacle(self) -> str | None:
        groups = self._layout.groups
        learning = [bound for rows in groups for bound in getattr(rows.group, self._stack) if bound.statistics]
        if len(groups) > 1 and learning:
            return f"{learning[0].path} is not one stage for all agents"
        for bound in self.after:
            if not self._runs_alone(bound):
                return f"{bound.path} needs more than one stored step"
        if not _holds(self.shown, self.entering):
            return f"the stages after {self.after[0].path} change the shape or the dtype"
        return None

    def _runs_alone(self, bound: BoundStage) -> bool:
        stage = bound.stage
        by_agent = len(self._layout.agents) > 1 and (stage.depends_on_agent or stage.spans_agents)
        return not (stage.memory() or stage.draws_random or stage.info_keys or by_agent)

    def first_that_needs_more(self, stages: list[BoundStage]) -> BoundStage | None:
        """More than the value itself, such as its past."""
        return next((bound for bound in stages if not self._runs_alone(bound)), None)

    def watch(self, at_start: bool = False) -> "Watch":
        """The values at the cut, or before any stage."""
        rows = self._layout.groups[0]
        if at_start:
            place, nest = 0, rows.raw_observations
        else:
            place, nest = self._all.index(self.after[0]), self.entering
        earlier = rows.taps.get((self._stack, place))
        if isinstance(earlier, Watch):
            return earlier
        watch = Watch(nest, rows.count, earlier)
        self._layout.tap(rows, self._stack, place, watch)
        return watch

    def run(self, stages: list[BoundStage], values: Tree) -> Tree:
        """These stages with today's statistics, on values with any leading axes. No state changes."""
        if not stages:
            return self.shown.map(np.array, values)
        source, target = nest_of(stages[0].before), nest_of(stages[-1].after)
        given = [np.asarray(leaf) for leaf in source.split(values)]
        flat = [leaf.reshape(-1, *space.shape) for leaf, space in zip(given, source.leaves, strict=True)]
        count = len(flat[0])
        rows = Rows(self._layout.library, np.arange(count), np.zeros(count, int), count)
        chain = Chain(stages, source, target, rows)
        chain.learn = False
        state = {key: arrays for link in chain.links for key, arrays in link.new_state(count).items()}
        found = target.split(chain.run(source.read(source.join(flat), count), state))
        return target.join([leaf.reshape(like.shape) for leaf, like in zip(found, given, strict=True)])

    def undo(self, values: Tree) -> Tree:
        """The inverse of `after`, but for what it clipped."""
        if not self.after:
            return self.shown.map(np.array, values)
        stage, statistics = self.after[0].stage, self.after[0].statistics
        if len(self.after) > 1 or not (isinstance(stage, MeanStd | NormalizeReward) and statistics):
            raise ConfigError(f"{self.after[-1].path} can't be undone. Use get_original_obs or get_original_reward.")
        moments = statistics.shown()
        if isinstance(stage, NormalizeReward):
            return values * np.sqrt(moments["var"] + stage.epsilon)
        pick = stage.selection.pick
        leaves = [
            leaf * np.sqrt(var + stage.epsilon) ** stage.scale + mean * stage.center
            for leaf, mean, var in zip(pick(values), pick(moments["mean"]), pick(moments["var"]), strict=True)
        ]
        return stage.selection.replace(values, leaves)


class Watch:
    """A tap. A step in which episodes end shows it their last values, and then the first of those that follow."""

    def __init__(self, nest: Nest, count: int, other_tap: Tree) -> None:
        self._nest, self._count, self._other_tap = nest, count, other_tap
        self.latest = nest.zeros(count)
        self.stepped: Tree = None  # the first batch since it was set to None

    def __call__(self, values: Tree, rows: Rows) -> None:
        if self._other_tap:
            self._other_tap(values, rows)
        if len(rows.index) == self._count:
            self.latest = self._nest.copy(values)
        else:
            self.latest = self._nest.copy(self.latest)
            self._nest.put(self.latest, rows.index, values)
        if self.stepped is None:
            self.stepped = self.latest


def _holds(buffer: Nest, values: Nest) -> bool:
    """SB3 makes its buffers for the space that the policy sees."""
    return buffer.paths == values.paths and all(
        room.shape == leaf.shape and (room.dtype == np.float32 or np.can_cast(leaf.dtype, room.dtype))
        for room, leaf in zip(buffer.leaves, values.leaves, strict=True)
    )
