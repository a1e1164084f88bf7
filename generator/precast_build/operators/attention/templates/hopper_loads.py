"""The producers of Hopper's kernel for prompts. Each of four warps fills one slot.

A step whose keys are all there takes a tensor copy for each page. Any other goes row by row, with
zeros for the missing ones, since a stale NaN would survive its weight of 0. So do steps of an FP8
cache, which the warp then widens in place, and those of pages that hold no multiple of 8 keys.
"""

from __future__ import annotations

from typing import Any

from precast_build.operators.attention import signature
from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import copies
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Arguments, Place
from precast_build.operators.attention.templates.hopper_memory import (
    CONSUMER_WARPS,
    PANEL_ROW_BYTES,
    Memory,
    swizzled,
)
from precast_build.operators.attention.templates.items import Item, Items
from precast_build.operators.attention.templates.operands import byte_strides, integer
from precast_build.operators.attention.tiling import CHUNK_BYTES, HOPPER_ROWS, WARP
from precast_build.operators.fixed import fp8
from precast_build.operators.fixed.conditions import choose, is_given, is_positive
from precast_build.spec.expression import Expression, combine
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_TENSOR_COPY = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
_SMALLEST_BOX = 8  # the rows of one turn of the swizzle


def _box_rows(keys: int) -> Any:
    """The keys of one tensor copy, which must not cross a page. It is 0 if there is none."""
    rows: Any = 0
    size = _SMALLEST_BOX
    while size <= keys:
        rows = combine("max", rows, size * (1 - is_positive(signature.PAGE_SIZE % size)))
        size *= 2
    is_paged = is_positive(is_given("page_table") + is_given("wide_page_table"))
    rows = choose(is_paged, rows, keys)
    for step in (*byte_strides("k"), *byte_strides("v")):  # An expanded cache has no tensor map.
        rows = rows * is_positive(step)
    return rows


class TensorMaps:
    def __init__(self, kernel: ir.Function, format: Format, keys: int) -> None:
        self.box_rows = integer(kernel, "box_rows", _box_rows(keys))
        box = integer(kernel, "map_box", combine("max", _box_rows(keys), _SMALLEST_BOX))
        sizes = [
            kernel.parameter(f"map_{name}", value=combine("max", Expression(name), 1))
            for name in ("page_size", "kv_heads", "pages")
        ]
        self.maps = []
        for name in "kv":
            page, token, head = (
                kernel.parameter(f"map_{name}_{axis}", value=combine("max", step, CHUNK_BYTES))
                for axis, step in enumerate(byte_strides(name))
            )
            # An empty cache has no address, and is never read.
            kernel.derived[f"{name}_data"] = choose(
                is_given(name), Expression(name), Expression("y")
            )
            dims, strides = [format.head_size * 2, *sizes], [token, head, page]
            self.maps.append(
                kernel.tensor_map(f"{name}_data", dims, strides, [PANEL_ROW_BYTES, box, 1, 1])
            )


