"""Holding a user's own stage to the promises that ours keep by construction."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import numpy as np
from gymnasium import spaces

from envfactory.arrays import HOST, Array, Arrays, Mask, Tree
from envfactory.compiler import Untraceable, trees
from envfactory.errors import ConfigError, DataError, note_stage
from envfactory.spaces.nest import nest_of
from envfactory.spaces.structure import Space, is_array
from envfactory.stages.base import BuiltIn, Context, Stage
from envfactory.stages.normalize import REST, finite_rows
from envfactory.stages.rows import Rows

Method = Callable[..., Tree]  # `forward` or `update`

_COUNT = "count", "count" + REST  # which the step keeps for it


def guard(stage: Stage, acts: bool) -> BuiltIn:
    if removed := [method for method in ("apply", "new_state", "restart") if hasattr(type(stage), method)]:
        raise ConfigError(
            f"{type(stage).__name__} has a method {removed[0]}, which is no longer called. Write apply as "
            "forward(self, values, state, statistics, rows), which may use any NumPy and returns the output and the "
            "new state. In place of new_state and restart, let initial_state(self) return one row's arrays by name."
        )
    return stage if isinstance(stage, BuiltIn) else UserStage(stage=stage, acts=acts)


class UserStage(BuiltIn):
    """Copies what goes in and checks what comes out. A stage that is not `pure` is given only the present rows."""

    stage: Stage
    acts: bool

    depends_on_agent = True  # for all we know

    def setup(self, space: Space, context: Context) -> Space:
        stage, name, self._path = self.stage, type(self.stage).__name__, context.path
        if not hasattr(stage, "path"):  # it may be a parameter
            stage.path = context.path  # type: ignore[attr-defined]
        result = stage.setup(space, context)
        if not isinstance(result, spaces.Space):
            raise ConfigError(f"{name}.setup returned {result!r}; it must return a space.")
        if isinstance(stage.info_keys, str):
            raise ConfigError(f"{name}.info_keys must be a tuple, as in ({stage.info_keys!r},).")
        for method in ("forward", "update", "merge") if stage.initial_statistics() else ("forward",):
            if getattr(type(stage), method) is getattr(Stage, method):
                raise ConfigError(f"{name} has no {method} method. Define it; help(envfactory.Stage) says how.")
        source, target = (result, space) if self.acts else (space, result)
        self._source = nest_of(source, f"input of {context.path}")
        self._target = nest_of(target, f"output of {context.path}")
        self.pure, self.draws_random, self.info_keys = stage.pure, stage.draws_random, tuple(stage.info_keys)
        self.sees_last_step = self.needs_action = self.needs_reward = stage.sees_last_step
        self._inverts_with_statistics = _asks_for_statistics(stage)
        inverts = self.acts and type(stage).invert is not Stage.invert
        self.learns_in_fit = inverts and self._inverts_with_statistics and bool(stage.initial_statistics())
        self._samples = self._target if self.learns_in_fit else self._source  # what `update` is given
        self._state = {key: np.asarray(array) for key, array in stage.initial_state().items()}
        self._state_dtypes = {key: array.dtype.name for key, array in self._state.items()}
        return result

    def initial_state(self) -> dict[str, np.ndarray]:
        return self._state

    def initial_statistics(self) -> dict[str, np.ndarray]:
        return self.stage.initial_statistics()

    def merge(self, one: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self.stage.merge(copy.deepcopy(one), copy.deepcopy(other))

    def invert(self, values: Tree, statistics: Arrays) -> Tree:
        given = self._target.copy(values), *([statistics] if self._inverts_with_statistics else [])
        return self._source.copy(self._source.read(self.stage.invert(*given), len(self._target.split(values)[0])))

    def usable(self, values: Tree, rows: Rows) -> Mask:
        fix = "Mend the data." if self.learns_in_fit else "Mend the env."
        pairs = zip(self._samples.leaves, self._samples.split(values), strict=True)
        return finite_rows([batch for leaf, batch in pairs if is_array(leaf)], rows, fix)

    def update(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> Arrays:
        old = {name: array for name, array in statistics.items() if name not in _COUNT}
        if self.pure or self.learns_in_fit or not rows.library.checks:
            new = self._update(values, state, statistics, rows)
        else:
            new = self._in_python(self._update, old, values, state, statistics, rows)
        anyone = rows.xp.any(rows.present)  # its arithmetic need not hold for no samples
        return {name: rows.xp.where(anyone, new[name], array) for name, array in old.items()}

    def forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays]:
        if self.pure or not rows.library.checks:
            output, new, _ = self._forward(values, state, statistics, rows)
        else:
            like = self._target.zeros(self._count(values)), state, rows.stream
            output, new, rows.stream = self._in_python(self._forward, like, values, state, statistics, rows)
        return output, new

    def _in_python(self, method: Method, like: Tree, values: Tree, state: Arrays, kept: Arrays, rows: Rows) -> Tree:
        count = self._count(values)
        present = np.full(count, rows.present) if isinstance(rows.present, bool) else rows.present
        told = {name: value for name, value in vars(rows).items() if name in ("stream", "action", "reward", "info")}
        blank = trees.mapped(lambda array: np.zeros(array.shape, array.dtype), like)
        call = partial(self._on_present_rows, method, blank, np.resize(rows.agents, count), rows.num_envs)
        return rows.library.call_python(call, kept, present, values, state, told, like=like)

    def _on_present_rows(
        self, method: Method, blank: Tree, agents: Array, num_envs: int, kept: Arrays, present: Array, *by_row: Tree
    ) -> Tree:
        if not len(index := present.nonzero()[0]):
            return blank
        if some := len(index) < len(present):
            agents, present, *by_row = trees.mapped(itemgetter(index), (agents, present, *by_row))
        (values, state, told), rows = by_row, Rows(HOST, agents, num_envs)
        vars(rows).update(told, present=present)
        try:
            result = method(values, state, kept, rows)
        except Exception as error:
            note_stage(error, self._path)
            raise
        if not (some and method == self._forward):
            return result
        for path, whole in trees.leaves(blank):
            whole[index] = trees.at(result, path)
        return blank

    def _update(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> Arrays:
        updated = self._call(self.stage.update, values, state, statistics, rows)
        new = {key: rows.library.cast(array, "float64") for key, array in updated.items() if key != "count"}
        found = {key: tuple(array.shape) for key, array in new.items()}
        given = {key: tuple(array.shape) for key, array in statistics.items() if key not in _COUNT}
        if found != given:
            raise DataError(f"{self._path}: update returned the statistics {found}, but was given {given}.")
        return new

    def _forward(self, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> tuple[Tree, Arrays, Arrays]:
        result, library = self._call(self.stage.forward, values, state, statistics, rows), rows.library
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise DataError(f"{self._path}: forward must return the output and the state, as in `return y, state`.")
        output, new = result
        if (found := _shapes(new)) != _shapes(state):
            raise DataError(f"{self._path}: forward returned the state {found}, but was given {_shapes(state)}.")
        for key, dtype in self._state_dtypes.items():
            if not dtype.startswith("float") and library.xp.isdtype(new[key].dtype, "real floating"):
                raise DataError(
                    f"{self._path}: forward returned floats for the state {key}, which initial_state made "
                    f"{dtype}. They would lose their fractions, so start it as a float."
                )
        new = {key: library.copy(library.cast(new[key], dtype)) for key, dtype in self._state_dtypes.items()}
        count = self._count(values)
        if library.host and not self.pure:
            return self._target.read(output, count), new, rows.stream
        output = self._target.conform(library, output, count if library.live else None)
        return self._target.map(library.copy, output), new, rows.stream

    def _call(self, method: Method, values: Tree, state: Arrays, statistics: Arrays, rows: Rows) -> Tree:
        given = values, state, {name: array for name, array in statistics.items() if name != "count" + REST}
        are_copies = rows.library.host and not self.pure  # `call_python` has made them
        try:
            return method(*given if are_copies else trees.mapped(rows.library.copy, given), rows)
        except Untraceable as error:
            raise ConfigError(
                f"{self._path} says that it is pure, but {error}. Change that, or take pure = True off "
                f"{type(self.stage).__name__}, which then runs as Python."
            ) from error

    def _count(self, values: Tree) -> int:
        return self._source.split(values)[0].shape[0]


def _asks_for_statistics(stage: Stage) -> bool:
    further = list(inspect.signature(stage.invert).parameters.values())[1:]
    return any(one.name == "statistics" or one.default is one.empty for one in further)


def _shapes(state: Arrays) -> dict[str, tuple[int, ...]]:
    return {key: tuple(array.shape[1:]) for key, array in state.items()}
