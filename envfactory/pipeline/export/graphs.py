"""Graphs are made by running the stages' own definitions on ndonnx's symbolic arrays."""

import itertools
import math
from collections.abc import Callable, Iterable

import ndonnx
import numpy as np
import onnx
import spox.opset.ai.onnx.v21 as op

from envfactory.arrays import Array, Arrays, Library, Mask, Tree, both, either
from envfactory.errors import ConfigError
from envfactory.pipeline import step
from envfactory.pipeline.export.rewrite import needed_for
from envfactory.pipeline.lineup import LAST, STATISTICS, Lineup
from envfactory.spaces.nest import Nest, nest_of
from envfactory.spaces.structure import Space, bounds, dotted, is_array
from envfactory.stages.user import UserStage

ROWS = "rows"  # the name of the free batch axis
SYMBOLIC = Library(ndonnx, live=False)
_STARTED = "state.episode.started"  # false until an episode has had a valid step, so that `first` is not lost


def named_leaves(name: str, nest: Nest, batch: Tree) -> Arrays:
    """As a graph names them. A leaf that is not numbers has no place in one."""
    parts = zip(nest.paths, nest.leaves, nest.split(batch), strict=True)
    return {dotted((name, *path)): values for path, leaf, values in parts if is_array(leaf)}


class Graph:
    """One graph in the making. Shapes are those of one row."""

    def __init__(self, rows: int | None = None) -> None:
        self._rows = rows or ROWS
        self._inputs: Arrays = {}
        self._outputs: Arrays = {}
        self._shapes: dict[str, tuple[int, ...]] = {}

    def input(self, name: str, shape: tuple[int, ...], dtype: np.dtype | str) -> Array:
        if name in self._inputs:
            raise ConfigError(f"two entries would both be called {name} in a graph. Take the dots out of their keys.")
        self._inputs[name] = ndonnx.argument(shape=(ROWS, *shape), dtype=SYMBOLIC.dtype(np.dtype(dtype).name))
        self._shapes[name] = shape
        return self._inputs[name]

    def output(self, name: str, values: Array, shape: tuple[int, ...]) -> None:
        self._outputs[name], self._shapes[name] = values, shape

    def inputs(self, name: str, space: Space) -> Tree:
        nest = nest_of(space)
        return nest.join(
            [
                self.input(dotted((name, *path)), leaf.shape, leaf.dtype) if is_array(leaf) else None
                for path, leaf in zip(nest.paths, nest.leaves, strict=True)
            ]
        )

    def outputs(self, name: str, nest: Nest, batch: Tree) -> None:
        leaves = named_leaves(name, nest, nest.join(nest.leaves))
        for key, values in named_leaves(name, nest, batch).items():
            self.output(key, values, leaves[key].shape)

    def build(self, kept: Iterable[str] | None = None) -> onnx.ModelProto:
        """It has the inputs that are `kept`, or else those that it has a use for."""
        inputs = {name: one for name, one in self._inputs.items() if kept is None or name in kept}
        model = ndonnx.build(inputs, self._outputs, drop_unused=kept is None)
        del model.metadata_props[:]
        for value in (*model.graph.input, *model.graph.output):  # inference loses sizes at a reshape
            kind = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, (self._rows, *self._shapes[value.name])))
        return model


class StepGraph(Graph):
    """Some of a step of a lineup of one row, which stands for any number."""

    def __init__(self, one_row: Lineup, rows: int | None = None) -> None:
        super().__init__(rows)
        self.lineup, self.part = one_row.on(SYMBOLIC), one_row.parts[0]
        self._on_host = one_row.on(Library(live=False))
        self.first = self.input("first", (), "bool") | ~self.input(_STARTED, (), "bool")
        self.reward = SYMBOLIC.cast(self.input("last_reward", (), "float32"), "float64")
        self.checked: list[Array] = []  # what must be finite, beside the inputs, the outputs and the state
        self.state: dict[str, Arrays] = {}
        self._carried: dict[str, tuple[str, str]] = {}
        self._may_be_infinite: set[str] = set()  # as a running minimum is when it starts
        self._resting: Arrays = {}
        for key, arrays in one_row.new_state().items():
            for name, array in arrays.items():
                self.remember(key, name, array[0])
        if LAST in self.state:
            self.state[LAST]["reward"] = self.reward
        for statistics, key in one_row.statistics.items():
            self.state[key + STATISTICS] = statistics.arrays(statistics.snapshot()[0], SYMBOLIC)

    def remember(self, key: str, name: str, initial: np.ndarray) -> Array:
        """Adds to the state. What stands in its place at the end is given out for the next step."""
        self._carried[port := f"state.{key}.{name}"] = key, name
        if not np.isfinite(initial).all():
            self._may_be_infinite.add(port)
        self.state.setdefault(key, {})[name] = self.input(port, initial.shape, initial.dtype)
        return self._inputs[port]

    def observe(self) -> Tree:
        raw = self.inputs("observation", self.part.raw_observations.space)
        self.state, ((shown,), _) = step.observe(
            self.lineup, self.state, step.Step((raw,), self.reward, {}, self.first)
        )
        return shown

    def act(self, actions: Tree) -> None:
        self.state, (sent,) = step.act(self.lineup, self.state, (actions,))
        self.outputs("action", self.part.raw_actions, sent)
        self._resting = _resting(self._on_host)
        for name, resting in self._resting.items():
            self.remember("held", name, resting)
            self.state["held"][name] = self._outputs[name]

    def finish(self) -> onnx.ModelProto:
        """It takes only what its outputs depend on. A row that is not valid keeps its state and holds its action."""
        new = {port: self.state[key][name] for port, (key, name) in self._carried.items()}
        used = self._used(new)
        new = {port: array for port, array in new.items() if port in used}
        valid = self._valid(used, new)
        for name, resting in self._resting.items():
            self._outputs[name] = SYMBOLIC.where(valid, self._outputs[name], self._held(name, resting))
        for port, array in new.items():
            self.output(f"next_{port}", SYMBOLIC.where(valid, array, self._inputs[port]), self._shapes[port])
        if valid is True:
            valid = ndonnx.broadcast_to(ndonnx.asarray(True), next(iter(self._outputs.values())).dynamic_shape[:1])
        if _STARTED in used:
            self.output(f"next_{_STARTED}", valid | ~self.first, ())
        self.output("valid", valid, ())
        return self.build(used)

    def _used(self, new: Arrays) -> set[str]:
        draft = ndonnx.build(self._inputs, self._outputs | {f"next_{port}": array for port, array in new.items()})
        used = needed_for(draft.graph, self._outputs, {port: f"next_{port}" for port in new})
        return used.union(["first", _STARTED, *(f"state.held.{name}" for name in self._resting)] * bool(self._resting))

    def _valid(self, used: set[str], new: Arrays) -> Mask:
        given = {name: array for name, array in self._inputs.items() if name in used - self._may_be_infinite}
        earlier = [given.pop(name) for name in list(given) if name.startswith("last_")]
        old = [given.pop(name) for name in new if name in given]
        results = [*self._outputs.values(), *(new[port] for port in new if port not in self._may_be_infinite)]
        ignored = both(either(_finite(earlier), self._inputs["first"]), either(_finite(old), self.first))
        return both(_finite([*given.values(), *self.checked, *results]), ignored)

    def _held(self, name: str, resting: np.ndarray) -> Array:
        held = self._inputs[f"state.held.{name}"]
        usable = both(~self.first, _finite([held]))
        if self.lineup.plan.chunk:  # to play a chunk again would jump back to its start
            held = held[:, -1:, ...]
        return SYMBOLIC.where(usable, held, SYMBOLIC.constant(resting[None]))


