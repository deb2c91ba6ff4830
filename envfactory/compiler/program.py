"""From a function to the list of calls that check its arguments, run its loops and build its result."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from envfactory.compiler import graph, trees
from envfactory.compiler.fusing import fuse
from envfactory.compiler.graph import CallPython, Constant, Input, Node, Require, Reshape, Returned, Ufunc
from envfactory.compiler.loops import loops_for
from envfactory.compiler.machine import ARGUMENT, Table, Word, inner_loop
from envfactory.compiler.tracer import Traced, lift, record
from envfactory.compiler.trees import Path, Program, Tree

_IN_C_ORDER_AND_ALIGNED, _WRITABLE = 0x101, 0x400  # NumPy's flags


def compile_function(
    function: Callable[..., tuple[Tree, Tree]], state: Tree, *examples: Tree, gil: bool = True
) -> Program:
    """Compile `function(state, *arguments)`, which returns the next state and a result, all as trees of arrays.

    The program is called as `program((state, *arguments))`. It writes the next state into the arrays of `state`, and
    returns the result in new arrays. It returns None, and changes nothing, if an array has not the shape and dtype of
    its example or is not in C order, if a Python bool is not its example's, or if a `require` fails.

    With `gil=False` other threads run during its loops.
    """
    token = graph.current.set(traced := graph.Graph())
    try:
        given = trees.refilled((state, *examples), (_input(*leaf) for leaf in trees.leaves((state, *examples))))
        before = dict(trees.leaves(given[0], (0,)))
        after, result = function(*given)
        changes = {}
        for path, new in trees.leaves(after, (0,)):
            if new is not (old := before[path]):
                if (new.shape, new.dtype) != (old.shape, old.dtype):
                    raise ValueError(f"the state at {path[1:]} was {old!r}, and would become {lift(new)!r}")
                changes[old.node] = _computed(lift(new))
        outputs: dict[Node, Node] = {}
        result = trees.refilled(result, (_output(leaf, outputs) for _, leaf in trees.leaves(result)))
    finally:
        graph.current.reset(token)
    arguments = [node for node in traced.nodes if isinstance(node, Input) and node.path[0]]
    checked = [node for node in arguments if node.dtype in graph.DTYPES]
    flags = {path: leaf for path, leaf in trees.leaves((None, *examples)) if isinstance(leaf, bool)}
    kept = fuse(traced.nodes, [*checked, *changes, *changes.values(), *outputs])
    return _Assembler(kept, gil).assemble(flags, changes, outputs, result)


def _input(path: Path, example: object) -> object:
    if not isinstance(example, np.ndarray | np.generic | float):
        return example
    return record(Input, np.shape(example), np.result_type(example), (), path)


def _computed(x: Traced) -> Node:
    """A node with these values in memory that only the program writes to."""
    node = _owner(x.node)
    if isinstance(node, Input | Constant):
        return record(graph.Map, x.shape, x.dtype, [x], "cast").node
    return node


def _output(leaf: object, outputs: dict[Node, Node]) -> object:
    """`outputs` has the nodes that are worked out straight into a new array, and the shape that each is given in."""
    if not isinstance(leaf, Traced | np.ndarray | np.generic):
        return leaf
    x = lift(leaf)
    node = _computed(x)
    while node in outputs or isinstance(node, Returned):
        node = record(graph.Map, node.shape, node.dtype, [Traced(node)], "cast").node
    outputs[node] = x.node
    return node


def _owner(node: Node) -> Node:
    """Of its memory."""
    while isinstance(node, Reshape):
        node = node.operands[0]
    return node


def _bytes(node: Node) -> int:
    return node.size * node.dtype.itemsize


def _form(node: Node, writable: bool = False) -> np.ndarray:
    """An array as runtime.ll checks or makes one: dtype, axes, flags, the two kinds of scalar that will do, shape."""
    takes_scalar = not (node.shape or writable)
    scalars = takes_scalar and id(node.dtype.type), takes_scalar and node.dtype == np.float64 and id(float)
    flags = _IN_C_ORDER_AND_ALIGNED | _WRITABLE * writable
    return np.array([node.dtype.num, len(node.shape), flags, *scalars, *node.shape], np.int64)


class _Assembler:
    def __init__(self, kept: Sequence[Node], gil: bool) -> None:
        self._table, self._nodes, self._kept, self._gil = Table(), kept, set(kept), gil
        self._objects: dict[Path, Word] = {(): ARGUMENT}
        self._memory: dict[Node, Word] = {}
        self._scratch: dict[Node, np.ndarray] = {}
        self._thread: Word | None = None  # while the GIL is let go

    def assemble(
        self, flags: dict[Path, bool], changes: dict[Node, Node], outputs: dict[Node, Node], result: Tree
    ) -> Program:
        """Nothing can fail once the state has begun to change."""
        table, made = self._table, {}
        for path, flag in flags.items():
            table.call("same", self._argument(path), table.object(flag))
        for node in self._nodes:
            if isinstance(node, Input):
                form = table.memory(_form(node, writable=node in changes))
                self._memory[node] = table.call("checked_data", self._argument(node.path), form)
        for node, shown in outputs.items():
            made[node] = table.call("new_array", table.memory(_form(shown)), owns=True)
            self._memory[node] = table.call("data_of", made[node])
        built = self._build(result, made)
        self._compute(set(changes.values()))
        for old, new in changes.items():
            table.call("memmove", self._memory[old], self._memory[new], Word(0, _bytes(old)))
        self._hold_gil()
        table.call("hold", built)
        return table.finish()

    def _argument(self, path: Path) -> Word:
        if path not in self._objects:
            container, key = self._argument(path[:-1]), self._table.object(path[-1])
            self._objects[path] = self._table.call("entry", container, key, owns=True)
        return self._objects[path]

    def _build(self, result: Tree, made: dict[Node, Word]) -> Word:
        table = self._table
        if isinstance(result, dict):
            container = table.call("PyDict_New", owns=True)
            for key, entry in result.items():
                table.call("put_in_dict", container, table.object(key), self._build(entry, made))
        elif isinstance(result, tuple):
            container = table.call("PyTuple_New", Word(0, len(result)), owns=True)
            for place, entry in enumerate(result):
                table.call("put_in_tuple", container, Word(0, place), self._build(entry, made))
        else:
            return made[result] if isinstance(result, Node) else table.object(result)
        return container

    def _compute(self, lasting: set[Node]) -> None:
        """A value's scratch memory goes to a later one of its size, once its last reader has run."""
        loops = {node: list(loops_for(node, self._kept)) for node in self._nodes if _is_filled_by_loops(node)}
        last_reader: dict[Node, Node] = {}
        for node in self._nodes:
            read = [one for loop in loops[node] for one, _ in loop.pointers] if node in loops else node.operands
            last_reader |= dict.fromkeys(map(_owner, read), node)
        done_after, free = defaultdict(list), defaultdict[int, list[np.ndarray]](list)
        for node, reader in last_reader.items():
            done_after[reader].append(node)
        returned = defaultdict(list)
        for node in self._nodes:
            if isinstance(node, Returned):
                returned[node.operands[0]].append(node)

        for node in self._nodes:
            for new in returned[node] if isinstance(node, CallPython) else [node]:
                if new not in self._memory:
                    self._place(new, free[_bytes(new)])
            if isinstance(node, CallPython):
                self._call_python(node, returned[node])
            elif isinstance(node, Require):
                self._hold_gil()
                self._table.call("require", self._memory[node.operands[0]])
            elif isinstance(node, Ufunc):
                self._call_ufunc(node)
            for loop in loops.get(node, ()):
                self._let_go_of_gil()
                self._table.call_loop(loop.body, *(self._memory[one].plus(start) for one, start in loop.pointers))
            for done in done_after[node]:
                if done in self._scratch and done not in lasting:
                    free[_bytes(done)].append(self._scratch[done])

    def _place(self, node: Node, free: list[np.ndarray]) -> None:
        if isinstance(node, Reshape):
            self._memory[node] = self._memory[node.operands[0]]
        elif isinstance(node, Constant):
            self._memory[node] = self._table.memory(np.frombuffer(node.data, node.dtype).copy())
        else:
            self._scratch[node] = free.pop() if free else np.empty(_bytes(node), np.uint8)
            self._memory[node] = self._table.memory(self._scratch[node])

    def _call_ufunc(self, node: Ufunc) -> None:
        arrays = [*node.operands, node]
        loop = inner_loop(node.ufunc, [one.dtype for one in arrays])
        sizes = np.array([node.size, *(one.dtype.itemsize * bool(one.shape) for one in arrays)], np.int64)
        pointers = [self._memory[one] for one in (*arrays, node)][:3]
        self._table.call("ufunc", *loop, self._table.memory(sizes), *pointers)

    def _call_python(self, node: CallPython, returned: list[Returned]) -> None:
        given, function = [np.empty(one.shape, one.dtype) for one in node.operands], node.function
        for array, one in zip(given, node.operands, strict=True):
            self._table.call("memmove", self._table.memory(array), self._memory[one], Word(0, array.nbytes))
        targets = {one.place: self._scratch[one].view(one.dtype).reshape(one.shape) for one in returned}

        def call() -> None:
            results = function(*[array.copy() for array in given])
            for place, target in targets.items():
                target[...] = results[place]

        self._hold_gil()
        self._table.call("PyObject_CallNoArgs", self._table.object(call), owns=True)

    def _let_go_of_gil(self) -> None:
        if not (self._gil or self._thread):
            self._thread = self._table.call("PyEval_SaveThread")

    def _hold_gil(self) -> None:
        if self._thread:
            self._table.call("take_gil", self._thread)
            self._thread = None


def _is_filled_by_loops(node: Node) -> bool:
    return not isinstance(node, Input | Constant | Reshape | Ufunc | Require | CallPython | Returned)
