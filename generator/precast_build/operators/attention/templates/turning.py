"""What happens to a head before it is used or stored: RMSNorm, RoPE and rounding to the cache.

A *team* of neighbouring lanes holds one head, with eight elements in each lane. The teams of a
warp may hold different kinds of head, so they all run the same instructions. Every kernel uses
this code, and so they agree in every bit.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.operands import (
    Floats,
    Heads,
    narrow_pairs,
    widen_chunk,
)
from precast_build.operators.attention.templates.parameters import Parameters
from precast_build.operators.attention.tiling import CHUNK_BYTES, CHUNK_ELEMENTS
from precast_build.operators.fixed import fp8
from precast_build.operators.fixed.conditions import is_given, is_positive
from precast_build.operators.fixed.squares import can_leave_range, gain_for, is_out_of_range
from precast_build.spec.expression import Expression
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

QUERY, KEY, VALUE, NOTHING = range(4)  # the kinds of head
_DISTANCES = (16, 8, 4, 2, 1)


def team_lanes(head_size: Any) -> Any:
    """8, 16 or 32, for a number or an expression."""
    return 8 + 8 * is_positive(head_size - 64) + 16 * is_positive(head_size - 128)


class Rotary:
    """A kernel's parameters for norms and RoPE."""

    def __init__(self, parameters: Parameters) -> None:
        widths = [Expression(f"{name}_normed") for name in "qk"]
        self.is_given = parameters.flag(is_given("table"))
        self.has_norms = parameters.flag(is_positive(sum(widths)))
        self.is_interleaved = parameters.flag(is_positive(Expression("interleaved")))
        with parameters.rare():
            self.table, self.eps = parameters.wide("table"), parameters.real("eps")
            self.table_rows = parameters.integer("table_rows")
            self.turned = parameters.integer("turned")
            self.norms = [Floats(parameters, f"{name}_norm") for name in "qk"]
            self.widths = [parameters.integer(str(width)) for width in widths]


@dataclass
class Angles:
    """Those of a lane's elements, or of its four pairs."""

    cosines: list[Value]
    sines: list[Value]
    one: Value  # It is NaN for a position outside the table.


@dataclass
class Norm:
    weights: list[Value]  # from `Team.load_weights`
    token_squares: Value  # float64, from `Team.token_squares`


@dataclass
class Head:
    """A lane's part of one head, while it is being loaded."""

    kind: Value
    words: list[Value]


