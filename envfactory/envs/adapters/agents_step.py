"""The step of agents that move together and that come and go, and of their global state."""

from envfactory.arrays import Array, Arrays, Tree
from envfactory.pipeline import step
from envfactory.pipeline.lineup import Lineup, State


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
