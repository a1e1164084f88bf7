"""Arrays in host memory: getting them from other libraries, and walking them in small pieces."""

import functools
import math
import mmap
import sys
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from precast._spec.errors import InputError

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
E2M1: np.dtype[Any] = np.dtype(ml_dtypes.float4_e2m1fn)
E4M3: np.dtype[Any] = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: np.dtype[Any] = np.dtype(ml_dtypes.float8_e5m2)
E8M0: np.dtype[Any] = np.dtype(ml_dtypes.float8_e8m0fnu)
WIDE_FLOATS: tuple[np.dtype[Any], ...] = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32))

# A chunk's float32 temporaries fit a core's cache.
CHUNK_ELEMENTS = 2**17


def to_numpy(array: Any, name: str) -> NDArray[Any]:
    """`array` as a NumPy array of the same type, which may share its memory.

    `name` is what error messages call the argument.
    """
    # Whoever holds a library's array has imported that library already.
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    result: NDArray[Any]
    try:
        if torch is not None and isinstance(array, torch.Tensor):
            result = _torch_to_numpy(torch, array)
        elif cupy is not None and isinstance(array, cupy.ndarray):
            result = array.get()
        else:
            result = np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} cannot be read as an array ({error}): pass a dense NumPy, torch, CuPy or JAX "
            "array that holds data, or rows of equal length"
        ) from error
    if not result.dtype.isnative:
        result = result.astype(result.dtype.newbyteorder("="))
    if not (is_float(result.dtype) or is_integer(result.dtype) or result.dtype == np.bool_):
        raise InputError(
            f"{name} ({type(array).__name__}, read as dtype {result.dtype}) is not an array of "
            "real numbers: pass a NumPy, torch, CuPy or JAX array of floats or integers"
        )
    return result


def untouched_zeros(shape: Sequence[int]) -> NDArray[np.uint8]:
    """Zeros that cost nothing until they are used. `np.zeros` may write to all their memory."""
    memory = mmap.mmap(-1, max(size := math.prod(shape), 1), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.uint8, size).reshape(shape)


def _torch_to_numpy(torch: Any, tensor: Any) -> NDArray[Any]:
    tensor = tensor.detach().cpu().resolve_neg()
    type_name = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_floating_point() and hasattr(ml_dtypes, type_name):
        # torch exports only NumPy's own types, so bfloat16 and float8 cross as integers.
        same_width = torch.int16 if tensor.element_size() == 2 else torch.uint8
        return np.asarray(tensor.view(same_width).numpy().view(getattr(ml_dtypes, type_name)))
    return np.asarray(tensor.numpy())


@functools.cache
def type_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to spell it."""
    return dtype.name


# These go by name because `dtype.kind` does not classify the types of ml_dtypes.
def is_float(dtype: np.dtype[Any]) -> bool:
    return type_name(dtype).startswith(("float", "bfloat"))


def is_integer(dtype: np.dtype[Any]) -> bool:
    return type_name(dtype).startswith(("int", "uint"))


def row_chunks(rows: int, columns: int, elements: int = CHUNK_ELEMENTS) -> Iterator[slice]:
    """Slices that cover `rows` rows, each of at most `elements` elements or else of one row."""
    step = max(1, elements // columns)
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


def describe_first(name: str, array: NDArray[Any], bad: NDArray[np.bool_], row: int = 0) -> str:
    """The first bad element as "w[3, 5] is nan". `bad` covers the rows of `array` from `row` on."""
    index = [int(i) for i in np.unravel_index(int(bad.argmax()), bad.shape)]
    if not index:
        return f"{name} is {array!s}"
    index[0] += row
    return f"{name}{index} is {array[tuple(index)]!s}"


def as_int(value: object, name: str) -> int:
    if type(value) is int:  # Asking an abstract class takes much longer.
        return value
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} is {value!r}: pass an integer")
    return int(value)
