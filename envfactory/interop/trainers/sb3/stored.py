"""What a replay buffer holds: the values that enter the first stage with statistics, which never go stale."""

import functools
import math

import numpy as np

from envfactory.arrays import HOST, Tree
from envfactory.errors import ConfigError
from envfactory.pipeline.lineup import Lineup, Look
from envfactory.pipeline.plan import REWARD_SPACE, BoundStage, Group
from envfactory.pipeline.recorded.batches import Batches
from envfactory.pipeline.runner import Runner
from envfactory.spaces.nest import Nest, nest_of
from envfactory.stages.history import FrameStack, Windowed
from envfactory.stages.normalize import MeanStd, NormalizeReward

OBSERVATIONS, REWARDS, ACTIONS = "observations", "rewards", "actions"
_PADDING = np.finfo(np.float32).min  # marks a frame from before the episode, which no statistics may touch


class Window:
    """A `frame_stack` or a `delay` in a cut's `after`. The buffer holds each frame that it shows, as that entered."""

    def __init__(self, stages: list[BoundStage], place: int, stage: Windowed) -> None:
        self.earlier, self.bound, self.later, self.stage = stages[:place], stages[place], stages[place + 1 :], stage
        self.depth, self.places = int(stage.memory()) + 1, stage.selection.places
        # Counted from the oldest, which is the one that a delay shows.
        self.shown = list(range(0, self.depth, stage.dilation)) if isinstance(stage, FrameStack) else [0]
        pairs = zip(self.places, map(stage.padding_of, stage.selection.leaves), strict=True)
        self.paddings = {place: padding for place, padding in pairs if padding is not None}

    @classmethod
    def among(cls, stages: list[BoundStage]) -> "Window | None":
        for place, bound in enumerate(stages):
            if isinstance(bound.stage, Windowed) and not bound.stage.draws_random:
                return cls(stages, place, bound.stage)
        return None

    def can_be_stored(self, buffer: Nest) -> bool:
        """The earlier stages must need no past of the entries that it leaves out, and padding needs a float to mark."""
        selection = self.stage.selection
        apart = selection.whole or all(one.stage.selects_keys or one.entry is not None for one in self.earlier)
        if not (apart and selection.nest.paths == buffer.paths):
            return False
        return not self.paddings or any(buffer.leaves[place].dtype == np.float32 for place in self.places)


