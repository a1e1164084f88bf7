"""Cuts portable matrices into the panels that _spec/cpu.py describes, and puts them together again.

Panels are the same for every processor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from precast._arrays.host import WIDE_FLOATS, row_chunks, type_name
from precast._operators.matmul.kernel_weight import order_columns
from precast._packs.cpu import NoKernelsError
from precast._spec.cpu import CODING_BITS, COLUMN_MULTIPLE, LONGEST_RUN, PANEL_ROWS
from precast._spec.expression import ceil_div, round_up
from precast._spec.weight_types import WeightType
from precast._weights.formats import column_groups, field_values, pack_bits, unpack_bits
from precast._weights.parts import Parts

RUN_TERMS = ("scales", "zeros", "offsets")  # the arrays that may have an element for each run

_WORD_BITS, _TABLE_BITS = 32, 4
_CHUNK_CODES = 2**20
_BITS_PER_RUN = 32  # about what a run's terms take
_INTEGER_CODINGS = {1: "int2", 2: "int2", 3: "int4", 4: "int4", 8: "int8"}  # by the weight's bits
_PORTABLE = "portable_"  # starts the name of an array that is kept as it was

Arrays = dict[str, NDArray[Any]]
Shapes = dict[str, tuple[str, tuple[int, ...]]]  # a dtype and a shape for each name


@dataclass(frozen=True)
class Panels:
    """A stack of laid-out matrices without its values."""

    dtype: str
    rows: int
    group_offset: int
    run: int
    arrays: Shapes  # All but `x_groups` have a first axis for the matrices.


class _Columns(NamedTuple):
    """How a matrix's columns are cut into runs."""

    run: int
    order: NDArray[np.int32] | None  # None if the columns stay as they are
    groups: NDArray[np.intp]  # the weight's group for each run, or just one for all
    x_groups: NDArray[np.int32]  # likewise x's, for each run


def panels_for(
    matrices: Sequence[Parts], x_group_size: int | None, is_reversible: bool = False
) -> Panels:
    """It reads no code and no scale. Raises NoKernelsError for matrices that differ in form.

    Only panels that are reversible can be given to `read_panels`.
    """
    first, columns = matrices[0], _columns_of(matrices[0], x_group_size)
    shapes = _shapes_of(first, columns, is_reversible)
    for parts in matrices[1:]:
        own = _columns_of(parts, x_group_size)
        own_shapes = _shapes_of(parts, own, is_reversible)
        if _form_of(parts, own, own_shapes) != _form_of(first, columns, shapes):
            raise NoKernelsError("the experts of one projection differ in their types or groups")
        for name, (dtype, shape) in own_shapes.items():
            if dtype != shapes[name][0]:  # which only floats can
                shapes[name] = "float32", shape
    stacks = {name: (dtype, (len(matrices), *shape)) for name, (dtype, shape) in shapes.items()}
    stacks["x_groups"] = "int32", columns.x_groups.shape
    return Panels(first.dtype, first.shape[0], first.group_offset, columns.run, stacks)


def write_panels(matrices: Sequence[Parts], x_group_size: int | None, arrays: Arrays) -> None:
    """Fills arrays of the shapes that `panels_for` gave."""
    for number, parts in enumerate(matrices):
        columns = _columns_of(parts, x_group_size)
        arrays["x_groups"][...] = columns.x_groups
        kept = {_PORTABLE + name: array for name, array in parts.arrays().items()}
        for name, values in (_terms_of(parts, columns) | kept).items():
            if name in arrays:
                arrays[name][number] = values
        _write_codes(parts, columns.order, arrays["codes"][number])


def read_panels(blank: Parts, x_group_size: int | None, arrays: Arrays, number: int) -> Parts:
    """A copy of the matrix of this number. `blank` has its sizes and types."""
    own, found = {name: a[number] for name, a in arrays.items() if name != "x_groups"}, {}
    for name, like in blank.arrays().items():
        if _PORTABLE + name in own:
            found[name] = own[_PORTABLE + name].astype(like.dtype)
        elif name in ("table", "global_scale"):
            found[name] = np.array(own[name])
    columns = _columns_of(replace(blank, **found), x_group_size)
    _, rows = np.unique(blank.row_blocks(), return_index=True)
    _, runs = np.unique(columns.groups, return_index=True)
    for name in blank.group_arrays().keys() - found.keys():
        values = own[name].take(runs, axis=1).swapaxes(1, 2).reshape(-1, len(runs))
        found[name] = _converted(values.take(rows, axis=0), getattr(blank, name).dtype)
    return replace(blank, packed=_read_codes(blank, columns.order, own["codes"]), **found)


def coding_of(code_type: WeightType) -> str:
    if code_type.is_integer:
        return _INTEGER_CODINGS[code_type.bits]
    return "table4" if code_type.bits == 4 else code_type.name


def _has_table(code_type: WeightType) -> bool:
    """Whether its codes have four bits once laid out, and no group changes their levels."""
    return not code_type.has_zeros and CODING_BITS[coding_of(code_type)] == _TABLE_BITS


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


