"""Declares a kernel's parameters, so that they take few lines of the constant cache.

A launch begins with none of those lines at hand, and misses them one after another, which costs a
short call a tenth of its time. TVM orders parameters by name, so the names here begin with a group.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from precast_build.spec.expression import Expression, combine
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value


class Parameters:
    """Each has the value of the signature's name that it has, unless it is given an expression."""

    def __init__(self, kernel: ir.Function) -> None:
        self.kernel, self._group, self._flag_count = kernel, "common", 0
        self._flags = self.integer("flags", 0)

    @contextmanager
    def rare(self) -> Iterator[None]:
        """For those that many calls never read."""
        self._group = "rare"
        yield
        self._group = "common"

    def _declare(self, name: str, dtype: str, value: Any) -> Value:
        width = 64 if dtype == "int64" else 32
        value = Expression(name) if value is None else value
        return self.kernel.parameter(f"{self._group}{width}_{name}", dtype, value)

    def wide(self, name: str, value: Any = None) -> Value:
        return self._declare(name, "int64", value)

    def integer(self, name: str, value: Any = None) -> Value:
        return self._declare(name, "int32", value)

    def real(self, name: str) -> Value:
        return self._declare(name, "float32", None)

    def flag(self, condition: Any) -> Value:
        """Whether an expression that is 1 or 0 is 1."""
        bit, self._flag_count = 1 << self._flag_count, self._flag_count + 1
        derived = self.kernel.derived
        derived[self._flags.name] = derived[self._flags.name] + condition * bit
        return (self._flags & bit) > 0


class Divisor:
    """A size that the host has inverted, so that dividing by it takes three instructions."""

    def __init__(self, parameters: Parameters, name: str, value: Any = None) -> None:
        value = combine("max", value or Expression(name), 1)
        self.value = parameters.integer(name, value)
        self._inverse = parameters.wide(f"{name}_inverse", 2**62 // value + 1)

    def divide(self, dividend: Value) -> tuple[Value, Value]:
        """The quotient and the remainder of a value from 0 to below 2**30."""
        scaled = ir.u32(dividend << 2)
        low, high = ir.u32(self._inverse), ir.u32(self._inverse >> 32)
        carried = ir.cast("uint64", ir.compute("mul.hi.u32", "uint32", scaled, low))
        product = ir.compute("mad.wide.u32", "uint64", scaled, high, carried)
        quotient = ir.variable("quotient", ir.i32(product >> ir.u64(32)))
        return quotient, ir.variable("remainder", dividend - quotient * self.value)

    def ceil_divide(self, dividend: Value) -> Value:
        return self.divide(dividend + self.value - 1)[0]