class Cut:
    """A stack in two parts. `before` runs as a value is stored, and `after` as it is sampled.

    Where `obstacle` says why it can't be cut at the first statistics, and how to mend that, all of it is `before`.
    """

    def __init__(self, runner: Runner, stack: str) -> None:
        self._runner, self._plan, self._stack = runner, runner.lineup.plan, stack
        self._batches: dict[BoundStage, Batches] = {}
        group = self._plan.groups[0]
        self.with_statistics = [bound for one in self._plan.groups for bound in self._running(one) if bound.statistics]
        running = self._running(group)
        place = next((place for place, bound in enumerate(running) if bound.statistics), len(running))
        self.before, self.after = running[:place], running[place:]
        self.shown = nest_of(group.observation_space if stack == OBSERVATIONS else REWARD_SPACE)
        self.entering = nest_of(self.after[0].before) if self.after else self.shown
        self.window = Window.among(self.after)
        self.obstacle = self._find_obstacle()
        if self.obstacle:
            self.before, self.after, self.entering, self.window = running, [], self.shown, None

    def _running(self, group: Group) -> list[BoundStage]:
        return [bound for bound in getattr(group, self._stack) if self._plan.runs(bound) and not bound.stage.idle]

    def _find_obstacle(self) -> str | None:
        if not self.with_statistics:
            return None
        first = self.with_statistics[0].spec.path
        if self._stack == ACTIONS:
            return f"{first} changes what a stored action means. Remove it"
        if len(self._plan.groups) > 1:
            return f"{first} is not one stage for all agents, and a sample does not say whose it is. Remove it"
        others = self.window.earlier + self.window.later if self.window else self.after
        if found := self.first_that_needs_more(others):
            reason = "needs more than the stored value"
        elif not self._fits_buffer():
            found = next(filter(_changes_form, others[:0:-1]), others[0])
            reason = "changes the size or the dtype, so the buffer can't hold the values before it"
        elif self.window and not self.window.can_be_stored(self.shown):
            found, reason = self.window.bound, "shows frames that can't be stored apart"
        else:
            return None
        return f"{found.spec.path} {reason}. " + ("Remove it" if found is others[0] else f"Put it before {first}")

    def _fits_buffer(self) -> bool:
        """SB3 makes its buffers for the space that the policy sees."""
        frames = dict.fromkeys(self.window.places, len(self.window.shown)) if self.window else {}
        return self.shown.paths == self.entering.paths and all(
            math.prod(room.shape) == math.prod(leaf.shape) * frames.get(place, 1)
            and (room.dtype == np.float32 or np.can_cast(leaf.dtype, room.dtype))
            for place, (room, leaf) in enumerate(zip(self.shown.leaves, self.entering.leaves, strict=True))
        )

    def first_that_needs_more(self, stages: list[BoundStage]) -> BoundStage | None:
        """More than the value itself, such as its past."""
        for bound in stages:
            stage = bound.stage
            by_agent = len(self._plan.places) > 1 and (stage.depends_on_agent or stage.spans_agents)
            if stage.memory() or stage.draws_random or stage.info_keys or by_agent:
                return bound
        return None

    def is_learning(self) -> bool:
        return not self._plan.frozen.issuperset(one for one in self.with_statistics if not one.stage.learns_in_fit)

    def statistics(self) -> list[bytes]:
        """To tell whether they have changed."""
        return [bound.statistics.snapshot()[0].tobytes() for bound in self.with_statistics if bound.statistics]

    def watch(self, at_start: bool = False) -> "Watch":
        """The values that enter the first stage with statistics, or the first of all, in rows by agent and then env."""
        lineup = self._runner.lineup
        watch, taps = Watch(lineup.parts[0].raw_observations if at_start else self.entering, lineup.count), {}
        for part in lineup.parts:
            stages = getattr(part.group, self._stack)
            cuts = (place for place, bound in enumerate(stages) if bound in self.with_statistics)
            key = part.group, self._stack, 0 if at_start else next(cuts, len(stages))
            earlier = lineup.taps.get(key)
            if isinstance(earlier, functools.partial) and isinstance(earlier.func, Watch):
                return earlier.func
            in_sb3 = part.places * lineup.num_envs + np.arange(part.count) % lineup.num_envs
            taps[key] = functools.partial(watch, in_sb3, earlier)
        self._runner.change(taps={**lineup.taps, **taps})
        return watch

    def run(self, stages: list[BoundStage], values: Tree) -> Tree:
        """These stages with today's statistics, on a batch. No state changes."""
        for bound in stages:
            if bound not in self._batches:
                group = self._plan.groups[0]
                self._batches[bound] = Batches(Lineup(self._plan, {group: group.agents[:1]}, learn=False), bound)
            values = self._batches[bound].run(values)
        return values

    def sampled(self, stored: Tree) -> Tree:
        """What the policy would see today of stored values, which may have any leading axes."""
        given = [np.array(leaf) for leaf in self.shown.split(stored)]
        if not self.after:
            return self.shown.join(given)
        count = given[0].size // math.prod(self.shown.leaves[0].shape)
        frames = [x.reshape(count, -1, *leaf.shape) for x, leaf in zip(given, self.entering.leaves, strict=True)]
        if self.window:
            batch = self.run(self.window.later, self._through(self.window, frames))
        else:
            batch = self.run(self.after, self.entering.join([leaf[:, 0] for leaf in frames]))
        return self.shown.join([x.reshape(like.shape) for x, like in zip(self.shown.split(batch), given, strict=True)])

    def _through(self, window: Window, frames: list[np.ndarray]) -> Tree:
        """Each stored frame goes through the stages before the window, which then shows them."""
        nest, shape = window.stage.selection.nest, (len(frames[0]), len(window.shown))
        is_padding = np.zeros(shape, bool)
        for place in window.paddings:
            marked = (frames[place] == _PADDING).reshape(*shape, -1).any(axis=-1)
            frames[place][marked], is_padding = 0, is_padding | marked
        flat = [np.broadcast_to(leaf, shape + leaf.shape[2:]).reshape(-1, *leaf.shape[2:]) for leaf in frames]
        found = [
            x.reshape(*shape, *x.shape[1:]) for x in nest.split(self.run(window.earlier, self.entering.join(flat)))
        ]
        leaves = [leaf[:, -1] for leaf in found]
        for place in window.places:
            found[place][is_padding] = window.paddings.get(place, 0)
            past = np.zeros((shape[0], window.depth, *found[place].shape[2:]), found[place].dtype)
            past[:, window.shown] = found[place]
            leaves[place] = window.stage.show(past, {}, HOST)
        return nest.join(leaves)

    def undo(self, values: Tree) -> Tree:
        """The inverse of `after`, but for what it clipped."""
        if not self.after:
            return self.shown.map(np.array, values)
        stage, statistics = self.after[0].stage, self.after[0].statistics
        if len(self.after) > 1 or not (isinstance(stage, MeanStd | NormalizeReward) and statistics):
            raise ConfigError(f"{self.after[-1].path} can't be undone. Use get_original_obs or get_original_reward.")
        moments = statistics.arrays(statistics.snapshot()[0], HOST)
        deviation = stage.deviation(moments, HOST)
        if isinstance(stage, NormalizeReward):
            return values * deviation
        shown, pick = stage.show_statistics({"mean": moments["mean"], "deviation": deviation}), stage.selection.pick
        leaves = [
            leaf * factor**stage.scale + mean * stage.center
            for leaf, mean, factor in zip(pick(values), pick(shown["mean"]), pick(shown["deviation"]), strict=True)
        ]
        return stage.selection.replace(values, leaves)


