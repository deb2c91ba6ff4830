"""The one step, as pure functions from a state to the next, in any array library.

An adapter calls `act` before its simulator moves, `observe` after it, and `end` for the episodes that then ended.
Observations and actions are tuples by group. Rewards and masks are for the rows of all groups.
"""

import sys
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from envfactory.arrays import Array, Arrays, Mask, Tree, both, either, negated
from envfactory.compiler import trees
from envfactory.errors import DataError, RowError, note_stage
from envfactory.pipeline import metrics
from envfactory.pipeline.lineup import ADDED, EPISODES, LAST, RANDOM, SHOWN, SKIPPED, STATISTICS, Lineup, Part, State
from envfactory.pipeline.plan import BoundStage
from envfactory.stages.normalize import increased
from envfactory.stages.rewards import Team
from envfactory.stages.rows import Rows

Batches = tuple[Tree, ...]


class Step(NamedTuple):
    """What a simulator gave. A row with no flag is in the middle of its episode."""

    observations: Batches
    rewards: Array
    info: Arrays | None  # the entries that reward stages and metrics read; with None, rewards come out as NaN
    first: Mask = False  # this observation starts an episode, so its reward is no transition
    absent: Mask = False  # takes no part in this step
    waiting: Mask = False  # took no action, so its reward counts only if there is one, and not as a step
    unseen: Mask = False  # has a reward, but no observation


class Ended(NamedTuple):
    """The games that a step ended. Other rows hold 0."""

    rows: Array
    returns: Array
    lengths: Array
    metrics: Arrays


def act(lineup: Lineup, state: State, actions: Batches, present: Mask = True) -> tuple[State, Batches]:
    """From the policy's actions to the env's, which mean nothing in the rows that are not present."""
    state, sent = dict(state), []
    for part, given in zip(lineup.parts, actions, strict=True):
        own = _own(lineup, part, present)
        sent.append(run_stages(lineup, part, part.acting, state, given, own))
        if part.keeps_last:
            last = dict(zip(part.actions.names, part.actions.split(given), strict=True))
            _keep(lineup, state, part.prefix + LAST, last, own)
    return state, tuple(sent)


def observe(lineup: Lineup, state: State, step: Step) -> tuple[State, tuple[Batches, Array]]:
    """The observations and rewards as the policy gets them. Rewards go first, since an observation may show them."""
    state, rewards = pay(lineup, restart(lineup, state, step.first), step)
    state, shown = show(lineup, state, step.observations, negated(either(step.absent, step.unseen)))
    return state, (shown, rewards)


def restart(lineup: Lineup, state: State, first: Mask, keep_histories: bool = False) -> State:
    """These rows start an episode with their next observation. Only a game that is resumed keeps its totals."""
    if first is False:
        return state
    library, state, episodes = lineup.library, dict(state), state[EPISODES]
    for part in () if keep_histories else lineup.parts:
        for key, initial in part.initial.items():
            constants = {name: library.constant(value) for name, value in initial.items()}
            _keep(lineup, state, key, constants, _own(lineup, part, first))
    if lineup.on_restart and not keep_histories:
        library.call_python(lineup.on_restart, first)
    others = ~first
    counting = others | episodes["resuming"]
    flags = {name: episodes[name] & others for name in ("over", "resuming")}
    totals = {name: library.zero_unless(counting, array) for name, array in episodes.items() if name not in flags}
    return state | {EPISODES: totals | flags}


def pay(lineup: Lineup, state: State, step: Step) -> tuple[State, Array]:
    """Sums the raw returns, and runs the reward stages. Rows that are paid nothing get 0."""
    library, state, episodes = lineup.library, dict(state), state[EPISODES]
    paid = moved = negated(either(either(step.first, step.waiting), step.absent))
    if step.waiting is not False:
        paid = either(moved, both(step.waiting, step.rewards != 0))
    _keep(lineup, state, EPISODES, {"returns": episodes["returns"] + step.rewards}, paid)
    _keep(lineup, state, EPISODES, {"lengths": episodes["lengths"] + 1}, moved)
    rewards = {part: _own(lineup, part, step.rewards) for part in lineup.parts}
    for part in lineup.parts:
        if part.keeps_last:
            _keep(lineup, state, part.prefix + LAST, {"reward": rewards[part]}, _own(lineup, part, paid))
    if step.info is None:
        return state, step.rewards * np.nan
    state[EPISODES] = state[EPISODES] | metrics.added(library, lineup.metrics, episodes, step.info, moved)
    due = {part: _own(lineup, part, paid) for part in lineup.parts}
    entries = step.info
    if lineup.spans_agents:  # an agent that only its team pays has no info, which adds nothing
        entries = trees.mapped(partial(library.zero_unless, paid), entries)
    for parts, stages in lineup.rewarding:
        info = {key: _of_all(lineup, parts, column) for key, column in entries.items()}
        given, present = (_joined(lineup, [by_part[part] for part in parts]) for by_part in (rewards, due))
        values = run_stages(lineup, parts[0], stages, state, given, present, info, parts[1:])
        rewards |= _by_part(parts, values)
        if isinstance(team := stages[0].stage, Team) and team.absent and not isinstance(present, bool):
            due |= _by_part(parts, present | _left(lineup, state, parts, present))
    return state, library.zero_unless(_joined(lineup, [*due.values()]), _joined(lineup, [*rewards.values()]))


