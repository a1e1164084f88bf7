"""Rounds a norm's 16-bit results to 8 bits, with the arithmetic of the matmul's quantiser."""

from __future__ import annotations

from precast_build.operators.decoder.templates import floats
from precast_build.operators.fixed import fp8
from precast_build.operators.matmul.templates.quantize import LARGEST_CODE, SMALLEST_SCALE_BITS
from precast_build.spec.dtypes import DTYPE_CODES
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

_TYPES = ("int8", "fp8_e4m3", "fp8_e5m2")
_LOW_BYTES, _LOW_HALVES = 0x0040, 0x5410  # of two words, as selectors of `permute`


class Quantizer:
    """`result` is the code of the 8-bit type."""

    def __init__(self, dtype: str, result: Value) -> None:
        self._dtype, self._result = dtype, result

    def _is(self, name: str) -> Value:
        return ir.equal(self._result, DTYPE_CODES[name])

    def scale_for(self, largest: Value) -> Value:
        limit = ir.f32(LARGEST_CODE[_TYPES[0]])
        for name in _TYPES[1:]:
            limit = ir.select(self._is(name), ir.f32(LARGEST_CODE[name]), limit)
        magnitude = numbers.widen(self._dtype, largest >> ir.u32(17))
        fitted = numbers.as_bits(floats.divide(magnitude, limit))
        return numbers.as_float(ir.maximum(fitted, ir.u32(SMALLEST_SCALE_BITS)))

    def codes(self, words: list[Value], inverse_scale: Value) -> list[Value]:
        values = floats.unpacked(self._dtype, words)
        scaled = [floats.multiply(value, inverse_scale) for value in values]
        codes = ir.registers("codes", len(words) // 2)
        for name in _TYPES:
            with ir.when(self._is(name)):
                fours = (scaled[at : at + 4] for at in range(0, len(scaled), 4))
                ir.assign_all(codes, [_word(name, four) for four in fours])
        return codes


def _word(name: str, values: list[Value]) -> Value:
    if name != "int8":
        return fp8.narrow(name, values)
    a, b, c, d = map(_int8, values)
    return ir.permute(ir.permute(a, b, _LOW_BYTES), ir.permute(c, d, _LOW_BYTES), _LOW_HALVES)


def _int8(value: Value) -> Value:
    limit = LARGEST_CODE["int8"]
    rounded = ir.compute("cvt.rni.s32.f32", "int32", value)
    return ir.maximum(ir.minimum(rounded, limit), -limit - 1)
