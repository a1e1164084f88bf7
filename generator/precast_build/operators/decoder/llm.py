"""The signatures and launches of the operators that only `precast.llm` calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from precast_build.operators.decoder.programs import LlmKernels
from precast_build.operators.decoder.signatures import (
    DEPENDENT_LAUNCH,
    MOST_COLUMNS,
    is_too_wide,
    operand,
    script,
    strided,
)
from precast_build.operators.decoder.sizes import WARP
from precast_build.operators.fixed.conditions import differ, is_positive, stride
from precast_build.operators.fixed.kinds import FixedRequest, fixed_variant
from precast_build.operators.variant import Variant
from precast_build.spec.dtypes import DTYPE_CODES, HALF_TYPES, OPERAND_BYTES
from precast_build.spec.expression import Expression, combine
from precast_build.spec.signature import (
    OUTPUT,
    UPDATED,
    Attribute,
    Operand,
    Scalar,
    Signature,
    Size,
)
from precast_build.targets.cuda.architectures import Architecture

KIND = "llm"
TABLE_TYPES = (*HALF_TYPES, "int32")


def _signature(
    part: str, dtype: str, sizes: Sequence[str], scalar: Scalar | None, *operands: Operand
) -> Signature:
    attributes = (Attribute("dtype", dtype), Attribute("part", part))
    varying = tuple(Size(name, varies=True) for name in sizes)
    scalars = (DEPENDENT_LAUNCH,) if scalar is None else (scalar, DEPENDENT_LAUNCH)
    return Signature(f"_{part}", KIND, attributes, varying, scalars, operands)


@dataclass(frozen=True)
class GatherRequest(FixedRequest):
    dtype: str  # An int32 table is not scaled.

    def signature(self) -> Signature:
        return _signature(
            "gather",
            self.dtype,
            ("entries", "count", "width"),
            Scalar("scale", "float32", "1.0"),
            strided("table", self.dtype, "entries", "width"),
            operand("rows", "int32", "count"),
            strided("y", self.dtype, "count", "width", role=OUTPUT),
        )

    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        element_bytes = OPERAND_BYTES[self.dtype]
        halves = Expression("width") * (element_bytes // 2)
        call = LlmKernels().call(
            "gather",
            halves=halves,
            dtype=DTYPE_CODES[self.dtype],
            table_row_bytes=stride("table", 0) * element_bytes,
            y_row_bytes=stride("y", 0) * element_bytes,
        )
        unfit = differ(stride("table", 1), 1) + differ(stride("y", 1), 1) + is_too_wide(halves)
        return [fixed_variant("runs", script(call), unfit, "contiguous rows of under 4 GiB")]


@dataclass(frozen=True)
class TransposeRequest(FixedRequest):
    def signature(self) -> Signature:
        x = operand("x", "int32", "width", "count")
        y = strided("y", "int32", "count", "width", role=OUTPUT)
        return _signature("transpose", "int32", ("count", "width"), None, x, y)

    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        call = LlmKernels().call("transpose", y_stride=stride("y", 0))
        return [fixed_variant("runs", script(call), differ(stride("y", 1), 1), "contiguous rows")]


@dataclass(frozen=True)
class RouteRequest(FixedRequest):
    def signature(self) -> Signature:
        return _signature(
            "route",
            "float32",
            ("tokens", "experts", "top_k"),
            Scalar("normalizes", "int32"),
            strided("logits", "float32", "tokens", "experts"),
            operand("ids", "int32", "tokens", "top_k", role=UPDATED),
            operand("weights", "float32", "tokens", "top_k", role=UPDATED),
        )

    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        strides = {"row_stride": stride("logits", 0), "column_stride": stride("logits", 1)}
        experts = Expression("experts")
        unfit = is_positive(Expression("top_k") - combine("min", experts, WARP))
        calls = script(LlmKernels().call("route", **strides))
        needs = f"top_k <= min(experts, {WARP}), and experts <= {MOST_COLUMNS}"
        return [fixed_variant("warps", calls, unfit + is_too_wide(experts), needs)]


@dataclass(frozen=True)
class SoftCapRequest(FixedRequest):
    def signature(self) -> Signature:
        logits = strided("logits", "float32", "count", "width", role=UPDATED)
        return _signature(
            "soft_cap", "float32", ("count", "width"), Scalar("cap", "float32"), logits
        )

    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        strides = {"row_stride": stride("logits", 0), "column_stride": stride("logits", 1)}
        calls, unfit = (
            script(LlmKernels().call("soft_cap", **strides)),
            is_too_wide(Expression("width")),
        )
        return [fixed_variant("runs", calls, unfit, f"width <= {MOST_COLUMNS}")]
