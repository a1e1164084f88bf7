"""How a GPU call gets its stream, its arrays and new ones from each library. It imports none."""

from __future__ import annotations

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from precast import _driver
from precast._arrays.host import BFLOAT16
from precast._arrays.libraries import library_of
from precast._spec.dtypes import OPERAND_TYPE_CODES
from precast._spec.errors import InputError

Sizes = tuple[int, ...]
Allocator = Callable[[Sizes, Sizes, Any], Any]  # from a shape, strides and a dtype

_NO_SYNCHRONISATION = -1  # as the `stream` of __dlpack__
_DLPACK_GPUS = (2, 13)  # CUDA, and CUDA managed memory
_FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")


def _by_code(dtype_named: Callable[[str], Any]) -> tuple[Any, ...]:
    """What a call may allocate: bytes of scratch, and then each type at its precast_dtype."""
    names = {0: "uint8"} | {code: name for name, code in OPERAND_TYPE_CODES.items()}
    return tuple(dtype_named(names[c]) if c in names else None for c in range(max(names) + 1))


NUMPY_DTYPES = _by_code(lambda name: BFLOAT16 if name == "bfloat16" else np.dtype(name))


@functools.cache
def torch_dtypes() -> tuple[Any, ...]:
    return _by_code(functools.partial(getattr, sys.modules["torch"]))


def quick_torch_allocator(tensor_type: type) -> Allocator | None:
    """Inductor's allocator, since `new_empty` takes a third of a call's host time.

    It is private to torch, makes only plain tensors, and knows only the current device.
    """
    torch = sys.modules["torch"]
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    allocator: Allocator | None = getattr(guards, "_empty_strided_cuda", None)
    return allocator if tensor_type is torch.Tensor else None


class Exchange(ABC):
    """Hands over one call's arrays as capsules. The call is made inside its `with` block."""

    library: ClassVar[str]
    dtypes: ClassVar[tuple[Any, ...]] = NUMPY_DTYPES  # from which a call picks for `allocate`

    def __init__(self, first: Any, first_name: str) -> None:
        self._first, self._first_name = first, first_name
        self.allocated: list[Any] = []  # which must all live until the launch is queued

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, *error: object) -> None:
        return

    @abstractmethod
    def stream(self, ordinal: int) -> int: ...

    @abstractmethod
    def _empty(self, shape: Sizes, dtype: np.dtype[Any]) -> Any: ...

    @abstractmethod
    def _export(self, array: Any) -> Any: ...

    def gpu_of(self, array: Any, name: str) -> int | None:
        """None if the array is not on a GPU."""
        if library_of(array) != self.library:
            raise InputError(
                f"{name} is a {type(array).__name__}: pass a {self.library} array, "
                f"like {self._first_name}"
            )
        try:
            kind, ordinal = array.__dlpack_device__()
        except (AttributeError, BufferError, TypeError, ValueError) as error:
            raise InputError(
                f"{name} has no memory on a single device: pass a concrete array, "
                "outside jax.jit and other tracing"
            ) from error
        return int(ordinal) if kind in _DLPACK_GPUS else None

    def capsule(self, array: Any) -> Any:
        """None stays None."""
        try:
            return None if array is None else self._export_with_type(array)
        except (BufferError, RuntimeError, TypeError) as error:
            raise InputError(
                f"an array cannot be read ({error}): pass dense arrays that hold data"
            ) from error

    def allocate(self, shape: Sizes, strides: Sizes, dtype: np.dtype[Any]) -> Any:
        self.allocated.append(self._empty(shape, dtype))
        return self._export_with_type(self.allocated[-1])

    def _export_with_type(self, array: Any) -> Any:
        """CuPy, and torch before 2.9, export no FP8. Such an array goes as bytes, with its type."""
        try:
            return self._export(array)
        except (BufferError, RuntimeError):
            if (name := str(array.dtype).removeprefix("torch.")) not in _FP8_TYPES:
                raise
        byte = sys.modules["torch"].uint8 if self.library == "torch" else np.dtype(np.uint8)
        return self._export(array.view(byte)), OPERAND_TYPE_CODES[name]


class TorchExchange(Exchange):
    """For torch before 2.10, which lacks DLPack's exchange API."""

    library = "torch"

    def stream(self, ordinal: int) -> int:
        return int(sys.modules["torch"].cuda.current_stream(self._first.device).cuda_stream)

    def _empty(self, shape: Sizes, dtype: np.dtype[Any]) -> Any:
        return self._first.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))

    def _export(self, array: Any) -> Any:
        return sys.modules["torch"].utils.dlpack.to_dlpack(array.detach())


class CupyExchange(Exchange):
    library = "cupy"

    def __enter__(self) -> Exchange:
        self._device = self._first.device
        self._device.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._device.__exit__(*error)

    def stream(self, ordinal: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream().ptr)

    def _empty(self, shape: Sizes, dtype: np.dtype[Any]) -> Any:
        return sys.modules["cupy"].empty(shape, dtype)

    def _export(self, array: Any) -> Any:
        return array.__dlpack__(stream=_NO_SYNCHRONISATION)


class JaxExchange(Exchange):
    """JAX does not reveal its stream, so this waits for the inputs and then for the result."""

    library = "jax"

    def __enter__(self) -> Exchange:
        self._stream: _driver.Stream | None = None
        self._held: list[Any] = []  # JAX must not reuse them before the kernel ends.
        return self

    def __exit__(self, *error: object) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def stream(self, ordinal: int) -> int:
        self._stream = _driver.stream_of(_driver.device(ordinal))
        return self._stream.handle

    def _empty(self, shape: Sizes, dtype: np.dtype[Any]) -> Any:
        return sys.modules["jax"].numpy.zeros(shape, dtype, device=self._first.device)

    def _export(self, array: Any) -> Any:
        self._held.append(array.block_until_ready())
        return array.__dlpack__()


class OwnExchange(Exchange):
    """For a `DeviceArray`. The call runs on the first array's lane, and uses its scratch."""

    library = "precast"
    dtypes = (None, *NUMPY_DTYPES[1:])

    def stream(self, ordinal: int) -> int:
        return int(self._first.lane.stream.handle)

    def _empty(self, shape: Sizes, dtype: np.dtype[Any] | None) -> Any:
        lane = self._first.lane
        return lane.scratch(*shape) if dtype is None else lane.empty(shape, dtype)

    def _export(self, array: Any) -> Any:
        return array.described


EXCHANGES: dict[str, type[Exchange]] = {
    exchange.library: exchange
    for exchange in (TorchExchange, CupyExchange, JaxExchange, OwnExchange)
}
