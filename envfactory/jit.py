"""Numba kernels that cost nothing to declare: Numba is imported when the first one is called.

Kernels hold the GIL, so each call is atomic with respect to other threads. Numba's cache notices edits only in a
kernel's own file, so kernels that call one another belong in one file. They check no bounds: callers pass
arrays whose shapes `Nest` has checked.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

_compiling = threading.Lock()


class _Pending:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        # Swap every kernel of the module for its dispatcher: later calls skip this class, and
        # Numba finds real dispatchers when one kernel calls another.
        names = self.function.__globals__
        with _compiling:
            for name, value in list(names.items()):
                if isinstance(value, _Pending):
                    names[name] = _dispatcher(value.function)
        return names[self.function.__name__](*arguments)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a module-level function as a compiled kernel."""
    return _Pending(function)


def _dispatcher(function: Callable[..., Any]) -> Any:
    import numba

    _announce_first_compile()
    try:
        return numba.njit(function, cache=True, error_model="numpy")
    except RuntimeError:  # neither the install nor the user's cache folder is writable
        return numba.njit(function, error_model="numpy")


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
