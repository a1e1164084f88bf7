"""`matmul` for a weight that was prepared on the CPU: the NumPy reference, with a GPU's rules."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._errors import InputError
from precast._host import to_numpy
from precast._libraries import about_to_write, library_of
from precast._reference import reference_matmul
from precast._weights import QuantizedWeight

_DLPACK_HOSTS = (1, 3)  # the CPU, and pinned memory


def cpu_matmul(x: Any, weight: QuantizedWeight, activation: str, bias: Any, out: Any) -> Any:
    library = library_of(x)
    inputs = {"x": _view(x, "x", library, activation)}
    if bias is not None:
        inputs["bias"] = _view(bias, "bias", library, activation)
    with np.errstate(over="ignore"):
        y = reference_matmul(inputs["x"], weight, inputs.get("bias")).astype(inputs["x"].dtype)
    if out is None:
        return _like(x, y)
    target = _view(out, "out", library, activation)
    if library == "jax" or not target.flags.writeable:
        raise InputError("out is immutable: leave it unset, and use the result")
    if library is None and not out.dtype.isnative:
        raise InputError("out has a foreign byte order: pass an array in this machine's order")
    if target.shape != y.shape:
        raise InputError(f"out has shape {list(target.shape)}: pass one of shape {list(y.shape)}")
    if _overlaps_itself(target):
        raise InputError("out overlaps itself, as an expanded array does: pass a contiguous out")
    for name, array in inputs.items():
        if np.shares_memory(target, array):
            raise InputError(f"out overlaps {name}: give out memory of its own")
    about_to_write(out)
    target[...] = y
    return out


def _view(array: Any, name: str, library: str | None, activation: str) -> NDArray[Any]:
    if library_of(array) != library or not (library or isinstance(array, np.ndarray)):
        raise InputError(f"{name} is a {type(array).__name__}: pass a {library or 'NumPy'} array")
    if not _is_on_host(array, library):
        raise InputError(
            f"{name} is not on the CPU, but the weight is: prepare the weight on {name}'s device"
        )
    view = to_numpy(array, name)
    if view.dtype.name != activation:
        raise InputError(
            f"{name} is {view.dtype.name}, but the weight was prepared for {activation}: "
            f"convert {name}, or prepare the weight with another activation type"
        )
    return view


def _overlaps_itself(array: NDArray[Any]) -> bool:
    """Each axis must step over everything that the axes with shorter strides reach."""
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return array.size > 0
        reach += stride * (size - 1)
    return False


def _is_on_host(array: Any, library: str | None) -> bool:
    try:
        return library is None or array.__dlpack_device__()[0] in _DLPACK_HOSTS
    except (AttributeError, BufferError, TypeError, ValueError):
        return False


def _like(x: Any, y: NDArray[Any]) -> Any:
    library = library_of(x)
    if library == "torch":
        return sys.modules["torch"].from_numpy(y.view(np.int16)).view(x.dtype)
    return sys.modules["jax"].device_put(y, x.device) if library == "jax" else y
