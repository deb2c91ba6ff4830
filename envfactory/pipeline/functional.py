"""A pipeline as pure functions of its state, for any array library."""

import copy
import sys
import uuid
from collections.abc import Hashable, Mapping
from functools import partial

import numpy as np

from envfactory.arrays import HOST, Array, Arrays, Library, Tree, to_numpy
from envfactory.compiler import trees
from envfactory.errors import DataError
from envfactory.pipeline import step, updates
from envfactory.pipeline.lineup import ADDED, EPISODES, SKIPPED, STATISTICS, Lineup, State, seeds_from
from envfactory.pipeline.plan import REWARDS
from envfactory.spaces.nest import Nest
from envfactory.spaces.structure import is_array

# A state that learns has the statistics that it started from, and a name for its samples in the ledger.
START, SOURCE = ".start", "source"


class Functional:
    """The stages of a pipeline with nothing hidden: each call takes a state and returns the next.

    Get one from `pipeline.functional()`. It takes NumPy, torch and JAX arrays, and never reads a value, so it can be
    compiled. For the same reason it can't refuse a NaN: such a row stays out of the statistics, and is counted in
    `state["<stage>.skipped"]["rows"]`.

    Examples:
        >>> f = env.pipeline.functional()
        >>> state = f.init(8)
        >>> state, observation, reward = f.observe(state, np.zeros((8, 3)), np.zeros(8), np.ones(8, bool))
        >>> state, command = f.act(state, np.zeros((8, 1)))
    """

    def __init__(self, one_row: Lineup) -> None:
        one_row = updates.as_it_is(one_row)
        self._one_row, self._plan, self._part = one_row, one_row.plan, one_row.parts[0]
        self._lineups: dict[Hashable, Lineup] = {}

    def init(self, rows: int, like: Array = None, seed: Array = None) -> State:
        """A new state, as dicts of arrays, with the pipeline's statistics as they are now.

        Args:
            rows: How many rows each batch will have.
            like: Any array of the library and on the device to use. The default is NumPy.
            seed: For random stages. The default is the config's. Under JAX it may be a traced integer.

        Examples:
            >>> sorted(env.pipeline.functional().init(8)["filters.mean_std.statistics"])
            ['count', 'mean', 'var']
        """
        if rows < 1:
            raise DataError(f"rows is {rows}; a batch has at least one")
        if getattr(seed, "shape", ()) or "key" in str(getattr(seed, "dtype", "")):
            raise DataError("seed must be one integer. From a key of JAX, draw it with jax.random.bits(key).")
        is_traced = "Tracer" in type(seed).__name__
        library = self._lineup(seed if is_traced else np.zeros(0) if like is None else like).library
        state = self._one_row.new_state(rows if self._one_row.count == 1 else None)
        if self._one_row.learn:
            state |= {key + SKIPPED: {"rows": np.array(0)} for key in self._one_row.statistics.values()}
        draw = partial(self._drawn, rows, library)
        drawn = trees.mapped(library.from_numpy, draw(0 if is_traced else self._plan.seed if seed is None else seed))
        if is_traced:  # so that a compiled `init` holds neither one name nor old statistics for ever
            drawn = sys.modules["jax"].pure_callback(draw, drawn, seed, vmap_method="sequential")
        state = trees.mapped(library.from_numpy, state)
        return state | {key: state.get(key, {}) | one for key, one in drawn.items()}

    def _drawn(self, rows: int, library: Library, seed: Array) -> State:
        """What differs from one `init` to the next, as NumPy arrays for that library."""
        streams = self._one_row.streams(seeds_from(seed if seed is None else int(seed), rows))
        host = copy.copy(HOST)
        host.has_float64 = library.has_float64
        keys = {key: {"key": one} for key, one in streams.items()}
        return keys | self._present_statistics(host) | self._new_source()

    def _named_alike(self, state: State) -> State:
        """All devices on the axis hold the same samples, which one name for them all keeps from counting twice."""
        if self._one_row.axis_name is None or SOURCE not in state:
            return state
        names = sys.modules["jax"].lax.all_gather(state[SOURCE]["name"], self._one_row.axis_name)
        return state | {SOURCE: {"name": names[0]}}

    def _new_source(self) -> State:
        is_needed = self._one_row.learn and self._one_row.statistics
        return {SOURCE: {"name": np.frombuffer(uuid.uuid4().bytes, np.int32).copy()}} if is_needed else {}

    def _present_statistics(self, library: Library) -> State:
        state: State = {}
        for statistics, key in self._one_row.statistics.items():
            state[key + STATISTICS] = statistics.arrays(total := statistics.snapshot()[0], library)
            if self._one_row.learn:
                added = statistics.nothing_added(library)
                state |= {key + ADDED: added} if added else {key + START: statistics.arrays(total, library)}
        return state

    def observe(
        self, state: State, observation: Tree, reward: Array, first: Array, info: Mapping[str, Array] | None = None
    ) -> tuple[State, Tree, Array]:
        """Return the next state, and the observations and rewards as the policy gets them.

        Args:
            state: From `init`, or from the last call. It is not changed.
            observation: A batch of raw observations.
            reward: The raw reward that came with each.
            first: True where the observation starts an episode. If one was under way, a reward there that is not 0 is
                that one's last, and under `autoreset: same_step` so is a 0. Any other comes out as 0.
            info: An array for each key that a reward stage reads. If they lack it, or need other agents, rewards
                come out as NaN.

        Examples:
            >>> f = env.pipeline.functional()
            >>> f.observe(f.init(2), np.zeros((2, 3)), np.ones(2), np.array([True, True]))[2]
            array([0., 0.])
        """
        lineup = self._lineup(first)
        library, nest = lineup.library, self._part.raw_observations
        if first.ndim != 1:
            raise DataError(f"first has shape {tuple(first.shape)}, but must have one flag for each row")
        batches = {"reward": reward} | _batches(nest, observation)
        _check_library("first", first, batches | _of_state(state))
        observation, raw = nest.conform(library, observation), REWARDS.conform(library, reward)
        _check_rows("first", first, batches | _of_state(state))
        columns, first = None, library.cast(first, "bool")
        if not lineup.spans_agents and all(key in (info or {}) for key in lineup.info_keys):
            columns = {key: REWARDS.conform(library, (info or {})[key]) for key in lineup.info_keys}
        nothing_to_close = state[EPISODES]["over"] if self._plan.same_step else state[EPISODES]["over"] | (raw == 0)
        state, paid = step.pay(lineup, state, step.Step((), raw, columns, absent=first & nothing_to_close))
        state = self._named_alike(state)
        state, (shown,) = step.show(lineup, step.restart(lineup, state, first), (observation,))
        state[EPISODES] = state[EPISODES] | {"over": library.xp.zeros_like(first)}
        return state, _owned(library, self._part.observations, shown), library.like_float(paid, reward)

    def act(self, state: State, action: Tree) -> tuple[State, Tree]:
        """Return the next state, and the actions as the env takes them.

        Args:
            state: From `observe`. It is not changed.
            action: A batch of the policy's actions.

        Examples:
            >>> f = env.pipeline.functional()
            >>> f.act(f.init(1), np.array([[3.5]]))[1]
            array([[2.]], dtype=float32)
        """
        nest = self._part.actions
        like, batches = nest.split(action)[0], _batches(nest, action)
        lineup = self._lineup(like)
        _check_library("the action", like, batches | _of_state(state))
        action = nest.conform(lineup.library, action)
        _check_rows("the action", like, batches | _of_state(state))
        state, (sent,) = step.act(lineup, state, (_owned(lineup.library, nest, action),))
        return state, _owned(lineup.library, self._part.raw_actions, sent)

    def store(self, state: State) -> None:
        """Add what a state has learnt to the pipeline's statistics, each sample once, however often this is called.

        Args:
            state: One that has learnt. Under `axis_name` it may also be those of all devices, stacked.

        Examples:
            >>> f = env.pipeline.functional(learn=True)
            >>> f.store(f.init(1))
        """
        self._plan.refuse_if_following()
        _of_state(state)
        if SOURCE not in state:
            return
        while (name := to_numpy(state[SOURCE]["name"])).ndim != 1:
            if self._one_row.axis_name is None or (name != name[0]).any():
                raise DataError("this is a batch of states, as vmap gives. Store each of them in turn.")
            state = trees.mapped(lambda each: to_numpy(each)[0], state)
        blocks = {}
        for statistics, key in self._one_row.statistics.items():
            block = statistics.learnt(state.get(key + START), state[key + STATISTICS], state.get(key + ADDED))
            known = statistics.snapshot()[1].get(name.tobytes(), block)
            if known[0] == block[0] and not np.allclose(known, block, rtol=1e-4):
                raise DataError(
                    "another state from the same init has been stored, with other samples. Call init for each, "
                    "which under vmap takes a seed for each."
                )
            blocks[statistics] = statistics.checked(block)
        for statistics, block in blocks.items():
            if block[0]:
                statistics.adopt(name.tobytes(), block)

    def fetch(self, state: State) -> State:
        """Return the state with the pipeline's present statistics, as after a `sync`, and with its own histories.

        Args:
            state: It is stored first, so that nothing which it has learnt is lost.

        Examples:
            >>> f = env.pipeline.functional(learn=True)
            >>> state = f.fetch(f.init(1))
        """
        if SOURCE in state:
            self.store(state)
        library = self._lineup(state[EPISODES]["over"]).library
        return state | self._present_statistics(library) | trees.mapped(library.from_numpy, self._new_source())

    def _lineup(self, like: Array) -> Lineup:
        """Its one row stands for any number. It is kept, so that a compiler finds the one that `init` made."""
        if (key := Library.key_of(like)) not in self._lineups:
            self._lineups[key] = self._one_row.on(Library.of(like, live=False))
        return self._lineups[key]


