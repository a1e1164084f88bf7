"""How the two operators are called. docs/c.md explains each name to C's callers."""

from __future__ import annotations

from typing import Any

from precast_build.operators.matmul.layout import CHUNK_BYTES, Layout
from precast_build.operators.matmul.problem import Format
from precast_build.spec.expression import Expression
from precast_build.spec.signature import OUTPUT, Attribute, Operand, Scalar, Signature, Size

ACTIVATION, MATMUL = "gated_activation", "gated_matmul"

_ANY_SIZE = 2**48  # elements, since these kernels' addresses have 64 bits
_SCALARS = (Scalar("function", "int32"), Scalar("dependent_launch", "int32", "1"))


def activation_signature(dtype: str) -> Signature:
    operands = (
        _matrix("gate", dtype, "m", "inner"),
        _matrix("up", dtype, "m", "inner"),
        _matrix("y", dtype, "m", "inner", role=OUTPUT),
    )
    sizes = (Size("m", varies=True), Size("inner"))
    attributes = (Attribute("dtype", dtype),)
    return Signature(f"precast.{ACTIVATION}", ACTIVATION, attributes, sizes, _SCALARS, operands)


def matmul_signature(format: Format) -> Signature:
    dtype, rows = format.activation, Expression("inner") * 2
    weight_bytes = str(Layout(format).total_bytes(rows, Expression("k")))
    operands = (
        _matrix("x", dtype, "m", "k"),
        Operand("weight", "uint8", (weight_bytes,), alignment=CHUNK_BYTES, most_elements=_ANY_SIZE),
        Operand("bias", dtype, (str(rows),), is_optional=True, is_strided=True),
        _matrix("y", dtype, "m", "inner", role=OUTPUT),
    )
    sizes = (Size("m", varies=True), Size("inner"), Size("k"), Size("tile", least=0, default=0))
    attributes = (Attribute("format", format.name),)
    return Signature(f"precast.{MATMUL}", MATMUL, attributes, sizes, _SCALARS, operands)


def _matrix(name: str, dtype: str, *shape: str, **facts: Any) -> Operand:
    return Operand(name, dtype, shape, is_strided=True, most_elements=_ANY_SIZE, **facts)
