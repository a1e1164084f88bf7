"""The kernels of `attention`: one finds each query's keys, and the other attends to them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from precast_build.operators.cpu import key_parts, signatures
from precast_build.operators.cpu.key_parts import SEGMENT_KEYS
from precast_build.operators.cpu.operands import operands_of
from precast_build.spec.cpu import QUERY_FACTS
from precast_build.spec.dtypes import HALF_TYPES
from precast_build.spec.expression import Expression, combine, round_up
from precast_build.targets.cpu import floats, ir
from precast_build.targets.cpu.arrays import CACHE_TYPES, FLOATS, INDICES, Array, Row, new_row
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
    is_merging = Expression("is_merging")
    parts = is_merging * key_parts.IS_DIVIDED + (1 - is_merging) * key_parts.PARTS
    return [parts * Expression("kv_heads"), "tokens"]


class _State(NamedTuple):
    """A row's sums over some keys, relative to `peak`, which is the highest of their scores."""

    mixed: Row
    sums: Row  # of the weights, in a vector
    peak: Row


class _Attention:
    """A task takes a block of queries and one KV head, and walks its keys a vector at a time.

    A *row* is one head of one query. Vectors of keys start at multiples of the lanes, so a row's
    result does not depend on its block.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._lanes = kernel, kernel.lanes
        self._operand = operands_of(kernel, signatures.ATTEND)
        number, self._token = kernel.task
        self._parts, self._is_merging = (
            kernel.integer(key_parts.PARTS),
            kernel.integer("is_merging"),
        )
        kv_heads = kernel.integer("kv_heads")
        self._part = ir.variable(ir.quotient(number, kv_heads))
        self._kv_head = ir.variable(ir.remainder(number, kv_heads))
        facts = self._operand("facts")
        self._facts = {name: facts.integer(self._token, at) for at, name in enumerate(QUERY_FACTS)}
        group = Expression("heads") // combine("max", Expression("kv_heads"), 1)
        padded = round_up(Expression("size"), kernel.lanes)
        self._group, self._padded = kernel.integer(group), kernel.integer(padded)
        self._size = kernel.integer("size")
        rows = combine("min", Expression("tokens"), _BLOCK_QUERIES) * group
        state = key_parts.state_floats(kernel.lanes)
        self._queries, self._state_floats = new_row(kernel, rows * padded), kernel.integer(state)
        self._segments, self._totals = (new_row(kernel, rows * state) for _ in range(2))
        self._keys, self._values = (new_row(kernel, padded * kernel.lanes) for _ in range(2))
        self._held, self._weights = new_row(kernel, kernel.lanes), new_row(kernel, kernel.lanes)

    def write(self) -> None:
        queries, place = self._facts["block_queries"], self._facts["place"]
        rows, is_whole = ir.variable(queries * self._group), self._parts == 1
        is_merging = self._is_merging != 0
        finishes = ir.any_of(is_whole, is_merging)
        (first, _), (_, end) = self._reach(place), self._reach(place + queries - 1)
        segment, last = self._own_segments(first, end)
        with ir.when(ir.all_of(queries > 0, ir.any_of(finishes, segment < last))):
            with ir.when(finishes), ir.loop(0, rows) as row:
                self._start_total(row)
            with ir.when(ir.negation(is_merging)):
                self._read_queries(rows)
            with ir.loop(segment, last) as number:
                with ir.when(ir.negation(is_merging)):
                    self._sum_segment(number, rows, first, end)
                with ir.loop(0, rows) as row:
                    own, stored = (
                        self._segments + row * self._state_floats,
                        self._stored(number, row),
                    )
                    with ir.when(is_merging):
                        self._copy(stored, own)
                    with ir.when(finishes):
                        self._merge(row)
                    with ir.when(ir.negation(finishes)):
                        self._copy(own, stored)
            with ir.when(finishes), ir.loop(0, rows) as row:
                self._finish(row)

    def _own_segments(self, first: Value, end: Value) -> tuple[Value, Value]:
        """Of those that hold these keys, the task's first, and the one after its last."""
        lowest = ir.variable(ir.quotient(first, SEGMENT_KEYS))
        count = ir.quotient(end + (SEGMENT_KEYS - 1), SEGMENT_KEYS) - lowest
        count = ir.variable(ir.select(first < end, count, 0))
        parts = ir.variable(ir.select(self._is_merging != 0, 1, self._parts))
        start, stop = (ir.quotient(count * part, parts) for part in (self._part, self._part + 1))
        return ir.variable(lowest + start), ir.variable(lowest + stop)

    def _state(self, states: Row, row: Value) -> _State:
        mixed = Row((states + row * self._state_floats).start.held())
        return _State(mixed, mixed + self._padded, mixed + (self._padded + self._lanes))

    def _stored(self, segment: Value, row: Value) -> Row:
        (token, head), sizes = self._indices(row), self._kernel.integer
        number = (segment * sizes("tokens") + token) * sizes("heads") + head
        states: Row = Row(self._kernel.pointer("scratch")) + number * self._state_floats
        return states

    def _copy(self, source: Row, target: Row) -> None:
        with ir.loop(0, self._state_floats, self._lanes) as index:
            target.store(index, source.load(index, self._lanes))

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

    def _start_total(self, row: Value) -> None:
        total, head = self._state(self._totals, row), self._indices(row)[1]
        total.mixed.clear(0, self._state_floats, self._lanes)
        sink = self._operand("sinks", *FLOATS).real(head, otherwise=-math.inf)
        peak = ir.variable(floats.at_least(sink, _LOWEST))
        total.peak.store(0, peak)
        total.sums.store(0, floats.exp(sink - peak))

    def _read_queries(self, rows: Value) -> None:
        with ir.loop(0, rows) as row:
            query = self._queries + row * self._padded
            self._operand("q", *HALF_TYPES).read(self._indices(row), self._size, query)
            query.clear(self._size, self._padded, self._lanes)
        for vectors in (self._keys, self._values):
            vectors.clear(0, self._padded * self._lanes, self._lanes)

    def _sum_segment(self, segment: Value, rows: Value, first: Value, end: Value) -> None:
        self._segments.clear(0, rows * self._state_floats, self._lanes)
        with ir.loop(0, rows) as row:
            self._state(self._segments, row).peak.store(0, ir.constant(_LOWEST, "float32"))
        lowest = ir.maximum(first & -self._lanes, segment * SEGMENT_KEYS)
        with ir.loop(lowest, ir.minimum(end, (segment + 1) * SEGMENT_KEYS), self._lanes) as start:
            self._widen(start, first, end)
            with ir.loop(0, self._facts["block_queries"]) as query:
                self._attend(query, start)

    def _merge(self, row: Value) -> None:
        """A segment in which the row saw no key changes nothing."""
        lanes = self._lanes
        total, segment = (self._state(states, row) for states in (self._totals, self._segments))
        peaks = [ir.variable(state.peak.load(0)) for state in (total, segment)]
        peak = ir.variable(floats.at_least(*peaks))
        total.peak.store(0, peak)
        fading, weight = (ir.variable(ir.broadcast(floats.exp(own - peak), lanes)) for own in peaks)
        with ir.loop(0, self._padded + lanes, lanes) as index:  # which covers the sums too
            faded = total.mixed.load(index, lanes) * fading
            total.mixed.store(index, ir.fma(segment.mixed.load(index, lanes), weight, faded))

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
        lanes, (mixed, sums, peaks) = self._lanes, self._state(self._segments, row)
        old_peak = ir.variable(peaks.load(0))
        highest = ir.llvm("float32", "vector.reduce.fmax", scores)
        peak = ir.variable(floats.at_least(old_peak, ir.variable(highest)))
        peaks.store(0, peak)
        weights = ir.variable(floats.exp(scores - ir.broadcast(peak, lanes)))
        fading = ir.variable(ir.broadcast(floats.exp(old_peak - peak), lanes))
        sums.store(0, ir.fma(sums.load(0, lanes), fading, weights))
        self._weights.store(0, weights)
        spread = [ir.variable(ir.broadcast(self._weights.load(key), lanes)) for key in range(lanes)]
        with ir.loop(0, self._padded, lanes) as index:
            total = mixed.load(index, lanes) * fading
            for key, weight in enumerate(spread):
                total = ir.fma(weight, self._values.load(self._padded * key + index, lanes), total)
            mixed.store(index, total)

    def _finish(self, row: Value) -> None:
        lanes, (mixed, sums, _) = self._lanes, self._state(self._totals, row)
        total = ir.variable(floats.lane_sum(sums.load(0, lanes)))
        scale = self._operand("v_scale").real(self._kv_head, otherwise=1)
        factor = ir.variable(ir.broadcast(ir.select(total == 0.0, 0.0, scale / total), lanes))
        with ir.loop(0, self._padded, lanes) as index:
            mixed.store(index, mixed.load(index, lanes) * factor)
        self._operand("out", *HALF_TYPES).write(self._indices(row), self._size, mixed)
