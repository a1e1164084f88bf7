"""The shared memory of Hopper's kernel for prompts.

A tile is made of *panels*, each of which has 128 bytes of every row, under the 128-byte swizzle.
There are four *slots*: two for keys, and then two for values.
"""

from __future__ import annotations

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates.copies import Layout
from precast_build.operators.attention.templates.items import LOCKER_BYTES
from precast_build.operators.attention.tiling import CHUNK_BYTES, HOPPER_ROWS, WARP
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
        self._lockers = self._barriers + 2 * SLOTS * 8
        self.size = self._lockers + (CONSUMER_WARPS + SLOTS) * WARP * LOCKER_BYTES
        self.base: Value = None

    def slot(self, number: Value) -> Value:
        return self.base + number * self.slot_bytes

    def queries(self, buffer: Value) -> Value:
        return self.base + self._queries + buffer * self.query_bytes

    def present(self, slot: Value) -> Value:
        """A bit for each of the slot's keys that the cache holds."""
        return self.base + self._present + slot * CHUNK_BYTES

    def locker(self, thread: Value) -> Value:
        return self.base + self._lockers + thread * LOCKER_BYTES

    def full(self, slot: Value) -> Value:
        return ir.u32(self.base + self._barriers + slot * 8)

    def empty(self, slot: Value) -> Value:
        return self.full(slot + SLOTS)


def swizzled(panel_bytes: int, spread: int = 1) -> Layout:
    return Layout(PANEL_ROW_BYTES, PANEL_CHUNKS, panel_bytes, spread)
