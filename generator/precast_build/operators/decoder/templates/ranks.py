"""Finds where the k likeliest of some tokens end, a byte of their standings at a time."""

from __future__ import annotations

from collections.abc import Iterator

from precast_build.operators.decoder.sizes import WARP
from precast_build.operators.decoder.templates.logits import Token
from precast_build.operators.decoder.templates.teams import Team
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_BITS = 8
_BINS = 1 << _BITS
_LANE_BINS = _BINS // WARP


class Ranks:
    """The counts are whole numbers, so the order of the atomic additions makes no difference."""

    def __init__(self, thread: ir.Thread, team: Team) -> None:
        self._thread = thread
        self._counts, self._verdict = team.reserve(_BINS * 4), team.reserve(16)

    def raise_floor(self, floor: Value, k: Value, tokens: Iterator[Token]) -> None:
        """Of the tokens, which are a loop on the GPU, exactly k are then at `floor` or above."""
        thread = self._thread
        with ir.when(thread.index < _BINS):
            ir.store("shared", self._counts + thread.index * 4, [ir.u32(0)])
        ir.ptx("bar.sync", ir.u32(0))
        prefix = ir.variable("prefix", ir.u64(0), "uint64")
        wanted = ir.variable("wanted", ir.u32(k), "uint32")  # of those that start with the prefix
        surplus = ir.variable("surplus", ir.u32(1), "uint32")
        with ir.count_while("turn", surplus > ir.u32(0)) as turn:
            shift = ir.variable("shift", ir.cast("uint64", 64 - _BITS - turn * _BITS), "uint64")
            for standing in (token.standing for token in tokens):
                digit = ir.variable("digit", (standing ^ prefix) >> shift, "uint64")
                with ir.when(ir.all_of(standing >= floor, digit < ir.u64(_BINS))):
                    address = ir.u32(self._counts + ir.i32(digit) * 4)
                    ir.ptx("red.shared.add.u32", address, ir.u32(1))
            ir.ptx("bar.sync", ir.u32(0))
            with ir.when(ir.equal(thread.warp, 0)):
                self._choose_bin(wanted)
            ir.ptx("bar.sync", ir.u32(0))
            chosen, *counts, _ = ir.load("shared", "verdict", 4, self._verdict)
            ir.assign_all([wanted, surplus], counts)
            ir.assign(prefix, prefix | ir.cast("uint64", chosen) << shift)
            ir.assign(floor, ir.maximum(floor, prefix))

    def _choose_bin(self, wanted: Value) -> None:
        """Posts the bin of the last wanted standing, and how many of its own are and are not.

        It leaves all counts at zero.
        """
        lane = self._thread.lane
        first_bin = (WARP - 1 - lane) * _LANE_BINS  # so that lane 0 has the highest
        counts = []
        for offset in range(0, _LANE_BINS, 4):
            address = self._counts + (first_bin + offset) * 4
            counts += ir.load("shared", "counts", 4, address)
            ir.store("shared", address, [ir.u32(0)] * 4)
        own = ir.variable("own", sum(counts[1:], counts[0]), "uint32")
        through = ir.variable("through", own, "uint32")
        for distance in (1, 2, 4, 8, 16):
            earlier = ir.shuffle(through, lane - distance & WARP - 1)
            ir.assign(through, through + ir.select(lane >= distance, earlier, ir.u32(0)))
        above = ir.variable("above", through - own, "uint32")
        for index, count in reversed(list(enumerate(counts))):
            with ir.when(ir.all_of(above < wanted, wanted <= above + count)):
                verdict = [first_bin + index, wanted - above, above + count - wanted, 0]
                ir.store("shared", self._verdict, list(map(ir.u32, verdict)))
            ir.assign(above, above + count)
