"""The kernel that rewrites x for a product: it orders, pads and perhaps quantises each row.

A weight may lie in a tensor that its user can overwrite, so no index that it holds is trusted.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from precast_build.operators.cpu import signatures
from precast_build.operators.cpu.formats import TERM_BYTES, WORD_BYTES, Staging
from precast_build.operators.cpu.operands import operands_of
from precast_build.spec.cpu import COLUMN_MULTIPLE, LONGEST_RUN
from precast_build.spec.dtypes import HALF_TYPES
from precast_build.spec.expression import Expression, ceil_div, combine
from precast_build.targets.cpu import floats, ir
from precast_build.targets.cpu.arrays import new_row
from precast_build.targets.cpu.ir import Kernel, Pointer, Value

_TASK_ROWS = 4
_LARGEST_CODE, _SMALLEST_SCALE = 127.0, 2.0**-126


class StagedRun(NamedTuple):
    """Where one token's staged x is, for one run."""

    values: Pointer
    terms: Pointer

    @property
    def sum(self) -> Pointer:
        """Of the values. That of integers is negated, and multiplied by any `common_zero`."""
        return self.terms

    @property
    def scale(self) -> Pointer:
        return self.terms + WORD_BYTES


def staged_run(kernel: Kernel, staging: Staging, row: Value, run: Value) -> StagedRun:
    column = ir.variable(run * kernel.integer("run"))
    span, within = ir.quotient(column, LONGEST_RUN), column & (LONGEST_RUN - 1)
    entry = kernel.pointer("scratch") + (span * kernel.integer("rows") + row) * staging.entry_bytes
    terms = entry + LONGEST_RUN * staging.element_bytes
    return StagedRun(
        (entry + within * staging.element_bytes).held(),
        (terms + ir.quotient(within, COLUMN_MULTIPLE // TERM_BYTES)).held(),
    )


def write(kernel: Kernel, staging: Staging) -> list[Any]:
    stager, first = _Stager(kernel, staging), kernel.task[0] * _TASK_ROWS
    with ir.loop(first, ir.minimum(first + _TASK_ROWS, stager.rows)) as row:
        stager.stage(row)
    return [ceil_div(Expression("rows"), _TASK_ROWS)]


class _Stager:
    def __init__(self, kernel: Kernel, staging: Staging) -> None:
        operand = operands_of(kernel, signatures.matmul("", ""))
        self._kernel, self._staging, self._lanes = kernel, staging, kernel.lanes
        self._x = operand("x", *HALF_TYPES, *["int8"] * staging.is_integer)
        self._x_scale, self._x_groups = operand("x_scale"), operand("x_groups")
        self._order, self._pairs = operand("order"), operand("pairs")
        self.rows, self._k = kernel.integer("rows"), kernel.integer("k")
        self._runs, self._run = kernel.integer("runs"), kernel.integer("run")
        self._ordered = kernel.integer("ordered_positions")
        self._is_sorted = kernel.integer("is_sorted") != 0
        self._values = new_row(kernel, Expression("runs") * Expression("run"))
        has_order = combine("min", Expression("order"), 1)
        self._unordered = new_row(kernel, has_order * Expression("k") + LONGEST_RUN)

    def stage(self, row: Value) -> None:
        token, matrix = ir.variable(row), ir.variable(0)
        with ir.when(self._pairs.is_given):
            ir.assign(token, ir.select(self._is_sorted, row, self._pairs.integer(row, 0)))
            ir.assign(matrix, self._pairs.integer(row, 1))
        with ir.when(matrix >= 0):
            self._read(token, matrix)
            if self._staging.is_integer:
                self._quantize(row, token)
            else:
                with ir.loop(0, self._runs) as run:
                    self._write_floats(row, run)

    def _read(self, token: Value, matrix: Value) -> None:
        with ir.when(self._ordered == 0):
            self._x.read([token], self._k, self._values)
        with ir.when(self._ordered > 0):
            self._unordered.clear(0, 1, 1)  # which is what the column -1 reads
            self._x.read([token], self._k, self._unordered + 1)
            with ir.loop(0, self._ordered) as position:
                column = self._order.integer(matrix, position)
                place = ir.select(ir.is_index(column, self._k), column + 1, 0)
                self._values.store(position, self._unordered.load(place))
        filled = ir.variable(ir.maximum(self._k, self._ordered))
        self._values.clear(filled, self._runs * self._run, self._lanes)

    def _write_floats(self, row: Value, run: Value) -> None:
        entry, total = staged_run(self._kernel, self._staging, row, run), _zeros("float32")
        with ir.loop(0, self._run, COLUMN_MULTIPLE) as column:
            values = ir.variable(self._values.load(run * self._run + column, COLUMN_MULTIPLE))
            ir.assign(total, total + values)
            if self._staging.arithmetic == "bfloat16":
                values = ir.cast("uint16", ir.view("uint32", values) >> 16)
            self._store(entry.values, column, values)
        entry.sum.store(floats.lane_sum(total))

    def _quantize(self, row: Value, token: Value) -> None:
        """Each turn takes the runs that share a scale."""
        first = ir.variable(0)
        with ir.repeat_while(first < self._runs):
            group, end = self._x_groups.integer(first), ir.variable(first + 1)
            last = self._runs - 1
            following = self._x_groups.at(ir.minimum(end, last)).load("int32")
            with ir.repeat_while(ir.all_of(end <= last, ir.i64(following) == group)):
                ir.assign(end, end + 1)
            scale, is_quantized = self._scale(token, group, first, end), self._x.has_type("int8")
            factor = ir.variable(ir.select(is_quantized, 1.0, 1.0 / scale))
            with ir.loop(first, end) as run:
                self._write_codes(row, run, factor, scale)
            ir.assign(first, end)

    def _scale(self, token: Value, group: Value, first: Value, end: Value) -> Value:
        is_known = ir.is_index(group, self._kernel.integer("scale_count"))
        scale = self._x_scale.real(token, ir.select(is_known, group, 0), otherwise=1)
        with ir.when(ir.negation(ir.any_of(self._x_scale.is_given, self._x.has_type("int8")))):
            largest = _zeros("uint32")  # As bits, a NaN is larger than every number.
            with ir.loop(first * self._run, end * self._run, COLUMN_MULTIPLE) as column:
                bits = ir.view("uint32", self._values.load(column, COLUMN_MULTIPLE))
                ir.assign(largest, ir.maximum(largest, bits & floats.MAGNITUDE))
            farthest = ir.view("float32", ir.llvm("uint32", "vector.reduce.umax", largest))
            ir.assign(scale, floats.at_least(farthest / _LARGEST_CODE, _SMALLEST_SCALE))
        return scale

    def _write_codes(self, row: Value, run: Value, factor: Value, scale: Value) -> None:
        entry, total = staged_run(self._kernel, self._staging, row, run), _zeros("int32")
        with ir.loop(0, self._run, COLUMN_MULTIPLE) as column:
            values = self._values.load(run * self._run + column, COLUMN_MULTIPLE)
            values = ir.variable(values * ir.broadcast(factor, COLUMN_MULTIPLE))
            saturated = floats.within(values, -_LARGEST_CODE - 1, _LARGEST_CODE)
            whole = floats.nearest(ir.select(floats.is_nan(values), 0.0, saturated))
            codes = ir.variable(ir.cast("int32", whole))
            ir.assign(total, total + codes)
            self._store(entry.values, column, ir.cast(self._staging.arithmetic, codes))
        zero = ir.cast("int32", ir.maximum(self._kernel.integer("common_zero"), 1))
        entry.sum.store(-zero * ir.llvm("int32", "vector.reduce.add", total))
        entry.scale.store(scale)

    def _store(self, start: Pointer, column: Value, elements: Value) -> None:
        parts, size = self._staging.parts, self._staging.element_bytes
        word_columns = parts * WORD_BYTES // size
        order = [
            first + place
            for first in range(0, COLUMN_MULTIPLE, word_columns)
            for part in range(parts)
            for place in range(part, word_columns, parts)
        ]
        (start + column * size).store(ir.shuffle([elements], order))


def _zeros(element: str) -> Value:
    return ir.variable(ir.constant(0, element, COLUMN_MULTIPLE))
