"""A user's ONNX policy, fitted between the observation and the action stages."""

import math
from pathlib import Path

import ndonnx
import numpy as np
import onnx
import onnx.inliner
import spox
from google.protobuf.message import DecodeError

from envfactory.arrays import Tree
from envfactory.errors import ConfigError
from envfactory.pipeline.export.graphs import SYMBOLIC
from envfactory.pipeline.lineup import Part
from envfactory.spaces.nest import Nest
from envfactory.spaces.structure import describe, dotted, is_array


class _Port:
    """An input or an output. A size that the model leaves free is None."""

    def __init__(self, value: onnx.ValueInfoProto) -> None:
        kind = value.type.tensor_type
        self.name, self.dtype = value.name, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        self.shape = tuple(size.dim_value or None for size in kind.shape.dim)

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype}[{', '.join(str(size or 'free') for size in self.shape)}])"


class Policy:
    """A lone input or output is the whole observation or action. Others are matched to leaves by their names' ends."""

    def __init__(self, path: Path, part: Part) -> None:
        try:
            self.model = onnx.inliner.inline_local_functions(onnx.load(path))
            onnx.checker.check_model(self.model)
        except (OSError, DecodeError, onnx.checker.ValidationError) as error:
            raise ConfigError(f"it can't be read as an ONNX model ({error}). Export the policy again.") from None
        graph, self._part = self.model.graph, part
        weights = {one.name for one in graph.initializer}
        inputs = [_Port(value) for value in graph.input if value.name not in weights]
        self.inputs = _places_of(inputs, part.observations)
        self.outputs = _outputs_for(part.actions, [_Port(value) for value in graph.output])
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
        self.fixed_rows = inputs[0].shape[0] if inputs else None

    def __call__(self, observations: Tree) -> Tree:
        """On symbolic arrays."""
        given = self._part.observations.split(observations)
        feed = {port.name: SYMBOLIC.cast(given[place], port.dtype.name) for port, place in self.inputs.items()}
        results = spox.inline(self.model)(**{name: array.unwrap_spox() for name, array in feed.items()})
        actions = [
            SYMBOLIC.cast(ndonnx.reshape(ndonnx.asarray(results[port.name]), (-1, *leaf.shape)), leaf.dtype.name)
            for port, leaf in zip(self.outputs, self._part.actions.leaves, strict=True)
        ]
        return self._part.actions.join(actions)

    def feed(self, observations: Tree) -> dict[str, np.ndarray]:
        given = self._part.observations.split(observations)
        return {port.name: given[place].astype(port.dtype) for port, place in self.inputs.items()}


def _fits(declared: tuple[int | None, ...], shape: tuple[int, ...]) -> bool:
    return len(declared) == len(shape) and all(one in (None, size) for one, size in zip(declared, shape, strict=True))


def _names(port: _Port, path: tuple[object, ...]) -> bool:
    return bool(path) and dotted(path) in (port.name, port.name.partition(".")[2])


def _places_of(ports: list[_Port], nest: Nest) -> dict[_Port, int]:
    places = [place for place, leaf in enumerate(nest.leaves) if is_array(leaf)]
    if len(ports) == 1 == len(places):
        return {ports[0]: places[0]}
    found = {port: place for port in ports for place in reversed(places) if _names(port, nest.paths[place])}
    if len(found) == len(ports):
        return found
    fix = "Name its inputs after those."
    if len(ports) > len(places):
        fix = "If it is recurrent, export without it, and run it between observation.onnx and action.onnx."
    names = ", ".join(nest.names[place] for place in places)
    raise ConfigError(f"it takes {', '.join(map(str, ports))}, but the pipeline gives only {names}. {fix}")


def _outputs_for(nest: Nest, ports: list[_Port]) -> list[_Port]:
    """Further outputs, such as a value, are ignored."""
    if len(nest.leaves) == 1:
        return [next((port for port in ports if port.name in ("action", "actions")), ports[0])]
    found = [port for path in nest.paths for port in ports if _names(port, path)]
    if len(found) != len(nest.leaves):
        raise ConfigError(f"its outputs are {', '.join(map(str, ports))}. Name them {', '.join(nest.names)}.")
    return found
