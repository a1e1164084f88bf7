"""Finds the kernels or the arrays behind a prepared layer of experts."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from precast._arrays.capsules import Described
from precast._operators.matmul.cpu_panels import read_panels
from precast._operators.moe.layer import Layer, Projection, Settings
from precast._operators.moe.site import STORED
from precast._operators.named.call import Operator, operator_in
from precast._spec.experts import KIND
from precast._weights import QuantizedWeight
from precast._weights.parts import Parts
from precast.torch._binding import check_bytes, check_device, writer_of
from precast.torch._moe_layout import GpuLayout, HostLayout, parse_experts_layout


class BoundExperts(NamedTuple):
    """The kernels of a layout, and its operands at one address. It does not own their memory."""

    settings: Settings
    sizes: dict[str, int]
    operator: Operator
    stored: list[Described | None]
    nbytes: int


def bound_on_gpu(tensor: Tensor, layout: str) -> BoundExperts:
    bound = _bind(layout, tensor.get_device(), tensor.data_ptr())
    if bound is None:
        check_device(tensor, is_for_gpu=False)
    assert bound is not None
    check_bytes(tensor, bound.nbytes)
    return bound


@functools.lru_cache(maxsize=4096)
def _bind(text: str, ordinal: int, address: int) -> BoundExperts | None:
    layout = parse_experts_layout(text)
    if not isinstance(layout, GpuLayout):
        return None
    pack = writer_of(layout.writer, ordinal)
    operator = operator_in(pack, KIND, {"format": layout.format, **layout.sizes})
    starts, arrays = layout.operands.starts(), layout.operands.arrays
    stored = [
        Described(address + starts[name], ordinal, *arrays[name]) if name in starts else None
        for name in STORED
    ]
    return BoundExperts(layout.settings, layout.sizes, operator, stored, layout.nbytes)


def host_layout(tensor: Tensor, text: str) -> HostLayout:
    layout = parse_experts_layout(text)
    check_device(tensor, is_for_gpu=isinstance(layout, GpuLayout))
    assert isinstance(layout, HostLayout)
    check_bytes(tensor, layout.nbytes)
    return layout


def matrices_on_host(tensor: Tensor, text: str) -> list[Parts]:
    """Each expert's in turn. They share the tensor's memory if it holds the portable arrays."""
    layout, memory = host_layout(tensor, text), tensor.numpy()
    if layout.stacks is None:
        pieces = zip(layout.choices, matrix_memories(layout, memory), strict=True)
        return [layout.forms[choice].view(piece) for choice, piece in pieces]
    blanks, stacks = [form.blank() for form in layout.forms], layout.stacks.views(memory)
    x_group_size, count = layout.settings.activation_group_size, len(stacks)
    return [
        read_panels(blanks[choice], x_group_size, stacks[number % count], number // count)
        for number, choice in enumerate(layout.choices)
    ]


def layer_on_host(tensor: Tensor, text: str) -> Layer:
    layout = host_layout(tensor, text)
    settings = layout.settings
    matrices = [QuantizedWeight._of(parts) for parts in matrices_on_host(tensor, text)]
    gate_up: list[Any] = matrices[::2]
    down = matrices[1::2]
    if settings.is_gated:
        gate_up, down = list(zip(matrices[::3], matrices[1::3], strict=True)), matrices[2::3]
    biases = layout.biases_in(tensor.numpy())
    return Layer(
        settings,
        Projection(gate_up, "gate_up"),
        Projection(down, "down"),
        biases.get("gate_up_bias"),
        biases.get("down_bias"),
    )


def matrix_memories(layout: HostLayout, memory: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
    sizes = [form.nbytes for form in layout.forms]
    ends = np.cumsum([sizes[choice] for choice in layout.choices])
    return np.split(memory, ends)[:-1]
