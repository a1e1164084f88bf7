"""Adds up the partial sums of a block's K slices and of a cluster's blocks, in a fixed order.

A *piece* is one tile by one token block. Piece p belongs to block `p % split` of the cluster.
Every warp posts its pieces to their owners' inboxes, laid out as

    float32 [p // split][source block][source slice][32 lanes][4]

and each owner adds its sources from first to last, so results repeat bit for bit.
"""

from __future__ import annotations

from precast_build.kernels.layout import TILE_ROWS, ceil_div
from precast_build.kernels.schedule import PIECE_BYTES, TOKEN_BLOCK, WARP
from precast_build.kernels.templates import epilogue, ir, numbers
from precast_build.kernels.templates.context import Context, Work
from precast_build.kernels.templates.ir import Value
from precast_build.kernels.templates.multipliers import Sums

ASYNC_STORE = "st_async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
RECIPROCAL_BITS = 16


class Split:
    """The cluster that shares a tile's K. Templates without clusters have a split of one."""

    def __init__(self, size: Value = 1, rank: Value = 0, reciprocal: Value = None) -> None:
        self.size, self.rank, self.reciprocal = size, rank, reciprocal

    def quotient(self, count: Value) -> Value:
        """`count // size`, exact up to 2**13, which is more than any block has pieces."""
        return count * self.reciprocal >> RECIPROCAL_BITS


class ReducedOutput:
    def __init__(self, context: Context, work: Work, split: Split) -> None:
        self._context, self._work, self._split = context, work, split
        self._threads = context.schedule.consumer_warps * WARP
        self._terms = {}
        for first in range(0, context.schedule.rows, self._threads):
            row = ir.minimum(first + context.thread.index, context.schedule.rows - 1)
            self._terms[first] = epilogue.fetch_row_terms(context, work.first_tile * TILE_ROWS + row)

    def write(self, sums: Sums) -> None:
        context = self._context
        for first, terms in self._terms.items():
            row = first + context.thread.index
            with ir.when(row < context.schedule.rows):
                ir.store("shared", self._terms_of(row), [numbers.as_bits(terms.scale), terms.bias])
        tokens = ir.minimum(context.arguments.m - self._work.first_token, context.schedule.tokens)
        pieces = ir.variable("pieces", ceil_div(tokens, TOKEN_BLOCK) * context.schedule.tiles)
        ir.sync_threads(0, self._threads)  # the inbox overwrites the ring
        if context.schedule.can_split:
            ir.either(
                self._split.size > 1,
                lambda: self._post_in_cluster(sums, pieces),
                lambda: self._post_in_block(sums),
            )
        else:
            self._post_in_block(sums)
        self._collect(pieces)

    def _terms_of(self, row: Value) -> Value:
        return self._context.thread.shared + self._context.memory.row_terms + row * 8

    def _inbox(self, place: Value, source_block: Value, source_slice: Value, split: Value) -> Value:
        context = self._context
        index = (place * split + source_block) * context.schedule.k_slices + source_slice
        return context.thread.shared + index * PIECE_BYTES + context.thread.lane * 16

    def _pieces(self, sums: Sums) -> list[tuple[Value, list[Value]]]:
        """Numbered token block by token block, so that those past M come last."""
        schedule = self._context.schedule
        return [
            (block * schedule.tiles + self._context.warp_tile + tile, sums[tile][4 * block :][:4])
            for block in range(schedule.token_blocks)
            for tile in range(schedule.warp_tiles)
        ]

    def _post_in_block(self, sums: Sums) -> None:
        for piece, values in self._pieces(sums):
            ir.store("shared", self._inbox(piece, 0, self._context.slice, 1), values, "float32")
        ir.sync_threads(0, self._threads)

    def _post_in_cluster(self, sums: Sums, pieces: Value) -> None:
        """Asynchronous stores count their own bytes, which spares two GPU-wide memory fences."""
        context, split = self._context, self._split
        barrier = context.inbox_barrier()
        # Waits for every thread of the cluster but the producers, which exit.
        ir.ptx("barrier.cluster.arrive.relaxed.aligned")
        with ir.when(ir.equal(context.thread.index, 0)):
            owned = split.quotient(pieces - split.rank + split.size - 1)
            expected = owned * split.size * (context.schedule.k_slices * PIECE_BYTES)
            ir.ptx("mbarrier.arrive.expect_tx.shared.b64", barrier, ir.u32(expected))
        ir.ptx("barrier.cluster.wait.aligned")
        for piece, values in self._pieces(sums):
            with ir.when(piece < pieces):
                place = ir.variable("place", split.quotient(piece))
                local = ir.u32(self._inbox(place, split.rank, context.slice, split.size))
                owner = ir.u32(piece - place * split.size)
                target, counter = (
                    ir.compute("mapa.shared::cluster.u32", "uint32", address, owner)
                    for address in (local, barrier)
                )
                ir.ptx(ASYNC_STORE, target, *values, counter)
        ir.wait_barrier(barrier, 0)

    def _collect(self, pieces: Value) -> None:
        context, work, split = self._context, self._work, self._split
        schedule = context.schedule
        place = ir.variable("place", context.thread.warp)
        first = place * split.size + split.rank
        with ir.loop("piece", first, pieces, schedule.consumer_warps * split.size) as piece:
            block, tile = ir.divide(piece, schedule.tiles)
            row = ir.variable("row", epilogue.lane_row(context, tile))
            words = ir.load("shared", "terms", 4, self._terms_of(row))
            totals = [ir.variable("total", ir.f32(0), "float32") for _ in range(4)]
            with ir.repeat("source", split.size) as source:
                for k_slice in range(schedule.k_slices):
                    address = self._inbox(place, source, k_slice, split.size)
                    parts = ir.load("shared", "parts", 4, address, "float32")
                    for total, part in zip(totals, parts, strict=True):
                        ir.assign(total, total + part)
            terms = [epilogue.RowTerms(numbers.as_float(words[i]), words[i + 1]) for i in (0, 2)]
            token = epilogue.lane_token(context, work.first_token + block * TOKEN_BLOCK)
            epilogue.PairWriter(context, work.first_tile * TILE_ROWS + row, token, terms).write(totals)
            ir.assign(place, place + schedule.consumer_warps)
