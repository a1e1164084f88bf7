"""Finds the CPU's kernels for a prepared tensor. They read its own bytes, so nothing goes stale."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from precast._arrays.libraries import as_stored
from precast._operators.matmul.cpu_weight import CpuWeight
from precast._operators.matmul.preparation import for_cpu
from precast._operators.moe.cpu import CpuExperts, experts_for_cpu
from precast._operators.moe.layer import Layer
from precast._packs.cpu import chosen_name, or_else_the_reference, warn_once
from precast._spec.errors import InputError
from precast._weights import QuantizedWeight
from precast.torch._binding import check_bytes, check_device, parts_of
from precast.torch._layout import Layout, parse_layout
from precast.torch._moe_binding import layer_on_host
from precast.torch._moe_layout import HostLayout, parse_experts_layout

_WORD_BYTES = 4  # of the widest element that a tensor holds


def weight_on_cpu(tensor: Tensor, text: str) -> CpuWeight | QuantizedWeight:
    layout = parse_layout(text)
    if layout.stacks is None:
        weight = for_cpu(QuantizedWeight._of(parts_of(tensor, text)), layout.kind)
        if isinstance(weight, CpuWeight):
            warn_once(
                "A weight that Precast 0.1.0 prepared on the CPU is laid out anew in every call, "
                "which is slow: prepare it again, or export its model again"
            )
        return weight
    with or_else_the_reference():
        bound: CpuWeight = _bound(_weight_in, parse_layout, tensor, text)
        return bound
    return QuantizedWeight._of(parts_of(tensor, text))


def experts_on_cpu(tensor: Tensor, text: str) -> CpuExperts | Layer:
    layout = parse_experts_layout(text)
    if not isinstance(layout, HostLayout) or layout.stacks is None:
        experts = experts_for_cpu(layer_on_host(tensor, text))  # which warns of the reference
        if isinstance(experts, CpuExperts):
            warn_once(
                "Precast lays a layer of experts out anew in every call on the CPU, which is slow, "
                "because one projection's zero points or act-order differ in form between experts: "
                "give them one form, or use precast.prepare_experts"
            )
        return experts
    with or_else_the_reference():
        bound: CpuExperts = _bound(_experts_in, parse_experts_layout, tensor, text)
        return bound
    return layer_on_host(tensor, text)


def _weight_in(layout: Layout, memory: NDArray[np.uint8]) -> CpuWeight:
    assert layout.stacks is not None
    (panels,), (arrays,) = layout.stacks.panels, layout.stacks.views(memory)
    return CpuWeight.of(panels, arrays, layout.kind.activation)


def _experts_in(layout: HostLayout, memory: NDArray[np.uint8]) -> CpuExperts:
    assert layout.stacks is not None
    stacks = zip(layout.stacks.panels, layout.stacks.views(memory), strict=True)
    weights = [CpuWeight.of(*stack, layout.settings.activation) for stack in stacks]
    return CpuExperts(layout.settings, weights, layout.biases_in(memory))


def _bound(make: Callable[..., Any], parse: Callable[[str], Any], tensor: Tensor, text: str) -> Any:
    nbytes, table_spans = _sizes_of(parse, text)
    if not tensor.is_cpu:
        check_device(tensor, is_for_gpu=False)
    check_bytes(tensor, nbytes)
    if not (address := as_stored(tensor, "weight").data_ptr()):
        raise InputError("weight has no storage: pass a tensor that holds data")
    # The choice of kernels depends on no values but those of a user's table.
    tables = tuple([ctypes.string_at(address + start, size) for start, size in table_spans])
    return _bound_at(make, parse, text, address, (chosen_name(), tables))


@functools.lru_cache(maxsize=1024)
def _sizes_of(parse: Callable[[str], Any], text: str) -> tuple[int, list[tuple[int, int]]]:
    """The tensor's bytes, and the start and the size of each user's table in it."""
    layout = parse(text)
    tables = [
        (span.start, span.stop - span.start)
        for number, name, span in layout.stacks.spans()
        if (layout.stacks.panels[number].dtype, name) == ("table4", "table")
    ]
    return layout.nbytes, tables


@functools.lru_cache(maxsize=4096)
def _bound_at(
    make: Callable[..., Any], parse: Callable[[str], Any], text: str, address: int, choice: object
) -> Any:
    """The result does not own the memory. It serves whichever tensor lies there in a later call."""
    if address % _WORD_BYTES:
        raise InputError(f"weight is not aligned to {_WORD_BYTES} bytes: pass weight.clone()")
    layout = parse(text)
    memory = (ctypes.c_uint8 * layout.nbytes).from_address(address)
    return make(layout, np.frombuffer(memory, np.uint8))
