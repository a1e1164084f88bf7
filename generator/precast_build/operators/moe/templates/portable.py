"""The experts' kernel from sm_80 on: a block for each item, with `cp.async` and `mma.sync`."""

from __future__ import annotations

from precast_build.operators.matmul.layout import CHUNK_BYTES, SPAN_BYTES, WARP
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.resources import PIECE_BYTES
from precast_build.operators.matmul.schedule import TOKEN_BLOCK, Schedule
from precast_build.operators.matmul.templates import overlap
from precast_build.operators.matmul.templates.async_copies import ASYNC_COPY, AsyncCopyPipeline
from precast_build.operators.matmul.templates.context import Context, Work
from precast_build.operators.matmul.templates.multipliers import Mma, Sums
from precast_build.operators.matmul.templates.pipelines import Cursor
from precast_build.operators.moe.resources import (
    HALVES,
    Entries,
    block_threads,
    has_token_scales,
)
from precast_build.operators.moe.templates.entries import Entry, copy_word
from precast_build.operators.moe.templates.output import Output
from precast_build.operators.moe.templates.work import Arguments, Item, Rows, find_item
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value


def portable_kernel(kernel: ir.Function, format: Format, schedule: Schedule, dtype: str) -> None:
    arguments = Arguments(kernel, format, schedule)
    grid, threads = [arguments.token_tiles * arguments.row_tiles], block_threads(schedule)
    thread = kernel.enter(grid, threads, Entries(format, schedule).total, schedule.resident_blocks)
    context = Context(format, schedule, arguments, thread)  # type: ignore[arg-type]
    with ir.when(ir.equal(arguments.is_routed_early, 0)):
        overlap.await_previous_kernel()
    item = find_item(arguments, schedule, thread.block[0])
    with ir.when(ir.all_of(arguments.is_routed_early > 0, item.tokens > 0)):
        _prefetch_first_steps(context, arguments, item)
    overlap.await_previous_kernel()  # even without work, or this kernel could end before that one
    with ir.when(item.tokens > 0):
        entry = Entry(context, arguments)
        _fill(entry, context, arguments, item)
        pipeline, mma = _GatheringPipeline(context, arguments, item), Mma(context)
        cursor = Cursor(context, context.slice, schedule.k_slices)
        with pipeline.steps(cursor):
            mma.step(cursor.slot)
        ir.ptx("bar.sync", ir.u32(0))
        if schedule.k_slices > 1:
            _add_slices(context, mma.sums)
        with ir.when(thread.warp < schedule.row_warps):  # the first slice
            Output(context, arguments, dtype, entry, item).write(mma.sums)


def _source_row(arguments: Arguments, item: Item, token: Value) -> Value:
    """The row of x for one of the item's tokens, or -1 beyond them."""
    row = ir.variable("source_row", -1)
    with ir.when(token < item.tokens):
        listed = ir.pointer(arguments.sources + ir.i64(item.first + token) * 4)
        ir.either(
            arguments.routes > 0,
            lambda: ir.ptx("ld.global.b32", row, listed),
            lambda: ir.assign(row, ir.divide(item.first, arguments.pairs_per_source)[0]),
        )
    return row


def _fill(entry: Entry, context: Context, arguments: Arguments, item: Item) -> None:
    """These copies join the pipeline's first group."""
    index, threads = context.thread.index, block_threads(context.schedule)
    entry.copy_row_terms(item, index, threads)

    def name_own_pair() -> None:
        with ir.when(ir.equal(index, 0)):
            ir.store("shared", entry.address + entry.offsets.pairs, [ir.u32(item.first)])

    ir.either(arguments.routes > 0, lambda: entry.copy_pairs(item, index, threads), name_own_pair)
    if has_token_scales(context.format):
        with ir.loop("token", index, item.tokens, threads) as token:
            entry.copy_token_scale(token, _source_row(arguments, item, token))


def _tile_source(
    context: Context, arguments: Arguments, item: Item, half: int, plane: int
) -> tuple[Value, Value]:
    """The address of one of the warp's two tiles at the first step, and whether it exists."""
    rows = Rows(arguments, context.schedule, item.expert, item.row_tile)
    tile, planes = ir.variable("tile", rows.tile(context.row_warp, half)), context.layout.planes
    within_step = ir.i64(arguments.tiles) * sum(planes[:plane]) + ir.i64(tile) * planes[plane]
    return rows.matrix(half) + within_step, tile < arguments.tiles


def _prefetch_first_steps(context: Context, arguments: Arguments, item: Item) -> None:
    steps = ceil_div(overlap.PREFETCH_BYTES, context.memory.weight_slot_bytes)
    stop, slices = ir.minimum(arguments.steps, steps), context.schedule.k_slices
    with ir.when(ir.equal(context.thread.lane, 0)):
        for half in range(HALVES):
            source, exists = _tile_source(context, arguments, item, half, plane=0)
            with ir.when(exists), ir.loop("step", context.slice, stop, slices) as step:
                address = source + ir.i64(step) * arguments.step_bytes
                overlap.prefetch_to_l2(address, context.layout.planes[0])
    ir.sync_warp()


