"""Lays weights out for the CPU's kernels, as _spec/cpu.py describes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import BFLOAT16, WIDE_FLOATS, row_chunks
from precast._operators.matmul.kernel_weight import order_columns
from precast._packs.cpu import (
    CpuOperator,
    NoKernelsError,
    allowed_instruction_sets,
    find_operator,
    is_amd,
)
from precast._spec import cpu
from precast._spec.cpu import COLUMN_MULTIPLE, LONGEST_RUN, PANEL_ROWS
from precast._spec.dtypes import HALF_TYPES
from precast._spec.expression import ceil_div, round_up
from precast._weights.formats import column_groups, field_values, pack_bits, unpack_bits
from precast._weights.parts import Parts

_LINE_BYTES, _WORD_BITS, _TABLE_BITS = 64, 32, 4
_CHUNK_CODES = 2**20
_BITS_PER_RUN = 32  # about what a run's terms take
_INTEGER_CODINGS = {1: "int2", 2: "int2", 3: "int4", 4: "int4", 8: "int8"}  # by the weight's bits

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class CpuWeight:
    """One matrix, or a stack of them."""

    operator: CpuOperator
    operands: dict[str, Any]  # the operator's arrays that are the weight's, and its usual scalars
    rows: int
    group_offset: int
    nbytes: int


class _Columns(NamedTuple):
    """How a matrix's columns are cut into runs."""

    run: int
    order: NDArray[np.int32] | None  # None if the columns stay as they are
    groups: NDArray[np.intp]  # the weight's group for each run, or just one for all
    x_groups: NDArray[np.int32]  # likewise x's, for each run


def lay_out(
    matrix_at: Callable[[int], Parts], count: int, activation: str, x_group_size: int | None
) -> CpuWeight:
    """Raises NoKernelsError for matrices that no kernel takes, or that differ in their forms."""
    first = matrix_at(0)
    operator, columns = _operator_for(first, activation), _columns_of(first, x_group_size)
    positions = first.k if columns.order is None else len(columns.order)
    words = round_up(positions, COLUMN_MULTIPLE) * cpu.CODING_BITS[_coding_of(first)] // _WORD_BITS
    codes = _aligned((count, ceil_div(first.shape[0], PANEL_ROWS), words, PANEL_ROWS))
    all_terms: list[Arrays] = []
    for number in range(count):
        parts = matrix_at(number) if number else first
        own = _columns_of(parts, x_group_size) if number else columns
        all_terms.append(_terms_of(parts, own))
        is_alike = parts.dtype == first.dtype and _operator_for(parts, activation) is operator
        if not is_alike or _form_of(own, all_terms[-1]) != _form_of(columns, all_terms[0]):
            raise NoKernelsError("the experts of one projection differ in their types or groups")
        _write_codes(parts, own.order, codes[number])

    stacks = {name: _stacked([terms[name] for terms in all_terms]) for name in all_terms[0]}
    nbytes = codes.nbytes + sum(stack.nbytes for stack in stacks.values())
    for name in stacks.keys() & {"scales", "zeros", "offsets"}:
        shape = *codes.shape[:2], len(columns.x_groups), PANEL_ROWS
        stacks[name] = np.broadcast_to(stacks[name], shape)
    operands = stacks | {"codes": codes, "x_groups": columns.x_groups, "run": columns.run}
    operands["common_zero"] = -first.code_type.min_code
    operands["prefetches"] = int(not is_amd())  # AMD's cores do better by themselves.
    operands |= dict.fromkeys(("function", "is_gate", "is_sorted"), 0)
    return CpuWeight(operator, operands, first.shape[0], first.group_offset, nbytes)


def _coding_of(parts: Parts) -> str:
    code_type = parts.code_type
    if code_type.is_integer:
        return _INTEGER_CODINGS[code_type.bits]
    return "table4" if code_type.bits == 4 else code_type.name


def _table_of(parts: Parts) -> NDArray[np.float32] | None:
    """The level of each code, if that has four bits once laid out, and no group changes it."""
    if parts.code_type.has_zeros or cpu.CODING_BITS[_coding_of(parts)] != _TABLE_BITS:
        return None
    levels = field_values(parts.code_type) if parts.table is None else parts.table
    return np.resize(levels, 2**_TABLE_BITS)


def _operator_for(parts: Parts, activation: str) -> CpuOperator:
    """Only AMD's cores multiply bfloat16 faster than float32. No level may be rounded for it."""
    if activation not in (*HALF_TYPES, "int8"):
        raise NoKernelsError(
            f"it has no kernels for {activation} activations: use int8 or a 16-bit type"
        )
    coding, table = _coding_of(parts), _table_of(parts)
    if activation == "int8":
        return find_operator(cpu.MATMUL, {"coding": coding, "inputs": activation})
    if table is not None and "avx512" in allowed_instruction_sets():
        coding = "table4"  # which one instruction decodes
    choices = [{"coding": coding, "inputs": "float32"}]
    is_exact = table is None or (table.astype(BFLOAT16) == table).all()
    if activation == "bfloat16" and is_exact and is_amd():
        choices.insert(0, {"coding": coding, "inputs": activation})
    return find_operator(cpu.MATMUL, *choices)


