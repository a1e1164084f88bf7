"""One decoding warp's loads. Each *stage* of its ring holds 16 keys, and then their values.

Lanes 0 to 15 work out the addresses of the keys, and the others those of the values. Both are
copied together, since they are often neighbours in memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Place
from precast_build.operators.attention.templates.copies import Copier, Layout
from precast_build.operators.attention.templates.merging import Piece
from precast_build.operators.attention.templates.warp_products import tile_bytes
from precast_build.operators.attention.tiling import (
    CHUNK_BYTES,
    WARP,
    WARP_KEYS,
    WARP_ROWS,
    part_row_bytes,
    step_keys,
)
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
    return 1 if format.row_bytes > 256 else 2


def ring_bytes(format: Format) -> int:
    """Afterwards it is the warp's board."""
    board_bytes = round_up(WARP_ROWS * part_row_bytes(format), _LINE_BYTES)
    return max(_stages(format) * _stage_bytes(format), int(board_bytes))


class Ring:
    def __init__(self, format: Format, piece: Piece, keys: Keys, thread: ir.Thread) -> None:
        """It starts to look up the first pages."""
        self._format, self._piece, self._keys, self._thread = format, piece, keys, thread
        self.stages, self._step_keys = _stages(format), step_keys(format)
        self._base = ir.variable("ring", thread.shared + thread.warp * ring_bytes(format))
        self._stage = ir.variable("stage", self._base)
        self.first_key = ir.variable("first_key", keys.begin + thread.warp * WARP_KEYS)
        self._own_key = do.held(thread.lane & (WARP_KEYS - 1))
        *self._places, self._coming = (self._find(ahead) for ahead in range(self.stages + 1))
        self._half = piece.sequence.arguments.cache.half(thread.lane >= WARP_KEYS)
        self._copier = Copier(format.row_bytes, Layout.dense(format.row_bytes), thread.lane)
        # For each stage, a bit for each key that it has.
        self._present = [ir.variable("present", ir.u32(0), "uint32") for _ in self._places]

    def start(self) -> None:
        """Fills every stage. The first has no branch, which would keep work behind its pages."""
        for stage, (place, present) in enumerate(zip(self._places, self._present, strict=True)):
            with ir.when(self._has_step(stage)) if stage else nullcontext():
                self._fill(place, self._base + stage * _stage_bytes(self._format), present)
            ir.ptx("cp.async.commit_group")

    @property
    def present(self) -> Value:
        return self._present[0]

    def _has_step(self, steps_ahead: int) -> Value:
        return self.first_key + steps_ahead * self._step_keys < self._keys.stop

    def _find(self, steps_ahead: int) -> Place:
        sequence = self._piece.sequence
        place = self.first_key + steps_ahead * self._step_keys + self._own_key
        is_wanted = ir.all_of(place >= self._keys.first, place < self._keys.stop)
        return Place(sequence.arguments, sequence.number, place, is_wanted)

    def _fill(self, place: Place, stage: Value, present: Value) -> None:
        page = place.page()
        ir.assign(present, ir.ballot(self._piece.sequence.arguments.cache.has(page)))
        addresses = self._half.at(page, place.offset, self._piece.kv_head)
        self._copier.start(addresses, present, stage, WARP)

    def has_loaded(self, place: Value) -> Value:
        """Whether the place is among those with which the block's rings begin."""
        return place - self._keys.begin < self.stages * self._step_keys

    def address_of(self, place: Value, is_value: Value, byte: Value) -> Value:
        """Of a byte of such a key or its value."""
        format = self._format
        stage, in_step = do.divide(place - self._keys.begin, self._step_keys)
        warp, row = do.divide(in_step, WARP_KEYS)
        start = self._thread.shared + warp * ring_bytes(format) + stage * _stage_bytes(format)
        row += ir.select(is_value, WARP_KEYS, 0)
        chunk, within = do.divide(byte, CHUNK_BYTES)
        return do.held(start + Layout.dense(format.row_bytes).offset(row, chunk) + within)

    @contextmanager
    def steps(self) -> Iterator[tuple[Value, Value]]:
        """Gives the shared addresses of each step's keys and values."""
        with ir.count_while("step", self._has_step(0)):
            ir.ptx("cp.async.wait_group", self.stages - 1)
            ir.sync_warp()
            yield self._stage, self._stage + tile_bytes(self._format)
            ir.assign_all(self._present[:-1], self._present[1:])
            with ir.when(self._has_step(self.stages)):
                ir.sync_warp()
                self._fill(self._coming, self._stage, self._present[-1])
                self._coming.become(self._find(self.stages + 1))
            ir.ptx("cp.async.commit_group")
            following = self._stage + _stage_bytes(self._format)
            is_inside = following < self._base + self.stages * _stage_bytes(self._format)
            ir.assign(self._stage, ir.select(is_inside, following, self._base))
            ir.assign(self.first_key, self.first_key + self._step_keys)
        ir.ptx("cp.async.wait_group", 0)  # A warp that had no step has still been clearing a stage.
