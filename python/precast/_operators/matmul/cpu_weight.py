"""A weight in the CPU's panels, with the kernels that multiply it on this processor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import BFLOAT16
from precast._operators.matmul.cpu_panels import (
    RUN_TERMS,
    Arrays,
    Panels,
    coding_of,
    panels_for,
    write_panels,
)
from precast._packs.cpu import (
    CpuOperator,
    NoKernelsError,
    allowed_instruction_sets,
    find_operator,
    is_amd,
)
from precast._packs.operators import Decision
from precast._packs.pack import WeightKind
from precast._spec import cpu
from precast._spec.dtypes import HALF_TYPES
from precast._weights.formats import field_values, weight_type
from precast._weights.parts import Parts

LINE_BYTES = 64
_MOST_DECIDED_ROWS = 2**20  # where the dispatcher's last range has begun
_MOST_INTEGER_COLUMNS = (2**31 - 1) // 128**2


@dataclass(frozen=True)
class CpuWeight:
    """One matrix, or a stack of them."""

    operator: CpuOperator
    operands: dict[str, Any]  # the operator's arrays that are the weight's, and its usual scalars
    rows: int
    group_offset: int
    nbytes: int

    @classmethod
    def of(cls, panels: Panels, arrays: Arrays, activation: str) -> CpuWeight:
        """It shares the arrays' memory. Raises NoKernelsError if there are no kernels for it."""
        tables = arrays.get("table")
        if tables is not None and panels.dtype != "table4":  # The arrays may not be filled yet.
            tables = field_values(weight_type(panels.dtype))
        operator = _operator_for(panels.dtype, tables, activation)
        return cls.with_kernels(operator, panels, arrays)

    @classmethod
    def with_kernels(cls, operator: CpuOperator, panels: Panels, arrays: Arrays) -> CpuWeight:
        nbytes = sum(array.nbytes for array in arrays.values())
        operands = _operands_of(panels, arrays)
        # With AVX-512, AMD's cores fetch a lone token's codes better by themselves.
        operands["prefetches"] = int(
            not (is_amd() and operator.packed.row.architecture == "avx512")
        )
        return cls(operator, operands, panels.rows, panels.group_offset, nbytes)

    @functools.cached_property
    def values(self) -> list[Any]:
        """The operands as the operator's `run` takes them."""
        return self.operator.arranged(self.operands)

    @functools.cached_property
    def call_places(self) -> tuple[int, ...]:
        """Those of x, the bias and y among `values`."""
        return tuple(map(self.operator.place_of, ("x", "bias", "y")))

    def decision_at(self, rows: int) -> Decision:
        """The dispatcher's choice. It follows only the rows, so x needs no columns."""
        rows = min(rows, _MOST_DECIDED_ROWS)
        x, y = np.empty((rows, 0), np.float16), np.empty((rows, 1), np.float16)
        operands = self.operands | {"x": x, "y": y, "bias": None}
        decision = self.operator.binding.decision(self.operator.arranged(operands))
        assert decision is not None  # y is not empty.
        return decision


def lay_out(
    matrix_at: Callable[[int], Parts], count: int, activation: str, x_group_size: int | None
) -> CpuWeight:
    """Raises NoKernelsError for matrices that no kernel takes, or that differ in their forms."""
    _operator_for(matrix_at(0).dtype, None, activation)  # which refuses before any work is done
    matrices = [matrix_at(number) for number in range(count)]
    return CpuWeight.of(*in_new_panels(matrices, x_group_size), activation)


def in_new_panels(matrices: list[Parts], x_group_size: int | None) -> tuple[Panels, Arrays]:
    panels = panels_for(matrices, x_group_size)
    arrays = {name: aligned_array(*form) for name, form in panels.arrays.items()}
    write_panels(matrices, x_group_size, arrays)
    return panels, arrays


def _operands_of(panels: Panels, arrays: Arrays) -> dict[str, Any]:
    shape = *arrays["codes"].shape[:2], len(arrays["x_groups"]), cpu.PANEL_ROWS
    terms = {name: np.broadcast_to(arrays[name], shape) for name in RUN_TERMS if name in arrays}
    scalars = {"run": panels.run, "common_zero": -weight_type(panels.dtype).min_code}
    return arrays | terms | scalars | dict.fromkeys(("function", "is_gate", "is_sorted"), 0)


def check_activation(activation: str) -> None:
    if activation not in (*HALF_TYPES, "int8"):
        raise NoKernelsError(
            f"it has no kernels for {activation} activations: use int8 or a 16-bit type"
        )


def check_kind(kind: WeightKind) -> None:
    """Raises NoKernelsError if no processor has kernels for it."""
    check_activation(kind.activation)
    if kind.integer_sums and kind.k > _MOST_INTEGER_COLUMNS:
        raise NoKernelsError(f"int32 sums allow K up to {_MOST_INTEGER_COLUMNS}: split K")


def _operator_for(dtype: str, tables: NDArray[Any] | None, activation: str) -> CpuOperator:
    """Only AMD's cores multiply bfloat16 faster than float32. No level may be rounded for it."""
    check_activation(activation)
    coding = coding_of(weight_type(dtype))
    if activation == "int8":
        return find_operator(cpu.MATMUL, {"coding": coding, "inputs": activation})
    if tables is not None and "avx512" in allowed_instruction_sets():
        coding = "table4"  # which one instruction decodes
    choices = [{"coding": coding, "inputs": "float32"}]
    is_exact = tables is None or (tables.astype(BFLOAT16) == tables).all()
    if activation == "bfloat16" and is_exact and is_amd():
        choices.insert(0, {"coding": coding, "inputs": activation})
    return find_operator(cpu.MATMUL, *choices)


def aligned_array(dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % LINE_BYTES :][:size].view(dtype).reshape(shape)
