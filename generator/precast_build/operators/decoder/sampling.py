"""Sampling's signatures and launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from precast_build.operators.decoder.programs import SamplingKernels
from precast_build.operators.decoder.signatures import (
    DEPENDENT_LAUNCH,
    MOST_COLUMNS,
    is_too_wide,
    operand,
    script,
    strided,
)
from precast_build.operators.decoder.sizes import CHUNK, DRAW_BYTES, TOP_BYTES
from precast_build.operators.fixed.conditions import is_given, is_positive, stride
from precast_build.operators.fixed.kinds import FixedRequest, fixed_variant
from precast_build.operators.variant import Variant
from precast_build.spec.dtypes import DTYPE_CODES, OPERAND_BYTES
from precast_build.spec.expression import Expression, ceil_div
from precast_build.spec.signature import OUTPUT, Attribute, Scalar, Signature, Size
from precast_build.targets.cuda.architectures import Architecture

KIND = "sample"
ID_TYPES = ("int32", "int64")

_ROWS, _VOCABULARY = Expression("rows"), Expression("vocabulary")
_SCALARS = (
    Scalar("temperature", "float32", "0.0"),
    Scalar("top_k", "int64", "0"),
    Scalar("top_p", "float32", "1.0"),
    Scalar("repetition_penalty", "float32", "1.0"),
    Scalar("seed", "int64", "0"),
    Scalar("counter", "int64", "0"),
    DEPENDENT_LAUNCH,
)
# Each of these takes the place of a scalar.
_ROW_SETTINGS = {
    "row_temperature": "float32",
    "row_top_k": "int32",
    "wide_row_top_k": "int64",
    "row_top_p": "float32",
    "row_repetition_penalty": "float32",
    "row_seed": "int64",
    "row_counter": "int32",
    "wide_row_counter": "int64",
}


@dataclass(frozen=True)
class SamplingRequest(FixedRequest):
    dtype: str
    result: str  # one of ID_TYPES

    def signature(self) -> Signature:
        operands = (
            strided("logits", self.dtype, _ROWS, _VOCABULARY),
            strided("seen", "bool", _ROWS, _VOCABULARY, is_optional=True),
            *(operand(*setting, _ROWS, is_optional=True) for setting in _ROW_SETTINGS.items()),
            strided("ids", self.result, _ROWS, role=OUTPUT),
        )
        attributes = (Attribute("dtype", self.dtype), Attribute("result", self.result))
        sizes = (Size("rows", varies=True), Size("vocabulary", varies=True))
        return Signature(f"precast.{KIND}", KIND, attributes, sizes, _SCALARS, operands)

    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        chunks, scratch = _ROWS * ceil_div(_VOCABULARY, CHUNK), Expression("scratch")
        values: dict[str, Any] = {"draws": scratch, "tops": scratch + chunks * DRAW_BYTES}
        values["dtype"] = DTYPE_CODES[self.dtype]
        for name in ("logits", "seen"):
            values[f"{name}_row_stride"] = stride(name, 0)
            values[f"{name}_column_stride"] = stride(name, 1)
        kernels = SamplingKernels()
        choice = kernels.call(
            "choose",
            **values,
            id_bytes=OPERAND_BYTES[self.result],
            id_stride=stride("ids", 0),
        )
        scratch_bytes = chunks * (DRAW_BYTES + TOP_BYTES)
        # A float's bits have its sign.
        draws = is_positive(is_positive(Expression("temperature")) + is_given("row_temperature"))
        forms = {"greedy": ("summarize_greedy", draws), "drawing": ("summarize", 1 - draws)}
        return [
            fixed_variant(
                name,
                script(kernels.call(first, **values), choice, scratch=scratch_bytes),
                unfit + is_too_wide(_VOCABULARY),
                f"vocabulary <= {MOST_COLUMNS}",
            )
            for name, (first, unfit) in forms.items()
        ]
