"""The CPU's attention without a cache. A task has some queries of one head.

It copies that head's keys and values to its own memory, and then takes a few queries at a time.
"""

from __future__ import annotations

import math
from typing import Any

from precast_build.operators.dense import signatures
from precast_build.operators.dense.signatures import STRIP
from precast_build.operators.dense.tiles import TILE_ROWS, Columns, Matrix, add_product
from precast_build.spec.dtypes import OPERAND_BYTES
from precast_build.spec.expression import Expression, ceil_div, round_up
from precast_build.targets.cpu import floats, ir
from precast_build.targets.cpu.arrays import Array, Row, new_row
from precast_build.targets.cpu.ir import Kernel, Value

_TASK_QUERIES, _AT_ONCE = 48 * TILE_ROWS, 4 * TILE_ROWS


def write(kernel: Kernel, dtype: str, head_size: int) -> list[Any]:
    _Task(kernel, dtype, head_size).write()
    return [
        ceil_div(Expression("queries"), _TASK_QUERIES),
        Expression("batch") * Expression("heads"),
    ]


class _Task:
    def __init__(self, kernel: Kernel, dtype: str, head_size: int) -> None:
        self._kernel, self._dtype, self._size = kernel, dtype, head_size
        operands = signatures.attention(dtype, head_size).operands
        self._arrays = {item.name: Array(kernel, item) for item in operands if item.is_strided}
        self._heads, self._keys = kernel.integer("heads"), kernel.integer("keys")
        self._sequence = ir.variable(ir.quotient(kernel.task[1], self._heads))
        self._head = ir.variable(ir.remainder(kernel.task[1], self._heads))
        self._padded_size = round_up(head_size, STRIP)
        padded_keys = round_up(Expression("keys"), STRIP)
        self._padded_keys = kernel.integer(padded_keys)

        def matrix(rows: Any, columns: Any) -> Matrix:
            pitch = columns if isinstance(columns, int) else kernel.integer(columns)
            return Matrix(new_row(kernel, rows * columns), pitch)

        self._transposed_keys = matrix(head_size, padded_keys + STRIP)
        self._values = matrix(Expression("keys"), self._padded_size)
        self._queries = matrix(_AT_ONCE, head_size)
        self._scores = matrix(_AT_ONCE, padded_keys + STRIP)
        self._results = matrix(_AT_ONCE, self._padded_size)
        self._totals, self._masks = new_row(kernel, _AT_ONCE), new_row(kernel, padded_keys)

    def write(self) -> None:
        kernel, queries = self._kernel, self._kernel.integer("queries")
        self._copy_keys_and_values()
        start = kernel.task[0] * _TASK_QUERIES
        end = ir.variable(ir.minimum(start + _TASK_QUERIES, queries))
        with ir.loop(start, end, _AT_ONCE) as first:
            rows = ir.variable(ir.minimum(end - first, _AT_ONCE))
            with ir.loop(0, rows) as row:
                place = [self._sequence, self._head, first + row]
                self._arrays["q"].read(place, self._size, self._queries.row(row))
                self._scores.row(row).clear(0, self._padded_keys, kernel.lanes)
                self._results.row(row).clear(0, self._padded_size, kernel.lanes)
            shape = (rows, self._padded_keys, self._size)
            add_product(kernel, self._scores, self._queries, self._of(self._transposed_keys), shape)
            with ir.loop(0, rows) as row:
                self._totals.store(row, self._weigh(self._scores.row(row), first + row))
            shape = (rows, self._padded_size, self._keys)
            add_product(kernel, self._results, self._scores, self._of(self._values), shape)
            with ir.loop(0, rows) as row:
                self._store(
                    row, (self._sequence * queries + first + row) * self._heads + self._head
                )

    def _of(self, matrix: Matrix) -> Columns:
        lanes = self._kernel.lanes
        return lambda column: lambda step, offset: matrix.row(step).load(column + offset, lanes)

    def _copy_keys_and_values(self) -> None:
        kernel, spare = self._kernel, self._queries.start
        head = ir.variable(ir.quotient(self._head * kernel.integer("kv_heads"), self._heads))
        with ir.loop(0, self._size) as index:
            self._transposed_keys.row(index).clear(self._keys, self._padded_keys, kernel.lanes)
        with ir.loop(0, self._keys) as key:
            self._arrays["k"].read([self._sequence, head, key], self._size, spare)
            with ir.loop(0, self._size) as index:
                self._transposed_keys.row(index).store(key, spare.load(index))
            self._arrays["v"].read([self._sequence, head, key], self._size, self._values.row(key))
            self._values.row(key).clear(self._size, self._padded_size, kernel.lanes)
        self._masks.clear(0, self._padded_keys, kernel.lanes)

    def _weigh(self, scores: Row, query: Value) -> Value:
        """Turns a query's scores into weights, and gives their sum."""
        kernel, lanes, mask = self._kernel, self._kernel.lanes, self._arrays["mask"]
        with ir.when(mask.is_given):
            mask.read([self._sequence, self._head, query], self._keys, self._masks)
        is_causal = kernel.integer("is_causal") != 0
        seen = ir.cast("int32", ir.select(is_causal, ir.minimum(query + 1, self._keys), self._keys))
        scale = ir.broadcast(kernel.real("scale"), lanes)
        peaks = ir.variable(ir.constant(-math.inf, "float32", lanes))
        with ir.loop(0, self._padded_keys, lanes) as key:
            score = ir.fma(scores.load(key, lanes), scale, self._masks.load(key, lanes))
            is_seen = ir.lane_numbers(lanes) < ir.broadcast(seen - ir.cast("int32", key), lanes)
            score = ir.variable(ir.select(is_seen, score, -math.inf))
            scores.store(key, score)
            ir.assign(peaks, floats.at_least(peaks, score))
        peak = ir.llvm("float32", "vector.reduce.fmax", peaks)
        peak = ir.variable(ir.broadcast(ir.select(peak > -math.inf, peak, 0.0), lanes))
        totals = ir.variable(ir.constant(0, "float32", lanes))
        with ir.loop(0, self._padded_keys, lanes) as key:
            weights = ir.variable(floats.exp(scores.load(key, lanes) - peak))
            scores.store(key, weights)
            ir.assign(totals, totals + weights)
        return floats.lane_sum(totals)

    def _store(self, row: Value, place: Value) -> None:
        size, total = OPERAND_BYTES[self._dtype], self._totals.load(row)
        factor = ir.variable(ir.select(total > 0.0, 1.0 / total, total))
        y = (self._kernel.pointer("y") + place * (self._size * size)).held()
        for index, lanes in ir.pieces(self._size, self._kernel.lanes):
            values = self._results.row(row).load(index, lanes) * ir.broadcast(factor, lanes)
            (y + index * size).store(floats.narrowed(self._dtype, values))
