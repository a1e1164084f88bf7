"""Finds a kernel's work among the sequences, whose sizes only the GPU knows.

A key's *place* is its number in its sequence, with any padding on the left counted.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Arguments
from precast_build.operators.attention.templates.operands import Heads
from precast_build.operators.attention.tiling import CHUNK_BYTES, FAR, WARP
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_DISTANCES = (1, 2, 4, 8, 16)


@dataclass
class Sequence:
    arguments: Arguments
    number: Value
    first_token: Value  # in q
    queries: Value
    start: Value  # the place of its first key
    length: Value

    @property
    def fields(self) -> list[Value]:
        return [self.number, self.first_token, self.queries, self.start, self.length]

    @property
    def rows(self) -> Value:
        return self.queries * self.arguments.group.value

    @property
    def stop(self) -> Value:
        """The place after its last key that the page table has room for."""
        return ir.minimum(self.length, self.arguments.capacity)

    def place_of(self, query: Value) -> Value:
        return self.length - self.queries + query

    def first_seen(self, query: Value) -> Value:
        return ir.maximum(self.start, self.place_of(query) - self.arguments.behind)

    def stop_seen(self, query: Value) -> Value:
        return ir.minimum(self.stop, self.place_of(query) + self.arguments.ahead)

    def reach(self) -> tuple[Value, Value]:
        """The first place that any query sees, and the place after the last."""
        first, stop = self.first_seen(0), self.stop_seen(self.queries - 1)
        return ir.variable("first_seen", first), ir.variable("stop_seen", stop)

    def holds(self, place: Value) -> Value:
        return ir.all_of(place >= self.start, place < self.stop)


class Scan:
    """One warp's walk over the sequences, 32 at a time, that adds up their *weights*.

    The sum numbers all the units of work, and `find` gives the sequence that has one.
    """

    def __init__(
        self, arguments: Arguments, lane: Value, weigh: Callable[[Sequence], Value]
    ) -> None:
        self._arguments, self._lane, self._weigh = arguments, lane, weigh
        self._next = ir.variable("next_sequence", 0)
        self.total = ir.variable("total", 0)  # of the sequences so far
        self._edge = ir.variable("edge", 0)
        self.span = [ir.variable("before", 0), self._edge]  # their first token, and their end
        self._first_token, self._queries, self._start, self._length, self._begin, self._end = (
            ir.variable(name, 0)
            for name in ("first_token", "queries", "start", "length", "begin", "end")
        )

    @property
    def state(self) -> list[Value]:
        of_lane = [self._first_token, self._queries, self._start, self._length]
        return [*of_lane, self._begin, self._end, self._next, self.total, *self.span]

    def has_more(self) -> Value:
        return self._next < self._arguments.sequences

    def _advance(self) -> Sequence:
        """Gives each lane's own sequence."""
        arguments = self._arguments
        number = ir.variable("sequence", self._next + self._lane)
        exists = number < arguments.sequences
        length = arguments.lengths.fetch(number, otherwise=arguments.capacity, wanted=exists)
        start = arguments.key_starts.fetch(number, otherwise=0, wanted=exists)
        edges = [
            arguments.query_starts.fetch(
                ir.minimum(number + side, arguments.sequences), otherwise=0
            )
            for side in range(2)
        ]
        ir.assign(self._queries, ir.select(exists, arguments.tokens, 0))
        with ir.when(arguments.query_starts.is_given):
            self._read_query_starts(edges)
        ir.assign(self._length, do.clamp(arguments.lengths.value(length), 0, FAR))
        ir.assign(self._start, do.clamp(arguments.key_starts.value(start), 0, FAR))
        own = Sequence(
            arguments, number, self._first_token, self._queries, self._start, self._length
        )
        weight = ir.variable("weight", self._weigh(own))
        ir.assign(self._end, weight)
        for distance in _DISTANCES:
            below = do.from_below(self._end, distance)
            ir.assign(self._end, self._end + ir.select(self._lane >= distance, below, 0))
        ir.assign(self._end, self._end + self.total)
        ir.assign(self._begin, self._end - weight)
        ir.assign(self.total, do.from_lane(self._end, WARP - 1))
        ir.assign(self._next, self._next + WARP)
        return own

    def _read_query_starts(self, fetched: list[list[Value]]) -> None:
        """Where the starts fall back, as after padding with zeros, a sequence has no queries."""
        arguments, starts = self._arguments, self._arguments.query_starts
        first, stop = (do.clamp(starts.value(words), 0, arguments.tokens) for words in fetched)
        first = ir.variable("first", ir.maximum(first, self._edge))
        stop = ir.variable("stop", stop)
        with ir.when(ir.in_any_lane(stop < first)):
            for distance in _DISTANCES:
                ir.assign(first, ir.maximum(first, do.from_below(first, distance)))
            ir.assign(stop, ir.maximum(stop, first))
        ir.assign(self._first_token, first)
        ir.assign(self._queries, stop - first)
        ir.assign(self._edge, do.from_lane(stop, WARP - 1))
        ir.assign(self.span[0], ir.select(self._next > 0, self.span[0], do.from_lane(first, 0)))

    def finish(self, visit: Callable[[Sequence], None]) -> None:
        """Walks to the end, so that `total` is that of all. A `find` may follow."""
        with ir.count_while("turn", self.has_more()):
            visit(self._advance())

    def go_back_to(self, unit: Value) -> None:
        """Lets `find` take this unit, though the walk may have passed it."""
        with ir.when(unit < do.from_lane(self._begin, 0)):
            ir.assign_all([self._next, self.total, self._edge], [ir.i32(0)] * 3)

    def find(self, unit: Value) -> tuple[Sequence, Value]:
        """The unit's sequence, and its number within that. Units must come in ascending order.

        Afterwards `total` is beyond the unit, unless there is no such unit.
        """
        with ir.count_while("turn", ir.all_of(unit >= self.total, self.has_more())):
            self._advance()
        lane = do.count_lanes(self._end <= unit)
        fields = (self._first_token, self._queries, self._start, self._length)
        number = ir.variable("sequence", self._next - WARP + lane)
        sequence = Sequence(self._arguments, number, *(do.from_lane(item, lane) for item in fields))
        return sequence, ir.variable("within", unit - do.from_lane(self._begin, lane))


