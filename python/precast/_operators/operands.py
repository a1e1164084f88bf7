"""What the operators of a decoder's step ask of their arrays and numbers.

A call gathers its arrays in a dict by name. The checks read only shapes and types, so they serve
every device. `host_views` then gives the arrays to the CPU, or `kernels.py` to a GPU.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast._arrays.exchange import EXCHANGES
from precast._arrays.host import to_numpy
from precast._arrays.libraries import about_to_write, library_of
from precast._operators.matmul.cpu import is_on_host, overlaps_itself
from precast._spec.errors import InputError

Arrays = Mapping[str, Any]
Views = Mapping[str, NDArray[Any]]
Forms = tuple[tuple[str, Any, tuple[int, ...]], ...]  # each array's name, dtype and shape

INDEX_TYPES = ("int32", "int64")


class Form(NamedTuple):
    """As much of an array as the checks read."""

    dtype: Any
    shape: tuple[int, ...]


def forms_of(arrays: Arrays) -> Forms:
    """A key under which to keep the outcome of the checks, which take longer than a launch."""
    return tuple([(name, array.dtype, array.shape) for name, array in arrays.items()])


def given_arrays(required: Arrays, optional: Arrays) -> dict[str, Any]:
    """The arrays that a call was given, without the optional ones that are None."""
    return {**required, **{name: array for name, array in optional.items() if array is not None}}


def gpu_of(arrays: Arrays) -> int | None:
    """The ordinal of the call's GPU, or None on the CPU. The arrays must be of one library.

    On a GPU, it is the dispatcher that refuses an array on another device.
    """
    first_name, first = next(iter(arrays.items()))
    library, first_type = library_of(first), type(first)
    if library is None and not isinstance(first, np.ndarray):
        raise _not_an_array(first_name, first)
    for name, array in arrays.items():
        if type(array) is not first_type and library_of(array) != library:
            raise InputError(
                f"{name} is a {type(array).__name__}: pass a {library or 'NumPy'} array, "
                f"like {first_name}"
            )
    if library == "torch" and first.is_cuda:
        return int(first.get_device())
    if library not in (None, "torch"):
        ordinal = EXCHANGES[library](first, first_name).gpu_of(first, first_name)
        if ordinal is not None:
            return ordinal
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) and library != "torch":
            raise _not_an_array(name, array)
        if not is_on_host(array, library):
            raise InputError(
                f"{name} is on {array.device}: move all arrays to the CPU, or to one NVIDIA GPU"
            )
    return None


def _not_an_array(name: str, value: object) -> InputError:
    return InputError(
        f"{name} is a {type(value).__name__}: pass a NumPy or torch array on the CPU, "
        "or a torch, CuPy or JAX array on a GPU"
    )


def type_of(array: Any) -> str:
    return _type_name(array.dtype)


@functools.cache
def _type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def check_array(
    arrays: Arrays, name: str, types: Sequence[str], *shapes: Sequence[int | str]
) -> None:
    """The array, if it is given, has one of these types and shapes. A word stands for any size."""
    if name not in arrays:
        return
    if (dtype := type_of(arrays[name])) not in types:
        raise InputError(f"{name} is {dtype}: convert it to {' or '.join(types)}")
    shape = list(arrays[name].shape)
    if shapes and not any(_has_shape(shape, wanted) for wanted in shapes):
        choices = " or ".join(f"[{', '.join(map(str, wanted))}]" for wanted in shapes)
        raise InputError(f"{name} has shape {shape}: pass an array of shape {choices}")


def _has_shape(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(isinstance(w, str) or w == size for size, w in pairs)


def check_together(arrays: Arrays, *names: str) -> None:
    given, missing = [n for n in names if n in arrays], [n for n in names if n not in arrays]
    if given and missing:
        raise InputError(f"{given[0]} is given without {missing[0]}: pass both or neither")


def as_number(value: object, name: str, least: float, most: float = math.inf) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise InputError(f"{name} is {value!r}: pass a number")
    if not (least <= float(value) <= most and math.isfinite(value)):
        span = f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise InputError(f"{name} is {value!r}: pass a finite number {span}")
    return float(value)


def as_positive(value: object, name: str) -> float:
    if (number := as_number(value, name, least=0)) == 0:
        raise InputError(f"{name} is {value!r}: pass a number above 0, or leave it out")
    return number


def new_array(like: Any, shape: Sequence[int], dtype: str) -> Any:
    """An uninitialised array of the same library and device. A kernel cannot write one of JAX's."""
    library = library_of(like)
    if library == "torch":
        return like.new_empty(tuple(shape), dtype=getattr(sys.modules["torch"], dtype))
    if library is None:
        return np.empty(shape, dtype)
    with EXCHANGES[library](like, "") as exchange:
        exchange.allocate(tuple(shape), (), np.dtype(dtype))
    return exchange.allocated[0]


def host_views(
    arrays: Arrays, written: Collection[str], may_be_same: Collection[str] = ()
) -> dict[str, NDArray[Any]]:
    """NumPy views of a call's arrays. Those that it writes must have memory of their own.

    The two names in `may_be_same` may stand for the very same elements.
    """
    views = {name: to_numpy(array, name) for name, array in arrays.items()}
    targets = [name for name in written if name in views]
    for name in targets:
        if not views[name].flags.writeable:
            raise InputError(f"{name} is read-only, but the call writes to it: pass a copy")
        if overlaps_itself(views[name]):
            raise InputError(
                f"{name} overlaps itself, as an expanded array does: pass a contiguous copy"
            )
        for other, view in views.items():
            is_allowed = {name, other} == set(may_be_same) and _is_same(views[name], view)
            if other != name and not is_allowed and np.shares_memory(views[name], view):
                raise InputError(f"{name} overlaps {other}: give {name} memory of its own")
    for name in targets:
        about_to_write(arrays[name], name)
    return views


def _is_same(one: NDArray[Any], other: NDArray[Any]) -> bool:
    if (one.ctypes.data, one.shape, one.dtype) != (other.ctypes.data, other.shape, other.dtype):
        return False
    axes = zip(one.shape, one.strides, other.strides, strict=True)
    return all(size == 1 or ours == theirs for size, ours, theirs in axes)
