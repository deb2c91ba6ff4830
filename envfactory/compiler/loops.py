"""Writes one nest of loops as LLVM's assembly text. All have the same form:

for each index in shape:
    target[index] = value(index), or for a reduction operation(target[index], value(index))
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from envfactory.compiler import scalars
from envfactory.compiler.graph import Concat, Gather, Literal, Map, Node, Position, Reduce, Shape, View

Index = tuple[Position, ...]  # for each axis of a node, its position in terms of the loops' counters


@dataclass(frozen=True)
class Loop:
    """The `body` of a function of pointers `%p0`, `%p1`, ..., each some bytes into the memory of a node."""

    body: str
    pointers: list[tuple[Node, int]]


@dataclass
class _Access:
    """The element at `start`, plus a stride for each counter, plus the value named `extra`."""

    node: Node
    start: int
    strides: list[int]
    extra: str | None


def loops_for(node: Node, kept: Container[Node]) -> Iterator[Loop]:
    """The loops that fill a node's memory."""
    parts: list[tuple[Node, Index, str | None]] = [(node, _whole(node.shape), None)]
    if isinstance(node, Reduce):
        folded = tuple((0, 0, None) if size == 1 else (0, 1, axis) for axis, size in enumerate(node.shape))
        start = Literal(node.shape, node.dtype, (), node.start.data)
        parts = [(start, folded, None), (node.operands[0], folded, node.name)]
    elif isinstance(node, Concat):
        parts, place = [], 0
        for part in node.operands:
            parts.append((part, tuple((place * (axis == node.axis), 1, axis) for axis in range(len(part.shape))), None))
            place += part.shape[node.axis]
    for value, index, operation in parts:
        if value.size:
            yield _Writer(node, value.shape, kept).loop(value, index, operation)


def _whole(shape: Shape) -> Index:
    return tuple((0, 1, axis) for axis in range(len(shape)))


def _through(positions: Sequence[Position], index: Index) -> Index:
    """From a view's index to its operand's."""
    return tuple(
        (start, 0, None) if axis is None else (start + step * index[axis][0], step * index[axis][1], index[axis][2])
        for start, step, axis in positions
    )


def _in_memory(dtype: np.dtype) -> str:
    return "i8" if dtype.kind == "b" else scalars.type_of(dtype)