def zero_spare_tokens(
    arguments: Arguments, span: list[Value], head_size: int, warp: Value, warps: Value, lane: Value
) -> None:
    """Zeros for the tokens that belong to no sequence. `span` is that of a finished scan."""
    before, edge = span
    heads = arguments.group.value * arguments.kv_heads.value
    with ir.when(ir.all_of(arguments.query_starts.is_given, edge - before < arguments.tokens)):
        owned = ir.variable("owned", edge - before)
        with ir.loop("spare", warp, (arguments.tokens - owned) * heads, warps) as spare:
            do.await_previous_kernel()
            token, head = do.divide(spare, heads)
            address = arguments.y.at(0, token + ir.select(token < before, 0, owned), head)
            with ir.when(lane * CHUNK_BYTES < head_size * 2):
                ir.store("global", address + ir.i64(lane * CHUNK_BYTES), [ir.u32(0)] * 4)


@dataclass
class Row:
    """One query of one head. A tile's rows beyond its sequence are not live, and see no key."""

    sequence: Sequence
    is_live: Value
    query: Value
    head: Value

    @classmethod
    def of(cls, sequence: Sequence, kv_head: Value, number: Value) -> Row:
        query, member = sequence.arguments.group.divide(number)
        head = kv_head * sequence.arguments.group.value + member
        return cls(sequence, query < sequence.queries, query, head)

    def address_in(self, array: Heads) -> Value:
        return array.at(self.sequence.number, self.sequence.first_token + self.query, self.head)

    def reach(self) -> tuple[Value, Value]:
        """The first place that it sees, and the place after its last."""
        stop = ir.select(self.is_live, self.sequence.stop_seen(self.query), 0)
        return do.held(self.sequence.first_seen(self.query)), do.held(stop)
