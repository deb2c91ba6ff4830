"""Holding a user's own stage to the promises that ours keep by construction."""

import copy

import numpy as np
from gymnasium import spaces

from envfactory.arrays import Array, NamedArrays, Tree
from envfactory.errors import ConfigError, DataError
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, is_array
from envfactory.stages.base import BuiltIn, Context, Stage
from envfactory.stages.normalize import finite_rows
from envfactory.stages.rows import Rows


def guard(stage: Stage, acts: bool) -> BuiltIn:
    if isinstance(stage, BuiltIn):
        return stage
    if type(stage).apply is not Stage.apply:
        return NumpyStage(stage=stage, acts=acts)
    return UserStage(stage=stage, acts=acts)


class _Guard(BuiltIn):
    """Copies what goes in and what comes out, and checks its shape."""

    stage: Stage
    acts: bool

    fresh = True
    depends_on_agent = True  # for all we know

    def setup(self, space: Space, context: Context) -> Space:
        self._path = context.path
        if not hasattr(self.stage, "path"):  # it may be a parameter
            self.stage.path = context.path  # type: ignore[attr-defined]
        result = self.stage.setup(space, context)
        if not isinstance(result, spaces.Space):
            raise ConfigError(f"{type(self.stage).__name__}.setup returned {result!r}; it must return a space.")
        source, target = (result, space) if self.acts else (space, result)
        self._source = nest_of(source, f"input of {context.path}")
        self._target = nest_of(target, f"output of {context.path}")
        return result

    def invert(self, values: Tree) -> Tree:
        count = len(self._target.split(values)[0])
        return self._source.copy(self._source.read(self.stage.invert(self._target.copy(values)), count))


class UserStage(_Guard):
    def setup(self, space: Space, context: Context) -> Space:
        result, stage, name = super().setup(space, context), self.stage, type(self.stage).__name__
        if isinstance(stage.info_keys, str):
            raise ConfigError(f"{name}.info_keys must be a tuple, as in ({stage.info_keys!r},).")
        self.draws_random, self.info_keys = stage.draws_random, tuple(stage.info_keys)
        self.sees_last_step = self.needs_action = self.needs_reward = stage.sees_last_step
        self._state = {key: np.asarray(array) for key, array in stage.initial_state().items()}
        self._state_dtypes = {key: array.dtype.name for key, array in self._state.items()}
        for method in ("forward", "update", "merge") if stage.initial_statistics() else ("forward",):
            if getattr(type(stage), method) is getattr(Stage, method):
                raise ConfigError(f"{name} has no {method} method. Define it; help(envfactory.Stage) says how.")
        return result

    def initial_state(self) -> dict[str, np.ndarray]:
        return self._state

    def initial_statistics(self) -> dict[str, np.ndarray]:
        return self.stage.initial_statistics()

    def usable(self, values: Tree, rows: Rows) -> Array:
        pairs = zip(self._source.leaves, self._source.split(values), strict=True)
        return finite_rows([batch for leaf, batch in pairs if is_array(leaf)], rows, "Mend the env.")

    def update(self, values: Tree, state: NamedArrays, statistics: NamedArrays, rows: Rows) -> NamedArrays:
        updated = self.stage.update(*self._copies(values, state, statistics, rows))
        new = {key: rows.library.cast(array, "float64") for key, array in updated.items() if key != "count"}
        found, given = ({key: tuple(x.shape) for key, x in one.items() if key != "count"} for one in (new, statistics))
        if found != given:
            raise DataError(f"{self._path}: update returned the statistics {found}, but was given {given}.")
        return new

    def merge(self, one: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self.stage.merge(copy.deepcopy(one), copy.deepcopy(other))

    def forward(
        self, values: Tree, state: NamedArrays, statistics: NamedArrays, rows: Rows
    ) -> tuple[Tree, NamedArrays]:
        result = self.stage.forward(*self._copies(values, state, statistics, rows))
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise DataError(f"{self._path}: forward must return the output and the state, as in `return y, state`.")
        output, new = result
        if (found := _shapes(new)) != _shapes(state):
            raise DataError(f"{self._path}: forward returned the state {found}, but was given {_shapes(state)}.")
        library = rows.library
        for key, dtype in self._state_dtypes.items():
            if not dtype.startswith("float") and library.xp.isdtype(new[key].dtype, "real floating"):
                raise DataError(
                    f"{self._path}: forward returned floats for the state {key}, which initial_state made "
                    f"{dtype}. They would lose their fractions, so start it as a float."
                )
        new = {key: library.copy(library.cast(new[key], dtype)) for key, dtype in self._state_dtypes.items()}
        if library.host:
            return self._target.copy(self._target.read(output, len(rows.index))), new
        return self._target.map(library.copy, self._target.conform(library, output)), new

    def _copies(
        self, values: Tree, state: NamedArrays, statistics: NamedArrays, rows: Rows
    ) -> tuple[Tree, NamedArrays, NamedArrays, Rows]:
        own = rows.library.copy
        state, statistics = ({key: own(array) for key, array in named.items()} for named in (state, statistics))
        return self._source.map(own, values), state, statistics, rows


def _shapes(state: NamedArrays) -> dict[str, tuple[int, ...]]:
    return {key: tuple(array.shape[1:]) for key, array in state.items()}


class NumpyStage(_Guard):
    """A stage with `apply`, whose state is any object, and is written in place."""

    numpy_only = True

    def memory(self) -> float:
        return 0 if self.stage.new_state(1) is None else np.inf

    def restart(self, state: object, index: np.ndarray) -> None:
        if state is not None and len(index):
            self.stage.restart(state, index)

    def run_in_place(self, values: Tree, state: NamedArrays, blocks: Array, learn: bool, rows: Rows) -> Tree:
        indexed = _IndexedRows(rows.library, rows.index, rows.all_agents, rows.num_envs)
        result = self.stage.apply(self._source.copy(values), indexed, state["state"])
        return self._target.copy(self._target.read(result, len(rows.index)))


class _IndexedRows(Rows):
    """`apply` looks up a row's agent as it does its state, by `index`."""

    @property
    def agent(self) -> Array:
        return self.all_agents
