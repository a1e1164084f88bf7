"""The entries of `gated_activation` and `gated_matmul` in the table of operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from precast_build.core.errors import BuildError
from precast_build.operators.fixed import conditions
from precast_build.operators.fixed.conditions import differ, is_outside, is_positive, stride
from precast_build.operators.fixed.kinds import Axis, FixedOperator, FixedRequest, fixed_variant
from precast_build.operators.gated.programs import (
    ALTERNATING,
    IN_RUNS,
    RUN,
    Activation,
    GatedMatmul,
)
from precast_build.operators.gated.signature import (
    ACTIVATION,
    MATMUL,
    activation_signature,
    matmul_signature,
)
from precast_build.operators.matmul import space
from precast_build.operators.matmul.model import modelled_nanoseconds
from precast_build.operators.matmul.problem import FORMATS, Format
from precast_build.operators.matmul.schedule import Schedule
from precast_build.operators.variant import Call, Script, Variant
from precast_build.spec.dtypes import DTYPE_CODES, HALF_TYPES
from precast_build.spec.epilogues import FUNCTION_CODES
from precast_build.spec.expression import Expression
from precast_build.spec.signature import Signature
from precast_build.targets.cuda.architectures import Architecture

_HALF_BYTES = 2
_FUNCTION, _INNER = Expression("function"), Expression("inner")
_WEIGHTS = tuple(dict.fromkeys(f.weight_name for f in FORMATS.values() if f.has_wide_activations))

# The matmul's winners at the widths of Llama's MLPs. Each has other tokens.
_TILINGS = (
    "mma_m8_n32x7_slices2_stages3",
    "wgmma_m32_n16x16_slices1_stages4_persistent",
    "wgmma_m64_n16x16_slices1_stages6_persistent",
    "wgmma_m128_n32x8_slices1_stages3_persistent_staged_halved",
)
_TILING_FOR_16_TOKENS = {
    "bfloat16": "decode_m16_n32x7_slices2_stages2",
    "float16": "wgmma_m16_n16x16_slices1_stages5",
}


@dataclass(frozen=True)
class ActivationRequest(FixedRequest):
    dtype: str

    def signature(self) -> Signature:
        return activation_signature(self.dtype)

    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        values = {"is_float16": int(self.dtype == "float16"), "arrangement": self._arrangement()}
        for name in ("gate", "up", "y"):
            values[f"{name}_stride"] = stride(name, 0) * _HALF_BYTES
            values[f"{name}_step"] = stride(name, 1) * _HALF_BYTES
        call = Call(Activation(), 0, _as_text(values), is_spread=False)
        last = max(FUNCTION_CODES.values())
        script = Script((call,), dependent="dependent_launch")
        unfit = is_outside(_FUNCTION, 0, last)
        return [fixed_variant("runs", script, unfit, f"0 <= function <= {last}")]

    def _arrangement(self) -> Any:
        gate, up, y = (
            conditions.lacks_vectors(operand, _HALF_BYTES) for operand in self.signature().operands
        )
        unpaired = differ(Expression("up"), Expression("gate") + _HALF_BYTES)
        unpaired += differ(stride("gate", 1), 2) + differ(stride("up", 1), 2)
        unpaired += differ(stride("gate", 0), stride("up", 0))
        unpaired += is_positive(stride("gate", 0) % RUN) + Expression("gate") % (RUN * _HALF_BYTES)
        ways = (1 - is_positive(gate + up)) * IN_RUNS + (1 - is_positive(unpaired)) * ALTERNATING
        return (1 - is_positive(y + _INNER % RUN)) * ways


@dataclass(frozen=True)
class GatedMatmulRequest(FixedRequest):
    format: Format  # one that has kernels of its own

    def signature(self) -> Signature:
        return matmul_signature(self.format)

    def runs_on(self, architecture: Architecture) -> bool:
        return "wgmma" in architecture.templates

    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        """More than one may fit a call that names no tile, and then the model chooses."""
        names = (*_TILINGS, _TILING_FOR_16_TOKENS[self.format.activation])
        own = space.schedules(self.format, architecture, "full")
        found = (_with_tiling(Schedule.parse(name), own) for name in names)
        schedules = sorted(filter(None, found), key=lambda schedule: schedule.tokens)
        return [self._variant(schedule, architecture) for schedule in schedules]

    def _variant(self, schedule: Schedule, architecture: Architecture) -> Variant:
        """It has the name of the matmul's schedule, but always stores from its registers."""
        m, k, tile = map(Expression, ("m", "k", "tile"))
        code = DTYPE_CODES[self.format.activation]
        unused = "x_scale x_scale_stride x_scale_group_stride operand operand_stride operand_kind"
        values: dict[str, Any] = dict.fromkeys(unused.split(), 0)
        values |= {"M": m, "N": _INNER * 2, "K": k, "split": 1, "dependent": "dependent_launch"}
        values |= {"y_dtype": code, "bias_dtype": code, "epilogue": _FUNCTION}
        values |= {f"{name}_stride": stride(name, 0) * _HALF_BYTES for name in ("x", "bias", "y")}
        twin = GatedMatmul(self.format, replace(schedule, staged=False))
        call = Call(twin, 0, _as_text(values))

        first, last = FUNCTION_CODES["gelu_tanh"], FUNCTION_CODES["sigmoid"]
        unfit = conditions.lacks_vectors(self.signature().operands[0], _HALF_BYTES) + k % RUN
        unfit += is_outside(stride("x", 0), 0, 2**38) + is_outside(_FUNCTION, first, last)
        unfit += is_positive(_INNER - 1) * differ(stride("y", 1), 1)
        unfit += is_positive(tile) * differ(tile, schedule.tokens)
        needs = (
            "x in aligned runs of 16 bytes, a contiguous last axis of y, "
            f"{first} <= function <= {last}, and a tile that is 0 or a variant's tokens"
        )
        script = Script((call,), dependent="dependent_launch")
        sizes = (m, _INNER * 2, k, 1, Expression("processors"))
        cost = modelled_nanoseconds(self.format, schedule, architecture, *sizes)
        return replace(fixed_variant(schedule.name, script, unfit, needs), cost=str(cost))


def _with_tiling(wanted: Schedule, schedules: Sequence[Schedule]) -> Schedule | None:
    """Its stages, and how it reads a table, are those that suit its format."""
    for schedule in schedules:
        if replace(schedule, stages=wanted.stages, lookup=wanted.lookup) == wanted:
            return schedule
    return None


def _as_text(values: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    return tuple((name, str(value)) for name, value in values.items())


class ActivationOperator(FixedOperator):
    name = ACTIVATION

    def requests_of(self, *values: Any) -> Sequence[FixedRequest]:
        return [ActivationRequest(*values)]


class MatmulOperator(FixedOperator):
    name = MATMUL
    axes = (
        Axis("formats", "format", _WEIGHTS, default=("int4_g128",)),
        Axis("activations", "activation", HALF_TYPES, default=HALF_TYPES),
    )

    def requests_of(self, *values: Any) -> Sequence[FixedRequest]:
        weights, activation = values
        if (format := FORMATS.get(f"{weights}_{activation}")) is None:
            raise BuildError(f"{MATMUL}: there are no kernels for {weights} with {activation}")
        return [GatedMatmulRequest(format.kernel_format)]


OPERATORS = (ActivationOperator(), MatmulOperator())
