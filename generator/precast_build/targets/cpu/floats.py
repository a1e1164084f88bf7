"""Conversions to and from float32, and functions of it. All work on any number of lanes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from precast_build.targets.cpu.ir import (
    Value,
    broadcast,
    cast,
    constant,
    fma,
    lanes_of,
    llvm,
    select,
    shuffle,
    type_of,
    variable,
    view,
)

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
MAGNITUDE = 0x7FFFFFFF  # a float32's bits, without its sign


class _Minifloat(NamedTuple):
    mantissa_bits: int
    bias: int
    largest: float


_MINIFLOATS = {E4M3: _Minifloat(3, 7, 448.0), E5M2: _Minifloat(2, 15, 57344.0)}
_MINIFLOAT_NAN = 0x7F  # in both
_BFLOAT16_NAN = 0x7FC0

# ln 2 in two parts, of which the first has so few bits that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_SMALLEST_POWER, _LARGEST_POWER = -87.0, 88.0  # whose exponentials are normal numbers
# erfc(x) is t * polynomial(t) * exp(-x * x), with t = 1 / (1 + slope * x), for x >= 0. The terms
# are a least-squares fit. Its relative error is under 1e-7 up to x = 3, since most of a GELU's
# results lie in that tail.
_ERFC_SLOPE = 0.4375
_ERFC_TERMS: tuple[float, ...] = (0.247566491, 0.23872745, 0.258388519, 0.106149368)
_ERFC_TERMS += (0.146718845, 0.150740102, -0.20266895, 0.0543782711)
_TANH_TERMS, _TANH_SERIES_END = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835), 0.25


def widened(dtype: str, bits: Value) -> Value:
    """The float32 values of an array's elements, given as unsigned integers of their width."""
    if dtype == "float32":
        return view("float32", bits)
    if dtype == "bfloat16":
        return view("float32", cast("uint32", bits) << 16)
    if dtype in ("float16", "int8"):
        return cast("float32", view(dtype, bits))
    if dtype == E5M2:  # which is the upper half of a float16
        return widened("float16", cast("uint16", bits) << 8)
    byte = variable(cast("uint16", bits))
    values = widened("float16", (byte & 0x80) << 8 | (byte & 0x7F) << 7) * 256.0
    return select((byte & 0x7F) == _MINIFLOAT_NAN, math.nan, values)


def narrowed(dtype: str, values: Value) -> Value:
    """The inverse of `widened`, which rounds to the nearest. FP8 saturates."""
    if dtype == "float32":
        return view("uint32", values)
    if dtype == "float16":
        return view("uint16", cast("float16", values))
    bits = variable(view("uint32", values))
    if dtype == "bfloat16":
        return cast("uint16", select(is_nan(bits), _BFLOAT16_NAN, _shifted_to_nearest(bits, 16)))
    mantissa_bits, bias, largest = _MINIFLOATS[dtype]
    size = variable(at_most(view("float32", bits & MAGNITUDE), largest))
    normal = _shifted_to_nearest(view("uint32", size) - ((127 - bias) << 23), 23 - mantissa_bits)
    subnormal = cast("uint32", cast("int32", nearest(size * 2.0 ** (bias - 1 + mantissa_bits))))
    code = select(size < 2.0 ** (1 - bias), subnormal, normal) | (bits >> 31) << 7
    return cast("uint8", select(is_nan(bits), _MINIFLOAT_NAN, code))


def _shifted_to_nearest(bits: Value, count: int) -> Value:
    """Ties go to the even result."""
    return (bits + (2 ** (count - 1) - 1) + ((bits >> count) & 1)) >> count


def is_nan(value: Value) -> Value:
    return (view("uint32", value) & MAGNITUDE) > 0x7F800000


def nearest(values: Value) -> Value:
    return llvm(type_of(values), "roundeven", values)


def at_most(values: Value, limit: Value) -> Value:
    """NaN stays NaN, here and in all the functions below."""
    return select(values > limit, limit, values)


def at_least(values: Value, limit: Value) -> Value:
    return select(values < limit, limit, values)


def within(values: Value, least: Value, most: Value) -> Value:
    return at_most(variable(at_least(values, least)), most)


def lane_sum(values: Value) -> Value:
    while (lanes := lanes_of(values)) > 1:
        whole, halves = [variable(values)], (range(lanes // 2), range(lanes // 2, lanes))
        values = shuffle(whole, halves[0]) + shuffle(whole, halves[1])
    return values


def _polynomial(terms: Sequence[float], x: Value) -> Value:
    """`terms` starts with the constant one."""
    total, *others = (constant(term, "float32", lanes_of(x)) for term in reversed(terms))
    for term in others:
        total = fma(total, x, term)
    return total


def exp(x: Value) -> Value:
    """It is 0 below -87, and infinite above 88."""
    x, lanes = variable(x), lanes_of(x)
    bounded = select(x > _SMALLEST_POWER, at_most(x, _LARGEST_POWER), _SMALLEST_POWER)
    twos = variable(nearest(bounded * math.log2(math.e)))
    rest = fma(twos, constant(-_LN2_HIGH, "float32", lanes), x)
    rest = variable(fma(twos, constant(-_LN2_LOW, "float32", lanes), rest))
    series = _polynomial([1 / math.factorial(power) for power in range(8)], rest)
    power = series * view("float32", (cast("int32", twos) + 127) << 23)
    return select(x < _SMALLEST_POWER, 0.0, select(x > _LARGEST_POWER, math.inf, power))


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def tanh(x: Value) -> Value:
    x = variable(x)
    series = x * _polynomial(_TANH_TERMS, variable(x * x))
    return select(x * x < _TANH_SERIES_END**2, series, 1.0 - 2.0 / (exp(x + x) + 1.0))


def softly_within(values: Value, limit: Value) -> Value:
    """`limit` has one lane."""
    limit = broadcast(limit, lanes_of(values))
    return limit * tanh(values / limit)


def activated(function: str, z: Value) -> Value:
    """One of the functions of spec/epilogues.py."""
    z = variable(z)
    if function == "relu":
        return at_least(z, 0.0)
    if function == "gelu":
        size = view("float32", view("uint32", z) & MAGNITUDE)
        t = variable(1.0 / (1.0 + size * (_ERFC_SLOPE / math.sqrt(2))))
        tail = variable(t * _polynomial(_ERFC_TERMS, t) * exp(z * z * -0.5) * 0.5)
        return z * select(z < 0.0, tail, 1.0 - tail)
    if function == "gelu_tanh":
        return z * sigmoid((z + z * z * z * 0.044715) * math.sqrt(8 / math.pi))
    if function == "hardswish":
        return z * within(variable(z / 6.0 + 0.5), 0.0, 1.0)
    return {"silu": z, "sigmoid": 1.0}[function] * sigmoid(z)
