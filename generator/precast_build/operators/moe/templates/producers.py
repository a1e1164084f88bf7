"""The warps of a persistent block that fill its slots with weights and with rows of x."""

from __future__ import annotations

from contextlib import ExitStack

from precast_build.operators.matmul.layout import CHUNK_BYTES, SPAN_BYTES, WARP
from precast_build.operators.matmul.schedule import WARPGROUP_WARPS
from precast_build.operators.matmul.templates import overlap
from precast_build.operators.matmul.templates.async_copies import ASYNC_COPY
from precast_build.operators.matmul.templates.context import Context
from precast_build.operators.matmul.templates.pipelines import BULK_COPY, Cursor, TmaPipeline
from precast_build.operators.moe import resources
from precast_build.operators.moe.resources import HALVES
from precast_build.operators.moe.templates.entries import Entry, copy_word
from precast_build.operators.moe.templates.queue import COPIES_ARRIVE, Queue
from precast_build.operators.moe.templates.work import (
    Arguments,
    Rows,
    offset_by,
)
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_GATHERERS = 2 * WARP  # threads
_SPAN_CHUNKS = SPAN_BYTES // CHUNK_BYTES
_TOKENS_AT_ONCE = _GATHERERS // _SPAN_CHUNKS
# The turns before which the gather leaves a tile that has no more tokens.
_EXITS = (2, 4, 8, 12, 16)
_GUESSED_BYTES = 104 * 1024  # for each SM: about what memory delivers during the sort


class GatheringPipeline(TmaPipeline):
    """The consumers' side is the matmul's. The ring runs on from one item into the next."""

    def __init__(self, context: Context, arguments: Arguments) -> None:
        self._context, self._arguments = context, arguments
        self._runs = context.schedule.row_warps // WARPGROUP_WARPS * HALVES  # of adjacent tiles
        self._fetchers = self._runs * len(context.layout.planes)  # lanes

    def open_slots(self) -> None:
        writers, readers = self._fetchers + _GATHERERS, self._context.schedule.row_warps * WARP
        for slot in range(self._context.memory.slots):
            ir.ptx("mbarrier.init.shared.b64", self._full(slot), ir.u32(writers))
            ir.ptx("mbarrier.init.shared.b64", self._empty(slot), ir.u32(readers))

    def fetch_weights(self, queue: Queue) -> None:
        """A lane copies one run of one plane. It need not wait for the previous kernel itself."""
        context, arguments, planes = self._context, self._arguments, self._context.layout.planes
        plane, run = ir.divide(context.thread.lane, self._runs)
        team, half = ir.divide(run, HALVES)
        tile_bytes = ir.variable("tile_bytes", ir.choose(plane, planes))
        cursor, policy = Cursor(context, 0, 1), _weights_policy(arguments)

        def own_run(expert: Value, row_tile: Value) -> tuple[Value, Value]:
            """Its address at the first step, and its bytes."""
            rows = Rows(arguments, context.schedule, expert, row_tile)
            first = ir.variable("first", rows.tile(team, half))
            count = ir.maximum(ir.minimum(arguments.tiles - first, WARPGROUP_WARPS), 0)
            size = ir.variable("size", ir.u32(count * tile_bytes), "uint32")
            earlier_plane = ir.i64(ir.select(plane > 0, arguments.tiles, 0)) * planes[0]
            start = rows.matrix(half) + earlier_plane + ir.i64(first) * ir.i64(tile_bytes)
            return ir.variable("source", start, "int64"), size

        # Memory would idle during the sort. If each expert gets one tile, this guess is right.
        expert, row_tile = ir.divide(context.thread.block[0], arguments.row_tiles)
        is_fetcher = context.thread.lane < self._fetchers
        with ir.when(ir.all_of(expert < arguments.likely_experts, is_fetcher)):
            self._prefetch(*own_run(expert, row_tile))
        ir.sync_warp()
        with queue.items() as (_, item):
            source, size = own_run(item.expert, item.row_tile)
            with ir.repeat("step", arguments.steps) as step:
                queue.ask_for_next(step)
                ir.wait_barrier(self._empty(cursor.slot), cursor.phase ^ 1)
                with ir.when(is_fetcher):
                    self._fetch(cursor.slot, plane, run, source, size, policy)
                ir.sync_warp()
                ir.assign(source, source + arguments.step_bytes)
                cursor.advance()

    def _prefetch(self, source: Value, size: Value) -> None:
        arguments, memory = self._arguments, self._context.memory
        steps = _GUESSED_BYTES // (memory.weight_slot_bytes * memory.schedule.resident_blocks)
        with (
            ir.when(size > ir.u32(0)),
            ir.loop("step", 0, ir.minimum(arguments.steps, steps)) as step,
        ):
            overlap.prefetch_to_l2(source + ir.i64(step) * arguments.step_bytes, size)

    def _fetch(
        self, slot: Value, plane: Value, run: Value, source: Value, size: Value, policy: Value
    ) -> None:
        context, full = self._context, self._full(slot)
        planes = range(len(context.layout.planes))
        targets = [context.weight_slot(slot, number, run * WARPGROUP_WARPS) for number in planes]
        ir.ptx("mbarrier.arrive.expect_tx.shared.b64", full, size)
        with ir.when(size > ir.u32(0)):
            target = ir.u32(ir.choose(plane, targets))
            ir.ptx(f"{BULK_COPY}.L2::cache_hint", target, ir.pointer(source), size, full, policy)

    def gather_x(self, queue: Queue, member: Value) -> None:
        """As in CUTLASS's kernels of this kind, the barrier alone hands the copies to `wgmma`."""
        context, arguments = self._context, self._arguments
        overlap.await_previous_kernel()
        member, cursor = ir.variable("member", member), Cursor(context, 0, 1)
        with queue.items() as (entry, item):
            if resources.has_token_scales(context.format):  # They arrive with the first step.
                with ir.loop("token", member, item.tokens, _GATHERERS) as token:
                    entry.copy_token_scale(token, entry.source_row(token))
            gather = _Gather(context, arguments, entry, item.tokens, member)
            with ir.repeat("step", arguments.steps) as step:
                ir.wait_barrier(self._empty(cursor.slot), cursor.phase ^ 1)
                gather.copy(step, cursor.slot)
                ir.ptx(COPIES_ARRIVE, self._full(cursor.slot))
                cursor.advance()
        ir.ptx("cp.async.wait_all")


