"""Reductions over the threads that share a row. Each thread gets the result."""

from __future__ import annotations

from collections.abc import Sequence

from precast_build.operators.decoder.sizes import HALF_WARP, WARP
from precast_build.operators.decoder.templates import floats
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_SUMS_AT_ONCE = 8  # of warps


def _from_lane_apart(value: Value, distance: int) -> Value:
    operands = map(ir.u32, (distance, WARP - 1, ir.ALL_LANES))
    return ir.compute("shfl_sync.bfly.b32", "float32", value, *operands)


def half_warp_sum(value: Value) -> Value:
    for distance in (1, 2, 4, 8):
        value = floats.add(value, _from_lane_apart(value, distance))
    return value


def warp_sum(value: Value) -> Value:
    half = half_warp_sum(value)
    return floats.add(half, _from_lane_apart(half, HALF_WARP))


def half_warp_largest(word: Value, lane: Value) -> Value:
    """A reduction over only some lanes would make the warp diverge, so this takes two over all."""
    is_lower, zero = lane < HALF_WARP, ir.u32(0)
    (lower,) = warp_largest([ir.select(is_lower, word, zero)])
    (upper,) = warp_largest([ir.select(is_lower, zero, word)])
    return ir.variable("largest", ir.select(is_lower, lower, upper), "uint32")


def warp_largest(words: Sequence[Value]) -> list[Value]:
    """The words of the lane whose first is the largest. Later words break ties."""
    found: list[Value] = []
    for word in words:
        if found:
            word = ir.select(ir.all_of(*map(ir.equal, words, found)), word, ir.u32(0))
        found.append(ir.compute("redux_sync.max.u32", "uint32", word, ir.u32(ir.ALL_LANES)))
    return found


class Team:
    """Half a warp, a warp, or all of a block's threads.

    Each reduction has shared memory of its own and one barrier. So one may repeat in a loop only
    if another barrier comes between its turns.
    """

    def __init__(self, thread: ir.Thread, size: Value, shared_bytes: int) -> None:
        self._thread, self._size = thread, size
        self.warps = size // WARP
        self._taken, self._shared_bytes = 0, shared_bytes

    def reserve(self, size: int) -> Value:
        """The address of this many bytes of shared memory."""
        self._taken += size
        assert self._taken <= self._shared_bytes
        return self._thread.shared + (self._taken - size)

    def sum(self, value: Value) -> Value:
        """The order of the additions depends only on the team's size."""
        thread, half = self._thread, half_warp_sum(value)
        whole = floats.add(half, _from_lane_apart(half, HALF_WARP))
        total = floats.variable("total", ir.select(self._size > HALF_WARP, whole, half))
        with ir.when(self._size > WARP):
            slots = self.reserve(WARP * 4)
            with ir.when(ir.all_of(thread.index >= self.warps, thread.index < WARP)):
                ir.store("shared", slots + thread.index * 4, [ir.u32(0)])
            with ir.when(ir.equal(thread.lane, 0)):
                ir.store("shared", slots + thread.warp * 4, [total], "float32")
            ir.ptx("bar.sync", ir.u32(0))
            ir.assign(total, _sum_of_slots(slots))
            with ir.loop("warp", _SUMS_AT_ONCE, self.warps, _SUMS_AT_ONCE) as warp:
                ir.assign(total, floats.add(total, _sum_of_slots(slots + warp * 4)))
        return total

    def largest(self, words: Sequence[Value]) -> list[Value]:
        """As `warp_largest`, for a team of whole warps."""
        thread, found = self._thread, warp_largest(words)
        with ir.when(self._size > WARP):
            planes = [self.reserve(WARP * 4) for _ in words]
            with ir.when(ir.equal(thread.lane, 0)):
                for plane, word in zip(planes, found, strict=True):
                    ir.store("shared", plane + thread.warp * 4, [word])
            ir.ptx("bar.sync", ir.u32(0))
            offset = ir.minimum(thread.lane, self.warps - 1) * 4
            of_warp = [ir.load("shared", "of_warp", 1, plane + offset)[0] for plane in planes]
            ir.assign_all(found, warp_largest(of_warp))
        return found


def _sum_of_slots(address: Value) -> Value:
    sums = ir.load("shared", "sums", 4, address, "float32")
    sums += ir.load("shared", "sums", 4, address + 16, "float32")
    while len(sums) > 1:
        sums = list(map(floats.add, sums[::2], sums[1::2]))
    return sums[0]
