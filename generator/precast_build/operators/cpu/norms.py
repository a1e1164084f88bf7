"""The kernels of `rms_norm` and `rope`. A task takes a few tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from precast_build.operators.cpu import signatures
from precast_build.operators.cpu.operands import operands_of
from precast_build.spec.dtypes import HALF_TYPES
from precast_build.spec.expression import Expression, ceil_div, combine
from precast_build.targets.cpu import floats, ir
from precast_build.targets.cpu.arrays import CACHE_TYPES, FLOATS, INDICES, Array, Row, new_row
from precast_build.targets.cpu.ir import Kernel, Value

_TASK_TOKENS = 4


@contextmanager
def _own_tokens(kernel: Kernel, size: str) -> Iterator[Value]:
    first = kernel.task[0] * _TASK_TOKENS
    with ir.loop(first, ir.minimum(first + _TASK_TOKENS, kernel.integer(size))) as token:
        yield token


def _normalize(kernel: Kernel, values: Row, weights: Row, count: Value) -> None:
    """The squares are float64, since those of a bfloat16 may be beyond float32."""
    totals = {lanes: ir.variable(ir.constant(0, "float64", lanes)) for lanes in (kernel.lanes, 1)}
    for index, lanes in ir.pieces(count, kernel.lanes):
        wide = ir.variable(ir.cast("float64", values.load(index, lanes)))
        ir.assign(totals[lanes], ir.fma(wide, wide, totals[lanes]))
    mean = (floats.lane_sum(totals[kernel.lanes]) + totals[1]) / ir.cast("float64", count)
    root = ir.llvm("float64", "sqrt", mean + ir.view("float64", kernel.integer("eps")))
    factor = ir.variable(ir.constant(1, "float64") / root)
    for index, lanes in ir.pieces(count, kernel.lanes):
        unit = ir.cast("float64", values.load(index, lanes)) * ir.broadcast(factor, lanes)
        values.store(index, ir.cast("float32", unit) * weights.load(index, lanes))


def rms_norm(kernel: Kernel) -> list[Any]:
    operand, n = operands_of(kernel, signatures.NORM), kernel.integer("n")
    x, residual, y = (operand(name, *HALF_TYPES) for name in ("x", "residual", "y"))
    values, earlier, weights = (new_row(kernel, Expression("n")) for _ in range(3))
    operand("weight", *FLOATS).read([0], n, weights)
    with _own_tokens(kernel, "rows") as row:
        x.read([row], n, values)
        with ir.when(residual.is_given):
            residual.read([row], n, earlier)
            for index, lanes in ir.pieces(n, kernel.lanes):
                total = values.load(index, lanes) + earlier.load(index, lanes)
                values.store(index, x.rounded(total))
            residual.write([row], n, values)
        _normalize(kernel, values, weights, n)
        y.write([row], n, values)
    return [ceil_div(Expression("rows"), _TASK_TOKENS)]


def rope(kernel: Kernel) -> list[Any]:
    rotation = _Rotation(kernel)
    with _own_tokens(kernel, "tokens") as token:
        rotation.write(token)
    return [ceil_div(Expression("tokens"), _TASK_TOKENS)]


class _Rotation:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._operand = kernel, operands_of(kernel, signatures.ROPE)
        self._size, self._turned = kernel.integer("size"), kernel.integer("turned")
        most = combine("max", Expression("heads"), Expression("kv_heads")) * Expression("size")
        self._values, self._weights = new_row(kernel, most), new_row(kernel, most)
        self._angles = new_row(kernel, Expression("turned"))

    def write(self, token: Value) -> None:
        kernel, operand = self._kernel, self._operand
        heads, kv_heads = kernel.integer("heads"), kernel.integer("kv_heads")
        self._read_angles(token)
        for name, count in (("q", heads), ("k", kv_heads)):
            source, target = operand(name, *HALF_TYPES), operand(f"new_{name}", *HALF_TYPES)
            self._read(source, token, count)
            self._normalize(name, count)
            with ir.loop(0, count) as head:
                self._rotate(self._values + head * self._size)
                with ir.when(target.is_given):
                    target.write([token, head], self._size, self._values + head * self._size)

        slots, slot = operand("slots", *INDICES), ir.variable(-1)
        with ir.when(slots.is_given):
            ir.assign(slot, slots.integer(token))
        with ir.when(ir.is_index(slot, kernel.integer("pages") * kernel.integer("page_size"))):
            self._store("k", source, slot, kv_heads)
            self._read(operand("v", *HALF_TYPES), token, kv_heads)
            self._store("v", source, slot, kv_heads)

    def _read_angles(self, token: Value) -> None:
        """A position outside the table shows as NaN."""
        position = self._operand("positions", *INDICES).integer(token)
        is_inside = ir.is_index(position, self._kernel.integer("table_rows"))
        with ir.when(is_inside):
            self._operand("table").read([position], self._turned, self._angles)
        with ir.when(ir.negation(is_inside)), ir.loop(0, self._turned) as index:
            self._angles.store(index, ir.constant(math.nan, "float32"))

    def _read(self, source: Array, token: Value, heads: Value) -> None:
        with ir.loop(0, heads) as head:
            source.read([token, head], self._size, self._values + head * self._size)

    def _normalize(self, name: str, heads: Value) -> None:
        norm, count = self._operand(f"{name}_norm", *FLOATS), self._kernel.integer(f"{name}_normed")
        with ir.when(norm.is_given):
            norm.read([0], count, self._weights)
            with ir.loop(0, heads * self._size, count) as first:
                _normalize(self._kernel, self._values + first, self._weights, count)

    def _rotate(self, head: Row) -> None:
        half, is_interleaved = self._turned >> 1, self._kernel.integer("is_interleaved") != 0

        def turn(angle: Value, one: Value, other: Value, lanes: int) -> None:
            cosine, sine = (self._angles.load(place, lanes) for place in (angle, half + angle))
            first, second = (ir.variable(head.load(place, lanes)) for place in (one, other))
            head.store(one, ir.fma(first, cosine, -(second * sine)))
            head.store(other, ir.fma(second, cosine, first * sine))

        with ir.when(is_interleaved), ir.loop(0, half) as index:
            turn(index, index * 2, index * 2 + 1, 1)
        with ir.when(ir.negation(is_interleaved)):
            for index, lanes in ir.pieces(half, self._kernel.lanes):
                turn(index, index, half + index, lanes)

    def _store(self, name: str, source: Array, slot: Value, heads: Value) -> None:
        """An FP8 cache rounds the values that were rounded to the source's type."""
        cache, scales = self._operand(f"{name}_cache", *CACHE_TYPES), self._operand(f"{name}_scale")
        page_size = self._kernel.integer("page_size")
        page, offset = (ir.variable(f(slot, page_size)) for f in (ir.quotient, ir.remainder))
        with ir.loop(0, heads) as head:
            values = self._values + head * self._size
            factor = ir.variable(1.0 / scales.real(head, otherwise=1))
            for index, lanes in ir.pieces(self._size, self._kernel.lanes):
                rounded = source.rounded(values.load(index, lanes))
                values.store(index, rounded * ir.broadcast(factor, lanes))
            cache.write([page, offset, head], self._size, values)