def _owned(library: Library, nest: Nest, batch: Tree) -> Tree:
    """The caller may write to it, and the state may hold the same array."""
    return nest.map(library.copy, batch)


def _batches(nest: Nest, values: Tree) -> Arrays:
    parts = zip(nest.names, nest.leaves, nest.split(values), strict=True)
    return {name: batch for name, leaf, batch in parts if is_array(leaf)}


def _of_state(state: State) -> Arrays:
    """One of its arrays, which `init` made as it did all the others."""
    if EPISODES not in state:
        raise DataError("this state is not whole. If release 0.1.0 made it, go on from `f.init(rows) | state`.")
    return {"state from init": state[EPISODES]["over"]}


def _check_library(name: str, like: Array, others: Arrays) -> None:
    wanted = Library.key_of(like)
    for other, array in others.items():
        found = Library.key_of(array)
        if found != wanted and (wanted[0], found[0]) != ("jax", "numpy"):  # JAX takes NumPy's arrays as they are
            raise DataError(
                f"the {other} is on {found[0]}, but {name} is on {wanted[0]}. "
                "Give arrays of one library and device, and one of them to init as `like`."
            )


def _check_rows(name: str, like: Array, others: Arrays) -> None:
    """Unequal batches would broadcast in silence."""
    for other, batch in others.items():
        if batch.shape[0] != like.shape[0]:
            raise DataError(f"the {other} has {batch.shape[0]} rows, but {name} has {like.shape[0]}")
