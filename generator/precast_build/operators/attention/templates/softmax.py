"""The running softmax of a warp's 16 rows, over scores as the tensor cores leave them.

Lane `4 * row + pair` holds `scores[4 * n + 2 * half + e]`, which is row `row + 8 * half` and key
`8 * n + 2 * pair + e`. The sums of values lie likewise. Peaks are in units of log2.
"""

from __future__ import annotations

from collections.abc import Callable

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Arguments
from precast_build.operators.attention.templates.operands import narrow_pairs
from precast_build.operators.attention.templates.sequences import Row, Sequence
from precast_build.operators.attention.tiling import WARP
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

NO_PEAK = -1e38  # It is finite, so that a row without keys gives no NaN.
# A peak follows the scores only when they pass it by this much, so the sums are seldom rescaled.
_SLACK = 6.0
_SMALLEST_FACTOR = 1e-30


def of_half(registers: list[Value], half: int) -> list[Value]:
    return [value for index, value in enumerate(registers) if index // 2 % 2 == half]


def across_row(join: do.Join, value: Value) -> Value:
    for distance in (1, 2):
        value = join(value, do.from_opposite(value, distance))
    return value


class Softmax:
    def __init__(
        self, format: Format, sequence: Sequence, kv_head: Value, first_row: Value, lane: Value
    ) -> None:
        arguments = self._arguments = sequence.arguments
        self._format, self._lane = format, lane
        rows = [Row.of(sequence, kv_head, first_row + (lane >> 2) + 8 * half) for half in range(2)]
        self._reaches = [row.reach() for row in rows]
        self.peaks, self.totals = do.floats("peaks", 2, NO_PEAK), do.floats("totals", 2, 0)
        self._shrinking = do.floats("shrinking", 2, 1)
        self._scale = arguments.scale
        if format.has_fp8_cache:
            self._scale = do.multiply(self._scale, arguments.cache.k_scale.load(kv_head))

    def hides_any(self, first_key: Value, keys: int, present: list[Value]) -> Value:
        """Whether any row of the warp misses one of these keys."""
        (_, earliest_stop), (latest_first, _) = self._reaches
        everywhere = present[0]
        for word in present[1:]:
            everywhere = everywhere & word
        has_gaps = everywhere < ir.u32(ir.ALL_LANES)
        is_cut = ir.any_of(first_key < latest_first, first_key + keys > earliest_stop)
        return do.in_any_lane(ir.any_of(has_gaps, is_cut))

    def scale(self, scores: list[Value]) -> Value:
        """Gives the positive factor that the scores still lack."""
        cap, log2_scale = self._arguments.soft_cap, do.multiply(self._scale, do.LOG2_E)
        factor = ir.variable("factor", ir.f32(1), "float32")

        def capped() -> None:
            """tanh's own instruction is too coarse: its error is multiplied by the cap."""
            inner = do.multiply(do.add(log2_scale, log2_scale), do.reciprocal(cap))
            outer = do.multiply(cap, do.LOG2_E)
            twice = do.multiply(outer, -2)
            for score in scores:
                share = do.reciprocal(do.add(do.exp2(do.multiply(score, inner)), 1))
                ir.assign(score, do.multiply_add(share, twice, outer))

        def plain() -> None:
            if self._format.has_fp8_cache:  # whose scale may have any sign
                ir.assign_all(scores, [do.multiply(score, log2_scale) for score in scores])
            else:
                ir.assign(factor, do.larger(log2_scale, _SMALLEST_FACTOR))

        ir.either(cap > ir.f32(0), capped, plain)
        return factor

    def hide(self, scores: list[Value], first_key: Value, present: list[Value]) -> None:
        """`present` has a bit for each key that the cache holds."""
        hidden = do.minus_infinity()
        for half, (first, stop) in enumerate(self._reaches):
            own = of_half(scores, half)
            for number, word in enumerate(present):
                origin = first_key + number * WARP
                seen = do.bits_from(first - origin) & ~do.bits_from(stop - origin) & word
                seen = ir.variable("seen", seen >> ir.u32((self._lane & 3) * 2), "uint32")
                for index, score in enumerate(own[8 * number :][:8]):
                    bit = ir.u32(1 << (index // 2 * 8 + index % 2))
                    ir.assign(score, ir.select((seen & bit) > ir.u32(0), score, hidden))

    def exponentiate(self, scores: list[Value], factor: Value) -> None:
        """Turns the scores into weights. `shrink` must follow, before those are used."""
        halves = [of_half(scores, half) for half in range(2)]
        highest = [across_row(do.larger, do.joined(do.larger, own)) for own in halves]
        for half, own in enumerate(halves):
            peak, total, shrinking = self.peaks[half], self.totals[half], self._shrinking[half]
            found = do.multiply(highest[half], factor)
            new = ir.select(found > do.add(peak, _SLACK), found, peak)
            new = ir.variable("peak", new, "float32")
            ir.assign(shrinking, do.exp2(do.subtract(peak, new)))
            ir.assign(peak, new)
            offset = do.negate(new)
            for score in own:
                ir.assign(score, do.exp2(do.multiply_add(score, factor, offset)))
            ir.assign(total, do.multiply_add(total, shrinking, do.joined(do.add, own)))

    def shrink(self, sums: list[Value], await_sums: Callable[[], None] = lambda: None) -> None:
        first, second = self._shrinking
        with ir.when(do.in_any_lane(ir.any_of(first < ir.f32(1), second < ir.f32(1)))):
            await_sums()
            for half, shrinking in enumerate(self._shrinking):
                own = of_half(sums, half)
                ir.assign_all(own, [do.multiply(value, shrinking) for value in own])

    def row_totals(self) -> list[Value]:
        return [across_row(do.add, total) for total in self.totals]


class Finish:
    """Makes one row's results of its sums."""

    def __init__(self, format: Format, arguments: Arguments, row: Row, kv_head: Value) -> None:
        """It starts its loads, which `take` needs."""
        self._dtype = format.dtype
        self._sink = arguments.sinks.load(format.dtype, row.head, do.minus_infinity())
        self._scale = arguments.cache.v_scale.load(kv_head) if format.has_fp8_cache else None

    def take(self, peak: Value, total: Value) -> None:
        sink = do.exp2(do.multiply_add(self._sink, do.LOG2_E, do.negate(peak)))
        self._factor = do.reciprocal(do.add(total, sink))
        if self._scale is not None:
            self._factor = do.multiply(self._factor, self._scale)
        saw_nothing = ir.equal(total, ir.f32(0))
        self._kept = ir.variable(
            "kept", ir.select(saw_nothing, ir.u32(0), ir.u32(ir.ALL_LANES)), "uint32"
        )

    def words(self, sums: list[Value]) -> list[Value]:
        results = [do.multiply(value, self._factor) for value in sums]
        return [word & self._kept for word in narrow_pairs(self._dtype, results)]
