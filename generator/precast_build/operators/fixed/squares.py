"""The squares of bfloat16 values may be too large or too small for float32.

A norm then adds them again, with every value multiplied by a *gain*. That is a power of two, so it
changes no digit, and the norm divides it out again.
"""

from __future__ import annotations

from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_LEAST, _MOST = 2.0**-100, 2.0**127
_GAIN = 2.0**80


def can_leave_range(dtype: str) -> bool:
    return dtype == "bfloat16"


def is_out_of_range(squares: Value) -> Value:
    """`squares` is their sum or their mean. A NaN stays as it is."""
    return ir.any_of(squares < ir.f32(_LEAST), squares > ir.f32(_MOST))


def gain_for(squares: Value) -> Value:
    if_not_small = ir.select(squares > ir.f32(_MOST), ir.f32(1 / _GAIN), ir.f32(1))
    gain = ir.select(squares < ir.f32(_LEAST), ir.f32(_GAIN), if_not_small)
    return ir.variable("gain", gain, "float32")
