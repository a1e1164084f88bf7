"""Conversions between FP8 and wider types, four codes at a time."""

from __future__ import annotations

from pathlib import Path

from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

# TVM pastes a source once for each function that is called in it.
_SOURCE = "#ifndef PRECAST_FP8\n#define PRECAST_FP8\n{}#endif\n".format(
    Path(__file__).with_name("fp8.cuh").read_text()
)
_LOW_HALVES = 0x5410


def widen(cache: str, dtype: str, word: Value) -> list[Value]:
    """Two words of a 16-bit type, which is exact."""
    function = f"widen_{numbers.PTX_TYPE[cache]}"
    pairs = [ir.call_for_word(function, _SOURCE, half) for half in (word, word >> ir.u32(16))]
    if dtype == "float16":
        return pairs
    return [
        numbers.narrow_pair(dtype, *(numbers.widen("float16", pair, half) for half in range(2)))
        for pair in pairs
    ]


def narrow(cache: str, values: list[Value]) -> Value:
    """One word from four float32."""
    function = f"narrow_{numbers.PTX_TYPE[cache]}"
    low, high = (ir.call_for_word(function, _SOURCE, *pair) for pair in (values[:2], values[2:]))
    return ir.permute(low, high, _LOW_HALVES)
