"""The shared memory of Hopper's kernel for prompts.

A tile is made of *panels*, each of which has 128 bytes of every row, under the 128-byte swizzle.
There are four *slots*: two for keys, and then two for values.
"""

from __future__ import annotations

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates.copies import Layout
from precast_build.operators.attention.tiling import CHUNK_BYTES, HOPPER_ROWS
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

PANEL_ROW_BYTES = 128
PANEL_CHUNKS = PANEL_ROW_BYTES // CHUNK_BYTES
SLOTS = 4
CONSUMER_WARPS = 8


class Memory:
    def __init__(self, format: Format) -> None:
        is_wide = format.head_size > 128
        self.keys = 64 if is_wide else 128  # in a step
        self.query_buffers = 1 if is_wide else 2
        self.panels = ceil_div(format.head_size * 2, PANEL_ROW_BYTES)
        self.panel_bytes = self.keys * PANEL_ROW_BYTES
        self.slot_bytes = self.panels * self.panel_bytes
        self.query_panel_bytes = HOPPER_ROWS * PANEL_ROW_BYTES
        self.query_bytes = self.panels * self.query_panel_bytes
        self._queries = SLOTS * self.slot_bytes
        self._present = self._queries + self.query_buffers * self.query_bytes
        self._barriers = self._present + SLOTS * CHUNK_BYTES
        self.size = self._barriers + 2 * SLOTS * 8
        self.base: Value = None

    def slot(self, number: Value) -> Value:
        return self.base + number * self.slot_bytes

    def queries(self, buffer: Value) -> Value:
        return self.base + self._queries + buffer * self.query_bytes

    def present(self, slot: Value) -> Value:
        """A bit for each of the slot's keys that the cache holds."""
        return self.base + self._present + slot * CHUNK_BYTES

    def full(self, slot: Value) -> Value:
        return ir.u32(self.base + self._barriers + slot * 8)

    def empty(self, slot: Value) -> Value:
        return self.full(slot + SLOTS)


def swizzled(base: Value, panel_bytes: int, spread: int = 1) -> Layout:
    """`base` is that of a row whose number is a multiple of 8. Chunks lie `spread` apart."""

    def address(row: Value, more_rows: int, chunk: Value, more_chunks: int) -> Value:
        column = (chunk + more_chunks) * spread
        in_row = (column & (PANEL_CHUNKS - 1)) ^ ((row + more_rows % 8) & 7)
        own = base + row * PANEL_ROW_BYTES + (column >> 3) * panel_bytes + in_row * CHUNK_BYTES
        return own + more_rows * PANEL_ROW_BYTES

    return address
