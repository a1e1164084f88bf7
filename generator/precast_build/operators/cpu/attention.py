"""The kernels of `attention`: one finds each query's keys, and the other attends to them."""

from __future__ import annotations

import math
from typing import Any

from precast_build.operators.cpu import signatures
from precast_build.operators.cpu.operands import operands_of
from precast_build.spec.cpu import QUERY_FACTS
from precast_build.spec.dtypes import HALF_TYPES
from precast_build.spec.expression import Expression, combine, round_up
from precast_build.targets.cpu import floats, ir
from precast_build.targets.cpu.arrays import CACHE_TYPES, FLOATS, INDICES, Array, new_row
from precast_build.targets.cpu.ir import Kernel, Value

_BLOCK_QUERIES = 16  # of one sequence, which share the work of widening its keys
_LONGEST = 2**31 - 1
_LOWEST = -3e38  # below every score, but finite, so that a difference of two is not NaN


def _page(table: Array, sequence: Value, column: Value, pages: Value) -> Value:
    """-1 for one that is outside the cache."""
    page = ir.variable(sequence)
    with ir.when(table.is_given):
        ir.assign(page, table.integer(sequence, column))
    return ir.variable(ir.select(ir.is_index(page, pages), page, -1))


def place_queries(kernel: Kernel) -> list[Any]:
    """A row that no sequence has is a block of its own, without keys."""
    operand = operands_of(kernel, signatures.PLACE)
    names = ("query_starts", "lengths", "key_starts", "page_table")
    starts, lengths, key_starts, table = (operand(name, *INDICES) for name in names)
    tokens, pages, page_size = map(kernel.integer, ("tokens", "pages", "page_size"))
    room = ir.variable(ir.select(table.is_given, kernel.integer("width"), 1) * page_size)
    facts = operand("facts")

    def note(row: Value, **values: Value) -> None:
        for column, name in enumerate(QUERY_FACTS):
            facts.set_integer(row, column, value=values.get(name, 0))

    def bounded(array: Array, index: Value, otherwise: Value, most: Value) -> Value:
        value = ir.variable(otherwise)
        with ir.when(array.is_given):
            ir.assign(value, array.integer(index))
        return ir.variable(ir.minimum(ir.maximum(value, 0), most))

    with ir.loop(0, tokens) as row:
        note(row, slot=-1, block_queries=1)
    first = bounded(starts, 0, 0, tokens)
    with ir.loop(0, kernel.integer("edges") - 1) as sequence:
        end = ir.variable(ir.maximum(first, bounded(starts, sequence + 1, 0, tokens)))
        length = bounded(lengths, sequence, page_size, _LONGEST)
        first_key, end_key = bounded(key_starts, sequence, 0, _LONGEST), ir.minimum(length, room)
        with ir.loop(first, end) as row:
            place, slot = ir.variable(length - (end - row)), ir.variable(-1)
            with ir.when(ir.all_of(place >= first_key, place < end_key)):
                page = _page(table, sequence, ir.quotient(place, page_size), pages)
                with ir.when(page >= 0):
                    ir.assign(slot, page * page_size + ir.remainder(place, page_size))
            starts_block = ir.remainder(row - first, _BLOCK_QUERIES) == 0
            note(
                row,
                position=ir.maximum(place - first_key, 0),
                slot=slot,
                sequence=sequence,
                place=place,
                first_key=first_key,
                end_key=end_key,
                block_queries=ir.select(starts_block, ir.minimum(end - row, _BLOCK_QUERIES), 0),
            )
        ir.assign(first, end)
    return [1]


def attend(kernel: Kernel) -> list[Any]:
    _Attention(kernel).write()
    return ["tokens", "kv_heads"]


