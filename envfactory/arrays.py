"""The array library that stages run on, and the little that the array API standard leaves to each."""

import contextlib
import copy
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from envfactory import compiler
from envfactory.errors import DataError, RowError

Array: TypeAlias = Any  # of any library; the standard has no type for one
Tree: TypeAlias = Any  # an array, or dicts and tuples of them
Arrays: TypeAlias = dict[str, Array]
Mask: TypeAlias = Any  # a flag for each row, or True or False for all, which then costs no operation

_MOST_CONSTANTS = 1024


def both(one: Mask, other: Mask) -> Mask:
    if isinstance(one, bool):
        return one and other
    return both(other, one) if isinstance(other, bool) else one & other


def either(one: Mask, other: Mask) -> Mask:
    if isinstance(one, bool):
        return one or other
    return either(other, one) if isinstance(other, bool) else one | other


def negated(mask: Mask) -> Mask:
    return not mask if isinstance(mask, bool) else ~mask


class Library:
    """An array namespace and a device.

    A `live` one is an env's, where the other kind is that of the functional form and of an export. One that `checks`
    is live and on NumPy, so it can refuse a value and call Python. It is the `host`, or the compiler is tracing it.
    """

    present: Mask = True

    def __init__(self, xp: ModuleType = np, device: Any = None, live: bool = True) -> None:
        self.xp: Any = xp
        self.device, self.live = device, live
        self.is_torch, self.is_jax = "torch" in xp.__name__, "jax" in xp.__name__
        self._is_numpy = xp is np or xp is compiler.xp
        self.host, self.checks = live and xp is np, live and self._is_numpy
        self._has_64_bits = not (self.is_jax and self.xp.zeros(0, dtype=float).dtype == np.float32)
        self.has_float64 = self._has_64_bits and getattr(device, "type", None) != "mps"
        self.real = self.dtype("float64")  # the widest float
        self._constants: dict[tuple[object, ...], Array] = {}

    @classmethod
    def of(cls, array: Array, live: bool = True) -> "Library":
        if isinstance(array, (np.ndarray, np.generic)):
            return cls(live=live)
        if isinstance(array, compiler.Traced):
            return cls(compiler.xp, live=live)
        import array_api_compat

        if array_api_compat.is_jax_array(array):  # a traced array has no device, and constants follow their operands
            return cls(array.__array_namespace__(), None, live)
        return cls(array_api_compat.array_namespace(array), array.device, live)

    @staticmethod
    def key_of(array: Array) -> tuple[object, ...]:
        """The same for arrays of one library and device, whether or not they are being traced."""
        if isinstance(array, (np.ndarray, np.generic)):  # torch.compile can't trace a union of these
            return ("numpy",)
        if hasattr(array, "aval"):
            return "jax", array.__array_namespace__().result_type(float)
        if not hasattr(array, "device"):
            raise DataError(f"{array!r:.60} is not an array of NumPy, torch or JAX")
        return (str(array.device),)

    def __reduce__(self) -> tuple[Any, ...]:
        return Library.of, (self.xp.zeros(0, device=self.device), self.live)

    def among(self, present: Mask) -> "Library":
        """One that refuses nothing in the other rows."""
        if not self.checks or present is self.present:
            return self
        narrowed = copy.copy(self)
        narrowed.present = present
        return narrowed

    def __copy__(self) -> "Library":
        same = object.__new__(Library)
        vars(same).update(vars(self))
        return same

    def refuse(self, bad: Array, problem: Callable[..., str]) -> None:
        """Raise for the first flag that is true, with `problem` of its indices. Call it only if the library `checks`.

        Compiled code gives up instead, and is then run again on the host.
        """
        bad = self.zero_unless(self.present, bad)
        if not self.host:
            compiler.require(~np.any(bad))
        elif bad.any():
            place = np.argwhere(bad)[0].tolist()
            raise RowError(place[0], problem(*place))

    def call_python(self, function: Callable[..., Tree], *arguments: Tree, like: Tree = ()) -> Tree:
        """`function` is given copies in each step, even a compiled one. It returns arrays such as those in `like`."""
        if self.xp is compiler.xp:
            return compiler.call_python(function, arguments, like)
        return function(*compiler.trees.mapped(self.copy, arguments))

    def dtype(self, name: str) -> Any:
        """This library's dtype of that name, or its 32-bit one where it has no wider."""
        if not self._has_64_bits or (name == "float64" and not self.has_float64):
            name = name.replace("64", "32")
        return getattr(self.xp, name)

    def cast(self, array: Array, dtype: str) -> Array:
        """May return the array itself."""
        wanted = self.dtype(dtype)
        if array.dtype == wanted:
            return array
        return array.astype(wanted) if self._is_numpy else self.xp.astype(array, wanted)

    def like_float(self, array: Array, given: Array) -> Array:
        """In the dtype of `given`, if that is a float."""
        if array.dtype != given.dtype and self.xp.isdtype(given.dtype, "real floating"):
            return self.xp.astype(array, given.dtype)
        return array

    def from_numpy(self, values: np.ndarray) -> Array:
        """A new array on the device."""
        return self._on_device(np.array(values, order="C"))

    def adopt(self, values: Array) -> Array:
        """As this library's array, on the device and with no gradient. It may share the memory."""
        if isinstance(values, (np.ndarray, list)):
            return self._on_device(np.asarray(values))
        if not self.is_torch:
            return values
        return (values.detach() if values.requires_grad else values).to(self.device)

    def constant(self, values: np.ndarray) -> Array:
        """Numbers that a stage worked out when it was set up, on the device. Don't write to the result."""
        if self._is_numpy:
            return values
        if self._may_be_tracing():  # what a tracer makes must not be kept
            return self._on_device(values)
        key = values.dtype, values.shape, values.tobytes()
        if key not in self._constants:
            if len(self._constants) == _MOST_CONSTANTS:
                self._constants.clear()
            # A tensor that was made in inference mode would break every later gradient.
            with sys.modules["torch"].inference_mode(False) if self.is_torch else contextlib.nullcontext():
                self._constants[key] = self.from_numpy(values)
        return self._constants[key]

    def _may_be_tracing(self) -> bool:
        return sys.modules["torch"].compiler.is_compiling() if self.is_torch else not self.live

    def _on_device(self, values: np.ndarray) -> Array:
        if not self.is_torch:
            return self.xp.asarray(values, device=self.device)
        tensor = self.xp.from_numpy(values)
        if self.device.type == "cpu":
            return tensor
        if tensor.dtype == self.xp.float64:
            return tensor.to(self.device, self.real)
        return tensor.to(self.device)

    def copy(self, array: Array) -> Array:
        """In C order. An array that can't be written to needs none."""
        if self.is_torch:
            return array.clone(memory_format=self.xp.contiguous_format)
        return array.copy() if isinstance(array, np.ndarray) else array

    def where(self, mask: Mask, chosen: Array, otherwise: Array) -> Array:
        """Row by row."""
        if isinstance(mask, bool):
            return chosen if mask else otherwise
        if (rank := max(chosen.ndim, otherwise.ndim)) > mask.ndim:
            mask = mask[(slice(None),) + (None,) * (rank - 1)]
        return self.xp.where(mask, chosen, otherwise)

    def zero_unless(self, mask: Mask, values: Array) -> Array:
        if isinstance(mask, bool):
            return values if mask else self.xp.zeros_like(values)
        if self.is_torch and (name := str(values.dtype).removeprefix("torch.")) in np.sctypeDict:
            return self.where(mask, values, self.constant(np.zeros((), name)))  # kept, so that it costs no operator
        return self.where(mask, values, self.xp.zeros((), dtype=values.dtype, device=self.device))

    def count(self, mask: Array) -> Array:
        """How many flags are true, as a float."""
        return mask.sum(dtype=self.real) if self.is_torch else self.xp.sum(self.cast(mask, "float64"))

    def any(self, mask: Array) -> bool:
        """Reads a value, so on a GPU it waits."""
        if self.host:
            return bool(np.count_nonzero(mask))  # a fifth of the cost of `any` on a small batch
        return getattr(self.device, "type", None) == "meta" or bool(mask.any())

    def row_numbers(self, like: Array) -> Array:
        """0, 1, 2, ... for a vector."""
        if like.shape[0] is None:  # a graph with a free batch axis
            return self.xp.cumulative_sum(self.xp.ones_like(like)) - 1
        return self.xp.arange(like.shape[0], dtype=like.dtype, device=self.device)


def to_numpy(array: Array) -> np.ndarray:
    """May share the array's memory."""
    return array.numpy(force=True) if hasattr(array, "detach") else np.asarray(array)


def lies_on_host(array: Array) -> bool:
    return "cpu" in str(getattr(array, "device", "cpu")).lower()


HOST, TRACED = Library(), Library(compiler.xp)
