"""Load pipelines. Each K slice has a ring of slots, and a slot holds one step of x and weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from precast_build.kernels.layout import (
    CHUNK_BYTES,
    HALF_COLUMNS,
    STEP_COLUMNS,
    X_COLUMN_MULTIPLE,
    X_ROW_BYTES,
    ceil_div,
)
from precast_build.kernels.schedule import WARP
from precast_build.kernels.templates import ir
from precast_build.kernels.templates.context import Context, Work
from precast_build.kernels.templates.ir import Value

BULK_COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
TENSOR_COPY = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
ASYNC_COPY = "cp.async.cg.shared.global"
OPENING_BARRIER = 1
READ_ONCE_TOKENS = 64  # such tiles are for small M, where no weight is needed twice


class Cursor:
    """Walks over every `stride`-th slot of the ring, and counts the laps' parity."""

    def __init__(self, context: Context, first: Value, stride: int) -> None:
        self._slots, self._stride = context.memory.slots, stride
        self.slot, self.phase = ir.variable("slot", first), ir.variable("phase", 0)

    def advance(self) -> None:
        ir.assign(self.slot, self.slot + self._stride)
        with ir.when(self.slot >= self._slots):
            ir.assign(self.slot, self.slot - self._slots)
            ir.assign(self.phase, self.phase ^ 1)


class TmaPipeline:
    """Hopper: producer warps fill the slots through the copy engine, and mbarriers hand them over.

    Weights need no tensor map, so they start to flow before any descriptor has been fetched.
    """

    def __init__(self, context: Context, x_map: Value) -> None:
        self._context, self._x_map = context, x_map
        schedule = context.schedule
        # Each slot must always be filled by the same warp, so that its laps stay in order.
        counts = range(1, schedule.producer_warps + 1)
        self.producers = max(count for count in counts if schedule.k_slices % count == 0)

    def open(self, producer: Value) -> None:
        """Each producer warp sets up its own slots' barriers, and does not wait for the others."""
        context = self._context
        with ir.when(producer < self.producers), ir.when(ir.elected()):
            ir.ptx("prefetch.tensormap", self._x_map)
            for first in range(0, context.memory.slots, self.producers):
                readers = ir.u32(context.schedule.row_warps * WARP)
                ir.ptx("mbarrier.init.shared.b64", self._full(first + producer), ir.u32(1))
                ir.ptx("mbarrier.init.shared.b64", self._empty(first + producer), readers)
            if context.schedule.can_split:
                with ir.when(ir.equal(producer, 0)):
                    writers = ir.u32(context.schedule.consumer_warps * WARP)
                    ir.ptx("mbarrier.init.shared.b64", context.inbox_barrier(), writers)
            ir.ptx("fence.mbarrier_init.release.cluster")
        ir.sync_warp()
        ir.ptx("bar.arrive", ir.u32(OPENING_BARRIER), ir.u32(context.schedule.threads))

    def await_opening(self) -> None:
        ir.sync_threads(OPENING_BARRIER, self._context.schedule.threads)

    def _full(self, slot: Value) -> Value:
        return ir.u32(self._context.thread.shared + self._context.memory.barriers + slot * 8)

    def _empty(self, slot: Value) -> Value:
        return self._full(slot + self._context.memory.slots)

    def produce(self, work: Work, producer: Value, cursor: Cursor) -> None:
        context = self._context
        weight_bytes = ir.variable("weight_bytes", context.weight_bytes(work))
        copy, policy = BULK_COPY, []
        if context.schedule.tokens <= READ_ONCE_TOKENS:
            copy += ".L2::cache_hint"
            policy = [ir.compute("createpolicy.fractional.L2::evict_first.b64", "uint64")]
        with ir.loop("step", work.first_step + producer, work.stop_step, self.producers) as step:
            full = self._full(cursor.slot)
            ir.wait_barrier(self._empty(cursor.slot), cursor.phase ^ 1)
            expected = ir.u32(weight_bytes + context.arguments.tile_tokens * (STEP_COLUMNS * 2))
            ir.ptx("mbarrier.arrive.expect_tx.shared.b64", full, expected)
            source = ir.pointer(context.weight_source(work, step))
            target = ir.u32(context.weight_slot(cursor.slot))
            ir.ptx(copy, target, source, ir.u32(weight_bytes), full, *policy)
            for half in range(2):
                target = ir.u32(
                    context.x_slot(cursor.slot) + half * context.schedule.tokens * X_ROW_BYTES
                )
                corner = (step * STEP_COLUMNS + half * HALF_COLUMNS, work.first_token)
                ir.ptx(TENSOR_COPY, target, self._x_map, *corner, full)
            cursor.advance()

    @contextmanager
    def steps(self, work: Work, cursor: Cursor) -> Iterator[Value]:
        """The consumer's loop over its slice's steps. The body must `release` each slot."""
        context = self._context
        with ir.repeat("turn", _turns(context, work)) as turn:
            ir.wait_barrier(self._full(cursor.slot), cursor.phase)
            yield turn
            cursor.advance()

    def release(self, slot: Value) -> None:
        # Without the fence the copy engine can overwrite a slot that a load has yet to read.
        ir.ptx("fence.proxy.async.shared::cta")
        ir.ptx("mbarrier.arrive.shared.b64", self._empty(slot))


