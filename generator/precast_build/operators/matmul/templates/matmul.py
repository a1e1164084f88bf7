"""The three matmul templates, each a choice of pipeline, matrix instruction and output.

decode  TMA pipeline       mma.sync  few tokens on Hopper
wgmma   TMA pipeline       wgmma     more tokens on Hopper
mma     cp.async pipeline  mma.sync  any number of tokens, from sm_80 on
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from precast_build.operators.matmul.layout import CHUNK_BYTES, SPAN_BYTES, Layout
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.resources import Registers, SharedMemory
from precast_build.operators.matmul.schedule import Schedule
from precast_build.operators.matmul.templates import overlap
from precast_build.operators.matmul.templates.context import Arguments, Context, Work
from precast_build.operators.matmul.templates.epilogue import Output
from precast_build.operators.matmul.templates.multipliers import Mma, Sums
from precast_build.operators.matmul.templates.pipelines import (
    AsyncCopyPipeline,
    Cursor,
    TmaPipeline,
)
from precast_build.operators.matmul.templates.reduction import RECIPROCAL_BITS, ReducedOutput, Split
from precast_build.operators.matmul.templates.wgmma import give_first_turn, wgmma_multiplier
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir

BAND_TOKENS = 1024  # persistent blocks cross all of N within such a band, whose x stays in L2


class Outputs(NamedTuple):
    """The parts that write a kernel's sums."""

    whole: type[Output] = Output  # where each warp walks all of K
    reduced: type[ReducedOutput] = ReducedOutput


_PRODUCTS = Outputs()


def matmul(format: Format, schedule: Schedule, outputs: Outputs = _PRODUCTS) -> ir.Function:
    with ir.function() as kernel:
        if schedule.uses_tma:
            _with_producer_warps(kernel, format, schedule, outputs)
        else:
            _with_async_copies(kernel, format, schedule, outputs)
    return kernel


class _Grid:
    """Deals out the work: a tile for each cluster, or a share of the tiles for each SM."""

    def __init__(
        self, kernel: ir.Function, format: Format, schedule: Schedule, arguments: Arguments
    ) -> None:
        self._schedule, self._steps = schedule, arguments.steps
        self._token_tiles = arguments.token_tiles
        self._row_tiles = ceil_div(arguments.n, schedule.rows)
        self.split = Split()
        # Neighbouring SMs share what they ask of L2, so they should have the larger operand alike.
        memory = SharedMemory(format, schedule)
        self._tokens_first = (
            schedule.template == "wgmma" and memory.weight_slot_bytes > memory.x_slot_bytes
        )
        grid = [self._row_tiles, 1, self._token_tiles]
        if self._tokens_first:
            grid = [self._row_tiles * self._token_tiles, 1, 1]
        if schedule.persistent:
            processors = kernel.parameter("processors", "int32")
            self._workers = ir.minimum(self._row_tiles * self._token_tiles, processors)
            grid = [self._workers]
        elif schedule.can_split:
            size = grid[1] = kernel.parameter("split", "int32")
            kernel.cluster = (1, size, 1)
            self._steps = kernel.parameter("share", "int32", ceil_div(arguments.steps, size))
            reciprocal = ceil_div(ir.i32(1 << RECIPROCAL_BITS), size)
            self.split = Split(size, reciprocal=kernel.parameter("reciprocal", "int32", reciprocal))
        threads = Registers(format, schedule).threads
        thread = kernel.enter(grid, threads, memory.total, schedule.resident_blocks)
        if schedule.can_split:
            self.split.rank = thread.block[1]
        self.context = Context(format, schedule, arguments, thread)

    @contextmanager
    def work(self) -> Iterator[Work]:
        schedule, block = self._schedule, self.context.thread.block
        tokens = self.context.arguments.tile_tokens
        if not schedule.persistent:
            first_step = self.split.rank * self._steps
            stop_step = ir.minimum(first_step + self._steps, self.context.arguments.steps)
            row_tile, token_tile = block[0], block[2]
            if self._tokens_first:
                parts = ir.divide(block[0], self._token_tiles)
                row_tile, token_tile = (ir.variable("place", part) for part in parts)
            yield Work(token_tile * tokens, row_tile * schedule.tiles, first_step, stop_step)
            return
        with ir.loop("tile", block[0], self._row_tiles * self._token_tiles, self._workers) as tile:
            band_tiles = BAND_TOKENS // schedule.tokens
            band, within = ir.divide(tile, band_tiles * self._row_tiles)
            top = ir.variable("top", band * band_tiles)
            row_tile, token_tile = ir.divide(
                within, ir.minimum(band_tiles, self._token_tiles - top)
            )
            first_token = ir.variable("first_token", (top + token_tile) * tokens)
            first_tile = ir.variable("first_tile", row_tile * schedule.tiles)
            yield Work(first_token, first_tile, ir.i32(0), self._steps)

    def output(self, work: Work, outputs: Outputs) -> Output:
        if self._schedule.reduces:
            return outputs.reduced(self.context, work, self.split)
        return outputs.whole(self.context, work)