class Watch:
    """A tap. A step in which episodes end shows it their last values, and then the first of those that follow."""

    def __init__(self, nest: Nest, count: int) -> None:
        self._nest, self._count = nest, count
        self.latest = nest.zeros(count)
        self.stepped: Tree = None  # the first batch since it was set to None

    def __call__(self, in_sb3: np.ndarray, other_tap: Look | None, values: Tree, rows: np.ndarray) -> None:
        if other_tap:
            other_tap(values, rows)
        if len(rows) == self._count:
            self.latest = values
        else:
            self.latest = self._nest.copy(self.latest)
            self._nest.put(self.latest, in_sb3[rows], values)
        if self.stepped is None:
            self.stepped = self.latest


class Originals:
    """The observations that enter a cut, with the frames that its window shows, in the buffer's shapes and dtypes."""

    def __init__(self, cut: Cut, count: int) -> None:
        self._rooms, self._count, self._watch = cut.shown, count, cut.watch()
        self._past: dict[int, np.ndarray] = {}  # by the place of each leaf in the window: (rows, depth, *shape)
        self._last_past = self._past
        if window := cut.window:
            self._shown, self._is_padded = window.shown, bool(window.paddings)
            for place in window.places:
                shape = (count, window.depth, *cut.entering.leaves[place].shape)
                self._past[place] = np.zeros(shape, cut.shown.leaves[place].dtype)

    def before_step(self) -> None:
        self._watch.stepped = None

    def after_step(self, done: np.ndarray) -> None:
        if self._past:
            stepped = self._rooms.split(self._watch.stepped)
            self._past = self._last_past = {
                place: np.concatenate([past[:, 1:], stepped[place][:, None].astype(past.dtype)], axis=1)
                for place, past in self._past.items()
            }
            if done.any():
                self.restart(done)

    def restart(self, rows: np.ndarray) -> None:
        first, self._past = self._rooms.split(self._watch.latest), {at: x.copy() for at, x in self._past.items()}
        for place, past in self._past.items():
            past[rows] = first[place][rows, None]
            if self._is_padded and past.dtype == np.float32:
                past[rows, :-1] = _PADDING

    def latest(self) -> Tree:
        return self._as_stored(self._watch.latest, self._past)

    def last(self) -> Tree:
        """As the step left them, before any row started again."""
        return self._as_stored(self._watch.stepped, self._last_past)

    def _as_stored(self, entering: Tree, past: dict[int, np.ndarray]) -> Tree:
        leaves = [past[at][:, self._shown] if at in past else x for at, x in enumerate(self._rooms.split(entering))]
        pairs = zip(leaves, self._rooms.leaves, strict=True)
        return self._rooms.join([x.astype(room.dtype).reshape(self._count, *room.shape) for x, room in pairs])


def _changes_form(bound: BoundStage) -> bool:
    before, after = ([(leaf.shape, leaf.dtype) for leaf in nest_of(one).leaves] for one in (bound.before, bound.after))
    return before != after
