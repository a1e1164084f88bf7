"""The running softmax of a warp's 16 rows, over scores as the tensor cores leave them.

Lane `4 * row + pair` holds `scores[4 * n + 2 * half + e]`, which is row `row + 8 * half` and key
`8 * n + 2 * pair + e`. The sums of values lie likewise. Peaks are in units of log2.
"""

from __future__ import annotations

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Arguments
from precast_build.operators.attention.templates.operands import narrow_pairs
from precast_build.operators.attention.templates.sequences import Row, Sequence
from precast_build.operators.attention.tiling import WARP
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

NO_PEAK = -(2.0**126)  # It is finite, so that a row without keys gives no NaN.
# A peak follows the scores only when they pass it by this much, so the sums are seldom rescaled.
_SLACK = 6.0
_HEAVIEST = 1024.0  # the most that a lane's weights of one step may add up to under an old peak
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
        self._format, self._first_key = format, do.held((lane & 3) * 2)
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
        return ir.in_any_lane(ir.any_of(has_gaps, is_cut))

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
                seen = ir.variable("seen", seen >> ir.u32(self._first_key), "uint32")
                for index, score in enumerate(own[8 * number :][:8]):
                    bit = ir.u32(1 << (index // 2 * 8 + index % 2))
                    ir.assign(score, ir.select((seen & bit) > ir.u32(0), score, hidden))

    def exponentiate(self, scores: list[Value], factor: Value) -> None:
        """Turns the scores into weights. `shrink` must follow, before those are used."""
        for half, found in enumerate([self._highest(scores, half, factor) for half in range(2)]):
            own = of_half(scores, half)
            peak, total, shrinking = self.peaks[half], self.totals[half], self._shrinking[half]
            new = ir.select(found > do.add(peak, _SLACK), found, peak)
            new = ir.variable("peak", new, "float32")
            self._move_peak(half, new)
            offset = do.negate(new)
            for score in own:
                ir.assign(score, do.exp2(do.multiply_add(score, factor, offset)))
            ir.assign(total, do.multiply_add(total, shrinking, do.joined(do.add, own)))

    def _move_peak(self, half: int, new: Value) -> None:
        """The sums of a row that has had no peak are zeros, and need not shrink."""
        peak = self.peaks[half]
        old = ir.select(peak > ir.f32(NO_PEAK), peak, new)
        ir.assign(self._shrinking[half], do.exp2(do.subtract(old, new)))
        ir.assign(peak, new)

    def weigh_first(self, scores: list[Value], factor: Value, weights: list[Value]) -> None:
        """Does what `weigh_hopefully` would for the first keys, without its vain attempt."""
        for half, peak in enumerate(self.peaks):
            ir.assign(peak, do.larger(self._highest(scores, half, factor), NO_PEAK))
        ir.assign_all(self.totals, self._weigh(scores, factor, weights))

    def weigh_hopefully(
        self, scores: list[Value], factor: Value, weights: list[Value], sums: list[Value]
    ) -> None:
        """Makes 16-bit weights under the old peaks, and looks for new ones only if that fails."""
        added = ir.registers("added", 2, "float32")
        ir.assign_all(added, self._weigh(scores, factor, weights))
        with ir.when(ir.in_any_lane(do.larger(*added) > ir.f32(_HEAVIEST))):
            for half, (peak, total) in enumerate(zip(self.peaks, self.totals, strict=True)):
                has_failed = across_row(do.larger, added[half]) > ir.f32(_HEAVIEST)
                new = ir.select(has_failed, self._highest(scores, half, factor), peak)
                self._move_peak(half, ir.variable("peak", new, "float32"))
                ir.assign(total, do.multiply(total, self._shrinking[half]))
            self.shrink(sums)
            ir.assign_all(added, self._weigh(scores, factor, weights))
        ir.assign_all(self.totals, list(map(do.add, self.totals, added)))

    def _highest(self, scores: list[Value], half: int, factor: Value) -> Value:
        own = do.joined(do.larger, of_half(scores, half))
        return do.multiply(across_row(do.larger, own), factor)

    def _weigh(self, scores: list[Value], factor: Value, weights: list[Value]) -> list[Value]:
        """Gives the lane's sum for each of its rows."""
        offsets = [do.negate(peak) for peak in self.peaks]
        powers = [
            do.exp2(do.multiply_add(score, factor, offsets[index // 2 % 2]))
            for index, score in enumerate(scores)
        ]
        ir.assign_all(weights, narrow_pairs(self._format.dtype, powers))
        return [do.joined(do.add, of_half(powers, half), chains=2) for half in range(2)]

    def absorb(self, peaks: list[Value], totals: list[Value]) -> list[Value]:
        """Takes in those of other keys, and gives their sums' weights. `shrink` must follow."""
        weights = []
        for half, (peak, total) in enumerate(zip(self.peaks, self.totals, strict=True)):
            self._move_peak(half, do.larger(peak, peaks[half]))
            weights.append(do.exp2(do.subtract(peaks[half], peak)))
            own = do.multiply(total, self._shrinking[half])
            ir.assign(total, do.multiply_add(totals[half], weights[half], own))
        return weights

    def shrink(self, sums: list[Value]) -> None:
        first, second = self._shrinking
        with ir.when(ir.in_any_lane(ir.any_of(first < ir.f32(1), second < ir.f32(1)))):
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
        self.sink = arguments.sinks.load(format.dtype, row.head, do.minus_infinity())
        self._scale = arguments.cache.v_scale.load(kv_head) if format.has_fp8_cache else None

    def take(self, peak: Value, total: Value) -> None:
        sink = do.exp2(do.multiply_add(self.sink, do.LOG2_E, do.negate(peak)))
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
