"""Hopper's load pipeline. Each K slice has a ring of slots, and a slot holds one step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from precast_build.operators.matmul.layout import SPAN_BYTES, WARP
from precast_build.operators.matmul.templates.context import Context, Work
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

BULK_COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
TENSOR_COPY = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
OPENING_BARRIER = 1
READ_ONCE_TOKENS = 64  # such tiles are for small M, where no weight is needed twice

# A loop or a branch on the GPU that gives a block work, with the context of that work's tile.
Phase = tuple[Context, Callable[[], AbstractContextManager[Work]]]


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


class XScales:
    """Copies x's scales of every `stride`-th step, one at a time, so that any strides will do."""

    def __init__(
        self, context: Context, work: Work, step: Value, stride: int, member: Value, threads: int
    ) -> None:
        self._context, self._member = context, member
        self._firsts, self._tokens = (
            range(0, context.schedule.tokens, threads),
            context.tokens(work),
        )
        self._advance = context.arguments.x_scale_group_stride * stride
        self._sources = [
            ir.variable(
                "x_scale", context.x_scale_source(work.first_token + first + member, step), "int64"
            )
            for first in self._firsts
        ]

    def copy(self, slot: Value) -> None:
        target = ir.variable("target", self._context.x_scale_slot(slot) + self._member * 4)
        for first, source in zip(self._firsts, self._sources, strict=True):
            with ir.when(first + self._member < self._tokens):
                ir.ptx(
                    "cp.async.ca.shared.global", ir.u32(target + first * 4), ir.pointer(source), 4
                )
        for source in self._sources:
            ir.ptx("add.s64", source, source, self._advance)


class TmaPipeline:
    """Hopper: producer warps fill the slots through the copy engine, and mbarriers hand them over.

    Weights need no tensor map, so they start to flow before any descriptor has been fetched.
    """

    def __init__(self, context: Context, x_map: Value) -> None:
        self._context, self._x_map = context, x_map
        # Each slot must always be filled by the same warp, so that its laps stay in order.
        counts = range(1, context.registers.producer_warps + 1)
        self._producers = max(count for count in counts if context.schedule.k_slices % count == 0)
        self._copies_x_scales = bool(context.format.activation_group_size)

    def open(self, producer: Value) -> None:
        """Each producer warp sets up its own slots' barriers, and does not wait for the others."""
        context, schedule = self._context, self._context.schedule
        with ir.when(producer < self._producers), ir.when(ir.elected()):
            ir.ptx("prefetch.tensormap", self._x_map)
            writers = ir.u32(1 + WARP * self._copies_x_scales)
            readers = ir.u32(schedule.row_warps * WARP)
            for first in range(0, context.memory.slots, self._producers):
                ir.ptx("mbarrier.init.shared.b64", self._full(first + producer), writers)
                ir.ptx("mbarrier.init.shared.b64", self._empty(first + producer), readers)
            if schedule.can_split:
                with ir.when(ir.equal(producer, 0)):
                    senders = ir.u32(schedule.consumer_warps * WARP)
                    ir.ptx("mbarrier.init.shared.b64", context.inbox_barrier(), senders)
            ir.ptx("fence.mbarrier_init.release.cluster")
        ir.sync_warp()
        ir.ptx("bar.arrive", ir.u32(OPENING_BARRIER), ir.u32(context.registers.threads))

    def await_opening(self) -> None:
        ir.sync_threads(OPENING_BARRIER, self._context.registers.threads)

    def _full(self, slot: Value) -> Value:
        return ir.u32(self._context.thread.shared + self._context.memory.barriers + slot * 8)

    def _empty(self, slot: Value) -> Value:
        return self._full(slot + self._context.memory.slots)

    def produce(self, producer: Value, phases: Iterable[Phase]) -> None:
        """One lane drives the copy engine. The others are needed only for x's scales."""
        count, all_lanes = self._producers, self._copies_x_scales
        with ir.when(producer < count), nullcontext() if all_lanes else ir.when(ir.elected()):
            cursor = Cursor(self._context, producer, count)
            for context, each_work in phases:
                with each_work() as work:
                    tiles = ir.variable("tiles", context.tiles(work))
                    self._load(work, tiles, work.first_step + producer, cursor)
            if all_lanes:
                ir.ptx("cp.async.wait_all")

    def _load(self, work: Work, tiles: Value, first: Value, cursor: Cursor) -> None:
        context, count, all_lanes = self._context, self._producers, self._copies_x_scales
        if all_lanes:
            scales = XScales(context, work, first, count, context.thread.lane, WARP)
        with ir.loop("step", first, work.stop_step, count) as step:
            ir.wait_barrier(self._empty(cursor.slot), cursor.phase ^ 1)
            with ir.when(ir.elected()) if all_lanes else nullcontext():
                self._start_copies(work, tiles, step, cursor.slot)
            if all_lanes:
                scales.copy(cursor.slot)
                ir.ptx("cp.async.mbarrier.arrive.noinc.shared.b64", self._full(cursor.slot))
            cursor.advance()

    def _start_copies(self, work: Work, tiles: Value, step: Value, slot: Value) -> None:
        context, layout, schedule = self._context, self._context.layout, self._context.schedule
        full, x_bytes = (
            self._full(slot),
            context.arguments.tile_tokens * (layout.spans * SPAN_BYTES),
        )
        expected = ir.u32(tiles * layout.block_bytes + x_bytes)
        ir.ptx("mbarrier.arrive.expect_tx.shared.b64", full, expected)
        for plane, tile_bytes in enumerate(layout.planes):
            copy, policy = BULK_COPY, []
            if schedule.tokens <= READ_ONCE_TOKENS:
                copy += ".L2::cache_hint"
                policy = [ir.compute("createpolicy.fractional.L2::evict_first.b64", "uint64")]
            source = ir.pointer(context.weight_source(work, step, plane))
            target = ir.u32(context.weight_slot(slot, plane))
            ir.ptx(copy, target, source, ir.u32(tiles * tile_bytes), full, *policy)
        for span in range(layout.spans):
            target = ir.u32(context.x_slot(slot) + span * schedule.tokens * SPAN_BYTES)
            corner = ((step * layout.spans + span) * SPAN_BYTES, work.first_token)
            ir.ptx(TENSOR_COPY, target, self._x_map, *corner, full)

    @contextmanager
    def steps(self, work: Work, cursor: Cursor) -> Iterator[None]:
        """The consumer's loop over its slice's steps. The body must `release` each slot."""
        context = self._context
        with ir.repeat("turn", count_turns(context, work)):
            ir.wait_barrier(self._full(cursor.slot), cursor.phase)
            yield
            cursor.advance()

    def release(self, slot: Value) -> None:
        # Without the fence the copy engine can overwrite a slot that a load has yet to read.
        # With `wgmma`, a whole product has been waited for since the last load but of x's scales.
        context = self._context
        late_scales = context.format.activation_group_size and not context.swaps_operands
        if context.schedule.template != "wgmma" or late_scales:
            ir.ptx("fence.proxy.async.shared::cta")
        ir.ptx("mbarrier.arrive.shared.b64", self._empty(slot))


def count_turns(context: Context, work: Work) -> Value:
    """How many of the work's steps fall to this warp's slice."""
    slices = context.schedule.k_slices
    steps = ir.maximum(work.stop_step - work.first_step, 0)
    return ir.variable("turns", ir.divide(steps - context.slice + (slices - 1), slices)[0])
