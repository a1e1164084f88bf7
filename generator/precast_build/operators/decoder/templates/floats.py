"""float32 arithmetic that the compiler may not contract, so that two kernels round alike."""

from __future__ import annotations

import math

from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

LOG2_E = math.log2(math.e)
_SIGN = 0x80000000
_INFINITY = 0x7F800000


def _compute(instruction: str, *operands: Value) -> Value:
    values = (ir.f32(item) if isinstance(item, int | float) else item for item in operands)
    return ir.compute(f"{instruction}.f32", "float32", *values)


def add(left: Value, right: Value) -> Value:
    return _compute("add.rn", left, right)


def subtract(left: Value, right: Value) -> Value:
    return _compute("sub.rn", left, right)


def multiply(left: Value, right: Value) -> Value:
    return _compute("mul.rn", left, right)


def divide(left: Value, right: Value) -> Value:
    return _compute("div.rn", left, right)


def fma(left: Value, right: Value, addend: Value) -> Value:
    return _compute("fma.rn", left, right, addend)


def reciprocal(value: Value) -> Value:
    return _compute("rcp.rn", value)


def reciprocal_root(value: Value) -> Value:
    return _compute("rsqrt.approx", value)


def exp2(value: Value) -> Value:
    return _compute("ex2.approx.ftz", value)


def log2(value: Value) -> Value:
    return _compute("lg2.approx.ftz", value)


def larger(left: Value, right: Value) -> Value:
    """If one of them is NaN, this is the other."""
    return _compute("max", left, right)


def smaller(left: Value, right: Value) -> Value:
    """If one of them is NaN, this is the other."""
    return _compute("min", left, right)


def variable(name: str, value: Value) -> Value:
    return ir.variable(name, ir.f32(value) if isinstance(value, int | float) else value, "float32")


def infinity() -> Value:
    return numbers.as_float(ir.u32(_INFINITY))


def minus_infinity() -> Value:
    return numbers.as_float(ir.u32(_SIGN | _INFINITY))


def unpacked(dtype: str, words: list[Value]) -> list[Value]:
    """The elements that these words hold."""
    if dtype == "float32":
        return list(map(numbers.as_float, words))
    return [numbers.widen(dtype, word, half) for word in words for half in range(2)]


def key_of(value: Value) -> Value:
    """A word above 0 that is in the order of the values. Both zeros have one key. NaN has none."""
    bits = numbers.as_bits(add(value, 0))
    flipped = ir.u32(ir.i32(bits) >> 31) | ir.u32(_SIGN)
    return ir.variable("key", bits ^ flipped, "uint32")


def value_of(key: Value) -> Value:
    flipped = ir.u32(ir.i32(~key) >> 31) | ir.u32(_SIGN)
    return numbers.as_float(key ^ flipped)
