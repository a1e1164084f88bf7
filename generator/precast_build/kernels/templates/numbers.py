"""The 16-bit activation types, held as bits so that kernels need no CUDA header for them."""

from __future__ import annotations

from precast_build.kernels.templates import ir
from precast_build.kernels.templates.ir import Value

PTX_TYPE = {"float16": "f16", "bfloat16": "bf16"}


def widen(dtype: str, word: Value, half: int = 0) -> Value:
    """The low or high 16 bits of a word, as float32."""
    if dtype == "bfloat16":
        bits = word & ir.u32(0xFFFF0000) if half else word << ir.u32(16)
        return as_float(bits)
    return ir.compute("cvt.f32.f16", "float32", ir.cast("uint16", word >> ir.u32(16 * half)))


def narrow_pair(dtype: str, low: Value, high: Value) -> Value:
    return ir.compute(f"cvt.rn.{PTX_TYPE[dtype]}x2.f32", "uint32", high, low)


def as_float(bits: Value) -> Value:
    return ir.compute("mov.b32", "float32", bits)


def as_bits(value: Value) -> Value:
    return ir.compute("mov.b32", "uint32", value)
