"""A user's ONNX policy, fitted between the observation and the action stages."""

import math
from pathlib import Path

import ndonnx
import numpy as np
import onnx
import onnx.inliner
import spox
from google.protobuf.message import DecodeError

from envfactory.arrays import Array, Arrays, Library, Tree
from envfactory.errors import ConfigError
from envfactory.pipeline.export.graphs import SYMBOLIC, StepGraph
from envfactory.pipeline.export.rewrite import keep_only, needed_for
from envfactory.pipeline.lineup import Part
from envfactory.spaces.nest import Nest
from envfactory.spaces.structure import describe, dotted, is_array

_ACTOR = "actor", "policy", "state"  # what mjlab, Isaac Lab and Playground call the entry that a policy reads


class Port:
    """An input or an output. A size that the model leaves free is None."""

    def __init__(self, value: onnx.ValueInfoProto) -> None:
        kind = value.type.tensor_type
        self.name, self.dtype = value.name, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        self.shape = tuple(size.dim_value or None for size in kind.shape.dim)

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}[{', '.join(str(size or 'free') for size in self.shape)}])"


class _Memory:
    """An input `x_in` that is fed the output `x_out`. With three axes it has its rows second, as torch's RNNs have."""

    def __init__(self, port: Port) -> None:
        self.port, self.name = port, port.name.removesuffix("_in")
        self.output = f"{self.name}_out"
        self._axis = port.shape.index(None) if None in port.shape else int(len(port.shape) == 3)
        sizes = [size for axis, size in enumerate(port.shape) if size and axis != self._axis]
        if len(sizes) != len(port.shape) - 1 or self._axis > 1:
            raise ConfigError(
                f"its memory is {port}. Export it with rows on the first or second axis, and fixed sizes on the others."
            )
        self.rows, self.zeros = port.shape[self._axis], np.zeros(sizes, port.dtype)

    def swapped(self, library: Library, values: Array) -> Array:
        """From rows first to the policy's own layout, or back."""
        return library.xp.permute_dims(values, (1, 0, *range(2, values.ndim))) if self._axis else values


