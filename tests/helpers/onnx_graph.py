"""Runs an exported file with onnxruntime alone."""

import numpy as np
import onnxruntime
import tree


class Graph:
    def __init__(self, path, rows=1):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(str(path), options)
        self.inputs = {one.name: one for one in self.session.get_inputs()}
        self.outputs = [one.name for one in self.session.get_outputs()]
        self.state = {
            name: np.zeros((rows, *one.shape[1:]), self.dtype(name))
            for name, one in self.inputs.items()
            if name.startswith("state.")
        }

    def dtype(self, name):
        kind = self.inputs[name].type.removeprefix("tensor(").removesuffix(")")
        return {"float": "float32", "double": "float64"}.get(kind, kind)

    def __call__(self, **given):
        """Returns the outputs other than the state and `valid`, in order."""
        given = tree.traverse(lambda x: np.array(x) if isinstance(x, list) else None, given)
        leaves = {".".join(map(str, path)): leaf for path, leaf in tree.flatten_with_path(given)} | self.state
        feed = {name: np.asarray(leaves[name], self.dtype(name)) for name in self.inputs}
        found = dict(zip(self.outputs, self.session.run(None, feed), strict=True))
        self.state = {name: found.pop(f"next_{name}") for name in self.state}
        self.valid = found.pop("valid", None)  # which version 1 of the format lacks
        return list(found.values())


def kinds_inside(path):
    """The element types of all values but the graph's own inputs and outputs."""
    import onnx

    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    return {one.type.tensor_type.elem_type for one in graph.value_info} | {one.data_type for one in graph.initializer}