class _Gather:
    """One thread's chunk of every eighth token of an item.

    These two warps must keep up with the tensor cores, so each row's place stays in a register.
    """

    def __init__(
        self, context: Context, arguments: Arguments, entry: Entry, tokens: Value, member: Value
    ) -> None:
        self._context, self._arguments, self._tokens = context, arguments, tokens
        self._member, tile_tokens = member, context.schedule.tokens
        first, self._chunk = ir.divide(member, _SPAN_CHUNKS)
        self._remaining = ir.variable("remaining", tokens - first)
        self._target = first * SPAN_BYTES + (self._chunk ^ first) * CHUNK_BYTES
        self._span_bytes = ir.variable("span_bytes", _width_for(context, tokens) * SPAN_BYTES)
        chunks = ir.u32(arguments.x_stride // CHUNK_BYTES)
        self._row_chunks = [
            ir.variable("start", ir.u32(entry.source_row(first + later)) * chunks, "uint32")
            for later in range(0, tile_tokens, _TOKENS_AT_ONCE)
        ]
        scaled = range(0, tile_tokens, _GATHERERS) if context.format.activation_group_size else ()
        self._scaled_rows = {later: entry.source_row(member + later) for later in scaled}

    def copy(self, step: Value, slot: Value) -> None:
        """Slots without a token are left as they are; columns past K are filled with zeros."""
        context, arguments, layout = self._context, self._arguments, self._context.layout
        for span in range(layout.spans):
            chunk = (step * layout.spans + span) * _SPAN_CHUNKS + self._chunk
            source = ir.variable("source", arguments.x + ir.i64(chunk * CHUNK_BYTES), "int64")
            is_inside = chunk * layout.column_multiple < arguments.k
            size = ir.variable("size", ir.u32(ir.select(is_inside, CHUNK_BYTES, 0)), "uint32")
            target = context.x_slot(slot) + self._span_bytes * span + self._target
            self._copy_span(ir.variable("target", target), source, size)
        for later, row in self._scaled_rows.items():
            source = offset_by(arguments.x_scale + ir.i64(step * 4), row, arguments.x_scale_stride)
            with ir.when(self._member + later < self._tokens):
                copy_word(context.x_scale_slot(slot) + (self._member + later) * 4, source)

    def _copy_span(self, target: Value, source: Value, size: Value) -> None:
        with ExitStack() as remaining_turns:
            for turn, start in enumerate(self._row_chunks):
                token = turn * _TOKENS_AT_ONCE
                if turn in _EXITS:
                    remaining_turns.enter_context(ir.when(self._tokens > token))
                address = ir.pointer(offset_by(source, start, CHUNK_BYTES))
                place = ir.u32(target + token * SPAN_BYTES)
                with ir.when(self._remaining > token):
                    ir.ptx(ASYNC_COPY, place, address, CHUNK_BYTES, size)


def _weights_policy(arguments: Arguments) -> Value:
    """Weights that are read once should not push x and the results out of L2."""
    once, often = (
        ir.compute(f"createpolicy.fractional.L2::{name}.b64", "uint64")
        for name in ("evict_first", "evict_normal")
    )
    return ir.variable("policy", ir.select(arguments.streams_weights > 0, once, often), "uint64")


def _width_for(context: Context, tokens: Value) -> Value:
    *narrower, width = resources.widths(context.format, context.schedule)
    for candidate in reversed(narrower):
        width = ir.select(tokens <= candidate, candidate, width)
    return width