class Team:
    def __init__(
        self,
        rotary: Rotary,
        dtype: str,
        head_size: Value,
        lanes: Value,
        thread: ir.Thread,
        streams: bool = False,
    ) -> None:
        """`head_size` and `lanes` are numbers or parameters.

        The heads of a team that `streams` are the first to leave the caches.
        """
        self._streams = streams
        self._rotary, self._dtype, self._head_size, self._lanes = rotary, dtype, head_size, lanes
        self._lane = thread.lane
        self.number, self.chunk = map(do.held, do.divide(thread.index, lanes))
        self._first = self.chunk * CHUNK_ELEMENTS
        self.is_inside = self._first < head_size

    def own_kind(self, kind: Value) -> Value:
        """A lane beyond the head's end has nothing."""
        return ir.variable("kind", ir.select(self.is_inside, kind, NOTHING))

    def load(self, kind: Value, address: Value) -> Head:
        """`kind` is the lane's own, and `address` is that of the whole head."""
        return Head(kind, self._load_chunk(address, kind < NOTHING))

    def load_weights(self, kind: Value, number: Value) -> list[Value]:
        """Of its norm: eight float32, or four words of pairs. `number` is among its token's."""
        weights = ir.registers("weights", CHUNK_ELEMENTS)
        ir.assign_all(weights, [ir.u32(0)] * CHUNK_ELEMENTS)
        with ir.when(self._norm_width(kind) > 0):
            norms = self._rotary.norms
            start = ir.choose(kind, [norm.address for norm in norms])
            is_narrow = self._has_narrow_norm(kind)
            is_whole = self._norm_width(kind) > self._head_size
            first = ir.select(is_whole, number * self._head_size, 0) + self._first
            source = start + ir.i64(first * ir.select(is_narrow, 2, 4))
            ir.ptx("ld.global.v4.b32", *weights[:4], ir.pointer(source))
            with ir.when(do.is_false(is_narrow)):
                ir.ptx("ld.global.v4.b32", *weights[4:], ir.pointer(source + CHUNK_BYTES))
        return weights

    def _load_chunk(self, address: Value, is_wanted: Value) -> list[Value]:
        words = ir.registers("chunk", 4)
        ir.assign_all(words, [ir.u32(0)] * 4)
        with ir.when(is_wanted):
            source = address + ir.i64(self.chunk * CHUNK_BYTES)
            hint = ".cs" if self._streams else ""
            ir.ptx(f"ld.global{hint}.v4.b32", *words, ir.pointer(source))
        return words

    def _norm_width(self, kind: Value) -> Value:
        return ir.choose(kind, [*self._rotary.widths, 0])

    def _has_narrow_norm(self, kind: Value) -> Value:
        return ir.choose(kind, [norm.is_narrow for norm in self._rotary.norms])

    def angles(self, position: Value) -> Angles:
        """It only starts the loads."""
        rotary = self._rotary
        cosines, sines = (do.floats(name, CHUNK_ELEMENTS, 0) for name in ("cosines", "sines"))
        half = rotary.turned >> 1
        in_halves = self._first - ir.select(self._first >= half, half, 0)
        first = ir.select(rotary.is_interleaved, self._first >> 1, in_halves)
        is_inside = ir.all_of(position >= 0, position < rotary.table_rows)
        row = ir.i64(position) * ir.i64(rotary.turned)
        address = ir.variable("angles", rotary.table + (row + ir.i64(first)) * 4, "int64")
        is_read = ir.all_of(is_inside, self._first < rotary.turned)
        for start, is_wanted in (
            (0, is_read),
            (4, ir.all_of(is_read, do.is_false(rotary.is_interleaved))),
        ):
            with ir.when(is_wanted):
                for registers, column in ((cosines, start), (sines, half + start)):
                    source = ir.pointer(address + ir.i64(column * 4))
                    ir.ptx("ld.global.v4.f32", *registers[start : start + 4], source)
        one = ir.variable("one", ir.select(is_inside, ir.f32(1), do.not_a_number()), "float32")
        return Angles(cosines, sines, one)

    def token_squares(self, kind: Value, array: Heads, outer: Value, token: Value) -> Value:
        """The lane's sum of squares over a token's heads, where one norm takes them together."""
        squares = ir.variable("token_squares", ir.cast("float64", 0), "float64")
        width = ir.variable("width", self._norm_width(kind))

        def add_up(gain: Value = None) -> Value:
            (total,) = do.floats("total", 1, 0)
            address = array.at(outer, token, 0)
            with ir.loop("element", 0, width, self._head_size):
                values = widen_chunk(self._dtype, self._load_chunk(address, self.is_inside))
                if gain is not None:
                    values = [do.multiply(value, gain) for value in values]
                ir.assign(total, do.add(total, _squares(values)))
                ir.assign(address, address + ir.i64(array.strides[2]) * CHUNK_BYTES)
            return total

        with ir.when(ir.all_of(width > self._head_size, self.is_inside)):
            total = add_up()
            ir.assign(squares, ir.cast("float64", total))
            if can_leave_range(self._dtype):
                with ir.when(is_out_of_range(total)):
                    gain = gain_for(total)
                    inverse = ir.cast("float64", do.exact_reciprocal(gain))
                    ir.assign(squares, ir.cast("float64", add_up(gain)) * inverse * inverse)
        return squares

    def turn(self, head: Head, angles: Angles, norm: Callable[[], Norm]) -> None:
        """Replaces the words of a query or a key. The whole warp must call it."""
        values = ir.registers("values", CHUNK_ELEMENTS, "float32")
        ir.assign_all(values, widen_chunk(self._dtype, head.words))
        with ir.when(self._rotary.has_norms):
            self._normalize(head, values, norm())
        ir.either(
            self._rotary.is_interleaved,
            lambda: self._turn_pairs(values, angles),
            lambda: self._turn_halves(values, angles),
        )
        with ir.when(head.kind < VALUE):
            ir.assign_all(head.words, narrow_pairs(self._dtype, values))

    def _normalize(self, head: Head, values: list[Value], norm: Norm) -> None:
        width = ir.variable("width", self._norm_width(head.kind))
        mean = self._mean_square(width, values, norm.token_squares, self._rotary.eps)
        if can_leave_range(self._dtype):
            with ir.when(ir.in_any_lane(ir.all_of(width > 0, is_out_of_range(mean)))):
                gain = gain_for(ir.select(width > 0, mean, ir.f32(1)))
                ir.assign_all(values, [do.multiply(value, gain) for value in values])
                wide_gain = ir.cast("float64", gain)
                token_squares = norm.token_squares * wide_gain * wide_gain
                eps = do.multiply(do.multiply(self._rotary.eps, gain), gain)
                ir.assign(mean, self._mean_square(width, values, token_squares, eps))
        with ir.when(width > 0):
            factor = do.reciprocal_root(mean)
            narrow = widen_chunk(self._dtype, norm.weights)
            for value, bits, widened in zip(values, norm.weights, narrow, strict=True):
                wide = numbers.as_float(bits)
                weight = ir.select(self._has_narrow_norm(head.kind), widened, wide)
                ir.assign(value, do.multiply(do.multiply(value, factor), weight))

    def _mean_square(
        self, width: Value, values: list[Value], token_squares: Value, eps: Value
    ) -> Value:
        own = _squares(values)
        total = ir.select(width > self._head_size, ir.cast("float32", token_squares), own)
        total = ir.variable("squares", total, "float32")
        for distance in _DISTANCES:
            if isinstance(self._lanes, int) and distance >= self._lanes:
                continue
            more = do.add(total, do.from_opposite(total, distance))
            ir.assign(total, ir.select(ir.i32(distance) < self._lanes, more, total))
        return do.multiply_add(total, do.reciprocal(ir.cast("float32", width)), eps)

    def _turn_pairs(self, values: list[Value], angles: Angles) -> None:
        signs = do.negate(angles.one), angles.one
        partners = [do.multiply(values[at ^ 1], signs[at % 2]) for at in range(CHUNK_ELEMENTS)]
        self._rotate(values, partners, angles, repeats=2)

    def _turn_halves(self, values: list[Value], angles: Angles) -> None:
        distance = self._rotary.turned >> 4
        is_first = self.chunk < distance
        lane = ir.variable("partner", self._lane + ir.select(is_first, distance, 0 - distance))
        sign = ir.variable(
            "sign", ir.select(is_first, do.negate(angles.one), angles.one), "float32"
        )
        partners = [do.multiply(ir.shuffle(value, lane, "float32"), sign) for value in values]
        self._rotate(values, partners, angles, repeats=1)

    def _rotate(
        self, values: list[Value], partners: list[Value], angles: Angles, repeats: int
    ) -> None:
        with ir.when(self._first < self._rotary.turned):
            for index, (value, partner) in enumerate(zip(values, partners, strict=True)):
                own = do.multiply(value, angles.cosines[index // repeats])
                ir.assign(value, do.multiply_add(partner, angles.sines[index // repeats], own))

    def stored_words(self, words: list[Value], cache: str, scale: Value) -> list[Value]:
        """The lane's part as a cache of this type holds it."""
        if cache == self._dtype:
            return words
        factor = do.exact_reciprocal(scale)
        values = [do.multiply(value, factor) for value in widen_chunk(self._dtype, words)]
        return [fp8.narrow(cache, values[:4]), fp8.narrow(cache, values[4:])]

    def store(self, space: str, head_address: Value, words: list[Value]) -> None:
        address = head_address + self.chunk * (4 * len(words))
        if self._streams:
            ir.ptx(f"st.{space}.cs.v{len(words)}.b32", ir.pointer(address), *words)
        else:
            ir.store(space, address, words)


def _squares(values: list[Value]) -> Value:
    total = do.multiply(values[0], values[0])
    for value in values[1:]:
        total = do.multiply_add(value, value, total)
    return total
