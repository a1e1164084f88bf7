"""The experts' kernel for Hopper: one block for each SM walks over the items, with `wgmma`.

A warpgroup of producers feeds the consumers. Its first warp fills entries, the second fetches
weights through the copy engine, and the other two gather x, which that engine cannot do. The
consumers have a main loop for each width of tile, and take the narrowest that holds an item.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from precast_build.operators.matmul.layout import CHUNK_BYTES, SPAN_BYTES, WARP
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.schedule import WARPGROUP_WARPS, Schedule
from precast_build.operators.matmul.templates import overlap
from precast_build.operators.matmul.templates.context import Context, Work
from precast_build.operators.matmul.templates.multipliers import Sums
from precast_build.operators.matmul.templates.pipelines import (
    ASYNC_COPY,
    BULK_COPY,
    Cursor,
    TmaPipeline,
)
from precast_build.operators.matmul.templates.wgmma import give_first_turn, wgmma_multiplier
from precast_build.operators.moe import resources
from precast_build.operators.moe.resources import HALVES, Entries
from precast_build.operators.moe.templates.entries import Entry, copy_word
from precast_build.operators.moe.templates.output import Output
from precast_build.operators.moe.templates.work import Arguments, Item, Rows, find_share
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_GATHERERS = 2 * WARP  # threads
_SPAN_CHUNKS = SPAN_BYTES // CHUNK_BYTES
_RUN = 4  # the tokens whose rows a gathering thread reads at once
_COPIES_ARRIVE = "cp.async.mbarrier.arrive.noinc.shared.b64"


def persistent_kernel(kernel: ir.Function, format: Format, schedule: Schedule, dtype: str) -> None:
    arguments = Arguments(kernel, format, schedule)
    room = kernel.parameter("processors", "int32") * schedule.resident_blocks
    most_items = arguments.token_tiles * arguments.row_tiles
    workers = kernel.parameter("workers", "int32", ir.minimum(most_items, room))
    threads, memory = resources.block_threads(schedule), Entries(format, schedule).total
    thread = kernel.enter([workers], threads, memory, schedule.resident_blocks)
    context = Context(format, schedule, arguments, thread)  # type: ignore[arg-type]
    queue, pipeline = _Queue(context, arguments), _GatheringPipeline(context, arguments)
    with ir.when(ir.equal(thread.index, 0)):
        queue.open()
        pipeline.open_slots()
        ir.ptx("fence.mbarrier_init.release.cluster")
    ir.ptx("bar.sync", ir.u32(0))

    def produce() -> None:
        ir.ptx("setmaxnreg.dec.sync.aligned.u32", resources.PRODUCER_REGISTERS)
        role = thread.warp - schedule.consumer_warps
        with ir.when(ir.equal(role, 0)):
            queue.fill(workers)
        with ir.when(ir.equal(role, 1)):
            pipeline.fetch_weights(queue)
        with ir.when(role >= 2):
            pipeline.gather_x(queue, (role - 2) * WARP + thread.lane)

    def consume() -> None:
        ir.ptx("setmaxnreg.inc.sync.aligned.u32", resources.consumer_registers(schedule))
        overlap.await_previous_kernel()
        _Consumer(context, arguments, dtype, pipeline).run(queue)

    ir.either(thread.warp >= schedule.consumer_warps, produce, consume)


class _Queue:
    """The ring of entries, which every other warp reads. One without tokens ends it."""

    def __init__(self, context: Context, arguments: Arguments) -> None:
        self._context, self._arguments = context, arguments
        self._entries = Entries(context.format, context.schedule)

    def open(self) -> None:
        readers = resources.block_threads(self._context.schedule) - WARP
        for number in range(self._entries.count):
            ir.ptx("mbarrier.init.shared.b64", self._full(number), ir.u32(WARP + 1))
            ir.ptx("mbarrier.init.shared.b64", self._empty(number), ir.u32(readers))

    def _full(self, number: Value) -> Value:
        return ir.u32(self._context.thread.shared + self._entries.barriers + number * 8)

    def _empty(self, number: Value) -> Value:
        return self._full(number + self._entries.count)

    def fill(self, workers: Value) -> None:
        """Each lane looks up one of the next 32 items, and nothing else waits for memory."""
        context, arguments, lane = self._context, self._arguments, self._context.thread.lane
        with ir.when(ir.equal(arguments.is_routed_early, 0)):
            overlap.await_previous_kernel()
        ahead = Item(*(ir.variable(name, 0) for name in Item._fields))
        tokens = ir.variable("tokens", 1)
        with ir.count_while("turn", tokens > 0) as turn:
            with ir.when(ir.equal(turn % WARP, 0)):
                number = context.thread.block[0] + (turn + lane) * workers
                ir.assign_all(ahead, find_share(arguments, context.schedule, number, workers))
            item = Item(*(ir.i32(ir.shuffle(ir.u32(value), turn % WARP)) for value in ahead))
            lap, place = ir.divide(turn, self._entries.count)
            ir.wait_barrier(self._empty(place), lap % 2 ^ 1)
            entry = Entry(context, arguments, place)
            with ir.when(item.tokens > 0):
                entry.copy_pairs(item, lane, WARP)
                entry.copy_row_terms(item, lane, WARP)
            ir.ptx(_COPIES_ARRIVE, self._full(place))
            with ir.when(ir.equal(lane, 0)):
                entry.write_header(item)
                ir.ptx("mbarrier.arrive.shared.b64", self._full(place))
            ir.sync_warp()
            ir.assign(tokens, item.tokens)
        ir.ptx("cp.async.wait_all")

    @contextmanager
    def items(self) -> Iterator[tuple[Entry, Item]]:
        tokens = ir.variable("tokens", 1)
        with ir.count_while("turn", tokens > 0) as turn:
            lap, place = ir.divide(turn, self._entries.count)
            ir.wait_barrier(self._full(place), lap % 2)
            entry = Entry(self._context, self._arguments, place)
            item = entry.read_header()
            ir.assign(tokens, ir.uniform("tokens", ir.u32(item.tokens)))
            with ir.when(tokens > 0):
                yield entry, item._replace(tokens=tokens)
            ir.ptx("mbarrier.arrive.shared.b64", self._empty(place))


class _GatheringPipeline(TmaPipeline):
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

    def fetch_weights(self, queue: _Queue) -> None:
        """A lane copies one run of one plane. It need not wait for the previous kernel itself."""
        context, arguments, planes = self._context, self._arguments, self._context.layout.planes
        plane, run = ir.divide(context.thread.lane, self._runs)
        team, half = ir.divide(run, HALVES)
        tile_bytes = ir.variable("tile_bytes", ir.choose(plane, planes))
        cursor = Cursor(context, 0, 1)
        with queue.items() as (_, item):
            rows = Rows(arguments, context.schedule, item.expert, item.row_tile)
            first = ir.variable("first", rows.tile(team, half))
            count = ir.maximum(ir.minimum(arguments.tiles - first, WARPGROUP_WARPS), 0)
            size = ir.variable("size", ir.u32(count * tile_bytes), "uint32")
            earlier_plane = ir.i64(ir.select(plane > 0, arguments.tiles, 0)) * planes[0]
            start = rows.matrix(half) + earlier_plane + ir.i64(first) * ir.i64(tile_bytes)
            source = ir.variable("source", start, "int64")
            with ir.repeat("step", arguments.steps):
                ir.wait_barrier(self._empty(cursor.slot), cursor.phase ^ 1)
                with ir.when(context.thread.lane < self._fetchers):
                    self._fetch(cursor.slot, plane, run, source, size)
                ir.sync_warp()
                ir.assign(source, source + arguments.step_bytes)
                cursor.advance()

    def _fetch(self, slot: Value, plane: Value, run: Value, source: Value, size: Value) -> None:
        context, full = self._context, self._full(slot)
        planes = range(len(context.layout.planes))
        targets = [context.weight_slot(slot, number, run * WARPGROUP_WARPS) for number in planes]
        ir.ptx("mbarrier.arrive.expect_tx.shared.b64", full, size)
        with ir.when(size > ir.u32(0)):
            ir.ptx(BULK_COPY, ir.u32(ir.choose(plane, targets)), ir.pointer(source), size, full)

    def gather_x(self, queue: _Queue, member: Value) -> None:
        context, arguments = self._context, self._arguments
        overlap.await_previous_kernel()
        member, cursor = ir.variable("member", member), Cursor(context, 0, 1)
        with queue.items() as (entry, item):
            width = ir.variable("width", _width_for(context, item.tokens))
            if resources.has_token_scales(context.format):  # They arrive with the first step.
                with ir.loop("token", member, item.tokens, _GATHERERS) as token:
                    entry.copy_token_scale(token, _source_rows(entry, token, 1)[0])
            with ir.repeat("step", arguments.steps) as step:
                ir.wait_barrier(self._empty(cursor.slot), cursor.phase ^ 1)
                self._copy_x(entry, item.tokens, width, member, step, cursor.slot)
                if context.format.activation_group_size:
                    self._copy_x_scales_of(entry, item.tokens, member, step, cursor.slot)
                ir.ptx(_COPIES_ARRIVE, self._full(cursor.slot))
                cursor.advance()
        ir.ptx("cp.async.wait_all")

    def _copy_x(
        self, entry: Entry, tokens: Value, width: Value, member: Value, step: Value, slot: Value
    ) -> None:
        """Slots without a token are left as they are; columns past K are filled with zeros."""
        context, arguments, layout = self._context, self._arguments, self._context.layout
        group, chunk = ir.divide(member, _SPAN_CHUNKS)
        first_chunk = ir.variable("chunk", step * (layout.spans * _SPAN_CHUNKS) + chunk)
        columns = ir.variable("columns", arguments.x + ir.i64(first_chunk * CHUNK_BYTES), "int64")
        sizes = []
        for span in range(layout.spans):
            column = (first_chunk + span * _SPAN_CHUNKS) * layout.column_multiple
            size = ir.u32(ir.select(column < arguments.k, CHUNK_BYTES, 0))
            sizes.append(ir.variable("size", size, "uint32"))
        stride = _GATHERERS // _SPAN_CHUNKS * _RUN
        with ir.loop("first", group * _RUN, tokens, stride) as first:
            for number, row in enumerate(_source_rows(entry, first, _RUN)):
                swizzled = (chunk ^ (group % 2 * _RUN + number)) * CHUNK_BYTES
                target = context.x_slot(slot) + (first + number) * SPAN_BYTES + swizzled
                source = ir.variable(
                    "source", columns + ir.i64(row) * ir.i64(arguments.x_stride), "int64"
                )
                with ir.when(first + number < tokens):
                    for span, size in enumerate(sizes):
                        place = ir.u32(target + width * (span * SPAN_BYTES))
                        address = ir.pointer(source + span * SPAN_BYTES)
                        ir.ptx(ASYNC_COPY, place, address, CHUNK_BYTES, size)

    def _copy_x_scales_of(
        self, entry: Entry, tokens: Value, member: Value, step: Value, slot: Value
    ) -> None:
        arguments = self._arguments
        with ir.loop("token", member, tokens, _GATHERERS) as token:
            (row,) = _source_rows(entry, token, 1)
            scales = arguments.x_scale + ir.i64(row) * ir.i64(arguments.x_scale_stride)
            copy_word(self._context.x_scale_slot(slot) + token * 4, scales + ir.i64(step * 4))


def _source_rows(entry: Entry, token: Value, count: int) -> list[Value]:
    address = entry.address + entry.offsets.sources + token * 4
    return [ir.i32(row) for row in ir.load("shared", "rows", count, address)]


def _width_for(context: Context, tokens: Value) -> Value:
    *narrower, width = resources.widths(context.format, context.schedule)
    for candidate in reversed(narrower):
        width = ir.select(tokens <= candidate, candidate, width)
    return width


def _narrowest(tokens: Value, choices: Sequence[tuple[int, Callable[[], None]]]) -> None:
    """Runs the first of the choices whose width holds the tokens."""
    if len(choices) == 1:
        choices[0][1]()
        return
    narrow, wide = choices[: len(choices) // 2], choices[len(choices) // 2 :]
    ir.either(
        tokens <= narrow[-1][0],
        lambda: _narrowest(tokens, narrow),
        lambda: _narrowest(tokens, wide),
    )


class _Consumer:
    def __init__(
        self, context: Context, arguments: Arguments, dtype: str, pipeline: _GatheringPipeline
    ) -> None:
        self._context, self._arguments, self._dtype = context, arguments, dtype
        self._pipeline, self._cursor = pipeline, Cursor(context, 0, 1)

    def run(self, queue: _Queue) -> None:
        whole = self._context
        contexts = map(self._narrowed, resources.widths(whole.format, whole.schedule))
        # The widths whose sums lie alike share their output's code.
        groups = itertools.groupby(contexts, lambda c: c.swaps_operands and c.schedule.tokens)
        alike = [list(group) for _, group in groups]
        give_first_turn(whole)
        with queue.items() as (entry, item):

            def choice(group: list[Context]) -> tuple[int, Callable[[], None]]:
                return group[-1].schedule.tokens, lambda: self._multiply_and_write(
                    group, entry, item
                )

            _narrowest(item.tokens, list(map(choice, alike)))

    def _narrowed(self, width: int) -> Context:
        """The same slots, of which it reads the first `width` tokens."""
        whole = self._context
        narrow = Context(
            whole.format, replace(whole.schedule, tokens=width), whole.arguments, whole.thread
        )
        narrow.memory = whole.memory
        return narrow

    def _multiply_and_write(self, group: list[Context], entry: Entry, item: Item) -> None:
        widest, share = group[-1], group[-1].share
        totals = [
            ir.registers("totals", share.tokens // 2, widest.sum_dtype) for _ in range(share.tiles)
        ]

        def choice(context: Context) -> tuple[int, Callable[[], None]]:
            def multiply() -> None:
                for tile, sums in zip(totals, self._multiply(context), strict=True):
                    # Totals without a value would hold their registers during the loop.
                    unused = [ir.cast(widest.sum_dtype, 0)] * (len(tile) - len(sums))
                    ir.assign_all(tile, [*sums, *unused])

            return context.schedule.tokens, multiply

        _narrowest(item.tokens, list(map(choice, group)))
        # Reading the header again spares its registers during the main loop.
        Output(widest, self._arguments, self._dtype, entry, entry.read_header()).write(totals)

    def _multiply(self, context: Context) -> Sums:
        pipeline, cursor = self._pipeline, self._cursor
        wgmma = wgmma_multiplier(context, pipeline.release)
        with pipeline.steps(Work(0, 0, ir.i32(0), self._arguments.steps), cursor):
            ir.ptx("fence.proxy.async.shared::cta")  # since x was not written by the copy engine
            wgmma.step(cursor.slot)
            # If decoded weights are still in use at a loop's end, ptxas keeps their registers
            # through all the other loops. The other warpgroup fills this pause.
            if not context.layout.is_raw:
                ir.ptx("wgmma.wait_group.sync.aligned", 0)
        return wgmma.finish()
