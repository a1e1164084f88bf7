"""The experts' kernel for Hopper: one block for each SM walks over the items, with `wgmma`.

A warpgroup of producers feeds the consumers. Its first warp fills entries, the second fetches
weights through the copy engine, and the other two gather x, which that engine cannot do. The
consumers have a main loop for each width of tile, and take the narrowest that holds an item.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from precast_build.operators.matmul.layout import WARP
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.schedule import Schedule
from precast_build.operators.matmul.templates import overlap
from precast_build.operators.matmul.templates.context import Context, Work
from precast_build.operators.matmul.templates.multipliers import Sums
from precast_build.operators.matmul.templates.pipelines import (
    Cursor,
)
from precast_build.operators.matmul.templates.wgmma import give_first_turn
from precast_build.operators.moe import resources
from precast_build.operators.moe.resources import Entries
from precast_build.operators.moe.templates.entries import Entry
from precast_build.operators.moe.templates.multiplier import multiplier_for, takes_turns
from precast_build.operators.moe.templates.output import Output
from precast_build.operators.moe.templates.producers import GatheringPipeline
from precast_build.operators.moe.templates.queue import Queue
from precast_build.operators.moe.templates.work import (
    Arguments,
    Item,
)
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value


def persistent_kernel(kernel: ir.Function, format: Format, schedule: Schedule, dtype: str) -> None:
    arguments = Arguments(kernel, format, schedule)
    room = kernel.parameter("processors", "int32") * schedule.resident_blocks
    most_items = arguments.token_tiles * arguments.row_tiles
    workers = kernel.parameter("workers", "int32", ir.minimum(most_items, room))
    threads, memory = resources.block_threads(schedule), Entries(format, schedule).total
    thread = kernel.enter([workers], threads, memory, schedule.resident_blocks)
    context = Context(format, schedule, arguments, thread)  # type: ignore[arg-type]
    queue, pipeline = Queue(context, arguments), GatheringPipeline(context, arguments)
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
        self, context: Context, arguments: Arguments, dtype: str, pipeline: GatheringPipeline
    ) -> None:
        self._context, self._arguments, self._dtype = context, arguments, dtype
        self._pipeline, self._cursor = pipeline, Cursor(context, 0, 1)

    def run(self, queue: Queue) -> None:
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
