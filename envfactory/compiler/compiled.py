"""One function, compiled anew for each set of shapes and dtypes that it is given."""

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from envfactory.compiler import trees
from envfactory.compiler.graph import UntraceableDtype
from envfactory.compiler.trees import Program, Tree


def no_program(arguments: tuple[Tree, ...]) -> None:
    return None


class Programs:
    """Of `function(state, *arguments)`, as `compile_function` describes them."""

    def __init__(self, function: Callable[..., tuple[Tree, Tree]], gil: bool = True) -> None:
        self._function, self._gil = function, gil
        self._by_form: dict[Hashable, Program] = {}

    def fitting(self, state: Tree, *arguments: Tree) -> Program:
        """For dtypes that can't be compiled, it is one that always gives None."""
        form = tuple([(path, kind) for path, leaf in trees.leaves(arguments) if (kind := _kind(leaf)) is not None])
        if form not in self._by_form:
            from envfactory.compiler.program import compile_function  # LLVM is loaded only now

            try:
                self._by_form[form] = compile_function(self._function, state, *arguments, gil=self._gil)
            except UntraceableDtype:
                self._by_form[form] = no_program
        return self._by_form[form]


class Compiled:
    """A function that has no state and makes no check, for calls with few different shapes."""

    def __init__(self, function: Callable[..., Tree]) -> None:
        self._function, self._programs = function, Programs(partial(_stateless, function))
        self._latest: Program = no_program

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Compiled, (self._function,)

    def __call__(self, *arguments: Tree) -> Tree:
        if (result := self._latest(((), *arguments))) is None:
            self._latest = self._programs.fitting((), *arguments)
            result = self._latest(((), *arguments))
        return self._function(*arguments) if result is None else result


def _kind(leaf: Tree) -> Hashable:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.shape, leaf.dtype
    return leaf if isinstance(leaf, bool) else None


def _stateless(function: Callable[..., Tree], state: Tree, *arguments: Tree) -> tuple[Tree, Tree]:
    return state, function(*arguments)