def _columns_of(parts: Parts, x_group_size: int | None) -> _Columns:
    """A run must lie within one of the weight's groups, and within one of x's."""
    run = math.gcd(parts.group_size or LONGEST_RUN, LONGEST_RUN, parts.group_offset)
    groups, order = parts.column_groups(), None
    x_groups = column_groups(parts.k, x_group_size, parts.group_offset)
    if parts.group_index is None and run >= COLUMN_MULTIPLE:
        firsts: NDArray[np.intp] = np.arange(0, parts.k, run)  # the first column of each run
    else:
        _, kinds = np.unique(groups * (x_groups[-1] + 1) + x_groups, return_inverse=True)
        counts, bits = np.bincount(kinds), parts.code_type.bits
        lengths = (LONGEST_RUN >> halvings for halvings in range(4))
        run = min(lengths, key=lambda n: ceil_div(counts, n).sum() * (n * bits + _BITS_PER_RUN))
        order, _ = order_columns(kinds, run)
        firsts = order[::run].astype(np.intp)
    run_groups = groups[firsts] if parts.group_size else groups[:1]
    return _Columns(run, order, run_groups, x_groups[firsts].astype(np.int32))


def _form_of(columns: _Columns, terms: Arrays) -> object:
    shapes = {name: array.shape for name, array in terms.items()}
    return columns.run, columns.x_groups.tobytes(), shapes


def _terms_of(parts: Parts, columns: _Columns) -> Arrays:
    """All of a matrix's arrays but its codes."""
    n, scales = parts.shape[0], parts.scales
    scales = scales if scales.dtype in WIDE_FLOATS else scales.astype(BFLOAT16)  # which is exact
    blocks = parts.row_blocks()[np.arange(round_up(n, PANEL_ROWS)).clip(max=n - 1)]

    def by_panel(array: NDArray[Any]) -> NDArray[Any]:
        values = array.take(blocks, axis=0).take(columns.groups, axis=1)
        return np.ascontiguousarray(values.reshape(-1, PANEL_ROWS, values.shape[1]).swapaxes(1, 2))

    factor = np.ones((), np.float32) if parts.global_scale is None else parts.global_scale
    terms = {"scales": by_panel(scales), "global_scale": factor}
    if columns.order is not None:
        terms["order"] = columns.order
    if (table := _table_of(parts)) is not None:
        terms["table"] = table
    if parts.zeros is not None:
        terms["zeros"] = by_panel(parts.zeros)
    elif parts.code_type.is_integer:
        terms["zeros"] = np.full((1, 1, PANEL_ROWS), -parts.code_type.min_code, np.uint8)
    if parts.float_zeros is not None:
        terms["offsets"] = by_panel(
            parts.float_zeros.astype(np.float32) * scales.astype(np.float32)
        )
    elif parts.offsets is not None:
        terms["offsets"] = by_panel(parts.offsets.astype(np.float32))
    return terms


def _stacked(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """Only scales can differ in their types."""
    if len({array.dtype for array in arrays}) > 1:
        arrays = [array.astype(np.float32) for array in arrays]
    return np.stack(arrays)


def _aligned(shape: tuple[int, ...]) -> NDArray[np.uint32]:
    size = math.prod(shape) * _WORD_BITS // 8
    memory = np.empty(size + _LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _LINE_BYTES :][:size].view(np.uint32).reshape(shape)


def _write_codes(parts: Parts, order: NDArray[np.int32] | None, panels: NDArray[np.uint32]) -> None:
    """Padding may hold any code, since it meets only zeros of x."""
    own_bits, bits, words = (
        parts.code_type.bits,
        cpu.CODING_BITS[_coding_of(parts)],
        panels.shape[1],
    )
    for chunk in row_chunks(len(panels), PANEL_ROWS * parts.k, _CHUNK_CODES):
        packed = parts.packed[chunk.start * PANEL_ROWS : chunk.stop * PANEL_ROWS]
        if order is not None or bits != own_bits:
            fields = unpack_bits(packed, own_bits, parts.k)
            packed = pack_bits(fields if order is None else fields.take(order, axis=1), bits)
        shape = (chunk.stop - chunk.start) * PANEL_ROWS, words * panels.itemsize
        if packed.shape != shape:
            ragged, packed = packed, np.zeros(shape, np.uint8)
            packed[: len(ragged), : ragged.shape[1]] = ragged
        panels[chunk] = packed.view(np.uint32).reshape(-1, PANEL_ROWS, words).swapaxes(1, 2)