class _Writer:
    def __init__(self, target: Node, shape: Shape, kept: Container[Node]) -> None:
        self._target, self._shape, self._kept = target, shape, kept
        self._lines: list[str | _Access] = []  # an access becomes lines once the counters are settled
        self._names: dict[tuple[Node, Index], str] = {}

    def loop(self, value: Node, index: Index, operation: str | None) -> Loop:
        dtype, address = self._target.dtype, self._address(self._target, index)
        result = self._value(value, _whole(self._shape))
        if operation:
            self._lines += scalars.operation(operation, dtype, [self._load(address, dtype), result], "%folded")
            result = "%folded"
        if dtype.kind == "b":
            self._lines.append(f"%byte = zext i1 {result} to i8")
            result = "%byte"
        self._lines.append(f"store {_in_memory(dtype)} {result}, ptr {address}")
        return self._text()

    def _value(self, node: Node, index: Index) -> str:
        """The name of that element, after any lines that are needed to work it out."""
        if (node, index) not in self._names:
            self._names[node, index] = self._work_out(node, index)
        return self._names[node, index]

    def _work_out(self, node: Node, index: Index) -> str:
        if isinstance(node, Literal):
            return scalars.literal(node.data, node.dtype)
        if node in self._kept and node is not self._target:
            return self._load(self._address(node, index), node.dtype)
        if isinstance(node, View):
            return self._value(node.operands[0], _through(node.positions, index))
        if isinstance(node, Gather):
            source, position = node.operands[0], self._value(node.operands[1], index)
            extra = self._new_name()
            self._lines.append(f"{extra} = mul i64 {position}, {math.prod(source.shape[node.axis + 1 :])}")
            return self._load(self._address(source, _through(node.positions, index), extra), node.dtype)
        if not isinstance(node, Map):
            raise TypeError(f"a {type(node).__name__} must be kept in memory")
        operands, dtype = [self._value(one, index) for one in node.operands], node.operands[-1].dtype
        name = self._new_name()
        if node.name == "cast":
            self._lines += scalars.conversion(dtype, node.dtype, operands[0], name)
        else:
            self._lines += scalars.operation(node.name, dtype, operands, name)
        return name

    def _new_name(self) -> str:
        return f"%v{len(self._lines)}"

    def _address(self, node: Node, index: Index, extra: str | None = None) -> str:
        access, stride = _Access(node, 0, [0] * len(self._shape), extra), 1
        for size, (start, step, counter) in zip(reversed(node.shape), reversed(index), strict=True):
            last = start if counter is None else start + step * (self._shape[counter] - 1)
            if not (0 <= start < size and 0 <= last < size):
                raise IndexError(f"a loop would leave an array of shape {node.shape}")
            access.start += start * stride
            if counter is not None:
                access.strides[counter] += step * stride
            stride *= size
        name = self._new_name()
        self._lines.append(access)
        return name

    def _load(self, address: str, dtype: np.dtype) -> str:
        name = self._new_name()
        if dtype.kind == "b":
            self._lines += [f"{name}x = load i8, ptr {address}", f"{name} = icmp ne i8 {name}x, 0"]
        else:
            self._lines.append(f"{name} = load {scalars.type_of(dtype)}, ptr {address}")
        return name

    def _counters(self, accesses: Sequence[_Access]) -> list[tuple[int, int]]:
        """The axis and the length of each loop. Axes that all accesses walk as one become one, which vectorises."""
        counters: list[tuple[int, int]] = []
        for axis, size in enumerate(self._shape):
            if size == 1:
                continue
            if counters and all(one.strides[counters[-1][0]] == one.strides[axis] * size for one in accesses):
                size *= counters.pop()[1]
            counters.append((axis, size))
        return counters

    def _text(self) -> Loop:
        accesses = [line for line in self._lines if isinstance(line, _Access)]
        counters, starts = self._counters(accesses), dict[Node, int]()
        for access in accesses:  # each pointer starts where it is first needed, so that more loops have equal text
            starts.setdefault(access.node, access.start)
        lines, before, numbers = ["start:"], "start", {node: number for number, node in enumerate(starts)}
        for axis, _ in counters:
            lines += [f"br label %loop{axis}", f"loop{axis}:"]
            lines.append(f"%i{axis} = phi i64 [0, %{before}], [%next{axis}, %end{axis}]")
            before = f"loop{axis}"
        for number, line in enumerate(self._lines):
            if isinstance(line, str):
                lines.append(line)
                continue
            name, offset = f"%v{number}", line.extra or "0"
            for axis in (axis for axis, _ in counters if line.strides[axis]):
                lines.append(f"{name}m{axis} = mul nsw i64 %i{axis}, {line.strides[axis]}")
                lines.append(f"{name}a{axis} = add nsw i64 {offset}, {name}m{axis}")
                offset = f"{name}a{axis}"
            lines.append(f"{name}o = add nsw i64 {offset}, {line.start - starts[line.node]}")
            kind = _in_memory(line.node.dtype)
            lines.append(f"{name} = getelementptr inbounds {kind}, ptr %p{numbers[line.node]}, i64 {name}o")
        for axis, size in reversed(counters):
            lines += [f"br label %end{axis}", f"end{axis}:", f"%next{axis} = add nsw i64 %i{axis}, 1"]
            lines.append(f"%more{axis} = icmp slt i64 %next{axis}, {size}")
            lines += [f"br i1 %more{axis}, label %loop{axis}, label %after{axis}", f"after{axis}:"]
        body = "\n".join([*lines, "ret ptr %p0"])
        return Loop(body, [(node, start * node.dtype.itemsize) for node, start in starts.items()])
