"""Turns assembly text into code, and a list of calls into a Python function.

A program is a table of 64-bit words, which `run` in runtime.ll walks. Word 0 is zero, word 1 says that it is running,
and word 2 holds its argument. Then come the calls. Each is a function, its own length, whether its result is a Python
object that it owns, room for that result, and its operands. An operand is a word's place and a number to add to it.
"""

import ctypes
import os
import re
import string
import sys
import threading
from collections.abc import Callable, Iterable
from importlib.resources import files
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from envfactory.compiler import scalars
from envfactory.compiler.graph import Untraceable

_HEAD_BYTES = object.__basicsize__  # of every Python object; its type comes last
_PYARRAY_NEW = 93  # its place in NumPy's table of C functions
_ONE_ARGUMENT = 8  # METH_O


class Word(NamedTuple):
    """An operand: what the table holds at `place`, plus `offset`."""

    place: int
    offset: int = 0

    def plus(self, offset: int) -> "Word":
        return Word(self.place, self.offset + offset)


ARGUMENT = Word(2)


class Table:
    """A program in the making."""

    def __init__(self) -> None:
        self._words: list[int] = [0, 0, 0]
        self._loops: dict[int, tuple[str, int]] = {}
        self._kept: list[object] = []

    def object(self, value: object) -> Word:
        """A Python object, which lives as long as the program."""
        self._kept.append(value)
        return Word(0, id(value))

    def memory(self, array: np.ndarray) -> Word:
        self._kept.append(array)
        return Word(0, array.__array_interface__["data"][0])

    def call(self, function: str, *operands: Word, owns: bool = False) -> Word:
        """Add a call to a function of runtime.ll, and return its result. If that is null, the program stops."""
        return self._add(_MACHINE.runtime[function], operands, owns)

    def call_loop(self, body: str, *operands: Word) -> None:
        self._loops[len(self._words)] = body, len(operands)
        self._add(0, operands, False)

    def _add(self, function: int, operands: tuple[Word, ...], owns: bool) -> Word:
        result = Word(len(self._words) + 3)
        self._words += [function, 4 + 2 * len(operands), owns, 0]
        for operand in operands:
            self._words += operand
        return result

    def finish(self) -> Callable[[Any], Any]:
        """It returns the result of the last call, or None if it stopped early or is running already."""
        for place, address in zip(self._loops, _MACHINE.loops(list(self._loops.values())), strict=True):
            self._words[place] = address
        table = _Words((len(self._words) + 1,), np.int64)
        table[:], table.kept = [*self._words, 0], self._kept
        return _python("PyCFunction_NewEx", ctypes.py_object)(_MACHINE.run, ctypes.py_object(table), None)


