"""The producers of Hopper's kernel for prompts. Each of four warps fills one slot.

A step whose keys are all there takes a tensor copy for each page. Any other goes row by row, with
zeros for the missing ones, since a stale NaN would survive its weight of 0. So do steps of an FP8
cache, which the warp then widens in place, and those of pages that hold no multiple of 16 keys.
"""

from __future__ import annotations

from typing import Any

from precast_build.operators.attention import signature
from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Arguments, Place
from precast_build.operators.attention.templates.copies import Copier
from precast_build.operators.attention.templates.hopper_memory import (
    CONSUMER_WARPS,
    PANEL_ROW_BYTES,
    Memory,
    swizzled,
)
from precast_build.operators.attention.templates.items import Item, Items
from precast_build.operators.attention.templates.operands import byte_strides
from precast_build.operators.attention.templates.parameters import Parameters
from precast_build.operators.attention.tiling import CHUNK_BYTES, WARP, WARP_KEYS
from precast_build.operators.fixed import fp8
from precast_build.operators.fixed.conditions import choose, is_given, is_positive
from precast_build.spec.expression import Expression, combine
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_TENSOR_COPY = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
_SMALLEST_BOX = 16
_CHUNKS_AT_ONCE = 4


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
    def __init__(self, parameters: Parameters, format: Format, keys: int) -> None:
        kernel = parameters.kernel
        self.box_rows = parameters.integer("box_rows", _box_rows(keys))
        box = parameters.integer("map_box", combine("max", _box_rows(keys), _SMALLEST_BOX))
        sizes = [
            parameters.wide(f"map_{name}", combine("max", Expression(name), 1))
            for name in ("page_size", "kv_heads", "pages")
        ]
        self.maps = []
        for name in "kv":
            page, token, head = (
                parameters.wide(f"map_{name}_{axis}", combine("max", step, CHUNK_BYTES))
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
            origin, steps, _ = items.coming.steps()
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
        present = [ir.ballot(cache.has(page)) for page in pages]

        def by_rows() -> None:
            self._await_slot(phase, present)
            self._copy_rows(item.kv_head, pages, offsets, present)

        def by_boxes(maps: TensorMaps) -> None:
            corners = [
                [do.from_lane(values[key // WARP], key % WARP) for values in (offsets, pages)]
                for key in range(0, memory.keys, _SMALLEST_BOX)
            ]
            self._await_slot(phase, present)
            self._copy_boxes(maps, item.kv_head, corners)

        if (maps := self._maps) is None:
            by_rows()
            return
        is_whole = ir.all_of(*(ir.equal(word, ir.u32(ir.ALL_LANES)) for word in present))
        ir.either(ir.all_of(is_whole, maps.box_rows > 0), lambda: by_boxes(maps), by_rows)

    def _await_slot(self, phase: Value, present: list[Value]) -> None:
        ir.wait_barrier(self._memory.empty(self._slot), phase)
        ir.store("shared", self._memory.present(self._slot), present)
        ir.sync_warp()

    def _copy_boxes(self, maps: TensorMaps, kv_head: Value, corners: list[list[Value]]) -> None:
        """`corners` has the offset and the page of every key at which a box may begin."""
        memory, full = self._memory, self._memory.full(self._slot)
        tensor_map = ir.variable("map", ir.select(self._is_value, *reversed(maps.maps)), "uint64")
        with ir.when(ir.elected()):
            ir.ptx("mbarrier.arrive.expect_tx.shared.b64", full, ir.u32(memory.slot_bytes))
            for number, (offset, page) in enumerate(corners):
                key = number * _SMALLEST_BOX
                with ir.when(ir.equal((maps.box_rows - 1) & key, 0)):
                    for panel in range(memory.panels):
                        within = panel * memory.panel_bytes + key * PANEL_ROW_BYTES
                        target = ir.u32(memory.slot(self._slot) + within)
                        corner = (panel * PANEL_ROW_BYTES, offset, kv_head, page)
                        ir.ptx(_TENSOR_COPY, target, tensor_map, *corner, full)

    def _copy_rows(
        self, kv_head: Value, pages: list[Value], offsets: list[Value], present: list[Value]
    ) -> None:
        format, memory, lane = self._format, self._memory, self._thread.lane
        half = self._arguments.cache.half(self._is_value)
        layout = swizzled(memory.panel_bytes, spread=2 // format.cache_bytes)
        copier = Copier(format.row_bytes, layout, lane)
        with ir.repeat("turn", len(pages)) as turn:
            addresses = half.at(ir.choose(turn, pages), ir.choose(turn, offsets), kv_head)
            rows = memory.slot(self._slot) + turn * (WARP * PANEL_ROW_BYTES)
            copier.start(addresses, ir.choose(turn, present), rows, WARP)
        ir.ptx("cp.async.wait_all")
        if format.has_fp8_cache:
            self._widen(copier)
        ir.ptx("fence.proxy.async.shared::cta")
        ir.sync_warp()
        with ir.when(ir.equal(lane, 0)):
            ir.ptx("mbarrier.arrive.shared.b64", memory.full(self._slot))

    def _widen(self, copier: Copier) -> None:
        """Each chunk of codes lies where the first of its two wide chunks belongs."""
        cache, dtype, memory = self._format.cache, self._format.dtype, self._memory
        with ir.repeat("turn", memory.keys // WARP_KEYS) as turn:
            rows = memory.slot(self._slot) + turn * (WARP_KEYS * PANEL_ROW_BYTES)
            addresses = copier.shared_chunks(rows, WARP_KEYS)
            for first in range(0, len(addresses), _CHUNKS_AT_ONCE):
                some = addresses[first:][:_CHUNKS_AT_ONCE]
                loaded = [ir.load("shared", "codes", 4, address) for address in some]
                for address, codes in zip(some, loaded, strict=True):
                    wide = [pair for word in codes for pair in fp8.widen(cache, dtype, word)]
                    ir.store("shared", address, wide[:4])
                    ir.store("shared", address ^ CHUNK_BYTES, wide[4:])
