"""One decoding warp's loads. Each *stage* of its ring holds 16 keys, and then their values.

Lanes 0 to 15 work out the addresses of the keys, and the others those of the values. A half of a
stage is filled again as soon as it has been read, so nearly the whole ring is always on its way.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import copies
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Place
from precast_build.operators.attention.templates.merging import Piece
from precast_build.operators.attention.templates.warp_products import cache_pitch
from precast_build.operators.attention.tiling import WARP_KEYS, decoding_warps, step_keys
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_ALL_RINGS_BYTES = 72 * 1024  # at most, so that a block fits beside a matmul's
_MOST_STAGES = 4
_KEYS, _VALUES = range(2)


class Keys(NamedTuple):
    """The places of a piece's keys."""

    begin: Value  # of its first step
    first: Value
    stop: Value


def _stage_bytes(format: Format) -> int:
    return 2 * WARP_KEYS * cache_pitch(format)


def _stages(format: Format) -> int:
    return min(_ALL_RINGS_BYTES // (decoding_warps(format) * _stage_bytes(format)), _MOST_STAGES)


def ring_bytes(format: Format) -> int:
    return _stages(format) * _stage_bytes(format)


class Ring:
    def __init__(self, format: Format, piece: Piece, keys: Keys, thread: ir.Thread) -> None:
        self._format, self._piece, self._keys, self._thread = format, piece, keys, thread
        self._stages, self._step_keys = _stages(format), step_keys(format)
        self._half_bytes = _stage_bytes(format) // 2
        self._base = ir.variable("ring", thread.shared + thread.warp * ring_bytes(format))
        self._stage = ir.variable("stage", self._base)
        self._present: list[Value] = []  # for each stage, a bit for each key that it has
        self._addresses = ir.variable("addresses", ir.i64(0), "int64")
        self.first_key = ir.variable("first_key", keys.begin + thread.warp * WARP_KEYS)
        *self._first_places, self._coming = (self._find(n) for n in range(self._stages + 1))

    @property
    def present(self) -> Value:
        return self._present[0]

    def _place(self, steps_ahead: int) -> Value:
        in_step = self._thread.lane & (WARP_KEYS - 1)
        return self.first_key + steps_ahead * self._step_keys + in_step

    def _find(self, steps_ahead: int) -> Place:
        sequence, place = self._piece.sequence, self._place(steps_ahead)
        is_wanted = ir.all_of(place >= self._keys.first, place < self._keys.stop)
        return Place(sequence.arguments, sequence.number, place, is_wanted)

    def _resolve(self, place: Place) -> None:
        ir.assign(
            self._addresses, place.address(self._thread.lane >= WARP_KEYS, self._piece.kv_head)
        )

    def start(self, first_new: Value) -> None:
        """Fills every stage, but for the keys from `first_new` on, which `row_of` is for."""
        for stage, place in enumerate(self._first_places):
            self._resolve(place)
            is_there = self._addresses > 0
            self._present.append(do.ballot(is_there))
            is_new = ir.all_of(is_there, self._place(stage) >= first_new)
            ir.assign(self._addresses, ir.select(is_new, ir.i64(copies.SKIPPED), self._addresses))
            for half in (_KEYS, _VALUES):
                target = self._base + stage * _stage_bytes(self._format)
                self._copy(stage, half, target, may_skip=True)

    def row_of(self, place: Value, is_value: Value) -> tuple[Value, Value]:
        """Whether `start` left this key out of some warp's ring, and its address there."""
        format = self._format
        stage, in_step = do.divide(place - self._keys.begin, self._step_keys)
        warp, row = do.divide(in_step, WARP_KEYS)
        address = self._thread.shared + warp * ring_bytes(format) + stage * _stage_bytes(format)
        address += ir.select(is_value, self._half_bytes, 0) + row * cache_pitch(format)
        return stage < self._stages, ir.variable("in_ring", address)

    def _copy(self, steps_ahead: int, half: int, stage: Value, may_skip: bool = False) -> None:
        format, lane = self._format, self._thread.lane
        with ir.when(self.first_key + steps_ahead * self._step_keys < self._keys.stop):
            layout = copies.padded(stage + half * self._half_bytes, cache_pitch(format))
            row_bytes = format.head_size * format.cache_bytes
            first_lane = half * WARP_KEYS
            chunks = copies.chunks_of(
                self._addresses, first_lane, WARP_KEYS, row_bytes, layout, lane
            )
            copies.start_copies(chunks, may_skip)
        ir.ptx("cp.async.commit_group")

    @contextmanager
    def steps(self) -> Iterator[None]:
        """The body must await and replace the keys, and then the values."""
        with ir.count_while("step", self.first_key < self._keys.stop):
            with ir.when(self.first_key + self._stages * self._step_keys < self._keys.stop):
                self._resolve(self._coming)
                self._coming.become(self._find(self._stages + 1))
            yield
            ir.assign_all(self._present, [*self._present[1:], do.ballot(self._addresses > 0)])
            following = self._stage + _stage_bytes(self._format)
            is_inside = following < self._base + ring_bytes(self._format)
            ir.assign(self._stage, ir.select(is_inside, following, self._base))
            ir.assign(self.first_key, self.first_key + self._step_keys)

    def _await(self, half: int) -> Value:
        ir.ptx("cp.async.wait_group", 2 * self._stages - 1)
        ir.sync_warp()
        return self._stage + half * self._half_bytes

    def _replace(self, half: int) -> None:
        ir.sync_warp()
        self._copy(self._stages, half, self._stage)

    def await_keys(self) -> Value:
        return self._await(_KEYS)

    def await_values(self) -> Value:
        return self._await(_VALUES)

    def replace_keys(self) -> None:
        self._replace(_KEYS)

    def replace_values(self) -> None:
        self._replace(_VALUES)
