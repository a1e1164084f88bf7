"""Runs a model on another library's GPU arrays, in that library's stream and memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from precast._arrays.capsules import placement_of
from precast._arrays.exchange import EXCHANGES, Exchange
from precast._arrays.libraries import as_stored
from precast._models.host import ARRAY_ALIGNMENT
from precast._models.loaded import Loaded, Port, Shape, dtype_name
from precast._operators.kernels import contiguous
from precast._spec.errors import InputError


def call_on_gpu(loaded: Loaded, library: str, inputs: Sequence[Any]) -> list[Any]:
    """The model has one stage. The library allocates the outputs, and then the arena."""
    assert loaded.ordinal is not None
    with EXCHANGES[library](inputs[0], loaded.ports[0].name) as exchange:
        for port, array in zip(loaded.ports, inputs, strict=False):
            if exchange.gpu_of(array, port.name) != loaded.ordinal:
                raise InputError(
                    f"{port.name} is not on cuda:{loaded.ordinal}, as the model is: move it there"
                )
        sizing = loaded.sizing(inputs)
        # Any copies among these must live until the launches are queued.
        held = [_readable(exchange, loaded.ports[at], x) for at, x in enumerate(inputs)]
        ports = [address for _, address in held]
        ports += [_allocate(exchange, loaded.ports[at], sizing.shapes[at]) for at in loaded.outputs]
        arena = Port("the arena", "uint8", ())
        workspace = _allocate(exchange, arena, (sizing.workspaces[0],))
        loaded.run(0, sizing, ports, workspace, exchange.stream(loaded.ordinal))
    return exchange.allocated[:-1]


def _readable(exchange: Exchange, port: Port, array: Any) -> tuple[Any, int]:
    """The array or a contiguous, aligned copy of it, and its address."""
    array = contiguous(as_stored(array, port.name))
    address, strides = placement_of(exchange.capsule(array))
    if address % ARRAY_ALIGNMENT:
        array = array.clone() if exchange.library == "torch" else array.copy(order="C")
        address, strides = placement_of(exchange.capsule(array))
    dense = 1
    for size, stride in zip(array.shape[::-1], strides[::-1], strict=True):
        if size > 1 and stride != dense and 0 not in array.shape:
            raise InputError(f"{port.name} is not row-major: pass a copy that is")
        dense *= size
    return array, address


def _allocate(exchange: Exchange, port: Port, shape: Shape) -> int:
    address, _ = placement_of(exchange.allocate(shape, (), np.dtype(port.dtype)))
    if dtype_name(exchange.allocated[-1].dtype) != port.dtype:
        raise InputError(f"{port.name} is {port.dtype}, which JAX narrows: set jax_enable_x64")
    return address
