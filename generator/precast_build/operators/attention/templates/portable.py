"""The kernel for prompts from sm_80 on, with `cp.async` and `mma.sync`.

Each warp has 16 rows. Half of the warps copy a step's values while all multiply by its keys, and
the other half copy the next keys while all multiply by the values.
"""

from __future__ import annotations

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Arguments, Place
from precast_build.operators.attention.templates.copies import Copier, Layout
from precast_build.operators.attention.templates.items import LOCKER_BYTES, Division, Item, Items
from precast_build.operators.attention.templates.parameters import Parameters
from precast_build.operators.attention.templates.pieces import Pieces
from precast_build.operators.attention.templates.sequences import Row, zero_spare_tokens
from precast_build.operators.attention.templates.softmax import Finish, Softmax
from precast_build.operators.attention.templates.warp_products import (
    WarpProducts,
    query_pitch,
    tile_bytes,
)
from precast_build.operators.attention.tiling import (
    CHUNK_BYTES,
    WARP,
    WARP_KEYS,
    WARP_ROWS,
    portable_warps,
)
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value


class _Prompts:
    def __init__(self, kernel: ir.Function, format: Format) -> None:
        parameters = Parameters(kernel)
        self._format, self._arguments = format, Arguments(parameters, format.cache_bytes)
        self._warps = portable_warps(format)
        self._tiles = self._warps // 2  # of keys, in a step
        self._keys, self._rows = self._tiles * WARP_KEYS, self._warps * WARP_ROWS
        self._division = Division(parameters, self._rows, self._keys)
        self._blocks = self._division.blocks
        self._tile_bytes = tile_bytes(format)
        queries = self._warps * self._tile_bytes
        present = queries + self._rows * query_pitch(format)
        lockers, threads = present + CHUNK_BYTES, self._warps * WARP
        thread = kernel.enter([self._blocks], threads, lockers + threads * LOCKER_BYTES)
        self._locker = thread.shared + lockers + thread.index * LOCKER_BYTES
        self._thread, self._present = thread, thread.shared + present
        self._queries = thread.shared + queries + thread.warp * WARP_ROWS * query_pitch(format)

    def run(self) -> None:
        arguments, thread = self._arguments, self._thread
        do.await_previous_kernel()
        items = Items(arguments, self._division, thread, self._locker)
        with ir.count_while("item", items.has_more()):
            self._attend(items.coming)
            items.advance()
        warp, warps = thread.block[0] * self._warps + thread.warp, self._blocks * self._warps
        zero_spare_tokens(arguments, items.span(), self._format.head_size, warp, warps, thread.lane)

    def _attend(self, item: Item) -> None:
        format, thread, sequence = self._format, self._thread, item.sequence
        first_row = ir.variable("first_row", item.first_row + thread.warp * WARP_ROWS)
        self._copy_queries(item, first_row)
        first_key, steps, piece_count = item.steps()
        first, stop = sequence.reach()
        copies_keys, copies_values = thread.warp < self._tiles, thread.warp >= self._tiles
        own_key = (thread.warp & (self._tiles - 1)) * WARP_KEYS + (thread.lane & (WARP_KEYS - 1))

        def find(key: Value) -> Place:
            place = key + own_key
            is_wanted = ir.all_of(place >= first, place < stop)
            return Place(self._arguments, sequence.number, place, is_wanted)

        coming, half = find(first_key), self._arguments.cache.half(copies_values)
        copier = Copier(format.row_bytes, Layout.dense(format.row_bytes), thread.lane)

        def copy(next_key: Value) -> None:
            """A warp that copies keys also says which of them the cache holds."""
            page, tile = coming.page(), thread.shared + thread.warp * self._tile_bytes
            present = ir.ballot(self._arguments.cache.has(page))
            copier.start(half.at(page, coming.offset, item.kv_head), present, tile, WARP_KEYS)
            with ir.when(copies_keys):
                address = ir.u32(self._present + thread.warp * 2)
                ir.ptx("st.shared.b16", address, ir.cast("uint16", present))
            coming.become(find(next_key))

        with ir.when(copies_keys):
            copy(first_key + self._keys)
        softmax = Softmax(format, sequence, item.kv_head, first_row, thread.lane)
        products = WarpProducts(format, self._queries, thread.lane)
        with ir.repeat("step", steps) as step:
            self._await_copies()
            with ir.when(copies_values):
                copy(first_key + self._keys)
            present = ir.load("shared", "present", self._keys // WARP, self._present)
            scores = products.scores(thread.shared, self._tiles)
            factor = softmax.scale(scores)
            with ir.when(softmax.hides_any(first_key, self._keys, present)):
                softmax.hide(scores, first_key, present)
            softmax.exponentiate(scores, factor)
            softmax.shrink(products.sums)
            self._await_copies()
            ir.assign(first_key, first_key + self._keys)
            with ir.when(ir.all_of(copies_keys, step + 1 < steps)):
                copy(first_key + self._keys)
            products.add_values(thread.shared + self._tiles * self._tile_bytes, scores)
        pieces = Pieces(format, self._division.scratch, thread, self._warps)

        def store() -> None:
            pieces.absorb(piece_count - 1, softmax, products.sums)
            self._store(item, first_row, softmax, products)

        ir.either(item.piece > 0, lambda: pieces.hand_over(softmax, products.sums), store)

    def _await_copies(self) -> None:
        ir.ptx("cp.async.wait_all")
        ir.sync_threads(0, self._warps * WARP)

    def _copy_queries(self, item: Item, first_row: Value) -> None:
        format, lane = self._format, self._thread.lane
        row = Row.of(item.sequence, item.kv_head, first_row + lane)
        copier = Copier(format.head_size * 2, Layout.padded(query_pitch(format)), lane)
        addresses, existing = row.address_in(self._arguments.q), ir.ballot(row.is_live)
        copier.start(addresses, existing, self._queries, WARP_ROWS)

    def _store(
        self, item: Item, first_row: Value, softmax: Softmax, products: WarpProducts
    ) -> None:
        for half, total in enumerate(softmax.row_totals()):
            number = first_row + (self._thread.lane >> 2) + 8 * half
            row = Row.of(item.sequence, item.kv_head, number)
            with ir.when(row.is_live):
                finish = Finish(self._format, self._arguments, row, item.kv_head)
                finish.take(softmax.peaks[half], total)
                address = row.address_in(self._arguments.y)
                for column, sums in products.runs(half):
                    ir.store("global", address + ir.i64(column * 2), finish.words(sums))


def portable_kernel(kernel: ir.Function, format: Format) -> None:
    _Prompts(kernel, format).run()
