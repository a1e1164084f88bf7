"""One decoding warp's loads. Each *stage* of its ring holds 16 keys, and then their values.

Lanes 0 to 15 work out the addresses of the keys, and the others those of the values. Both are copied
together, since they are often neighbours in memory.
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
from precast_build.operators.attention.templates.warp_products import tile_bytes
from precast_build.operators.attention.tiling import CHUNK_BYTES, WARP, WARP_KEYS, WARP_ROWS, part_row_bytes, step_keys
from precast_build.spec.expression import round_up
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_LINE_BYTES = 128


class Keys(NamedTuple):
    """The places of a piece's keys."""

    begin: Value  # of its first step
    first: Value
    stop: Value


def _stage_bytes(format: Format) -> int:
    return 2 * tile_bytes(format)


def _stages(format: Format) -> int:
    """With more on its way memory gets no faster, and a block would not fit beside a matmul's."""
    if format.row_bytes > 256:
        return 1
    return 2 if format.row_bytes > 128 else 3


def ring_bytes(format: Format) -> int:
    """Afterwards it is the warp's board."""
    board_bytes = round_up(WARP_ROWS * part_row_bytes(format), _LINE_BYTES)
    return max(_stages(format) * _stage_bytes(format), int(board_bytes))


class Ring:
    def __init__(self, format: Format, piece: Piece, keys: Keys, thread: ir.Thread) -> None:
        self._format, self._piece, self._keys, self._thread = format, piece, keys, thread
        self._stages, self._step_keys = _stages(format), step_keys(format)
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
        """Fills every stage, but for the keys from `first_new` on, which `chunk_of` is for."""
        for stage, place in enumerate(self._first_places):
            self._resolve(place)
            is_there = self._addresses > 0
            self._present.append(do.ballot(is_there))
            is_new = ir.all_of(is_there, self._place(stage) >= first_new)
            ir.assign(self._addresses, ir.select(is_new, ir.i64(copies.SKIPPED), self._addresses))
            self._copy(stage, self._base + stage * _stage_bytes(self._format), may_skip=True)

    def chunk_of(self, place: Value, is_value: Value, byte: Value) -> tuple[Value, Value]:
        """Whether `start` left this key out of some warp's ring, and where its byte belongs."""
        format, lanes = self._format, copies.team_lanes(self._format.row_bytes)
        stage, in_step = do.divide(place - self._keys.begin, self._step_keys)
        warp, row = do.divide(in_step, WARP_KEYS)
        tile = self._thread.shared + warp * ring_bytes(format) + stage * _stage_bytes(format)
        tile += ir.select(is_value, tile_bytes(format), 0)
        before, within = do.divide(byte, lanes * CHUNK_BYTES)
        chunk = copies.shuffled(tile, format.row_bytes)(row, 0, within >> 4, 0)
        address = chunk + before * (lanes * CHUNK_BYTES) + (within & (CHUNK_BYTES - 1))
        return stage < self._stages, ir.variable("in_ring", address)

    def _copy(self, steps_ahead: int, stage: Value, may_skip: bool = False) -> None:
        format, lane = self._format, self._thread.lane
        with ir.when(self.first_key + steps_ahead * self._step_keys < self._keys.stop):
            layout = copies.shuffled(stage, format.row_bytes)
            chunks = copies.chunks_of(self._addresses, 0, WARP, format.row_bytes, layout, lane)
            copies.start_copies(chunks, may_skip)
        ir.ptx("cp.async.commit_group")

    @contextmanager
    def steps(self) -> Iterator[tuple[Value, Value]]:
        """Gives the shared addresses of each step's keys and values."""
        with ir.count_while("step", self.first_key < self._keys.stop):
            with ir.when(self.first_key + self._stages * self._step_keys < self._keys.stop):
                self._resolve(self._coming)
                self._coming.become(self._find(self._stages + 1))
            ir.ptx("cp.async.wait_group", self._stages - 1)
            ir.sync_warp()
            yield self._stage, self._stage + tile_bytes(self._format)
            ir.sync_warp()
            self._copy(self._stages, self._stage)
            ir.assign_all(self._present, [*self._present[1:], do.ballot(self._addresses > 0)])
            following = self._stage + _stage_bytes(self._format)
            is_inside = following < self._base + self._stages * _stage_bytes(self._format)
            ir.assign(self._stage, ir.select(is_inside, following, self._base))
            ir.assign(self.first_key, self.first_key + self._step_keys)
