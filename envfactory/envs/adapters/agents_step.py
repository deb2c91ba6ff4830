"""The step of agents that move together and that come and go, and of their global state."""

from typing import NamedTuple

import numpy as np

from envfactory.arrays import Array, Arrays, Tree
from envfactory.envs.backends.agents import OBSERVED, REWARD, STAYING, TERMINATED, TRUNCATED
from envfactory.pipeline import step
from envfactory.pipeline.lineup import ADAPTER, EPISODES, Lineup, State


def observe(
    lineup: Lineup,
    state: State,
    raw: step.Batches,
    rewards: Array,
    info: Arrays,
    first: Array,
    absent: Array,
    seen: Array,
) -> tuple[State, Tree]:
    """An agent that arrives may be paid at once, though it has not acted."""
    return step.observe(lineup, state, step.Step(raw, rewards, info, first, absent, waiting=first, unseen=~seen))


def start(
    lineup: Lineup, state: State, raw: step.Batches, resetting: Array, first: Array, seen: Array
) -> tuple[State, step.Batches]:
    """Of the rows whose env is reset, those that are not `first` arrive later."""
    state = step.restart(lineup, step.abandon(state, resetting), first)
    return step.show(lineup, state, raw, first & seen, unchanged=~resetting)


def show_state(lineup: Lineup, state: State, raw: Tree, first: Array, seen: Array) -> tuple[State, tuple[()]]:
    return step.start(lineup, state, raw, first, seen)[0], ()


class Moved(NamedTuple):
    """A step of many games. `filler` and `done` have a flag for each env, and the rest an entry for each row."""

    shown: step.Batches
    rewards: Array
    terminated: Array
    truncated: Array
    ended: step.Ended
    filler: Array
    done: Array


def start_games(lineup: Lineup, state: State, raw: step.Batches, report: Array, envs: Array) -> tuple[State, Tree]:
    """These envs of a backend have been reset, and `report` is its word on each agent."""
    resetting, seen = _by_row(lineup, envs), _line(lineup, report, OBSERVED) != 0
    first = resetting & (seen | (_line(lineup, report, STAYING) != 0))
    state, shown = start(lineup, state, raw, resetting, first, seen)
    return state | {ADAPTER: {"active": lineup.library.where(resetting, seen, state[ADAPTER]["active"])}}, shown


def move_games(lineup: Lineup, state: State, raw: step.Batches, report: Array, info: Arrays) -> tuple[State, Moved]:
    """All envs of a backend have stepped, or under `next_step` those whose games were over have been reset."""
    seen, staying, *flags = (_line(lineup, report, line) != 0 for line in (OBSERVED, STAYING, TERMINATED, TRUNCATED))
    waiting, filler = state[EPISODES]["over"], _all_over(lineup, state)
    first, rewards = waiting & (seen | staying), lineup.library.cast(_line(lineup, report, REWARD), "float64")
    state, absent = step.abandon(state, _by_row(lineup, filler)), waiting & ~first
    state, (shown, paid) = observe(lineup, state, raw, rewards, info, first, absent, seen)
    state, ended = step.end(lineup, state, ~absent & ~staying, False)
    done = _all_over(lineup, state) & ~filler
    return state | {ADAPTER: {"active": seen}}, Moved(shown, paid, flags[0], flags[1], ended, filler, done)


def _all_over(lineup: Lineup, state: State) -> Array:
    xp = lineup.library.xp
    return xp.all(xp.reshape(state[EPISODES]["over"], (-1, lineup.num_envs)), axis=0)


def _by_row(lineup: Lineup, envs: Array) -> Array:
    xp = lineup.library.xp
    return xp.reshape(xp.broadcast_to(envs, (len(lineup.agents), lineup.num_envs)), (-1,))


def _line(lineup: Lineup, report: Array, line: int) -> Array:
    xp, places = lineup.library.xp, np.array([lineup.plan.places[agent] for agent in lineup.agents])
    return xp.reshape(xp.take(xp.permute_dims(report[:, line], (1, 0)), lineup.library.constant(places), axis=0), (-1,))
