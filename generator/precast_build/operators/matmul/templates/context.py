"""What the parts of one matmul kernel share: its arguments, and each warp's place in the tile."""

from __future__ import annotations

from dataclasses import dataclass, replace

from precast_build.operators.matmul.layout import TILE_ROWS, Layout
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.resources import Registers, SharedMemory, swaps_operands
from precast_build.operators.matmul.schedule import WARPGROUP_WARPS, Schedule
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value


class Arguments:
    """The dispatcher's variables. Strides count bytes, and K fills whole chunks of x."""

    def __init__(self, kernel: ir.Function, format: Format, schedule: Schedule) -> None:
        self.m, self.n, self.k, self.y_dtype, self.bias_dtype, self.dependent = (
            kernel.parameter(name, "int32")
            for name in ("M", "N", "K", "y_dtype", "bias_dtype", "dependent")
        )
        self.x_stride, self.weight, self.bias, self.bias_stride, self.y, self.y_stride = map(
            kernel.parameter, ("x_stride", "weight", "bias", "bias_stride", "y", "y_stride")
        )
        self.x_scale, self.x_scale_stride, self.x_scale_group_stride = map(
            kernel.parameter, ("x_scale", "x_scale_stride", "x_scale_group_stride")
        )
        self.epilogue, self.operand_kind = (
            kernel.parameter(name, "int32") for name in ("epilogue", "operand_kind")
        )
        self.operand, self.operand_stride = map(kernel.parameter, ("operand", "operand_stride"))
        # The host works these out, which shortens the time to a block's first load.
        layout = Layout(format)
        self.tiles = kernel.parameter("tiles", "int32", ceil_div(self.n, TILE_ROWS))
        self.steps = kernel.parameter("steps", "int32", ceil_div(self.k, layout.step_columns))
        # Tokens are dealt out evenly, since the copy engine is slow to fill rows past the end of x.
        self.token_tiles = ceil_div(self.m, schedule.tokens)
        even_share = ceil_div(self.m, self.token_tiles)
        self.tile_tokens = kernel.parameter("tile_tokens", "int32", even_share)
        tiles, steps = ir.i64(self.tiles), ir.i64(self.steps)
        self.step_bytes = kernel.parameter("step_bytes", value=tiles * layout.block_bytes)
        row_scales = self.weight + layout.row_scales_offset(tiles, steps)
        self.row_scales = kernel.parameter("row_scales", value=row_scales)
        self.table = self.row_scales + tiles * (TILE_ROWS * 4)


@dataclass
class Work:
    """One block's part of the product."""

    first_token: Value
    first_tile: Value
    first_step: Value
    stop_step: Value


@dataclass
class Share:
    """The part of a block's tile whose sums one warp holds."""

    first_tile: Value
    tiles: int
    tile_stride: int
    first_token: Value
    tokens: int


class Context:
    def __init__(
        self, format: Format, schedule: Schedule, arguments: Arguments, thread: ir.Thread
    ) -> None:
        self.format, self.schedule = format, schedule
        self.arguments, self.thread = arguments, thread
        self.layout, self.memory = Layout(format), SharedMemory(format, schedule)
        self.registers = Registers(format, schedule)
        # TVM wants integer sums unsigned, whatever the instruction makes of them.
        self.sum_dtype = "uint32" if format.has_integer_sums else "float32"
        slice_index, row_warp = ir.divide(thread.warp, schedule.row_warps)
        self.slice = ir.variable("slice", slice_index) if schedule.k_slices > 1 else ir.i32(0)
        self.row_warp = ir.variable("row_warp", row_warp)
        self.swaps_operands = swaps_operands(format, schedule)
        self.team, self.team_tile, self.share = self._place_in_team()

    def _place_in_team(self) -> tuple[Value, Value, Share]:
        """A *team* is the warps that one instruction covers: a warpgroup, or a single warp."""
        schedule = self.schedule
        size = WARPGROUP_WARPS if schedule.template == "wgmma" else 1
        team, member = ir.divide(self.row_warp, size)
        team_tiles = size * schedule.warp_tiles - schedule.trimmed_tiles
        team_tile = team * team_tiles
        if self.swaps_operands:
            tokens = schedule.tokens // size
            return team, team_tile, Share(team_tile, team_tiles, 1, member * tokens, tokens)
        first_tile = team_tile + member if schedule.warp_tiles > 1 else self.row_warp
        return team, team_tile, Share(first_tile, schedule.warp_tiles, size, 0, schedule.tokens)

    def halved(self) -> Context:
        """For a tile of half the rows, in the same slots."""
        schedule = replace(self.schedule, warp_tiles=1, staged=False)
        half = Context(self.format, schedule, self.arguments, self.thread)
        half.memory, half.registers = self.memory, self.registers
        return half

    def x_slot(self, slot: Value) -> Value:
        """[spans][tokens][128 bytes]; a row's 16-byte chunk c lies at c ^ (token % 8)."""
        return self.thread.shared + slot * self.memory.x_slot_bytes

    def x_scale_slot(self, slot: Value) -> Value:
        """float32 [tokens]"""
        memory = self.memory
        return self.thread.shared + memory.x_scale_ring + slot * memory.x_scale_slot_bytes

    def weight_slot(self, slot: Value, plane: int, tile: Value = 0) -> Value:
        ring = self.thread.shared + self.memory.plane_ring(plane)
        size = self.layout.planes[plane]
        return ring + slot * (self.memory.schedule.tiles * size) + tile * size

    def inbox_barrier(self) -> Value:
        return ir.u32(self.thread.shared + self.memory.inbox_barrier)

    def tokens(self, work: Work) -> Value:
        """The tile's other token slots hold junk, whose sums are never stored."""
        return ir.minimum(self.arguments.tile_tokens, self.arguments.m - work.first_token)

    def tiles(self, work: Work) -> Value:
        """Tiles past N are not loaded, and their sums are never stored."""
        return ir.minimum(self.schedule.tiles, self.arguments.tiles - work.first_tile)

    def weight_source(self, work: Work, step: Value, plane: int) -> Value:
        arguments, planes = self.arguments, self.layout.planes
        first = arguments.weight + ir.i64(work.first_tile) * planes[plane]
        earlier_planes = ir.i64(arguments.tiles) * sum(planes[:plane])
        return first + earlier_planes + ir.i64(step) * arguments.step_bytes

    def x_scale_source(self, token: Value, group: Value = 0) -> Value:
        arguments = self.arguments
        row = arguments.x_scale + ir.i64(token) * arguments.x_scale_stride
        return row + ir.i64(group) * arguments.x_scale_group_stride
