"""The array library that stages run on, and the little that the array API standard leaves to each."""

import functools
import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from envfactory import jit
from envfactory.errors import DataError

Array: TypeAlias = Any  # of any library; the standard has no type for one
Tree: TypeAlias = Any  # an array, or dicts and tuples of them
NamedArrays: TypeAlias = dict[str, Array]

_MOST_CONSTANTS = 1024
_ZERO = np.array(0.0)


def all_true(flags: Array) -> Array:
    """As `ones_like`, at a quarter of its cost in NumPy."""
    return flags == flags


class Library:
    """An array namespace and a device.

    In a `live` one, as an env has, statistics are the pipeline's own and nothing is being traced. The `host` is the
    live NumPy one: it may raise on a value, and write in place.
    """

    def __init__(self, xp: ModuleType = np, device: object = None, live: bool = True) -> None:
        self.xp: Any = xp
        self.device, self.live, self.host = device, live, live and xp is np
        self._is_torch, self._is_jax = "torch" in xp.__name__, "jax" in xp.__name__
        self._has_64_bits = not (self._is_jax and self.xp.zeros(0, dtype=float).dtype == np.float32)
        self._has_float64 = self._has_64_bits and getattr(device, "type", None) != "mps"
        self.real = self.dtype("float64")  # the widest float
        self._constants: dict[tuple[object, ...], Array] = {}
        if xp is not np:
            self.kernels = False

    @classmethod
    def of(cls, array: Array, live: bool) -> "Library":
        import array_api_compat

        if isinstance(array, np.ndarray | np.generic):
            return cls(live=live)
        if array_api_compat.is_jax_array(array):  # a traced array has no device, and constants follow their operands
            return cls(array.__array_namespace__(), None, live)
        return cls(array_api_compat.array_namespace(array), array.device, live)

    @staticmethod
    def key_of(array: Array) -> tuple[object, ...]:
        """The same for arrays of one library and device, whether or not they are being traced."""
        if isinstance(array, np.ndarray):
            return ("numpy",)
        if hasattr(array, "aval"):
            return "jax", array.__array_namespace__().result_type(float)
        if not hasattr(array, "device"):
            raise DataError(f"{array!r:.60} is not an array of NumPy, torch or JAX")
        return (str(array.device),)

    def __reduce__(self) -> tuple[Any, ...]:
        return Library.of, (self.xp.zeros(0, device=self.device), self.live)

    @functools.cached_property
    def kernels(self) -> bool:
        return jit.available()

    def dtype(self, name: str) -> Any:
        """This library's dtype of that name, or its 32-bit one where it has no wider."""
        if not self._has_64_bits or (name == "float64" and not self._has_float64):
            name = name.replace("64", "32")
        return getattr(self.xp, name)

    def cast(self, array: Array, dtype: str) -> Array:
        """May return the array itself."""
        wanted = self.dtype(dtype)
        if array.dtype == wanted:
            return array
        return self.xp.astype(array, wanted)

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
        if isinstance(values, np.ndarray | list):
            return self._on_device(np.asarray(values))
        if not self._is_torch:
            return values
        return (values.detach() if values.requires_grad else values).to(self.device)

    def to_numpy(self, array: Array) -> np.ndarray:
        """May share the array's memory."""
        if self._is_torch:
            return array.detach().cpu().numpy()
        return np.asarray(array)

    def constant(self, values: np.ndarray) -> Array:
        """Numbers that a stage worked out when it was set up, on the device. Don't write to the result."""
        if self.xp is np:
            return values
        if self._may_be_tracing():  # what a tracer makes must not be kept
            return self._on_device(values)
        key = values.dtype, values.shape, values.tobytes()
        if key not in self._constants:
            if len(self._constants) == _MOST_CONSTANTS:
                self._constants.clear()
            self._constants[key] = self.from_numpy(values)
        return self._constants[key]

    def _may_be_tracing(self) -> bool:
        if self._is_torch and not self.live:
            return sys.modules["torch"].compiler.is_compiling()
        return not self.live

    def _on_device(self, values: np.ndarray) -> Array:
        if not self._is_torch:
            return self.xp.asarray(values, device=self.device)
        tensor = self.xp.as_tensor(values)
        if tensor.dtype == self.xp.float64:
            return tensor.to(self.device, self.real)
        return tensor.to(self.device)

    def copy(self, array: Array) -> Array:
        """In C order. An array that can't be written to needs none."""
        if self.xp is np:
            return array.copy()
        if self._is_torch:
            return array.clone(memory_format=self.xp.contiguous_format)
        return array

    def reshape(self, array: Array, shape: tuple[int, ...]) -> Array:
        if self.xp is np:
            return array.reshape(shape)  # a third of the cost of the function
        return self.xp.reshape(array, shape)

    def where(self, mask: Array, chosen: Array, otherwise: Array) -> Array:
        """Row by row: `mask` has one flag for each."""
        if (rank := max(chosen.ndim, otherwise.ndim)) > 1:
            mask = self.reshape(mask, (-1,) + (1,) * (rank - 1))
        return self.xp.where(mask, chosen, otherwise)

    def zero_unless(self, mask: Array, values: Array) -> Array:
        if values.dtype == self.real:
            return self.where(mask, values, self.constant(_ZERO))
        return self.where(mask, values, self.xp.zeros((), dtype=values.dtype, device=self.device))

    def any(self, mask: Array) -> bool:
        """Reads a value, so on a GPU it waits."""
        if self.xp is np:
            return 1 in mask.tobytes()  # a tenth of the cost of `any` on a small batch
        return getattr(self.device, "type", None) == "meta" or bool(self.xp.any(mask))

    def row_numbers(self, like: Array) -> Array:
        """0, 1, 2, ... for a vector."""
        if like.shape[0] is None:  # a graph with a free batch axis
            return self.xp.cumulative_sum(self.xp.ones_like(like)) - 1
        return self.xp.arange(like.shape[0], dtype=like.dtype, device=self.device)