class Policy:
    """A lone input or output is the whole observation or action. Others are matched to leaves by their names' ends."""

    def __init__(self, path: Path, part: Part) -> None:
        try:
            self.model = onnx.inliner.inline_local_functions(onnx.load(path))
            onnx.checker.check_model(self.model)
        except (OSError, DecodeError, onnx.checker.ValidationError) as error:
            raise ConfigError(f"it can't be read as an ONNX model ({error}). Export the policy again.") from None
        graph, self._part = self.model.graph, part
        weights, outputs = {one.name for one in graph.initializer}, {one.name: Port(one) for one in graph.output}
        fed_from = {name.removesuffix("_out") + "_in": name for name in outputs if name.endswith("_out")}
        fed_from = {one.name: fed_from[one.name] for one in graph.input if one.name in fed_from}
        self.outputs = _outputs_for(
            part.actions, [port for port in outputs.values() if port.name not in fed_from.values()]
        )
        keep_only(graph, needed_for(graph, [port.name for port in self.outputs], fed_from))  # so not a critic
        inputs = [Port(value) for value in graph.input if value.name not in weights]
        self.memories = [_Memory(port) for port in inputs if port.name in fed_from]
        self.inputs = _places_of([port for port in inputs if port.name not in fed_from], part.observations)
        for port, place in self.inputs.items():
            leaf = part.observations.leaves[place]
            if not _fits(port.shape[1:], leaf.shape) or not port.shape:
                raise ConfigError(
                    f"its input is {port}, but each row shows {describe(leaf)}. "
                    "Export it for that, with a leading axis of rows."
                )
            if leaf.dtype.kind == "f" and port.dtype.kind != "f":
                raise ConfigError(
                    f"its input is {port}, which would cut the fractions off {describe(leaf)}. Export it for floats."
                )
        for port, leaf in zip(self.outputs, part.actions.leaves, strict=True):
            sized = None in port.shape[1:] or math.prod(port.shape[1:]) == math.prod(leaf.shape)  # type: ignore[arg-type]
            if not sized or (port.dtype.kind == "f" and leaf.dtype.kind != "f"):
                raise ConfigError(
                    f"its output is {port}, but each row acts in {describe(leaf)}. "
                    "It must give the action itself, as after an argmax, and not scores."
                )
        rows = [
            *(port.shape[0] for port in self.inputs or self.outputs if port.shape),
            *(memory.rows for memory in self.memories),
        ]
        self.fixed_rows = next(filter(None, rows), None)

    def __call__(self, graph: StepGraph, observations: Tree) -> Tree:
        """On symbolic arrays."""
        memories = {one.name: graph.remember("policy", one.name, one.zeros) for one in self.memories}
        feed = self.feed(SYMBOLIC, observations, memories, graph.first)
        made = spox.inline(self.model)(**{name: array.unwrap_spox() for name, array in feed.items()})
        actions, graph.state["policy"] = self.read(SYMBOLIC, {name: ndonnx.asarray(one) for name, one in made.items()})
        graph.checked += [*(feed[port.name] for port in self.inputs), *actions]  # a tanh or a clip would hide infinity
        pairs = zip(actions, self._part.actions.leaves, strict=True)
        return self._part.actions.join([SYMBOLIC.cast(action, leaf.dtype.name) for action, leaf in pairs])

    def feed(self, library: Library, observations: Tree, memories: Arrays, first: Array) -> Arrays:
        given = self._part.observations.split(observations)
        feed = {port.name: library.cast(given[place], port.dtype.name) for port, place in self.inputs.items()}
        return feed | {
            one.port.name: one.swapped(library, library.zero_unless(~first, memories[one.name]))
            for one in self.memories
        }

    def read(self, library: Library, results: Arrays) -> tuple[list[Array], Arrays]:
        """The leaves of the action, and the memories."""
        pairs = zip(self.outputs, self._part.actions.leaves, strict=True)
        actions = [library.xp.reshape(results[port.name], (-1, *leaf.shape)) for port, leaf in pairs]
        return actions, {one.name: one.swapped(library, results[one.output]) for one in self.memories}


def _fits(declared: tuple[int | None, ...], shape: tuple[int, ...]) -> bool:
    return len(declared) == len(shape) and all(one in (None, size) for one, size in zip(declared, shape, strict=True))


def _names(port: Port, path: tuple[object, ...]) -> bool:
    return bool(path) and dotted(path) in (port.name, port.name.partition(".")[2])


def _places_of(ports: list[Port], nest: Nest) -> dict[Port, int]:
    places = [place for place, leaf in enumerate(nest.leaves) if is_array(leaf)]
    if len(ports) == 1 == len(places):
        return {ports[0]: places[0]}
    found = {port: place for port in ports for place in reversed(places) if _names(port, nest.paths[place])}
    actors = [place for place in places if nest.paths[place] and nest.paths[place][0] in _ACTOR]
    if len(ports) - len(found) == 1 == len(actors) and actors[0] not in found.values():
        found = dict.fromkeys(ports, actors[0]) | found
    if len(found) == len(ports):
        return found
    fix = "Name its inputs after those."
    if len(ports) > len(places):
        fix = "If it is recurrent, name each memory as an input x_in and an output x_out."
    names = ", ".join(nest.names[place] for place in places)
    raise ConfigError(f"it takes {', '.join(map(str, ports))}, but the pipeline gives only {names}. {fix}")


def _outputs_for(nest: Nest, ports: list[Port]) -> list[Port]:
    """Further outputs, such as a value, are ignored."""
    if len(nest.leaves) == 1 and ports:
        return [next((port for port in ports if port.name in ("action", "actions")), ports[0])]
    found = [port for path in nest.paths for port in ports if _names(port, path)]
    if len(found) != len(nest.leaves):
        raise ConfigError(f"its outputs are {', '.join(map(str, ports))}. Name them {', '.join(nest.names)}.")
    return found
