"""Joins the pieces of a prompt's item. Each warp deals with the same warp of the other blocks."""

from __future__ import annotations

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import flags
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.softmax import Softmax
from precast_build.operators.attention.tiling import (
    CHUNK_BYTES,
    FLAG_BYTES,
    WARP,
    warp_part_bytes,
)
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value


class Pieces:
    """In a part, every fourth number of a lane lies beside the next lane's."""

    def __init__(self, format: Format, scratch: Value, thread: ir.Thread, warps: int) -> None:
        self._scratch, self._thread, self._warps = scratch, thread, warps
        self._part_bytes = warp_part_bytes(format)

    def _part(self, block: Value) -> tuple[Value, Value]:
        """The address of the lane's first numbers, and that of the flag."""
        part = do.advanced(self._scratch, block * self._warps + self._thread.warp, self._part_bytes)
        own = do.advanced(part, self._thread.lane, CHUNK_BYTES)
        return own, part + (self._part_bytes - FLAG_BYTES)

    def hand_over(self, softmax: Softmax, sums: list[Value]) -> None:
        address, flag = self._part(self._thread.block[0])
        values = [*softmax.peaks, *softmax.totals, *sums]
        for first in range(0, len(values), 4):
            ir.store("global", address + first * 4 * WARP, values[first : first + 4], "float32")
        ir.sync_warp()
        with ir.when(ir.equal(self._thread.lane, 0)):
            flags.raise_flag(flag)

    def absorb(self, count: Value, softmax: Softmax, sums: list[Value]) -> None:
        """Takes in the parts of this many blocks before its own."""

        def load(address: Value, first: int, length: int) -> list[Value]:
            values = ir.registers("theirs", length, "float32")
            for at in range(0, length, 4):
                source = ir.pointer(address + (first + at) * 4 * WARP)
                ir.ptx("ld.global.cg.v4.f32", *values[at : at + 4], source)
            return values

        with ir.loop("earlier", 0, count) as earlier:
            address, flag = self._part(self._thread.block[0] - 1 - earlier)
            with ir.when(ir.equal(self._thread.lane, 0)):
                flags.await_flag(flag)
            ir.sync_warp()
            statistics = load(address, 0, 4)
            weights = softmax.absorb(statistics[:2], statistics[2:])
            softmax.shrink(sums)
            for index, other in enumerate(load(address, 4, len(sums))):
                ir.assign(sums[index], do.multiply_add(other, weights[index // 2 % 2], sums[index]))
