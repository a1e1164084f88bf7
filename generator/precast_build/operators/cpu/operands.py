"""Gives a kernel the operands of its signature by name."""

from __future__ import annotations

from collections.abc import Callable

from precast_build.spec.signature import Signature
from precast_build.targets.cpu.arrays import Array
from precast_build.targets.cpu.ir import Kernel


def operands_of(kernel: Kernel, signature: Signature) -> Callable[..., Array]:
    """The result takes an operand's name, and then any types that calls may choose for it."""
    operands = {operand.name: operand for operand in signature.operands}
    return lambda name, *types: Array(kernel, operands[name], types)
