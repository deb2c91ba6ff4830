"""Numba kernels that cost nothing to declare: Numba is imported when the first one is called.

Kernels hold the GIL, so each call is atomic with respect to other threads. Numba's cache notices edits only in a
kernel's own file, so kernels that call one another belong in one file. They check no bounds: callers pass
arrays whose shapes `Nest` has checked. They allocate nothing, which lets Numba leave out reference counting.
"""

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_compiling = threading.Lock()


class _Pending:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        return self.dispatcher()(*arguments)

    def dispatcher(self) -> Any:
        # Swap every kernel of the module for its dispatcher: later calls skip this class, and
        # Numba finds real dispatchers when one kernel calls another.
        names = self.function.__globals__
        with _compiling:
            for name, value in list(names.items()):
                if isinstance(value, _Pending):
                    names[name] = _dispatcher(value.function)
        return names[self.function.__name__]


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a module-level function as a compiled kernel."""
    return _Pending(function)


class Pinned:
    """A kernel whose `call` always gets arguments of the same dtypes, ranks and layouts, as a stage's does.

    After the first call it goes straight to the compiled code. Looking at the types costs more than a small batch.
    """

    def __init__(self, kernel: Any) -> None:
        function = kernel.function if isinstance(kernel, _Pending) else getattr(kernel, "py_func", kernel)
        self._module, self._name = function.__module__, function.__name__
        self.call: Callable[..., Any] = self._pin

    def __reduce__(self) -> tuple[Any, ...]:
        return _pinned, (self._module, self._name)

    def _pin(self, *arguments: Any) -> Any:
        kernel = getattr(sys.modules[self._module], self._name)
        dispatcher = kernel.dispatcher() if isinstance(kernel, _Pending) else kernel
        result = dispatcher(*arguments)
        self.call = _compiled(dispatcher, arguments)
        return result


def _pinned(module: str, name: str) -> Pinned:
    return Pinned(getattr(importlib.import_module(module), name))


def _compiled(dispatcher: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    if not hasattr(dispatcher, "compile"):  # NUMBA_DISABLE_JIT, for debugging
        return dispatcher
    return dispatcher.compile(tuple(map(dispatcher.typeof_pyval, arguments)))


def _dispatcher(function: Callable[..., Any]) -> Any:
    import numba

    _announce_first_compile()
    try:
        return numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:  # neither the install nor the user's cache folder is writable
        return numba.njit(function, **_OPTIONS)


@functools.cache
def _announce_first_compile() -> None:
    from numba.core import event

    class Announcer(event.Listener):
        announced = False

        def on_start(self, started: Any) -> None:
            ours = started.data["dispatcher"].py_func.__module__.startswith("envfactory.")
            if ours and not self.announced and sys.stderr.isatty():
                self.announced = True
                print("envfactory: compiling kernels. This happens once; they are cached.", file=sys.stderr)

        def on_end(self, ended: Any) -> None:
            return

    event.register("numba:compile", Announcer())
