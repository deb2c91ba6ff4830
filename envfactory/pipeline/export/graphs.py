"""Graphs are made by running the stages' own definitions on ndonnx's symbolic arrays."""

from collections.abc import Callable, Iterable

import ndonnx
import numpy as np
import onnx

from envfactory.arrays import Array, Arrays, Library, Tree
from envfactory.errors import ConfigError
from envfactory.pipeline import step
from envfactory.pipeline.lineup import LAST, RANDOM, STATISTICS, Lineup
from envfactory.pipeline.plan import BoundStage
from envfactory.spaces.nest import Nest, nest_of
from envfactory.spaces.structure import Space, dotted, is_array

ROWS = "rows"  # the name of the free batch axis
SYMBOLIC = Library(ndonnx, live=False)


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

    def build(self, kept: Iterable[str] = ()) -> onnx.ModelProto:
        """An input that it has no use for is left out, unless it is `kept`."""
        used = {one.name for one in ndonnx.build(self._inputs, self._outputs, drop_unused=True).graph.input}.union(kept)
        model = ndonnx.build({name: one for name, one in self._inputs.items() if name in used}, self._outputs)
        for value in (*model.graph.input, *model.graph.output):  # inference loses sizes at a reshape
            kind = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, (self._rows, *self._shapes[value.name])))
        return model


class _StepGraph(Graph):
    """Some of a step of a lineup of one row, which stands for any number. It takes and gives the state of `stages`."""

    def __init__(self, one_row: Lineup, stages: Iterable[BoundStage], rows: int | None = None) -> None:
        super().__init__(rows)
        self.lineup, self.part = one_row.on(SYMBOLIC), one_row.parts[0]
        self.first = self.input("first", (), "bool")
        self.reward = SYMBOLIC.cast(self.input("last_reward", (), "float32"), "float64")
        own = {bound.path + ending for bound in stages for ending in ("", RANDOM)}
        self.state = state = {
            key: {name: self.input(f"state.{key}.{name}", x.shape[1:], x.dtype) for name, x in arrays.items()}
            for key, arrays in one_row.new_state().items()
        }
        self.carried = [(key, name) for key in state if key in own for name in state[key]]
        if LAST in state:
            state[LAST]["reward"] = self.reward
        for statistics, key in one_row.statistics.items():
            state[key + STATISTICS] = statistics.arrays(statistics.snapshot()[0], SYMBOLIC)

    def observe(self) -> Tree:
        raw = self.inputs("observation", self.part.raw_observations.space)
        self.state, ((shown,), _) = step.observe(
            self.lineup, self.state, step.Step((raw,), self.reward, {}, self.first)
        )
        return shown

    def act(self, actions: Tree) -> None:
        self.state, (sent,) = step.act(self.lineup, self.state, (actions,))
        self.outputs("action", self.part.raw_actions, sent)

    def finish(self) -> onnx.ModelProto:
        for key, name in self.carried:
            self.output(f"next_state.{key}.{name}", self.state[key][name], self._shapes[f"state.{key}.{name}"])
        return self.build(kept=[f"state.{key}.{name}" for key, name in self.carried])


def observation_graph(one_row: Lineup) -> onnx.ModelProto:
    part = one_row.parts[0]
    graph = _StepGraph(one_row, part.observing)
    if part.keeps_last:
        actions = part.actions.split(graph.inputs("last_action", part.actions.space))
        graph.state[LAST] |= dict(zip(part.actions.names, actions, strict=True))
    graph.outputs("policy_observation", part.observations, _naming_the_stage(graph.observe))
    return graph.finish()


def action_graph(one_row: Lineup) -> onnx.ModelProto:
    part = one_row.parts[0]
    graph = _StepGraph(one_row, part.acting)
    graph.state = step.restart(graph.lineup, graph.state, graph.first)
    _naming_the_stage(lambda: graph.act(graph.inputs("policy_action", part.actions.space)))
    return graph.finish()


def controller_graph(one_row: Lineup, policy: Callable[[Tree], Tree], fixed_rows: int | None) -> onnx.ModelProto:
    part = one_row.parts[0]
    graph = _StepGraph(one_row, part.stages, fixed_rows)
    if any(bound.stage.needs_action for bound in part.observing):
        graph.carried += [(LAST, name) for name in part.actions.names]
    graph.act(policy(graph.observe()))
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