def _with_async_copies(
    kernel: ir.Function, format: Format, schedule: Schedule, outputs: Outputs
) -> None:
    x = kernel.parameter("x")
    grid = _Grid(kernel, format, schedule, Arguments(kernel, format, schedule))
    context = grid.context
    with grid.work() as work:
        overlap.prefetch_first_steps(context, work)
        overlap.await_previous_kernel()
        pipeline = AsyncCopyPipeline(context, x, work)
        output, mma = grid.output(work, outputs), Mma(context)
        cursor = Cursor(context, context.slice, schedule.k_slices)
        with pipeline.steps(cursor):
            mma.step(cursor.slot)
        output.write(mma.sums)


def _with_producer_warps(
    kernel: ir.Function, format: Format, schedule: Schedule, outputs: Outputs
) -> None:
    arguments = Arguments(kernel, format, schedule)
    x_map = kernel.tensor_map(
        "x",
        dims=[arguments.k // Layout(format).column_multiple * CHUNK_BYTES, arguments.m],
        byte_strides=[arguments.x_stride],
        box=[SPAN_BYTES, arguments.tile_tokens],
    )
    grid = _Grid(kernel, format, schedule, arguments)
    context = grid.context
    pipeline = TmaPipeline(context, x_map)

    def produce() -> None:
        producer = context.thread.warp - schedule.consumer_warps
        pipeline.open(producer)
        if context.registers.borrows:
            ir.ptx("setmaxnreg.dec.sync.aligned.u32", context.registers.producer)
        overlap.await_previous_kernel()
        pipeline.produce(producer, grid.work)

    def consume() -> None:
        if context.registers.borrows:
            ir.ptx("setmaxnreg.inc.sync.aligned.u32", context.registers.consumer)
        if not schedule.persistent:
            with grid.work() as work:
                overlap.prefetch_first_steps(context, work)
        pipeline.await_opening()
        overlap.await_previous_kernel()
        cursor = Cursor(context, context.slice, schedule.k_slices)
        if schedule.template == "wgmma":
            give_first_turn(context)
        with grid.work() as work:
            output = None if context.registers.are_scarce else grid.output(work, outputs)
            sums = _multiply(context, pipeline, work, cursor)
            (output or grid.output(work, outputs)).write(sums)

    ir.either(context.thread.warp >= schedule.consumer_warps, produce, consume)


def _multiply(context: Context, pipeline: TmaPipeline, work: Work, cursor: Cursor) -> Sums:
    if context.schedule.template != "wgmma":
        mma = Mma(context)
        with pipeline.steps(work, cursor):
            mma.step(cursor.slot)
            pipeline.release(cursor.slot)
        return mma.sums
    wgmma = wgmma_multiplier(context, pipeline.release)
    with pipeline.steps(work, cursor):
        wgmma.step(cursor.slot)
    return wgmma.finish()
