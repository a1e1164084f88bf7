"""The kernels of `rope` and `attention` move 16 bytes at a time, which not every view allows."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from typing import Any

from precast._arrays.capsules import placement_of
from precast._arrays.exchange import EXCHANGES
from precast._arrays.libraries import library_of
from precast._operators.kernels import Kernels
from precast._operators.operands import Arrays, type_of
from precast._spec.dtypes import OPERAND_BYTES
from precast._spec.errors import InputError

VECTOR_BYTES = 16


def run_with_vectors(
    kernels: Kernels,
    arrays: Arrays,
    scalars: Mapping[str, Any],
    copied: Collection[str],
    kept: Collection[str],
) -> Any:
    """An array of `copied` is copied if the kernels cannot read it, and one of `kept` is refused.

    Only a call that the dispatcher has refused pays for a look at the strides.
    """
    try:
        return kernels.run(arrays, scalars)
    except InputError:
        faults = {n: vector_fault(arrays[n], n) for n in (*kept, *copied) if n in arrays}
        if not any(faults.values()):
            raise
    unfit = [name for name, fault in faults.items() if fault]
    for name in unfit:
        if name in kept or library_of(arrays[name]) not in ("torch", "cupy"):
            raise InputError(
                f"{name} {faults[name]}: pass a contiguous array, or a view whose last axis is "
                f"contiguous and whose address and other strides are multiples of {VECTOR_BYTES} "
                "bytes"
            )
    if "read_ahead" in scalars:  # The copying kernels now come just before.
        scalars = {**scalars, "read_ahead": 0}
    return kernels.run({**arrays, **{name: _copy(arrays[name]) for name in unfit}}, scalars)


def vector_fault(array: Any, name: str) -> str | None:
    """What keeps a kernel from moving the array 16 bytes at a time."""
    exchange = EXCHANGES[library_of(array) or ""](array, name)
    if 0 in array.shape or exchange.gpu_of(array, name) is None:
        return None
    address, strides = placement_of(exchange.capsule(array))
    element_bytes = OPERAND_BYTES[type_of(array)]
    if strides[-1] != 1:
        return f"has a stride of {strides[-1]} elements along its last axis"
    for size, stride in zip(array.shape[:-1], strides, strict=False):
        if size > 1 and (stride < 0 or stride * element_bytes % VECTOR_BYTES):
            return f"has a stride of {stride * element_bytes} bytes"
    if address % VECTOR_BYTES:
        return f"starts {address % VECTOR_BYTES} bytes past an aligned address"
    return None


def _copy(array: Any) -> Any:
    if library_of(array) == "cupy":
        return array.copy(order="C")
    return array.detach().clone(memory_format=sys.modules["torch"].contiguous_format)