def _left(lineup: Lineup, state: State, parts: Sequence[Part], present: Array) -> Array:
    """The rows that have played in a game which goes on for others of these parts."""
    xp, by_env = lineup.library.xp, (-1, lineup.num_envs)
    played = xp.reshape(_of_all(lineup, parts, state[EPISODES]["lengths"] > 0), by_env)
    return xp.reshape(played & xp.any(xp.reshape(present, by_env), axis=0), (-1,))


def show(
    lineup: Lineup, state: State, observations: Batches, seen: Mask = True, unchanged: Mask = False
) -> tuple[State, Batches]:
    """Rows that are not `seen` keep their histories. They show zeros, or if `unchanged` what they showed last."""
    library, state, shown = lineup.library, dict(state), []
    for part, values in zip(lineup.parts, observations, strict=True):
        nest, present, key = part.observations, _own(lineup, part, seen), part.prefix + SHOWN
        leaves = nest.split(run_stages(lineup, part, part.observing, state, values, present))
        named = {name: library.zero_unless(present, leaf) for name, leaf in zip(nest.names, leaves, strict=True)}
        if key in state:
            _keep(lineup, state, key, named, negated(_own(lineup, part, unchanged)))
        shown.append(nest.join([state.get(key, named)[name] for name in nest.names]))
    return state, tuple(shown)


def start(lineup: Lineup, state: State, observations: Tree, first: Array, seen: Mask) -> tuple[State, Tree]:
    """A reset of some rows of a lone group. Those that are not `seen` show what they showed last."""
    state, (shown,) = show(lineup, restart(lineup, state, first), (observations,), seen, unchanged=negated(seen))
    return state, shown


def end(lineup: Lineup, state: State, last: Array, goes_on: Mask) -> tuple[State, Ended]:
    """These rows' episodes are over, and so are their games, but for those that go on after a lost life."""
    episodes, ended = state[EPISODES], both(last, negated(goes_on))
    flags = {"over": episodes["over"] | last, "resuming": either(episodes["resuming"], both(last, goes_on))}
    totals = [lineup.library.zero_unless(ended, episodes[name]) for name in ("returns", "lengths")]
    measured = metrics.values(lineup.library, lineup.metrics, episodes)
    measured = {key: lineup.library.zero_unless(ended, values) for key, values in measured.items()}
    return state | {EPISODES: episodes | flags}, Ended(ended, totals[0], totals[1], measured)


def unmeasured(lineup: Lineup, state: State, games: Array) -> tuple[State, Array]:
    """For each metric, whether no agent gave a value in one of these envs."""
    xp, counts = lineup.library.xp, [state[EPISODES][metrics.parts_of(key)[1]] for key in lineup.metrics]
    given = xp.any(xp.reshape(xp.stack(counts), (len(counts), -1, lineup.num_envs)) > 0, axis=1)
    return state, xp.any(games & ~given, axis=1)


def abandon(state: State, rows: Array) -> State:
    """These rows are being reset to a new game, even if they had only lost a life."""
    episodes, others = state[EPISODES], ~rows
    counts = {name: episodes[name] * others for name in episodes if name == "lengths" or name.endswith("/count")}
    return state | {
        EPISODES: episodes | counts | {"over": episodes["over"] | rows, "resuming": episodes["resuming"] & others}
    }


