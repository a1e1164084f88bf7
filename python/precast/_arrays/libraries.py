"""Tells the array libraries apart, and readies torch's tensors for a kernel. It imports none."""

import sys
from typing import Any

from precast._arrays.device import DeviceArray
from precast._spec.errors import InputError

_KNOWN_TYPES: dict[type, str] = {DeviceArray: "precast"}


def library_of(array: Any) -> str | None:
    """The name of the library that made the array, if it is torch, CuPy, JAX or Precast."""
    if library := _KNOWN_TYPES.get(type(array)):
        return library
    for library, class_name in (("torch", "Tensor"), ("cupy", "ndarray"), ("jax", "Array")):
        if (module := sys.modules.get(library)) and isinstance(array, getattr(module, class_name)):
            _KNOWN_TYPES[type(array)] = library
            return library
    return None


def as_stored(tensor: Any, name: str) -> Any:
    """A tensor whose memory holds its values. Other libraries' arrays pass unchanged."""
    # DLPack shows neither torch's lazy negation, nor that a view's storage has been freed.
    if library_of(tensor) != "torch":
        return tensor
    if offset := tensor.storage_offset():
        try:
            is_freed = tensor.data_ptr() == offset * tensor.itemsize and tensor.numel()
        except RuntimeError:  # Such a tensor is refused when it is read.
            is_freed = False
        if is_freed:
            raise InputError(f"{name} has no storage: pass a tensor that holds data")
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def about_to_write(out: Any, name: str = "out") -> Any:
    """Tells autograd, which would otherwise use the new values for someone else's gradient."""
    if out is not None and library_of(out) == "torch":
        if as_stored(out, name) is not out:
            raise InputError(f"{name} is a lazily negated view: pass {name}.resolve_neg()")
        if not out.is_inference():
            sys.modules["torch"].autograd.graph.increment_version(out)
    return out
