"""The signatures of attention without a cache, and of the CPU's dense products."""

from __future__ import annotations

from typing import Any

from precast_build.spec.epilogues import CASE_CODES
from precast_build.spec.expression import Expression, ceil_div
from precast_build.spec.routines import CONV_PAIRS, result_size
from precast_build.spec.signature import OUTPUT, Attribute, Operand, Scalar, Signature, Size

ATTENTION, PRODUCT = "dense_attention", "cpu_product"
STRIP = 16  # filters that lie side by side in a product's weight


def _operand(name: str, dtype: str, shape: tuple[Any, ...], **facts: Any) -> Operand:
    return Operand(name, dtype, tuple(map(str, shape)), **facts)


def attention(dtype: str, head_size: int) -> Signature:
    """A query whose scores are all -inf gives 0. With `is_causal`, query i sees keys 0 to i."""
    queries = ("batch", "heads", "queries", head_size)
    keys = ("batch", "kv_heads", "keys", head_size)
    scores = ("batch", "heads", "queries", "keys")
    return Signature(
        name=f"_{ATTENTION}",
        kind=ATTENTION,
        attributes=(Attribute("dtype", dtype), Attribute("head_size", str(head_size))),
        sizes=tuple(Size(name) for name in (*scores, "kv_heads")),
        scalars=(Scalar("scale", "float32"), Scalar("is_causal", "int32")),
        operands=(
            _operand("q", dtype, queries, is_strided=True),
            _operand("k", dtype, keys, is_strided=True),
            _operand("v", dtype, keys, is_strided=True),
            _operand("mask", "float32", scores, is_strided=True, is_optional=True),
            _operand("y", dtype, ("batch", "queries", "heads", head_size), role=OUTPUT),
        ),
    )


def result_sizes() -> list[Expression]:
    """The height and the width of a product's result."""
    return [
        result_size(Expression(size), *(Expression(f"{pair}.{axis}") for pair in CONV_PAIRS))
        for axis, size in enumerate(("height", "width"))
    ]


def product(dtype: str) -> Signature:
    """A convolution like the routine's for each of some matrices. A linear layer has 1 x 1 images.

    Each strip of the weight has, for each column of a filter, that element of STRIP filters.
    """
    plain = ("height", "width", "matrices")
    sizes = [Size(name) for name in ("batch", "channels", "filters")]
    sizes += [Size(name, default=1) for name in plain]
    sizes += [
        Size(f"{pair}.{axis}", least=int(pair != "padding"), default=int(pair != "padding"))
        for pair in CONV_PAIRS
        for axis in range(2)
    ]
    sizes += [Size(name, least=0, default=0, words=tuple(c)) for name, c in CASE_CODES.items()]
    strips = ceil_div(Expression("filters"), STRIP)
    y = ("matrices", "batch", *result_sizes(), "filters")
    operands = (
        _operand("x", dtype, ("matrices", "batch", "height", "width", "channels")),
        _operand("weight", dtype, ("matrices", strips, "kernel.0", "kernel.1", "channels", STRIP)),
        _operand("bias", "float32", ("filters",), is_optional=True),
        _operand("residual", dtype, y, chosen_by="operand"),
        _operand("gate", dtype, y, chosen_by="operand"),
        _operand("y", dtype, y, role=OUTPUT),
    )
    attributes = (Attribute("dtype", dtype),)
    return Signature(f"_{PRODUCT}", PRODUCT, attributes, tuple(sizes), (), operands)
