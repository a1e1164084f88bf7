"""Calls of experts on bare addresses, for `explain` and for the bench."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from precast._arrays.capsules import Described
from precast._driver import Device
from precast._operators.moe.function import Function
from precast._packs.operators import Binding, Decision, PackedOperator
from precast._spec.experts import MATRIX_ALIGNMENT

_ALWAYS_PASSED = ("x", "ids", "weights", "gate_up", "down", "y")


def bind(
    row: PackedOperator, device: Device, sizes: Mapping[str, int], pinned: int | None = None
) -> Binding:
    """As for a user's call, the number of tokens stays open."""
    fixed = {name: size for name, size in sizes.items() if name != "tokens"}
    return Binding(row, device, fixed, pinned=pinned)


def values_at(
    row: PackedOperator,
    device: Device,
    sizes: Mapping[str, int],
    addresses: Mapping[str, int],
    function: Function,
) -> list[Any]:
    """An operand that has no address is left out. The weights apply to the results."""
    every = {size.name: size.default or 0 for size in row.signature.sizes} | dict(sizes)
    operands = [
        Described(addresses[operand.name], device.ordinal, operand.dtype, operand.shape_at(every))
        if operand.name in addresses
        else None
        for operand in row.signature.operands
    ]
    return [*operands, *function.scalars, 0]


def decision_at(row: PackedOperator, device: Device, sizes: Mapping[str, int]) -> Decision:
    """What the dispatcher chooses for a plain call of these sizes."""
    addresses = dict.fromkeys(_ALWAYS_PASSED, MATRIX_ALIGNMENT)
    values = values_at(row, device, sizes, addresses, Function())
    decision = bind(row, device, sizes).decision(values)
    assert decision is not None  # No size is 0.
    return decision
