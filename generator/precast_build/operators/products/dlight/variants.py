"""dlight's one candidate for a case of linear, batch_matmul or conv2d."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from precast_build.core.program import Module, Program
from precast_build.operators.case import Case
from precast_build.operators.products.problem import ProductCase, ProductIdentity
from precast_build.operators.products.sizes import sizes_of
from precast_build.operators.routines.limits import distance
from precast_build.operators.routines.request import Routine
from precast_build.operators.variant import Variant
from precast_build.spec.expression import Expression, ceil_div, evaluate
from precast_build.targets.cuda.architectures import MOST_ELEMENTS, Architecture

_RUN_TIME_SIZES = ("m", "batch")
_MOST_BLOCKS_IN_Y = 65535  # and in z
_LAUNCH_NS = 3000


@dataclass(frozen=True)
class _Tiling:
    """What a dlight rule does, as far as a limit or a time depends on it."""

    rows: int
    columns: int
    share_of_peak: float  # of the tensor cores' 16-bit rate


_TENSOR_CORES = _Tiling(128, 128, 0.25)
_PLAIN = _Tiling(32, 64, 0.02)


@dataclass(frozen=True)
class ProductProgram(Program):
    identity: ProductIdentity
    fixed: Case  # without the run-time sizes
    fast_math: bool

    @property
    def has_tensor_cores(self) -> bool:
        """dlight has none for bfloat16, and float32 is never narrowed."""
        return self.identity.dtype == "float16"

    @property
    def variant_name(self) -> str:
        sizes = (
            f"{key}{'x'.join(map(str, size)) if isinstance(size, tuple) else size}"
            for key, size in self.fixed.items()
            if not isinstance(size, str)
        )
        return "_".join(["dlight", *sizes, self.fixed["epilogue"], self.fixed["operand"]])

    @property
    def name(self) -> str:
        flags = ["transposed"] * self.identity.transposed + ["fast"] * self.fast_math
        return "_".join([self.variant_name, self.identity.kind, self.identity.dtype, *flags])

    def emit(self) -> Module:
        from tvm.s_tir.dlight.gpu.matmul import Matmul, MatmulTensorization

        from precast_build.operators.products.dlight import product_function
        from precast_build.targets.cuda import intrinsics, scheduling

        if self.has_tensor_cores:
            intrinsics.load_tensor_core_intrinsics()
        call = product_function.product_call(self.identity, self.fixed)
        rule = MatmulTensorization() if self.has_tensor_cores else Matmul()
        return scheduling.lower(self.name, [call], [rule], self.fast_math)


def general(routine: Routine[ProductIdentity], architecture: Architecture) -> list[Variant]:
    """There are none, since dlight needs a product's sizes to be constants."""
    return []


def candidates(
    routine: Routine[ProductIdentity], case: Case, architecture: Architecture
) -> list[Variant]:
    fixed = ProductCase.of({key: size for key, size in case.items() if key not in _RUN_TIME_SIZES})
    batch, m, n, k = sizes_of(routine.identity.kind)
    if 1 in (evaluate(str(size), fixed.variables()) for size in (n, k)):
        return []  # dlight would not see a matrix product
    program = ProductProgram(routine.identity, fixed, routine.options.fast_math)
    tiling = _TENSOR_CORES if program.has_tensor_cores else _PLAIN
    column_tiles = batch * ceil_div(n, tiling.columns)
    unfit: Any = column_tiles // (_MOST_BLOCKS_IN_Y + 1) + m // MOST_ELEMENTS
    for name, size in fixed.variables().items():
        unfit += distance(Expression(name), size)
    waves = ceil_div(column_tiles * ceil_div(m, tiling.rows), Expression("processors"))
    rate = round(architecture.processor_flops_per_ns * tiling.share_of_peak)
    cost = waves * (2 * tiling.rows * tiling.columns) * k // rate + _LAUNCH_NS
    return [Variant(program.variant_name, "dlight", str(unfit), str(cost), (program,))]
