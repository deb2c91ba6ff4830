"""Changes to a finished ONNX model, so that it asks as little as it can of a runtime."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter

_LOWEST_OPSET = 14  # the first whose Reshape is NumPy's
_LOWEST_CONVERTED = 16  # onnx's converter can't go further down
_UNFIT = (
    RuntimeError,
    onnx.defs.SchemaError,
    version_converter.ConvertError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)
_BYTE, _WIDE = TensorProto.UINT8, TensorProto.INT32
_MAY_WRAP = "Add", "Sub", "Mul", "Cast", "BitwiseNot"


def needed_for(graph: onnx.GraphProto, outputs: Iterable[str], fed_from: Mapping[str, str]) -> set[str]:
    """The values that these depend on, now or in a later step. `fed_from` has the output that each state is fed."""
    needed = set(outputs)
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            inner = [one for branch in _branches(node) for one in branch.node]
            needed.update(name for one in (node, *inner) for name in one.input if name)
    later = {output for name, output in fed_from.items() if name in needed} - needed
    return needed_for(graph, needed | later, fed_from) if later else needed


def keep_only(graph: onnx.GraphProto, needed: set[str]) -> None:
    for values in (graph.input, graph.output, graph.initializer, graph.value_info, graph.node):
        for place in reversed(range(len(values))):
            if not needed.intersection(getattr(values[place], "output", [values[place].name])):
                del values[place]


def portable(model: onnx.ModelProto, float32: bool) -> onnx.ModelProto:
    for other in (TensorProto.DOUBLE, TensorProto.FLOAT16) if float32 else ():
        _retype(model.graph, other, TensorProto.FLOAT)
    if not any("quantize" in node.op_type.lower() for node in model.graph.node):
        with contextlib.suppress(*_UNFIT):  # a few other operators take no int32 either
            model = _checked(_without_bytes(model))
    for opset in range(_LOWEST_OPSET, next(one.version for one in model.opset_import if not one.domain)):
        with contextlib.suppress(*_UNFIT):
            model = _checked(_at_opset(model, opset))
            break
    model.ir_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    return model


def _checked(model: onnx.ModelProto) -> onnx.ModelProto:
    onnx.checker.check_model(model, full_check=True)
    return model


def _at_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """The last few opsets only added dtypes and attributes, so a model that uses none of them needs no converting."""
    lower = version_converter.convert_version(model, max(opset, _LOWEST_CONVERTED))
    next(one for one in lower.opset_import if not one.domain).version = opset
    for node in (node for graph in _graphs(lower.graph) for node in graph.node if not node.domain):
        known, latest = onnx.defs.get_schema(node.op_type, opset), onnx.defs.get_schema(node.op_type)
        for one in [one for one in node.attribute if one.name in latest.attributes.keys() - known.attributes.keys()]:
            default = latest.attributes[one.name].default_value
            if (one.i, one.s) == (default.i, default.s):
                node.attribute.remove(one)
    return lower


def _branches(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from _graphs(attribute.g)


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(branch for node in graph.node for branch in _branches(node))]


def _retype(whole: onnx.GraphProto, old: int, new: int) -> None:
    for graph in _graphs(whole):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for attribute in attributes:
            if attribute.name in ("to", "dtype") and attribute.i == old:
                attribute.i = new
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
            if tensor.data_type == old:
                with np.errstate(over="ignore"):  # a bound beyond float32 is as good as infinite
                    values = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(new))
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == old:
                value.type.tensor_type.elem_type = new


def _without_bytes(model: onnx.ModelProto) -> onnx.ModelProto:
    """With int32 in place of uint8, but for the inputs and outputs themselves."""
    graph = (model := onnx.shape_inference.infer_shapes(model)).graph
    values = *graph.input, *graph.value_info, *graph.output
    kinds = {one.name: one.type.tensor_type.elem_type for one in values}
    given, made = ([one for one in ports if kinds[one.name] == _BYTE] for ports in (graph.input, graph.output))
    wide = {one.name: f"{one.name}/wide" for one in (*given, *made)}
    _retype(graph, _BYTE, _WIDE)
    nodes = [helper.make_node("Cast", [one.name], [wide[one.name]], to=_WIDE) for one in given]
    for node in graph.node:
        nodes.append(node)
        result = node.output[0]
        if node.op_type in _MAY_WRAP and kinds.get(result) == _BYTE and kinds.get(node.input[0]) != TensorProto.BOOL:
            node.output[0], size = f"{result}/unwrapped", f"{result}/size"
            graph.initializer.append(numpy_helper.from_array(np.array(256, np.int32), size))
            nodes.append(helper.make_node("Mod", [node.output[0], size], [wide.get(result, result)]))
    for names in (names for one in _graphs(graph) for node in one.node for names in (node.input, node.output)):
        names[:] = [wide.get(name, name) for name in names]
    nodes += [helper.make_node("Cast", [wide[one.name]], [one.name], to=_BYTE) for one in made]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    for one in (*given, *made):
        one.type.tensor_type.elem_type = _BYTE
    return model
