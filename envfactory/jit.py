"""Numba kernels: fast paths for NumPy arrays, each beside the definition that it must equal.

Numba's cache notices edits only in a kernel's own file, so a kernel and its helpers belong in one file. Kernels
check no bounds and allocate nothing, which lets Numba leave out reference counting.
"""

import functools
import hashlib
import sys
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_compiling = threading.Lock()
_unregistered: list[Callable[..., Any]] = []


@functools.cache
def available() -> bool:
    """Imports Numba, which is slow, so ask only when a kernel is about to run."""
    try:
        import numba
    except ImportError:
        return False
    return not numba.config.DISABLE_JIT  # type: ignore[attr-defined]


def helper(function: Function) -> Function:
    """Mark a function that kernels may call."""
    _unregistered.append(function)
    return function


class Kernel:
    """A function compiled for the arguments of its first `call`.

    Later calls must have the same dtypes and ranks, in C order, as a stage's do. Looking at the types each time
    would cost more than a small batch.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.call: Callable[..., Any] = self._first_call

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._function,)

    def _first_call(self, *arguments: object) -> Any:
        self.call = _compiled(self._function, arguments)
        return self.call(*arguments)


def _compiled(function: Callable[..., Any], arguments: tuple[object, ...]) -> Callable[..., Any]:
    import numba

    signature = tuple(
        numba.types.Array(numba.from_dtype(one.dtype), one.ndim, "C")
        if isinstance(one, np.ndarray)
        else numba.typeof(one)
        for one in arguments
    )
    with _compiling:
        while _unregistered:
            numba.extending.register_jitable(**_OPTIONS)(_unregistered.pop())
        return _dispatcher(function, signature).compile(signature)


@functools.cache
def _dispatcher(function: Callable[..., Any], signature: tuple[object, ...]) -> Any:
    import numba

    # Numba numbers a function's signatures in one index, and two processes can give two of them the same number.
    # Under a name of its own, each signature has an index to itself.
    own = types.FunctionType(function.__code__, function.__globals__)
    own.__qualname__ = f"{function.__name__}_{hashlib.sha256(str(signature).encode()).hexdigest()[:12]}"
    try:
        return _through_cache(numba.njit(own, cache=True, **_OPTIONS), signature)
    except Exception:  # the cache can't be read or written; any other fault comes again below
        return numba.njit(own, **_OPTIONS)


def _through_cache(dispatcher: Any, signature: tuple[object, ...]) -> Any:
    """Damaged machine code would crash or give wrong numbers, so files are loaded only if their checksum holds."""
    folder, name = Path(dispatcher.stats.cache_path), dispatcher.py_func.__qualname__
    pattern = f"*.{name}-*.py{sys.version_info.major}{sys.version_info.minor}*.nb?"
    seal = folder / f"{name}.{sys.implementation.cache_tag}.sha256"

    def checksum() -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob(pattern)))).digest()

    if not seal.exists() or seal.read_bytes() != checksum():
        _announce_compiling()
        for path in folder.glob(pattern):
            path.unlink(missing_ok=True)
    dispatcher.compile(signature)
    if dispatcher.stats.cache_misses:
        seal.write_bytes(checksum())
    return dispatcher


@functools.cache
def _announce_compiling() -> None:
    if sys.stderr.isatty():
        print("envfactory: compiling kernels. This happens once; they are cached.", file=sys.stderr)