class _Words(np.ndarray):
    kept: list[object]


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("run", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class _Ufunc(ctypes.Structure):
    _fields_ = (
        ("head", ctypes.c_byte * _HEAD_BYTES),
        ("counts", ctypes.c_int * 4),
        ("loops", ctypes.POINTER(ctypes.c_size_t)),
        ("data", ctypes.POINTER(ctypes.c_size_t)),
    )


def inner_loop(ufunc: np.ufunc, dtypes: list[np.dtype]) -> tuple[Word, Word]:
    """The C function with which NumPy does a ufunc from and to these dtypes, and what to pass to it."""
    fields = _Ufunc.from_address(id(ufunc))
    for place, letters in enumerate(ufunc.types):
        if [np.dtype(one) for one in letters.replace("->", "")] == dtypes and fields.loops[place]:
            return Word(0, fields.loops[place]), Word(0, fields.data[place] if fields.data else 0)
    raise Untraceable(f"the compiler has no {ufunc.__name__} for {dtypes[0]}")


def _python(name: str, returns: type) -> Any:
    function = ctypes.pythonapi[name]
    function.restype = returns
    return function


def _callable_from_table(name: str, count: int) -> str:
    """A function that reads its operands from the table, and passes them to the function of that name."""
    lines = [f"define ptr @from_table.{name}(ptr %words, ptr %operands) {{"]
    for i in range(count):
        lines += [
            f"%at{i} = getelementptr i64, ptr %operands, i64 {2 * i}",
            f"%place{i} = load i64, ptr %at{i}",
            f"%next{i} = getelementptr i64, ptr %at{i}, i64 1",
            f"%offset{i} = load i64, ptr %next{i}",
            f"%word{i} = getelementptr i64, ptr %words, i64 %place{i}",
            f"%base{i} = load i64, ptr %word{i}",
            f"%sum{i} = add i64 %base{i}, %offset{i}",
            f"%p{i} = inttoptr i64 %sum{i} to ptr",
        ]
    operands = ", ".join(f"ptr %p{i}" for i in range(count))
    return "\n".join([*lines, f"%result = call ptr @{name}({operands})", "ret ptr %result", "}"])


class _Machine:
    """Holds all the code that this process has compiled. Equal loops share theirs."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=1, jit=True
        )
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._target)
        self._addresses: dict[tuple[str, int], int] = {}
        self._lock = lock = threading.Lock()
        if hasattr(os, "register_at_fork"):  # a fork waits until LLVM is at rest
            os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

        text = string.Template(files(__package__).joinpath("runtime.ll").read_text()).substitute(
            HEAD_BYTES=_HEAD_BYTES, TYPE_OFFSET=_HEAD_BYTES - 8, SWAPPED=ord(">" if sys.byteorder == "little" else "<")
        )
        for name in set(re.findall(r"@(_?Py(?!Array)\w+)", text)):
            llvm.add_symbol(name, ctypes.addressof(ctypes.c_byte.in_dll(ctypes.pythonapi, name)))
        capsule = ctypes.py_object(np._core.multiarray._ARRAY_API)  # type: ignore[attr-defined]
        numpy_table = _python("PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_size_t))(capsule, None)
        llvm.add_symbol("PyArray_New", numpy_table[_PYARRAY_NEW])
        llvm.add_symbol("PyArray_Type", id(np.ndarray))
        offered = re.findall(r"^(?:declare|define internal) ptr @(\w+)\(((?:ptr[^,)]*,? ?)*)\)", text, re.MULTILINE)
        counts = {name: operands.count("ptr") for name, operands in offered}
        self.runtime = dict(zip(counts, self._compile(text, counts), strict=True))
        self.run = ctypes.pointer(_MethodDef(b"compiled", self._engine.get_function_address("run"), _ONE_ARGUMENT))

    def loops(self, wanted: list[tuple[str, int]]) -> list[int]:
        """The address of each, given its body and its number of pointers."""
        with self._lock:
            if new := [loop for loop in dict.fromkeys(wanted) if loop not in self._addresses]:
                counts, texts = {}, [scalars.DECLARATIONS]
                for number, (body, count) in enumerate(new, len(self._addresses)):
                    counts[f"loop{number}"] = count
                    # The one pointer that is written through is never read through another, which lets LLVM vectorise.
                    pointers = ", ".join(f"ptr noalias %p{i}" for i in range(count))
                    texts.append(f"define internal ptr @loop{number}({pointers}) alwaysinline {{\n{body}\n}}")
                self._addresses.update(zip(new, self._compile("\n".join(texts), counts), strict=True))
            return [self._addresses[loop] for loop in wanted]

    def _compile(self, text: str, counts: dict[str, int]) -> Iterable[int]:
        module = llvm.parse_assembly("\n".join([text, *map(_callable_from_table, counts, counts.values())]))
        module.triple, module.data_layout = self._target.triple, str(self._target.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = True
        passes = llvm.create_pass_builder(self._target, options)
        passes.getModulePassManager().run(module, passes)
        self._engine.add_module(module)
        self._engine.finalize_object()
        addresses = [self._engine.get_function_address(f"from_table.{name}") for name in counts]
        self._engine.remove_module(module)
        return addresses


_MACHINE = _Machine()  # on import, which happens once even if two threads start to compile together
