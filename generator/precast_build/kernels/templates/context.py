"""What the parts of one matmul kernel share: its arguments, and each warp's place in the tile."""

from __future__ import annotations

from dataclasses import dataclass

from precast_build.kernels.layout import STEP_COLUMNS, TILE_ROWS, Layout, ceil_div
from precast_build.kernels.schedule import Schedule, SharedMemory
from precast_build.kernels.templates import ir
from precast_build.kernels.templates.ir import Value
from precast_build.problem import Format


class Arguments:
    """The dispatcher's variables. Strides count elements, and K is a multiple of 8."""

    def __init__(self, kernel: ir.Function, format: Format, schedule: Schedule) -> None:
        self.m, self.n, self.k = (kernel.parameter(name, "int32") for name in "MNK")
        self.x_stride = kernel.parameter("x_stride")
        self.weight = kernel.parameter("weight")
        self.bias, self.bias_stride = kernel.parameter("bias"), kernel.parameter("bias_stride")
        self.y, self.y_stride = kernel.parameter("y"), kernel.parameter("y_stride")
        self.dependent = kernel.parameter("dependent", "int32")
        # The host works these out, which shortens the time to a block's first load.
        layout = Layout(format)
        self.tiles = kernel.parameter("tiles", "int32", ceil_div(self.n, TILE_ROWS))
        self.steps = kernel.parameter("steps", "int32", ceil_div(self.k, STEP_COLUMNS))
        # Tokens are dealt out evenly, since the copy engine is slow to fill rows past the end of x.
        self.token_tiles = ceil_div(self.m, schedule.tokens)
        even_share = ceil_div(self.m, self.token_tiles)
        self.tile_tokens = kernel.parameter("tile_tokens", "int32", even_share)
        tiles, steps = ir.i64(self.tiles), ir.i64(self.steps)
        self.step_bytes = kernel.parameter("step_bytes", value=tiles * layout.block_bytes)
        row_scales = self.weight + layout.row_scales_offset(tiles, steps)
        self.row_scales = kernel.parameter("row_scales", value=row_scales)


@dataclass
class Work:
    """One block's part of the product."""

    first_token: Value
    first_tile: Value
    first_step: Value
    stop_step: Value


class Context:
    def __init__(
        self, format: Format, schedule: Schedule, arguments: Arguments, thread: ir.Thread
    ) -> None:
        self.format, self.schedule, self.arguments, self.thread = (
            format,
            schedule,
            arguments,
            thread,
        )
        self.layout, self.memory = Layout(format), SharedMemory(format, schedule)
        slice_index, row_warp = ir.divide(thread.warp, schedule.row_warps)
        self.slice = ir.variable("slice", slice_index) if schedule.k_slices > 1 else ir.i32(0)
        self.row_warp = ir.variable("row_warp", row_warp)
        self.warp_tile = self.row_warp * schedule.warp_tiles  # the warp's first tile in the block

    def x_slot(self, slot: Value) -> Value:
        """[2 halves][tokens][128 bytes]; a row's 16-byte chunk c lies at c ^ (token % 8)."""
        return self.thread.shared + slot * self.memory.x_slot_bytes

    def weight_slot(self, slot: Value) -> Value:
        return self.thread.shared + self.memory.weight_slots + slot * self.memory.weight_slot_bytes

    def block_address(self, slot: Value, tile: int) -> Value:
        """Where the warp's `tile`-th block lies in a slot."""
        return self.weight_slot(slot) + (self.warp_tile + tile) * self.layout.block_bytes

    def inbox_barrier(self) -> Value:
        return ir.u32(self.thread.shared + self.memory.inbox_barrier)

    def tokens(self, work: Work) -> Value:
        """The tile's other token slots hold junk, whose sums are never stored."""
        return ir.minimum(self.arguments.tile_tokens, self.arguments.m - work.first_token)

    def weight_source(self, work: Work, step: Value) -> Value:
        first = self.arguments.weight + ir.i64(work.first_tile) * self.layout.block_bytes
        return first + ir.i64(step) * self.arguments.step_bytes

    def weight_bytes(self, work: Work) -> Value:
        """Bytes of one step. Tiles past N are not loaded, and their sums are never stored."""
        tiles = ir.minimum(self.schedule.tiles, self.arguments.tiles - work.first_tile)
        return tiles * self.layout.block_bytes