class _GatheringPipeline(AsyncCopyPipeline):
    """Each warp copies its own two tiles, and a slice's warps share the rows of x."""

    def __init__(self, context: Context, arguments: Arguments, item: Item) -> None:
        schedule, lane = context.schedule, context.thread.lane
        self._context, self._arguments = context, arguments
        self._work = Work(0, 0, ir.i32(0), arguments.steps)
        self._threads = schedule.row_warps * WARP
        self._member = ir.variable("member", context.row_warp * WARP + lane)
        self._x_step_bytes = context.layout.spans * SPAN_BYTES
        chunks_per_token = self._x_step_bytes // CHUNK_BYTES
        self._token, self._chunk = ir.divide(self._member, chunks_per_token)
        self._turns = range(0, schedule.tokens, self._threads // chunks_per_token)
        self._rows = [_source_row(arguments, item, self._token + first) for first in self._turns]
        self._filled = Cursor(context, context.slice, schedule.k_slices)
        self._step = ir.variable("step", context.slice)
        within_row = ir.i64(self._step * self._x_step_bytes + self._chunk * CHUNK_BYTES)
        self._x = ir.variable("x_source", arguments.x + within_row, "int64")
        self._weights, self._exists = [], []  # by plane, and then by half
        for plane in range(len(context.layout.planes)):
            for half in range(HALVES):
                source, exists = _tile_source(context, arguments, item, half, plane)
                source += ir.i64(self._step) * arguments.step_bytes + ir.i64(lane * CHUNK_BYTES)
                self._weights.append(ir.variable("weight_source", source, "int64"))
                self._exists.append(exists)
        self._x_scales = None
        firsts = range(0, schedule.tokens, self._threads)
        self._scaled_rows = {
            first: _source_row(arguments, item, self._member + first)
            for first in (firsts if context.format.activation_group_size else ())
        }
        with ir.repeat("stage", schedule.stages - 1):
            self._fill()

    def _copy_weights(self, plane: int) -> None:
        context, offset = self._context, self._context.thread.lane * CHUNK_BYTES
        tile_bytes = context.layout.planes[plane]
        first = context.weight_slot(self._filled.slot, plane, context.share.first_tile)
        target = ir.variable("target", first + offset)
        for half in range(HALVES):
            source, exists = (
                items[plane * HALVES + half] for items in (self._weights, self._exists)
            )
            for start in range(0, tile_bytes, WARP * CHUNK_BYTES):
                with ir.when(ir.all_of(exists, offset + start < tile_bytes)):
                    place = ir.u32(target + half * tile_bytes + start)
                    ir.ptx(ASYNC_COPY, place, ir.pointer(source + start), CHUNK_BYTES)

    def _copy_x(self) -> None:
        """Slots without a token are left as they are; columns past K are filled with zeros."""
        context, arguments, layout = self._context, self._arguments, self._context.layout
        slot, tokens = self._filled.slot, context.schedule.tokens
        column = self._step * layout.step_columns + self._chunk * layout.column_multiple
        size = ir.variable(
            "size", ir.u32(ir.select(column < arguments.k, CHUNK_BYTES, 0)), "uint32"
        )
        span = context.x_slot(slot) + self._chunk // 8 * (tokens * SPAN_BYTES)
        for first, row in zip(self._turns, self._rows, strict=True):
            token = self._token + first
            with ir.when(row >= 0):
                target = span + token * SPAN_BYTES + (self._chunk % 8 ^ token % 8) * CHUNK_BYTES
                source = self._x + ir.i64(row) * ir.i64(arguments.x_stride)
                ir.ptx(ASYNC_COPY, ir.u32(target), ir.pointer(source), CHUNK_BYTES, size)
        for first, row in self._scaled_rows.items():
            with ir.when(row >= 0):
                scales = arguments.x_scale + ir.i64(row) * ir.i64(arguments.x_scale_stride)
                target = context.x_scale_slot(slot) + (self._member + first) * 4
                copy_word(target, scales + ir.i64(self._step * 4))


def _add_slices(context: Context, sums: Sums) -> None:
    """The first slice adds the others' sums to its own, in order. This overwrites the ring."""
    schedule, dtype = context.schedule, context.sum_dtype
    blocks = range(schedule.tokens // TOKEN_BLOCK)
    pieces = [tile[4 * block :][:4] for block in blocks for tile in sums]

    def inbox(piece: int, k_slice: Value) -> Value:
        index = (piece * schedule.k_slices + k_slice) * schedule.row_warps + context.row_warp
        return context.thread.shared + index * PIECE_BYTES + context.thread.lane * 16

    with ir.when(context.slice > 0):
        for piece, values in enumerate(pieces):
            ir.store("shared", inbox(piece, context.slice), values, dtype)
    ir.ptx("bar.sync", ir.u32(0))
    with ir.when(ir.equal(context.slice, 0)):
        for k_slice in range(1, schedule.k_slices):
            for piece, totals in enumerate(pieces):
                parts = ir.load("shared", "parts", 4, inbox(piece, k_slice), dtype)
                for total, part in zip(totals, parts, strict=True):
                    ir.assign(total, total + part)
