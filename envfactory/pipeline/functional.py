"""A pipeline as pure functions of its state, for any array library."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from envfactory.arrays import Array, Library, NamedArrays, Tree
from envfactory.errors import DataError
from envfactory.pipeline.chain import SKIPPED, STATISTICS, State
from envfactory.pipeline.driver import Boundaries, Driver
from envfactory.pipeline.plan import Group, Plan
from envfactory.pipeline.row_layout import REWARDS, RowLayout
from envfactory.spaces.nest import Nest
from envfactory.spaces.structure import is_array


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

    def __init__(self, plan: Plan, members: Mapping[Group, Sequence[Hashable]], learn: bool) -> None:
        self._plan, self._members, self._learn = plan, members, learn
        self._layouts: dict[Hashable, RowLayout] = {}
        self._actions = self._layout(np.zeros(0)).groups[0].actions

    def init(self, rows: int, like: Array = None, seed: int | None = None) -> State:
        """A new state, as dicts of arrays, with the pipeline's statistics as they are now.

        Args:
            rows: How many rows each batch will have.
            like: Any array of the library and on the device to use. The default is NumPy.
            seed: For random stages. The default is the config's.

        Examples:
            >>> sorted(env.pipeline.functional().init(8)["filters.mean_std.statistics"])
            ['count', 'mean', 'var']
        """
        if rows < 1:
            raise DataError(f"rows is {rows}; a batch has at least one")
        layout = self._layout(np.zeros(0) if like is None else like)
        state = layout.new_state(rows) | current_statistics(layout)
        if self._learn:
            state |= {link.key + SKIPPED: {"rows": np.array(0)} for link in layout.links if link.bound.statistics}
        state = {key: {name: layout.library.from_numpy(x) for name, x in one.items()} for key, one in state.items()}
        seeds = np.random.SeedSequence(self._plan.seed if seed is None else seed).generate_state(rows)
        layout.seed(state, seeds.tolist())
        return state

    def observe(
        self, state: State, observation: Tree, reward: Array, first: Array, info: Mapping[str, Array] | None = None
    ) -> tuple[State, Tree, Array]:
        """Return the next state, and the observations and rewards as the policy gets them.

        Args:
            state: From `init`, or from the last call. It is not changed.
            observation: A batch of raw observations.
            reward: The raw reward that came with each.
            first: True where the observation starts an episode. The reward there is no transition, and comes out as 0.
            info: An array for each key that a reward stage reads. If they lack it, or need other agents, rewards
                come out as NaN.

        Examples:
            >>> f = env.pipeline.functional()
            >>> f.observe(f.init(2), np.zeros((2, 3)), np.ones(2), np.array([True, True]))[2]
            array([0., 0.])
        """
        driver = Driver(self._layout(first), dict(state))
        layout, library, nest = driver.layout, driver.layout.library, driver.groups[0].raw_observations
        if first.ndim != 1:
            raise DataError(f"first has shape {tuple(first.shape)}, but must have one flag for each row")
        batches = {"reward": reward} | _batches(nest, observation)
        _check_library("first", first, batches | _arrays(state))
        observation, raw = nest.conform(library, observation), REWARDS.conform(library, reward)
        _check_rows("first", first, batches | _arrays(state, by_row=True))
        columns = None
        if not layout.spans_agents and all(key in (info or {}) for key in layout.info_keys):
            columns = {key: REWARDS.conform(library, (info or {})[key]) for key in layout.info_keys}
        [shown], paid, _ = driver.step([observation], raw, Boundaries(library.cast(first, "bool")), columns)
        return driver.state, shown, library.like_float(paid, reward)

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
        like, batches = self._actions.split(action)[0], _batches(self._actions, action)
        driver = Driver(self._layout(like), dict(state))
        _check_library("the action", like, batches | _arrays(state))
        action = self._actions.conform(driver.layout.library, action)
        _check_rows("the action", like, batches | _arrays(state, by_row=True))
        sent = driver.act(driver.groups[0], action)
        return driver.state, sent

    def store(self, state: State) -> None:
        """Replace the pipeline's statistics with those in a state, so that they can be saved or followed.

        Args:
            state: One that has learnt.

        Examples:
            >>> f = env.pipeline.functional(learn=True)
            >>> f.store(f.init(1))
        """
        self._plan.refuse_if_following()
        for group in self._members:
            for path, statistics in group.statistics.items():
                if named := state.get(path + STATISTICS):
                    library = Library.of(named["count"], live=False)
                    statistics.set(statistics.read_named({name: library.to_numpy(x) for name, x in named.items()}))

    def _layout(self, like: Array) -> RowLayout:
        """Kept, so that a compiler finds the one that `init` made and does not trace its making."""
        if (key := Library.key_of(like)) not in self._layouts:
            self._layouts[key] = pure_layout(RowLayout(self._plan, self._members), Library.of(like, False), self._learn)
        return self._layouts[key]


def pure_layout(one_row: RowLayout, library: Library, learn: bool) -> RowLayout:
    """Its one row then stands for any number."""
    one_row.groups[0].span = slice(None)
    one_row.link(library, learn)
    return one_row


def current_statistics(layout: RowLayout) -> State:
    return {link.key + STATISTICS: kept.current(Library()) for link in layout.links if (kept := link.bound.statistics)}


def _batches(nest: Nest, values: Tree) -> NamedArrays:
    parts = zip(nest.names, nest.leaves, nest.split(values), strict=True)
    return {name: batch for name, leaf, batch in parts if is_array(leaf)}


def _arrays(state: State, by_row: bool = False) -> NamedArrays:
    """One array of the state, which `init` made as it did all the others."""
    for key, arrays in state.items():
        if not (by_row and key.endswith((STATISTICS, SKIPPED))):
            for array in arrays.values():
                if getattr(array, "ndim", 0):
                    return {"state from init": array}
    return {}


def _check_library(name: str, like: Array, others: NamedArrays) -> None:
    wanted = Library.key_of(like)
    for other, array in others.items():
        found = Library.key_of(array)
        if found != wanted and (wanted[0], found[0]) != ("jax", "numpy"):  # JAX takes NumPy's arrays as they are
            raise DataError(
                f"the {other} is on {found[0]}, but {name} is on {wanted[0]}. "
                "Give arrays of one library and device, and one of them to init as `like`."
            )


def _check_rows(name: str, like: Array, others: NamedArrays) -> None:
    """Unequal batches would broadcast in silence."""
    for other, batch in others.items():
        if batch.shape[0] != like.shape[0]:
            raise DataError(f"the {other} has {batch.shape[0]} rows, but {name} has {like.shape[0]}")