def _turns(context: Context, work: Work) -> Value:
    """How many of the work's steps fall to this warp's slice."""
    slices = context.schedule.k_slices
    steps = ir.maximum(work.stop_step - work.first_step, 0)
    return ir.variable("turns", ir.divide(steps - context.slice + (slices - 1), slices)[0])


class AsyncCopyPipeline:
    """sm_80 and later: the warps of a slice fill their own slots with `cp.async`."""

    def __init__(self, context: Context, x: Value, work: Work) -> None:
        self._context, self._work = context, work
        arguments = context.arguments
        self._threads = context.schedule.row_warps * WARP
        self._member = ir.variable("member", context.row_warp * WARP + context.thread.lane)
        self._weight_bytes = ir.variable("weight_bytes", context.weight_bytes(work))
        self._tokens = ir.variable("tokens", context.tokens(work))
        self._chunks_per_token = STEP_COLUMNS * 2 // CHUNK_BYTES
        self._token, self._chunk = ir.divide(self._member, self._chunks_per_token)
        row = ir.i64(work.first_token + self._token) * arguments.x_stride * 2
        self._x = ir.variable("x_row", x + row + ir.i64(self._chunk * CHUNK_BYTES), "int64")
        self._filled = Cursor(context, context.slice, context.schedule.k_slices)
        self._step = ir.variable("step", work.first_step + context.slice)
        with ir.repeat("stage", context.schedule.stages - 1):
            self._fill()

    def _fill(self) -> None:
        with ir.when(self._step < self._work.stop_step):
            self._copy_x()
            self._copy_weights()
        ir.ptx("cp.async.commit_group")
        ir.assign(self._step, self._step + self._context.schedule.k_slices)
        self._filled.advance()

    def _copy_weights(self) -> None:
        context, offset = self._context, self._member * CHUNK_BYTES
        source = context.weight_source(self._work, self._step) + ir.i64(offset)
        source = ir.variable("source", source, "int64")
        target = ir.variable("target", context.weight_slot(self._filled.slot) + offset)
        for start in range(0, context.memory.weight_slot_bytes, self._threads * CHUNK_BYTES):
            with ir.when(offset + start < self._weight_bytes):
                operands = ir.u32(target + start), ir.pointer(source + start)
                ir.ptx(ASYNC_COPY, *operands, CHUNK_BYTES)

    def _copy_x(self) -> None:
        """Tokens past M are left as they are; columns past K are filled with zeros."""
        context, tokens = self._context, self._context.schedule.tokens
        inside = self._step * STEP_COLUMNS + self._chunk * X_COLUMN_MULTIPLE < context.arguments.k
        size = ir.variable("size", ir.u32(ir.select(inside, CHUNK_BYTES, 0)), "uint32")
        source = ir.variable("source", self._x + ir.i64(self._step) * (STEP_COLUMNS * 2), "int64")
        half = context.x_slot(self._filled.slot) + self._chunk // 8 * (tokens * X_ROW_BYTES)
        tokens_at_once = self._threads // self._chunks_per_token
        for turn in range(ceil_div(tokens, tokens_at_once)):
            token = self._token + turn * tokens_at_once
            with ir.when(token < self._tokens):
                target = half + token * X_ROW_BYTES + (self._chunk % 8 ^ token % 8) * CHUNK_BYTES
                ir.ptx(ASYNC_COPY, ir.u32(target), ir.pointer(source), CHUNK_BYTES, size)
            ir.assign(source, source + context.arguments.x_stride * (2 * tokens_at_once))

    @contextmanager
    def steps(self, cursor: Cursor) -> Iterator[None]:
        context = self._context
        with ir.repeat("turn", _turns(context, self._work)):
            ir.ptx("cp.async.wait_group", context.schedule.stages - 2)
            if self._threads == WARP:
                ir.sync_warp()
            else:
                ir.sync_threads(context.slice + 1, self._threads)
            self._fill()
            yield
            cursor.advance()
        ir.ptx("cp.async.wait_group", 0)
