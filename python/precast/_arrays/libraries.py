"""Tells the array libraries apart, and readies torch's tensors for a kernel. It imports none."""

import sys
from contextlib import suppress
from typing import Any

from precast._arrays.device import DeviceArray
from precast._spec.errors import InputError


def library_of(array: Any) -> str | None:
    """The name of the library that made the array, if it is torch, CuPy, JAX or Precast."""
    if type(array) is DeviceArray:
        return "precast"
    for library, class_name in (("torch", "Tensor"), ("cupy", "ndarray"), ("jax", "Array")):
        if (module := sys.modules.get(library)) and isinstance(array, getattr(module, class_name)):
            return library
    return None


def as_stored(tensor: Any, name: str) -> Any:
    """A tensor whose memory holds its values. Other libraries' arrays pass unchanged."""
    # DLPack shows neither torch's lazy negation, nor that a view's storage has been freed.
    if not isinstance(tensor, sys.modules["torch"].Tensor):
        return tensor
    if (offset := tensor.storage_offset()) and tensor.numel():
        with suppress(RuntimeError):  # such a tensor is refused when it is read
            if tensor.data_ptr() == offset * tensor.element_size():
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