def run_stages(
    lineup: Lineup,
    part: Part,
    stages: Sequence[BoundStage],
    state: State,
    values: Tree,
    present: Mask = True,
    info: Arrays | None = None,
    also: Sequence[Part] = (),
) -> Tree:
    """Run them in order on the rows of a part, and of `also`. It replaces their entries in `state`."""
    places = np.concatenate([one.places for one in (part, *also)]) if also else part.places
    for bound in stages:
        rows = Rows(lineup.library, places, lineup.num_envs, present)
        if bound.stage.info_keys:
            rows.info = info or {}
        try:
            if bound.entry is None:
                values = _run_stage(lineup, part, bound, state, values, rows)
            else:
                values = values | {bound.entry: _run_stage(lineup, part, bound, state, values[bound.entry], rows)}
        except RowError as error:
            raise DataError(f"{bound.spec.path}: {lineup.row_name(part, error.entry)} {error.problem}") from None
        except Exception as error:
            note_stage(error, bound.spec.path)
            raise
    return values


def _run_stage(lineup: Lineup, part: Part, bound: BoundStage, state: State, values: Tree, rows: Rows) -> Tree:
    stage, key, offered, statistics = bound.stage, part.prefix + bound.path, rows.present, {}
    if stage.sees_last_step:
        last = state[part.prefix + LAST]
        rows.action, rows.reward = part.actions.join([last[name] for name in part.actions.names]), last["reward"]
    own = state.get(key, {})
    if bound.statistics:
        shared = lineup.statistics[bound.statistics]
        learn = bound not in lineup.plan.frozen if lineup.learn is None else lineup.learn
        if stage.learns_in_fit:
            bound.require_fit()
            learn = False
        elif learn or own or lineup.library.checks:  # a NaN in the state would reach the statistics later
            rows.present = both(offered, stage.usable(values, rows))
        if learn:
            _learn(bound, shared, state, *_pooled(lineup, values, own, rows))
        if learn and (skipped := state.get(shared + SKIPPED)):
            state[shared + SKIPPED] = {"rows": skipped["rows"] + rows.xp.count_nonzero(both(offered, ~rows.present))}
        statistics = state[shared + STATISTICS]
    if stage.draws_random:
        rows.stream = state[key + RANDOM]
    values, new = stage.forward(values, own, statistics, rows)
    if own:
        _keep(lineup, state, key, new, rows.present)
    if stage.draws_random:
        _keep(lineup, state, key + RANDOM, {"draws": rows.stream["draws"]}, offered)
    return values


def _learn(bound: BoundStage, key: str, state: State, values: Tree, own: Arrays, rows: Rows) -> None:
    for kept in (key + STATISTICS, key + ADDED):
        if old := state.get(kept):
            new = bound.stage.update(values, own, old, rows)
            if "count" not in new:
                new |= increased(old, "count", rows.library.count(rows.present))
            state[kept] = old | new


def _pooled(lineup: Lineup, values: Tree, own: Arrays, rows: Rows) -> tuple[Tree, Arrays, Rows]:
    """The rows of the whole mapped axis, so that any stage's own `update` pools them."""
    if lineup.axis_name is None:
        return values, own, rows
    gather = partial(sys.modules["jax"].lax.all_gather, axis_name=lineup.axis_name, tiled=True)
    everyone = Rows(rows.library, rows.agents, rows.num_envs, gather(rows.present))
    everyone.info = trees.mapped(gather, rows.info)
    if rows.reward is not None:
        everyone.action, everyone.reward = trees.mapped(gather, (rows.action, rows.reward))
    return trees.mapped(gather, values), trees.mapped(gather, own), everyone


def _keep(lineup: Lineup, state: State, key: str, new: Arrays, rows: Mask) -> None:
    """The other rows hold what they held."""
    old = state[key]
    state[key] = old | {name: lineup.library.where(rows, array, old[name]) for name, array in new.items()}


def _own(lineup: Lineup, part: Part, values: Array | Mask) -> Array | Mask:
    """A lone group has all rows, however many a batch has."""
    return values if len(lineup.parts) == 1 or isinstance(values, bool) else values[part.span]


def _of_all(lineup: Lineup, parts: Sequence[Part], values: Array | Mask) -> Array | Mask:
    if values is None or isinstance(values, bool):
        return values
    return _joined(lineup, [_own(lineup, part, values) for part in parts])


def _joined(lineup: Lineup, arrays: list[Array | Mask]) -> Array | Mask:
    return arrays[0] if len(arrays) == 1 or isinstance(arrays[0], bool) else lineup.library.xp.concat(arrays)


def _by_part(parts: Sequence[Part], values: Array) -> dict[Part, Array]:
    """The inverse of `_joined`."""
    if len(parts) == 1:
        return {parts[0]: values}
    stops = list(accumulate(part.count for part in parts))
    return {part: values[stop - part.count : stop] for part, stop in zip(parts, stops, strict=True)}