def _resting(one_row: Lineup) -> Arrays:
    """Zeros, held within the env's bounds, and within those that a `clip` gives as the later stages pass them on."""
    part, library = one_row.parts[0], one_row.library
    sent = list(itertools.dropwhile(lambda bound: not getattr(bound.stage, "narrows", False), part.acting))
    if any(isinstance(bound.stage, UserStage) for bound in sent):
        sent = []  # a user's stage need not take the ends of a range to the ends of one
    nest = nest_of(sent[0].after) if sent else part.raw_actions
    ends = nest.join([np.stack(bounds(leaf)) if is_array(leaf) else None for leaf in nest.leaves])
    state = {key + STATISTICS: one.arrays(one.snapshot()[0], library) for one, key in one_row.statistics.items()}
    with np.errstate(all="ignore"):
        ends = step.run_stages(one_row, part, [bound for bound in sent if not bound.stage.initial_state()], state, ends)
    found = named_leaves("action", part.raw_actions, ends)
    found = {name: np.where(two == two, two, np.zeros_like(two)) for name, two in found.items()}
    return {name: np.asarray(np.clip(0, two.min(axis=0), two.max(axis=0)), two.dtype) for name, two in found.items()}


def _finite(batches: list[Array]) -> Mask:
    """Row by row. It takes as few nodes as it can, since on a small batch those are the cost."""
    matrices: dict[object, list[Array]] = {}
    for batch in {id(batch): batch for batch in batches}.values():
        if ndonnx.isdtype(batch.dtype, "real floating"):
            flat = op.flatten(batch.unwrap_spox()) if batch.ndim != 2 else batch.unwrap_spox()
            matrices.setdefault(batch.dtype, []).append(ndonnx.asarray(flat))
    finite: Mask = True
    for alike in matrices.values():
        joined = ndonnx.concat(alike, axis=1) if alike[1:] else alike[0]
        finite = both(finite, ndonnx.sum(SYMBOLIC.cast(~(ndonnx.abs(joined) < math.inf), "float32"), axis=1) < 1)
    return finite


def observation_graph(one_row: Lineup) -> onnx.ModelProto:
    graph, part = StepGraph(one_row), one_row.parts[0]
    if part.keeps_last:
        actions = part.actions.split(graph.inputs("last_action", part.actions.space))
        graph.state[LAST] |= dict(zip(part.actions.names, actions, strict=True))
    graph.outputs("policy_observation", part.observations, _naming_the_stage(graph.observe))
    return graph.finish()


def action_graph(one_row: Lineup) -> onnx.ModelProto:
    graph = StepGraph(one_row)
    graph.state = step.restart(graph.lineup, graph.state, graph.first)
    _naming_the_stage(lambda: graph.act(graph.inputs("policy_action", graph.part.actions.space)))
    return graph.finish()


def controller_graph(one_row: Lineup, policy: Callable[[StepGraph, Tree], Tree], rows: int | None) -> onnx.ModelProto:
    graph = StepGraph(one_row, rows)
    graph.act(policy(graph, graph.observe()))
    return graph.finish()


def _naming_the_stage(trace: Callable[[], Tree]) -> Tree:
    try:
        return trace()
    except Exception as error:
        if not (notes := getattr(error, "__notes__", None)):
            raise
        raise ConfigError(
            f"a stage can't be exported. {notes[-1]} It gave {error!r:.200}. "
            "Write it with rows.xp alone, and with no branch on a value."
        ) from error
