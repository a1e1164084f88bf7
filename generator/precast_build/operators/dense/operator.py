"""The entries of `dense_attention` and `cpu_product` in the table of operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from precast_build.core.program import Program
from precast_build.operators.dense import signatures
from precast_build.operators.dense.programs import CpuAttention, CpuProduct, CudaAttention
from precast_build.operators.fixed.conditions import VECTOR_BYTES, lacks_vectors
from precast_build.operators.fixed.kinds import (
    Axis,
    FixedOperator,
    FixedTable,
    PortableRequest,
    fixed_variant,
)
from precast_build.operators.variant import Call, Script, Variant
from precast_build.spec.dtypes import FLOAT_RESULTS, HALF_TYPES
from precast_build.spec.expression import Expression
from precast_build.spec.signature import Signature
from precast_build.targets.cpu.architectures import InstructionSet
from precast_build.targets.cuda.architectures import Architecture

_DTYPES = Axis("dtypes", "dtype", FLOAT_RESULTS, default=("float32",))
_HEAD_SIZES = Axis("head_sizes", "head size", tuple(range(8, 129, 8)), default=(64,))
_UNEVEN_GROUPS = Expression("heads") % Expression("kv_heads")
_EVEN_GROUPS = "heads % kv_heads == 0"


def _on_cpu(program: Program) -> Script:
    return Script((Call(program, launch=0),), dependent="0")


@dataclass(frozen=True)
class AttentionRequest(PortableRequest):
    dtype: str
    head_size: int

    def signature(self) -> Signature:
        return signatures.attention(self.dtype, self.head_size)

    def runs_on(self, architecture: Architecture) -> bool:
        return self.dtype in HALF_TYPES

    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        unfit = _UNEVEN_GROUPS + Expression("y") % VECTOR_BYTES
        for operand in self.signature().operands[:3]:
            unfit += lacks_vectors(operand, element_bytes=2)
        script = Script((Call(CudaAttention(self.dtype, self.head_size), 0, is_spread=False),))
        needs = f"{_EVEN_GROUPS}, and heads that start at multiples of {VECTOR_BYTES} bytes"
        return [fixed_variant("tiles", script, unfit, needs)]

    def cpu_variants(self, instructions: InstructionSet) -> Sequence[Variant]:
        script = _on_cpu(CpuAttention(instructions, self.dtype, self.head_size))
        return [fixed_variant("tiles", script, _UNEVEN_GROUPS, _EVEN_GROUPS)]


@dataclass(frozen=True)
class ProductRequest(PortableRequest):
    dtype: str

    def signature(self) -> Signature:
        return signatures.product(self.dtype)

    def runs_on(self, architecture: Architecture) -> bool:
        return False

    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        return ()

    def cpu_variants(self, instructions: InstructionSet) -> Sequence[Variant]:
        return [fixed_variant("panels", _on_cpu(CpuProduct(instructions, self.dtype)))]


class AttentionOperator(FixedOperator):
    name, group = signatures.ATTENTION, "routines"
    axes = (_DTYPES, _HEAD_SIZES)

    def read_table(self, written: dict[str, object], key: str) -> FixedTable:
        """One kernel takes all sizes, so any `cases` only show where a model met it."""
        return super().read_table({k: v for k, v in written.items() if k != "cases"}, key)

    def requests_of(self, *values: Any) -> Sequence[AttentionRequest]:
        return [AttentionRequest(*values)]


class ProductOperator(FixedOperator):
    name, group = signatures.PRODUCT, "routines"
    axes = (_DTYPES,)

    def requests_of(self, *values: Any) -> Sequence[ProductRequest]:
        return [ProductRequest(*values)]


OPERATORS = (AttentionOperator(), ProductOperator())