def _form_of(parts: Parts, columns: _Columns, shapes: Shapes) -> object:
    sizes = {name: shape for name, (_, shape) in shapes.items()}
    return parts.dtype, columns.run, columns.x_groups.tobytes(), sizes


def _shapes_of(parts: Parts, columns: _Columns, is_reversible: bool) -> Shapes:
    """Of one matrix's arrays."""
    panels = ceil_div(parts.shape[0], PANEL_ROWS)
    positions = parts.k if columns.order is None else len(columns.order)
    bits = round_up(positions, COLUMN_MULTIPLE) * CODING_BITS[coding_of(parts.code_type)]
    by_run, scale_type = (panels, len(columns.groups), PANEL_ROWS), parts.scales.dtype
    shapes: Shapes = {
        "codes": ("uint32", (panels, bits // _WORD_BITS, PANEL_ROWS)),
        # bfloat16 holds every scale of 8 bits exactly.
        "scales": (type_name(scale_type) if scale_type in WIDE_FLOATS else "bfloat16", by_run),
        "global_scale": ("float32", ()),
    }
    if columns.order is not None:
        shapes["order"] = "int32", columns.order.shape
    if _has_table(parts.code_type):
        shapes["table"] = "float32", (2**_TABLE_BITS,)
    if parts.code_type.is_integer:
        shapes["zeros"] = "uint8", (1, 1, PANEL_ROWS) if parts.zeros is None else by_run
    if parts.float_zeros is not None or parts.offsets is not None:
        shapes["offsets"] = "float32", by_run
    for name, array in parts.arrays().items() if is_reversible else ():
        # A product is rounded, and a group that has no column has no run.
        has_index = parts.group_index is not None and name in ("group_index", *RUN_TERMS)
        if name == "float_zeros" or has_index:
            shapes[_PORTABLE + name] = type_name(array.dtype), array.shape
    return shapes


def _terms_of(parts: Parts, columns: _Columns) -> dict[str, Any]:
    """The values of all of a matrix's arrays but its codes."""
    n, code_type = parts.shape[0], parts.code_type
    blocks = parts.row_blocks()[np.arange(round_up(n, PANEL_ROWS)).clip(max=n - 1)]

    def by_panel(array: NDArray[Any]) -> NDArray[Any]:
        values: NDArray[Any] = array.take(blocks, axis=0).take(columns.groups, axis=1)
        return values.reshape(-1, PANEL_ROWS, values.shape[1]).swapaxes(1, 2)

    scales = parts.scales if parts.scales.dtype in WIDE_FLOATS else parts.scales.astype(np.float32)
    terms: dict[str, Any] = {"scales": by_panel(scales), "order": columns.order}
    terms["global_scale"] = 1 if parts.global_scale is None else parts.global_scale
    if _has_table(code_type):
        levels = field_values(code_type) if parts.table is None else parts.table
        terms["table"] = np.resize(levels, 2**_TABLE_BITS)
    if code_type.is_integer:
        terms["zeros"] = -code_type.min_code if parts.zeros is None else by_panel(parts.zeros)
    if parts.float_zeros is not None:
        products = parts.float_zeros.astype(np.float32) * scales.astype(np.float32)
        terms["offsets"] = by_panel(products)
    elif parts.offsets is not None:
        terms["offsets"] = by_panel(parts.offsets)
    return terms


def _converted(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Into the type that they came from. Not every pair of narrow floats has a cast."""
    if values.dtype != dtype:
        values = values.astype(np.float32).astype(dtype)
    return values


def _write_codes(parts: Parts, order: NDArray[np.int32] | None, panels: NDArray[np.uint32]) -> None:
    """Padding may hold any code, since it meets only zeros of x."""
    own_bits, bits = parts.code_type.bits, CODING_BITS[coding_of(parts.code_type)]
    words = panels.shape[1]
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


def _read_codes(
    blank: Parts, order: NDArray[np.int32] | None, panels: NDArray[np.uint32]
) -> NDArray[np.uint8]:
    own_bits, bits = blank.code_type.bits, CODING_BITS[coding_of(blank.code_type)]
    packed, positions = np.empty_like(blank.packed), blank.k if order is None else len(order)
    places = slice(None) if order is None else np.argsort(order)[-blank.k :]  # Padding is -1.
    for chunk in row_chunks(len(panels), PANEL_ROWS * blank.k, _CHUNK_CODES):
        target = packed[chunk.start * PANEL_ROWS : chunk.stop * PANEL_ROWS]
        words = np.ascontiguousarray(panels[chunk].swapaxes(1, 2)).reshape(-1, panels.shape[1])
        rows = words.view(np.uint8)[: len(target), : ceil_div(positions * bits, 8)]
        if order is not None or bits != own_bits:
            fields = unpack_bits(np.ascontiguousarray(rows), bits, positions)
            rows = pack_bits(np.ascontiguousarray(fields[:, places]), own_bits)
        target[...] = rows
    return packed
