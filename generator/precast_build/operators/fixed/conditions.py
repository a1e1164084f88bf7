"""Conditions on a call, as expressions that are 1 or 0."""

from __future__ import annotations

from typing import Any

from precast_build.spec.expression import Expression, combine
from precast_build.spec.signature import Operand

VECTOR_BYTES = 16


def is_positive(value: Any) -> Any:
    return combine("min", combine("max", value, 0), 1)


def is_given(operand: str) -> Any:
    return is_positive(Expression(operand))


def differ(left: Any, right: Any) -> Any:
    return is_positive(combine("max", left - right, right - left))


def is_outside(value: Any, least: Any, most: Any) -> Any:
    return is_positive(combine("max", least - value, value - most))


def choose(condition: Any, then: Any, otherwise: Any) -> Any:
    return condition * then + (1 - condition) * otherwise


def stride(operand: str, axis: int) -> Expression:
    """In elements. It is 0 for an operand that is left out."""
    return Expression(f"{operand}.stride.{axis}")


def lacks_vectors(operand: Operand, element_bytes: int) -> Any:
    """Whether it is given, but its last axis is not made of aligned runs of 16 bytes."""
    last = len(operand.shape) - 1
    faults = differ(stride(operand.name, last), 1) + Expression(operand.name) % VECTOR_BYTES
    for axis in range(last):
        faults += stride(operand.name, axis) * element_bytes % VECTOR_BYTES
    for size in operand.shape:  # An empty array has no strides.
        if not size.isdecimal():
            faults = combine("min", faults, Expression(size))
    return is_given(operand.name) * is_positive(faults)
