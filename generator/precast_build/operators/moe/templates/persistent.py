"""The experts' kernel for Hopper: one block for each SM walks over the items, with `wgmma`.

A warpgroup of producers feeds the consumers. Its first warp fills entries, the second fetches
weights through the copy engine, and the other two gather x, which that engine cannot do. The
consumers have a main loop for each width of tile, and take the narrowest that holds an item.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
from precast_build.operators.matmul.templates.wgmma import give_first_turn
from precast_build.operators.moe import resources
from precast_build.operators.moe.resources import HALVES, Entries
from precast_build.operators.moe.templates.entries import Entry, copy_word
from precast_build.operators.moe.templates.multiplier import multiplier_for, takes_turns
from precast_build.operators.moe.templates.output import Output
from precast_build.operators.moe.templates.work import (
    Arguments,
    Item,
    Rows,
    count_items,
    find_share,
    offset_by,
)
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_GATHERERS = 2 * WARP  # threads
_SPAN_CHUNKS = SPAN_BYTES // CHUNK_BYTES
_TOKENS_AT_ONCE = _GATHERERS // _SPAN_CHUNKS
_EXITS = (
    2,
    4,
    8,
    12,
    16,
)  # the turns before which the gather leaves a tile that has no more tokens
_GUESSED_BYTES = 104 * 1024  # for each SM: about what memory delivers during the sort
_STEPS_OF_NOTICE = 6  # which take about as long as it does to find an item and fill its entry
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
        ir.ptx("setmaxnreg.dec.sync.aligned.u32", resources.producer_registers(schedule))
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
        ir.ptx("mbarrier.init.shared.b64", self._wanted(), ir.u32(1))

    def _wanted(self) -> Value:
        return self._full(2 * self._entries.count)

    def ask_for_next(self, step: Value) -> None:
        """Shortly before the last of an item's steps is fetched."""
        is_due = ir.equal(step, ir.maximum(self._arguments.steps - _STEPS_OF_NOTICE, 0))
        with ir.when(ir.all_of(is_due, ir.equal(self._context.thread.lane, 0))):
            ir.ptx("mbarrier.arrive.shared.b64", self._wanted())

    def _full(self, number: Value) -> Value:
        return ir.u32(self._context.thread.shared + self._entries.barriers + number * 8)

    def _empty(self, number: Value) -> Value:
        return self._full(number + self._entries.count)

    def fill(self, workers: Value) -> None:
        """Without tickets, each lane looks up one of the worker's next 32 items.

        With them, a worker takes the next item of all just as it needs one. Those that share their
        weights then start together, and so meet in L2.
        """
        context, arguments, lane = self._context, self._arguments, self._context.thread.lane
        with ir.when(ir.equal(arguments.is_routed_early, 0)):
            overlap.await_previous_kernel()
        ahead = Item(*(ir.variable(name, 0) for name in Item._fields))
        tokens, total = ir.variable("tokens", 1), count_items(arguments)
        with ir.count_while("turn", tokens > 0) as turn:
            number = ir.variable("number", context.thread.block[0] + (turn + lane) * workers)
            owner = ir.variable("owner", ir.select(arguments.tickets > 0, 0, turn % WARP))
            with ir.when(ir.all_of(arguments.tickets > 0, turn > 0)):
                ir.wait_barrier(self._wanted(), (turn - 1) % 2)
                ir.assign(number, workers + self._take_ticket())
            with ir.when(ir.equal(owner, 0)):
                ir.assign_all(
                    ahead, find_share(arguments, context.schedule, number, total, workers)
                )
            item = Item(*(ir.i32(ir.shuffle(ir.u32(value), owner)) for value in ahead))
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

    def _take_ticket(self) -> Value:
        ticket, counter = ir.variable("ticket", ir.u32(0), "uint32"), self._arguments.tickets
        with ir.when(ir.equal(self._context.thread.lane, 0)):
            ir.ptx("atom.global.add.u32", ticket, ir.pointer(counter), ir.u32(1))
        return ir.uniform("ticket", ticket)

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
        with ir.when(
            ir.all_of(expert < arguments.likely_experts, context.thread.lane < self._fetchers)
        ):
            self._prefetch(*own_run(expert, row_tile))
        ir.sync_warp()
        with queue.items() as (_, item):
            source, size = own_run(item.expert, item.row_tile)
            with ir.repeat("step", arguments.steps) as step:
                queue.ask_for_next(step)
                ir.wait_barrier(self._empty(cursor.slot), cursor.phase ^ 1)
                with ir.when(context.thread.lane < self._fetchers):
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

    def gather_x(self, queue: _Queue, member: Value) -> None:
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
                ir.ptx(_COPIES_ARRIVE, self._full(cursor.slot))
                cursor.advance()
        ir.ptx("cp.async.wait_all")


class _Gather:
    """One thread's chunk of every eighth token of an item.

    These two warps must keep up with the tensor cores, so a copy takes only three instructions.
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
                with ir.when(self._remaining > token):
                    ir.ptx(
                        ASYNC_COPY, ir.u32(target + token * SPAN_BYTES), address, CHUNK_BYTES, size
                    )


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
        give_first_turn(whole, takes_turns(whole))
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
        wgmma = multiplier_for(context, pipeline.release)
        with pipeline.steps(Work(0, 0, ir.i32(0), self._arguments.steps), cursor):
            wgmma.step(cursor.slot)
            if context.layout.promotes and not context.layout.is_raw:
                ir.ptx("wgmma.wait_group.sync.aligned", 0)  # as multiplier.py explains
        return wgmma.finish()