class Producer:
    def __init__(
        self,
        format: Format,
        arguments: Arguments,
        memory: Memory,
        thread: ir.Thread,
        maps: TensorMaps | None,
    ) -> None:
        self._format, self._arguments, self._memory = format, arguments, memory
        self._thread, self._maps = thread, maps
        self._slot = thread.warp - CONSUMER_WARPS
        self._is_value = self._slot >= 2

    def open(self) -> None:
        with ir.when(ir.elected()):
            ir.ptx("mbarrier.init.shared.b64", self._memory.full(self._slot), ir.u32(1))
            readers = ir.u32(CONSUMER_WARPS)
            ir.ptx("mbarrier.init.shared.b64", self._memory.empty(self._slot), readers)
            ir.ptx("fence.mbarrier_init.release.cluster")
            for tensor_map in self._maps.maps if self._maps else ():
                ir.ptx("prefetch.tensormap", tensor_map)
        ir.sync_warp()

    def run(self, items: Items) -> None:
        keys = self._memory.keys
        step = ir.variable("step", self._slot & 1)  # the next of its own, within the item
        phase = ir.variable("phase", 1)
        with ir.count_while("item", items.has_more()):
            origin, steps = items.coming.steps(HOPPER_ROWS, keys)
            with ir.count_while("turn", step < steps):
                self._fill(items.coming, origin + step * keys, phase)
                ir.assign(step, step + 2)
                ir.assign(phase, phase ^ 1)
            ir.assign(step, step - steps)
            items.advance()

    def _fill(self, item: Item, first_key: Value, phase: Value) -> None:
        memory, lane, cache = self._memory, self._thread.lane, self._arguments.cache
        first, stop = item.sequence.reach()
        places = []
        for key in range(0, memory.keys, WARP):
            place = first_key + key + lane
            is_wanted = ir.all_of(place >= first, place < stop)
            places.append(Place(self._arguments, item.sequence.number, place, is_wanted))
        pages, offsets = [place.page() for place in places], [place.offset for place in places]
        present = [do.ballot(cache.has(page)) for page in pages]
        ir.wait_barrier(memory.empty(self._slot), phase)
        with ir.when(ir.equal(lane, 0)):
            ir.store("shared", memory.present(self._slot), present)

        def by_rows() -> None:
            self._copy_rows(item.kv_head, pages, offsets)

        if (maps := self._maps) is None:
            by_rows()
            return
        is_whole = ir.all_of(*(ir.equal(word, ir.u32(ir.ALL_LANES)) for word in present))
        ir.either(
            ir.all_of(is_whole, maps.box_rows > 0),
            lambda: self._copy_boxes(maps, item.kv_head, pages, offsets),
            by_rows,
        )

    def _copy_boxes(
        self, maps: TensorMaps, kv_head: Value, pages: list[Value], offsets: list[Value]
    ) -> None:
        memory, full = self._memory, self._memory.full(self._slot)
        with ir.when(ir.equal(self._thread.lane, 0)):
            ir.ptx("mbarrier.arrive.expect_tx.shared.b64", full, ir.u32(memory.slot_bytes))
        tensor_map = ir.variable("map", ir.select(self._is_value, *reversed(maps.maps)), "uint64")
        with ir.loop("key", 0, memory.keys, maps.box_rows) as key:
            page, offset = (
                do.from_lane(ir.choose(key >> 5, values), key) for values in (pages, offsets)
            )
            target = memory.slot(self._slot) + key * PANEL_ROW_BYTES
            with ir.when(ir.elected()):
                for panel in range(memory.panels):
                    corner = (panel * PANEL_ROW_BYTES, offset, kv_head, page)
                    in_panel = ir.u32(target + panel * memory.panel_bytes)
                    ir.ptx(_TENSOR_COPY, in_panel, tensor_map, *corner, full)

    def _copy_rows(self, kv_head: Value, pages: list[Value], offsets: list[Value]) -> None:
        format, memory, lane = self._format, self._memory, self._thread.lane
        row_bytes = format.row_bytes
        with ir.repeat("turn", len(pages)) as turn:
            page, offset = ir.choose(turn, pages), ir.choose(turn, offsets)
            addresses = self._arguments.cache.address(self._is_value, page, offset, kv_head)
            rows = memory.slot(self._slot) + turn * (WARP * PANEL_ROW_BYTES)
            layout = swizzled(rows, memory.panel_bytes, spread=2 // format.cache_bytes)
            copies.start_copies(copies.chunks_of(addresses, 0, WARP, row_bytes, layout, lane))
        ir.ptx("cp.async.wait_all")
        if format.has_fp8_cache:
            self._widen()
        ir.ptx("fence.proxy.async.shared::cta")
        ir.sync_warp()
        with ir.when(ir.equal(lane, 0)):
            ir.ptx("mbarrier.arrive.shared.b64", memory.full(self._slot))

    def _widen(self) -> None:
        """Each chunk of codes lies where the first of its two wide chunks belongs."""
        format, memory = self._format, self._memory
        lanes = copies.team_lanes(format.head_size)
        row, chunk = ir.divide(self._thread.lane, lanes)
        with ir.repeat("turn", memory.keys // 16) as turn:
            rows = memory.slot(self._slot) + turn * (16 * PANEL_ROW_BYTES)
            layout = swizzled(rows, memory.panel_bytes, spread=2)
            addresses = [
                ir.variable("chunk", layout(row, more_rows, chunk, more))
                for more_rows in range(0, 16, WARP // lanes)
                for more in range(0, format.head_size // CHUNK_BYTES, lanes)
            ]
            for first in range(0, len(addresses), 4):
                some = addresses[first : first + 4]
                loaded = [ir.load("shared", "codes", 4, address) for address in some]
                for address, codes in zip(some, loaded, strict=True):
                    wide = [
                        pair
                        for word in codes
                        for pair in fp8.widen(format.cache, format.dtype, word)
                    ]
                    ir.store("shared", address, wide[:4])
                    ir.store("shared", address ^ CHUNK_BYTES, wide[4:])
