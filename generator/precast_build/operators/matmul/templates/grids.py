"""Deals out a product's tiles: one to each cluster, or a share to each SM."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.resources import Registers, SharedMemory
from precast_build.operators.matmul.schedule import Schedule
from precast_build.operators.matmul.templates.context import Arguments, Context, Work
from precast_build.operators.matmul.templates.reduction import RECIPROCAL_BITS, Split
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

# Blocks cross all of N within a band of tokens, whose x stays in L2. Older cards have less of it.
_BAND_TOKENS, _STAGED_BAND_TOKENS, _PORTABLE_BAND_TOKENS = 1024, 2048, 512


def _enter(
    kernel: ir.Function, format: Format, schedule: Schedule, arguments: Arguments, grid: list[Value]
) -> Context:
    threads, memory = Registers(format, schedule).threads, SharedMemory(format, schedule).total
    thread = kernel.enter(grid, threads, memory, schedule.resident_blocks)
    return Context(format, schedule, arguments, thread)


def _place_in_bands(
    tile: Value, band_tiles: int, row_tiles: Value, token_tiles: Value
) -> tuple[Value, Value]:
    """A tile's number along N, and along the tokens."""
    band, within = ir.divide(tile, band_tiles * row_tiles)
    top = ir.variable("top", band * band_tiles)
    row_tile, token_tile = ir.divide(within, ir.minimum(band_tiles, token_tiles - top))
    return row_tile, top + token_tile


class TileGrid:
    """A block for each tile, or a cluster that splits the tile's K."""

    def __init__(
        self, kernel: ir.Function, format: Format, schedule: Schedule, arguments: Arguments
    ) -> None:
        self._schedule, self._steps = schedule, arguments.steps
        self._token_tiles = arguments.token_tiles
        row_tiles = self._row_tiles = ceil_div(arguments.n, schedule.rows)
        self.split = Split()
        # Neighbouring SMs share what they ask of L2, so they should have the larger operand alike.
        memory = SharedMemory(format, schedule)
        self._tokens_first = (
            schedule.template == "wgmma" and memory.weight_slot_bytes > memory.x_slot_bytes
        )
        grid = [row_tiles, 1, self._token_tiles]
        if self._tokens_first or schedule.is_wide_portable:
            grid = [row_tiles * self._token_tiles, 1, 1]
        if schedule.can_split:
            size = grid[1] = kernel.parameter("split", "int32")
            kernel.cluster = (1, size, 1)
            self._steps = kernel.parameter("share", "int32", ceil_div(arguments.steps, size))
            reciprocal = ceil_div(ir.i32(1 << RECIPROCAL_BITS), size)
            self.split = Split(size, reciprocal=kernel.parameter("reciprocal", "int32", reciprocal))
        self.context = _enter(kernel, format, schedule, arguments, grid)
        if schedule.can_split:
            self.split.rank = self.context.thread.block[1]

    @contextmanager
    def work(self) -> Iterator[Work]:
        arguments, block = self.context.arguments, self.context.thread.block
        first_step = self.split.rank * self._steps
        stop_step = ir.minimum(first_step + self._steps, arguments.steps)
        row_tile, token_tile = block[0], block[2]
        if self._tokens_first:
            parts = ir.divide(block[0], self._token_tiles)
            row_tile, token_tile = (ir.variable("place", part) for part in parts)
        elif self._schedule.is_wide_portable:
            band_tiles = _PORTABLE_BAND_TOKENS // self._schedule.tokens
            parts = _place_in_bands(block[0], band_tiles, self._row_tiles, self._token_tiles)
            row_tile, token_tile = (ir.variable("place", part) for part in parts)
        first_token = token_tile * arguments.tile_tokens
        yield Work(first_token, row_tile * self._schedule.tiles, first_step, stop_step)


class PersistentGrid:
    """A block for each SM, which walks over the tiles.

    A halved schedule cuts a last wave's tiles in two along N, if each half then has an SM. Every
    sum still runs over all of K in one block, so no bit changes.
    """

    def __init__(
        self, kernel: ir.Function, format: Format, schedule: Schedule, arguments: Arguments
    ) -> None:
        self._schedule, self._row_tiles = schedule, ceil_div(arguments.n, schedule.rows)
        self._tiles = self._whole_tiles = self._row_tiles * arguments.token_tiles
        processors = kernel.parameter("processors", "int32")
        self._workers = ir.minimum(self._tiles, processors)
        if schedule.halved:
            rest = self._tiles % processors
            stay_whole = ir.minimum(rest // (processors // 2 + 1), 1)
            whole_tiles = self._tiles - rest + rest * stay_whole
            self._whole_tiles = kernel.parameter("whole_tiles", "int32", whole_tiles)
            workers = ir.minimum(self._tiles * 2 - whole_tiles, processors)
            self._workers = kernel.parameter("workers", "int32", workers)
        self.context = _enter(kernel, format, schedule, arguments, [self._workers])

    @contextmanager
    def work(self) -> Iterator[Work]:
        first = self.context.thread.block[0]
        with ir.loop("tile", first, self._whole_tiles, self._workers) as tile:
            yield self._work(tile)

    @contextmanager
    def last_half(self) -> Iterator[Work]:
        offset, half = ir.divide(self.context.thread.block[0], 2)
        with ir.when(self._whole_tiles + offset < self._tiles):
            work = self._work(self._whole_tiles + offset, half * (self._schedule.tiles // 2))
            with ir.when(work.first_tile < self.context.arguments.tiles):
                yield work

    def _work(self, tile: Value, skipped_tiles: Value = 0) -> Work:
        schedule, arguments = self._schedule, self.context.arguments
        band_tiles = (_STAGED_BAND_TOKENS if schedule.staged else _BAND_TOKENS) // schedule.tokens
        row_tile, token_tile = _place_in_bands(
            tile, band_tiles, self._row_tiles, arguments.token_tiles
        )
        first_token = ir.variable("first_token", token_tile * arguments.tile_tokens)
        first_tile = ir.variable("first_tile", row_tile * schedule.tiles + skipped_tiles)
        return Work(first_token, first_tile, ir.i32(0), arguments.steps)
