"""The three matmul templates, each a choice of pipeline, matrix instruction and output.

decode  TMA pipeline       mma.sync  few tokens on Hopper
wgmma   TMA pipeline       wgmma     more tokens on Hopper
mma     cp.async pipeline  mma.sync  any number of tokens, from sm_80 on
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from precast_build.operators.matmul.layout import CHUNK_BYTES, SPAN_BYTES, Layout
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.resources import SharedMemory
from precast_build.operators.matmul.schedule import Schedule
from precast_build.operators.matmul.templates import overlap, pair_table
from precast_build.operators.matmul.templates.async_copies import (
    AsyncCopyPipeline,
    InterleavedCopyPipeline,
)
from precast_build.operators.matmul.templates.context import Arguments, Context, Work
from precast_build.operators.matmul.templates.epilogue import Output
from precast_build.operators.matmul.templates.grids import PersistentGrid, TileGrid
from precast_build.operators.matmul.templates.multipliers import Mma, Sums
from precast_build.operators.matmul.templates.pipelines import Cursor, Phase, TmaPipeline
from precast_build.operators.matmul.templates.reduction import ReducedOutput
from precast_build.operators.matmul.templates.staged_output import (
    Panels,
    StagedOutput,
    SwappedStagedOutput,
)
from precast_build.operators.matmul.templates.wgmma import give_first_turn, wgmma_multiplier
from precast_build.targets.cuda import ir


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


def _output(
    context: Context, work: Work, grid: TileGrid | PersistentGrid, outputs: Outputs
) -> Output:
    if isinstance(grid, TileGrid) and context.schedule.reduces:
        return outputs.reduced(context, work, grid.split)
    return outputs.whole(context, work)


def _with_async_copies(
    kernel: ir.Function, format: Format, schedule: Schedule, outputs: Outputs
) -> None:
    x = kernel.parameter("x")
    grid = TileGrid(kernel, format, schedule, Arguments(kernel, format, schedule))
    context = grid.context
    with grid.work() as work:
        overlap.prefetch_first_steps(context, work)
        overlap.await_previous_kernel()
        copies = InterleavedCopyPipeline if schedule.is_wide_portable else AsyncCopyPipeline
        pipeline = copies(context, x, work)
        pair_table.fill(context)
        output, mma = _output(context, work, grid, outputs), Mma(context)
        cursor = Cursor(context, context.slice, schedule.k_slices)
        with pipeline.steps(cursor):
            mma.step(cursor.slot, pipeline.after_first_loads)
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
    memory = SharedMemory(format, schedule)
    panels = Panels(kernel, memory, arguments.tile_tokens) if schedule.staged else None
    grid = (PersistentGrid if schedule.persistent else TileGrid)(
        kernel, format, schedule, arguments
    )
    context = grid.context
    pipeline = TmaPipeline(context, x_map)

    def phases() -> Iterator[Phase]:
        yield context, grid.work
        if isinstance(grid, PersistentGrid) and schedule.halved:
            yield context.halved(), grid.last_half

    def output_of(context: Context, work: Work) -> Output:
        if panels and context.schedule.staged:
            staged = SwappedStagedOutput if context.swaps_operands else StagedOutput
            return staged(context, work, panels)
        return _output(context, work, grid, outputs)

    def produce() -> None:
        producer = context.thread.warp - schedule.consumer_warps
        pipeline.open(producer)
        if context.registers.borrows:
            ir.ptx("setmaxnreg.dec.sync.aligned.u32", context.registers.producer)
        overlap.await_previous_kernel()
        pipeline.produce(producer, phases())

    def consume() -> None:
        if context.registers.borrows:
            ir.ptx("setmaxnreg.inc.sync.aligned.u32", context.registers.consumer)
        if not schedule.persistent:
            with grid.work() as work:
                overlap.prefetch_first_steps(context, work)
        pipeline.await_opening()
        overlap.await_previous_kernel()
        pair_table.fill(context)
        cursor = Cursor(context, context.slice, schedule.k_slices)
        if schedule.template == "wgmma":
            give_first_turn(context)
        for own, each_work in phases():
            with each_work() as work:
                output = None if context.registers.are_scarce else output_of(own, work)
                sums = _multiply(own, pipeline, work, cursor)
                (output or output_of(own, work)).write(sums)
        if panels:
            panels.await_departure()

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
