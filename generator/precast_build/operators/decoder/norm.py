"""The norm's signatures and launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from precast_build.operators.decoder.programs import NormKernels
from precast_build.operators.decoder.signatures import (
    DEPENDENT_LAUNCH,
    MOST_COLUMNS,
    is_too_wide,
    operand,
    script,
    strided,
)
from precast_build.operators.decoder.sizes import (
    HALF_WARP,
    HELD_RUNS,
    MOST_THREADS,
    NARROW_ROWS_THREADS,
    RUN,
    WARP,
)
from precast_build.operators.fixed.conditions import (
    VECTOR_BYTES,
    choose,
    differ,
    is_given,
    is_positive,
    lacks_vectors,
    stride,
)
from precast_build.operators.fixed.kinds import FixedRequest, fixed_variant
from precast_build.operators.variant import Call, Variant
from precast_build.spec.dtypes import (
    ACTIVATION_GROUP_SIZE,
    ACTIVATION_TYPES,
    DTYPE_CODES,
    OPERAND_BYTES,
)
from precast_build.spec.expression import Expression, ceil_div, combine
from precast_build.spec.signature import OUTPUT, UPDATED, Attribute, Scalar, Signature, Size
from precast_build.targets.cuda.architectures import Architecture

KIND = "rms_norm"
QUANTIZED = ("int8", "fp8_e4m3", "fp8_e5m2")
SCALINGS = ("token", "group", "static")

_WIDTH = Expression("width")
_MATRICES = ("x", "residual", "y")
_NEEDS = f"either weight or narrow_weight, and width <= {MOST_COLUMNS}"


@dataclass(frozen=True)
class NormRequest(FixedRequest):
    dtype: str
    result: str  # the same, or one of QUANTIZED
    scaling: str  # one of SCALINGS, or "none"
    is_batched: bool  # whether rows have two axes, which strides may keep from being merged

    def signature(self) -> Signature:
        rows = ("batch", "rows") if self.is_batched else ("rows",)
        dtype, storage = self.dtype, ACTIVATION_TYPES[self.result].storage
        operands = [
            strided("x", dtype, *rows, _WIDTH, may_be="y" if self.result == dtype else None),
            operand("weight", "float32", _WIDTH, is_optional=True),
            operand("narrow_weight", dtype, _WIDTH, is_optional=True),
            strided("residual", dtype, *rows, _WIDTH, role=UPDATED, is_optional=True),
        ]
        if self.scaling == "static":
            operands.append(operand("static_scale", "float32", 1))
        operands.append(strided("y", storage, *rows, _WIDTH, role=OUTPUT))
        if self.scaling in ("token", "group"):
            groups = ceil_div(_WIDTH, ACTIVATION_GROUP_SIZE) if self.scaling == "group" else 1
            operands.append(strided("out_scale", "float32", *rows, groups, role=OUTPUT))
        attributes = (
            Attribute("batched", "true" if self.is_batched else "false"),
            Attribute("dtype", dtype),
            Attribute("result", self.result),
            Attribute("scaling", self.scaling),
        )
        sizes = tuple(Size(name, varies=True) for name in (*rows, "width"))
        scalars = (Scalar("eps", "float32", "1e-6"), DEPENDENT_LAUNCH)
        return Signature(f"precast.{KIND}", KIND, attributes, sizes, scalars, tuple(operands))

    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        misfits = is_positive(_WIDTH - MOST_THREADS * HELD_RUNS * RUN) + _WIDTH % RUN
        misfits += (Expression("weight") + Expression("narrow_weight")) % VECTOR_BYTES
        for item in self.signature().operands:
            if item.name in _MATRICES:
                misfits += lacks_vectors(item, OPERAND_BYTES[item.dtype])
        refused = differ(is_given("weight") + is_given("narrow_weight"), 1) + is_too_wide(_WIDTH)
        unfit = {"held": misfits, "looped": 1 - is_positive(misfits)}
        return [
            fixed_variant(form, script(self._call(form)), unfit[form] + refused, _NEEDS)
            for form in unfit
        ]

    def _call(self, form: str) -> Call:
        has_scales = self.scaling in ("token", "group")
        values = self._place("scales", "out_scale" if has_scales else None)
        for name in _MATRICES:
            values |= self._place(name, name)
        if self.scaling != "static":
            values["static_scale"] = 0
        all_rows = Expression("rows") * (Expression("batch") if self.is_batched else 1)
        return NormKernels().call(
            f"{form}_{self.dtype}",
            **values,
            **_teams(all_rows),
            all_rows=all_rows,
            inner_rows="rows",
            result=DTYPE_CODES[self.result],
            is_by_group=int(self.scaling == "group"),
        )

    def _place(self, parameter: str, name: str | None) -> dict[str, Any]:
        """The address and the three strides of the operand, or zeros."""
        axes = range(3 if self.is_batched else 2)
        strides = [0, 0, 0, *(stride(name, axis) for axis in axes if name)][-3:]
        names = (f"{parameter}_{axis}_stride" for axis in ("outer", "row", "column"))
        return {parameter: name or 0} | dict(zip(names, strides, strict=True))


def _teams(all_rows: Any) -> dict[str, Any]:
    """A row's team is half a warp or a warp, of a block with several rows, or a whole block."""
    lane_columns = HELD_RUNS * RUN
    has_warp = is_positive(_WIDTH - HALF_WARP * lane_columns)
    has_block = is_positive(_WIDTH - WARP * lane_columns)
    warps = combine("min", ceil_div(_WIDTH, WARP * lane_columns), MOST_THREADS // WARP)
    block_rows = choose(has_block, 1, NARROW_ROWS_THREADS // HALF_WARP // (has_warp + 1))
    return {
        "team": (warps * 2 - 1 + has_warp) * HALF_WARP,
        "threads": choose(has_block, warps * WARP, NARROW_ROWS_THREADS),
        "block_rows": block_rows,
        "blocks": ceil_div(all_rows, block_rows),
        "member_bits": choose(has_block, _bits(MOST_THREADS), has_warp + _bits(HALF_WARP)),
    }


def _bits(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1
