"""Conversions between FP8 and wider types, four codes at a time."""

from __future__ import annotations

from pathlib import Path

from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

# TVM pastes a source once for each function that is called in it.
_SOURCE = "#ifndef PRECAST_FP8\n#define PRECAST_FP8\n{}#endif\n".format(
    Path(__file__).with_name("fp8.cuh").read_text()
)
_LOW_HALVES, _HIGH_HALVES = 0x5410, 0x7632
_EVEN_THEN_ODD = 0x3120


def widen(cache: str, dtype: str, word: Value) -> list[Value]:
    """Two words of a 16-bit type, which is exact."""
    if dtype == "float16":
        return _as_float16(cache, word)
    first, second, third, fourth = _as_float32(cache, word)
    return [_as_bfloat16(first, second), _as_bfloat16(third, fourth)]


def widen_by_parity(cache: str, dtype: str, word: Value) -> list[Value]:
    """As `widen`, with the even codes in one word and the odd ones in the other."""
    if dtype == "float16":
        return _as_float16(cache, ir.permute(word, word, _EVEN_THEN_ODD))
    first, second, third, fourth = _as_float32(cache, word)
    return [_as_bfloat16(first, third), _as_bfloat16(second, fourth)]


def _as_float16(cache: str, word: Value) -> list[Value]:
    function = f"widen_{numbers.PTX_TYPE[cache]}"
    return [ir.call_for_word(function, _SOURCE, half) for half in (word, word >> ir.u32(16))]


def _as_float32(cache: str, word: Value) -> list[Value]:
    pairs = _as_float16(cache, word)
    return [numbers.widen("float16", pair, half) for pair in pairs for half in range(2)]


def _as_bfloat16(low: Value, high: Value) -> Value:
    """A code has so few digits that there is nothing to round."""
    return ir.permute(numbers.as_bits(low), numbers.as_bits(high), _HIGH_HALVES)


def narrow(cache: str, values: list[Value]) -> Value:
    """One word from four float32."""
    function = f"narrow_{numbers.PTX_TYPE[cache]}"
    low, high = (ir.call_for_word(function, _SOURCE, *pair) for pair in (values[:2], values[2:]))
    return ir.permute(low, high, _LOW_HALVES)