class _Attention:
    """A task takes a block of queries and one KV head, and walks the keys a vector at a time.

    A *row* is one head of one query. Vectors of keys start at multiples of the lanes, so a row's
    result does not depend on its block.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._lanes = kernel, kernel.lanes
        self._operand = operands_of(kernel, signatures.ATTEND)
        self._token, self._kv_head = kernel.task
        facts = self._operand("facts")
        self._facts = {name: facts.integer(self._token, at) for at, name in enumerate(QUERY_FACTS)}
        group = Expression("heads") // combine("max", Expression("kv_heads"), 1)
        padded = round_up(Expression("size"), kernel.lanes)
        self._group, self._padded = kernel.integer(group), kernel.integer(padded)
        self._size = kernel.integer("size")
        rows = combine("min", Expression("tokens"), _BLOCK_QUERIES) * group
        self._queries, self._mixed = (new_row(kernel, rows * padded) for _ in range(2))
        self._peaks, self._sums = new_row(kernel, rows), new_row(kernel, rows * kernel.lanes)
        self._keys, self._values = (new_row(kernel, padded * kernel.lanes) for _ in range(2))
        self._held, self._weights = new_row(kernel, kernel.lanes), new_row(kernel, kernel.lanes)

    def write(self) -> None:
        queries, place = self._facts["block_queries"], self._facts["place"]
        with ir.when(queries > 0):
            with ir.loop(0, queries * self._group) as row:
                self._start(row)
            for vectors in (self._keys, self._values):
                vectors.clear(0, self._padded * self._lanes, self._lanes)
            (first, _), (_, end) = self._reach(place), self._reach(place + queries - 1)
            with ir.when(first < end), ir.loop(first & -self._lanes, end, self._lanes) as start:
                self._widen(start, first, end)
                with ir.loop(0, queries) as query:
                    self._attend(query, start)
            with ir.loop(0, queries * self._group) as row:
                self._finish(row)

    def _indices(self, row: Value) -> list[Value]:
        head = self._kv_head * self._group + ir.remainder(row, self._group)
        return [ir.variable(self._token + ir.quotient(row, self._group)), ir.variable(head)]

    def _reach(self, place: Value) -> tuple[Value, Value]:
        """The place of the first key that a query sees, and the place after its last."""
        first, end = ir.variable(self._facts["first_key"]), ir.variable(self._facts["end_key"])
        window = self._kernel.integer("window")
        with ir.when(self._kernel.integer("is_causal") != 0):
            ir.assign(end, ir.minimum(end, place + 1))
        with ir.when(window > 0):
            ir.assign(first, ir.maximum(first, place - window + 1))
            ir.assign(end, ir.minimum(end, place + window))
        return first, end

    def _start(self, row: Value) -> None:
        query, indices, lanes = self._queries + row * self._padded, self._indices(row), self._lanes
        self._operand("q", *HALF_TYPES).read(indices, self._size, query)
        query.clear(self._size, self._padded, lanes)
        (self._mixed + row * self._padded).clear(0, self._padded, lanes)
        sink = self._operand("sinks", *FLOATS).real(indices[1], otherwise=-math.inf)
        peak = ir.variable(floats.at_least(sink, _LOWEST))
        self._peaks.store(row, peak)
        self._sums.store(row * lanes, ir.constant(0, "float32", lanes))
        self._sums.store(row * lanes, floats.exp(sink - peak))

    def _widen(self, start: Value, first: Value, end: Value) -> None:
        """Slots that none of the block's queries sees are never read, so they may hold NaN."""
        kernel, table = self._kernel, self._operand("page_table", *INDICES)
        k, v = (self._operand(name, *CACHE_TYPES) for name in "kv")
        page_size, pages = kernel.integer("page_size"), kernel.integer("pages")
        column = ir.variable(ir.quotient(start, page_size))
        offset = ir.variable(start - column * page_size)
        with ir.loop(0, self._lanes) as key:
            page, values = ir.variable(-1), self._values + key * self._padded
            with ir.when(ir.all_of(start + key >= first, start + key < end)):
                ir.assign(page, _page(table, self._facts["sequence"], column, pages))
            self._held.store(key, ir.cast("int32", page))
            with ir.when(page >= 0):
                k.read([page, offset, self._kv_head], self._size, self._keys + key * self._padded)
                v.read([page, offset, self._kv_head], self._size, values)
            with ir.when(page < 0):
                values.clear(0, self._padded, self._lanes)
            ir.assign(offset, offset + 1)
            with ir.when(offset == page_size):
                ir.assign(offset, 0)
                ir.assign(column, column + 1)

    def _attend(self, query: Value, start: Value) -> None:
        lanes, (first, end) = self._lanes, self._reach(self._facts["place"] + query)
        scale = self._kernel.real("scale") * self._operand("k_scale").real(
            self._kv_head, otherwise=1
        )
        cap = self._kernel.real("soft_cap")
        with ir.when(ir.all_of(first < start + lanes, start < end)):
            bounds = (ir.maximum(first - start, 0), ir.minimum(end - start, lanes))
            low, high = (ir.broadcast(ir.cast("int32", bound), lanes) for bound in bounds)
            numbers, pages = ir.lane_numbers(lanes), ir.view("int32", self._held.load(0, lanes))
            is_seen = ir.all_of(numbers >= low, numbers < high, pages >= 0)
            with ir.loop(query * self._group, (query + 1) * self._group) as row:
                scores = ir.variable(self._products(row) * ir.broadcast(scale, lanes))
                with ir.when(cap > 0.0):
                    ir.assign(scores, floats.softly_within(scores, cap))
                self._mix(row, ir.variable(ir.select(is_seen, scores, -math.inf)))

    def _products(self, row: Value) -> Value:
        """With each key of the vector."""
        lanes = self._lanes
        sums = [ir.variable(ir.constant(0, "float32", lanes)) for _ in range(lanes)]
        with ir.loop(0, self._padded, lanes) as index:
            query = ir.variable(self._queries.load(row * self._padded + index, lanes))
            for key, total in enumerate(sums):
                keys = self._keys.load(self._padded * key + index, lanes)
                ir.assign(total, ir.fma(query, keys, total))
        while len(sums) > 1:  # Each round halves both the vectors and the lanes that a key has.
            evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums = [ir.variable(ir.shuffle(pair, evens) + ir.shuffle(pair, odds)) for pair in pairs]
        return sums[0]

    def _mix(self, row: Value, scores: Value) -> None:
        """The running softmax: a row's sums are relative to its highest score so far."""
        lanes, old_peak = self._lanes, ir.variable(self._peaks.load(row))
        highest = ir.llvm("float32", "vector.reduce.fmax", scores)
        peak = ir.variable(floats.at_least(old_peak, ir.variable(highest)))
        self._peaks.store(row, peak)
        weights = ir.variable(floats.exp(scores - ir.broadcast(peak, lanes)))
        fading = ir.variable(ir.broadcast(floats.exp(old_peak - peak), lanes))
        self._sums.store(row * lanes, ir.fma(self._sums.load(row * lanes, lanes), fading, weights))
        self._weights.store(0, weights)
        spread = [ir.variable(ir.broadcast(self._weights.load(key), lanes)) for key in range(lanes)]
        mixed = self._mixed + row * self._padded
        with ir.loop(0, self._padded, lanes) as index:
            total = mixed.load(index, lanes) * fading
            for key, weight in enumerate(spread):
                total = ir.fma(weight, self._values.load(self._padded * key + index, lanes), total)
            mixed.store(index, total)

    def _finish(self, row: Value) -> None:
        lanes, mixed = self._lanes, self._mixed + row * self._padded
        total = ir.variable(floats.lane_sum(self._sums.load(row * lanes, lanes)))
        scale = self._operand("v_scale").real(self._kv_head, otherwise=1)
        factor = ir.variable(ir.broadcast(ir.select(total == 0.0, 0.0, scale / total), lanes))
        with ir.loop(0, self._padded, lanes) as index:
            mixed.store(index, mixed.load(index, lanes) * factor)
        self._operand("out", *HALF_TYPES).write(self._indices(row), self._size, mixed)
