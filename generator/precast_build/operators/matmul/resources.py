"""What a format and a schedule need of an SM, and whether an architecture has that much."""

from __future__ import annotations

from dataclasses import dataclass

from precast_build.operators.matmul.layout import SPAN_BYTES, TILE_ROWS, WARP, Layout
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.schedule import TOKEN_BLOCK, WARPGROUP_WARPS, Schedule
from precast_build.spec.expression import ceil_div, round_up
from precast_build.targets.cuda.architectures import ARCHITECTURES, Architecture

PIECE_BYTES = TILE_ROWS * TOKEN_BLOCK * 4  # one tile's sums for one token block
WARPGROUP_ROWS = WARPGROUP_WARPS * TILE_ROWS  # of the A operand of `wgmma`
SCHEDULER_REGISTERS = 512  # per lane, shared by the warps on one of an SM's four schedulers
MAX_REGISTERS = 248
NAMED_BARRIERS = 15
PAIR_TABLE_BYTES = 256 * WARP * 4
SWIZZLE_BYTES = 1024  # after which the pattern repeats
RESERVED_SHARED_MEMORY = 1024  # the driver takes this much for each resident block


def scales_sums(format: Format, schedule: Schedule) -> bool:
    """With few tokens it is cheaper to scale each group's sums than to scale its weights."""
    layout = Layout(format)
    if layout.promotes:
        return True
    # Offsets are added to weights, and floats need their multiplication anyway.
    able = layout.coding.method != "float" and not layout.has_offsets
    return layout.is_grouped and able and schedule.template != "wgmma" and schedule.tokens <= 16


def swaps_operands(format: Format, schedule: Schedule) -> bool:
    """Whether tokens are `wgmma`'s A operand, so that a lane reads only two of x's scales."""
    in_blocks = format.block_rows > 1 and format.activation_group_size > 0
    return in_blocks and schedule.template == "wgmma" and schedule.tokens % WARPGROUP_ROWS == 0


def arithmetic(format: Format, schedule: Schedule) -> str:
    """Schedules that agree in this, and run with the same split, give the same bits."""
    if format.has_integer_sums:
        return "exact"
    scaled = "sums" if scales_sums(format, schedule) else "weights"
    return f"{schedule.instruction}_{scaled}_slices{schedule.k_slices}"


@dataclass(frozen=True)
class Registers:
    """A block's warps, and the registers that each lane of them gets."""

    format: Format
    schedule: Schedule

    @property
    def needed(self) -> int:
        """An estimate; the build's spill check has the last word."""
        schedule, layout = self.schedule, Layout(self.format)
        tile_sums, tiles = schedule.token_blocks * 4, schedule.warp_tiles
        extra = 12 * (layout.coding.method == "table" and not schedule.lookup)
        extra += 0 if self.format.has_wide_activations else ceil_div(schedule.tokens, WARP)
        if schedule.template != "wgmma":
            sums = tiles * tile_sums * (2 if scales_sums(self.format, schedule) else 1)
            return sums + 4 * schedule.token_blocks + 10 * tiles + 30 + extra
        if swaps_operands(self.format, schedule):
            return tiles * (tile_sums + WARPGROUP_ROWS // 2 + 4) + 32
        if layout.promotes:
            return (tiles + 1) * tile_sums + (4 * tiles if layout.is_raw else 20) + 24 + extra
        extra += 4 * (tile_sums >= 64)  # for the longer epilogue
        extra += 8 * (tile_sums > 64 and not schedule.reduces)  # and its loops
        return tiles * (tile_sums + (8 if layout.is_raw else 40)) + 24 + extra

    @property
    def are_scarce(self) -> bool:
        """Whether there are none to hold the epilogue's loads through the main loop."""
        layout = Layout(self.format)
        return layout.promotes and not layout.is_raw and self.needed + 8 > self.consumer

    def _with(self, producer_warps: int) -> int:
        warps = (self.schedule.consumer_warps + producer_warps) * self.schedule.resident_blocks
        return int(min(MAX_REGISTERS, SCHEDULER_REGISTERS // ceil_div(warps, 4) // 8 * 8))

    @property
    def borrows(self) -> bool:
        """Whether the consumers take over the registers of a whole producer warpgroup."""
        return self.schedule.template == "wgmma" and self.needed > self._with(1)

    @property
    def producer_warps(self) -> int:
        if self.borrows:
            return WARPGROUP_WARPS
        return min(self.schedule.k_slices, WARPGROUP_WARPS) if self.schedule.uses_tma else 0

    @property
    def threads(self) -> int:
        return (self.schedule.consumer_warps + self.producer_warps) * WARP

    @property
    def producer(self) -> int:
        """What a producer keeps when it lends the rest."""
        return 40 if self.format.activation_group_size else 24

    @property
    def consumer(self) -> int:
        at_launch = self._with(self.producer_warps)
        if not self.borrows:
            return at_launch
        warpgroups = self.schedule.consumer_warps // WARPGROUP_WARPS
        pool = at_launch * (warpgroups + 1) - self.producer
        return min(MAX_REGISTERS, pool // warpgroups // 8 * 8)


@dataclass(frozen=True)
class SharedMemory:
    """Byte offsets in a block's shared memory. The inbox of partial sums reuses the rings.

    The rings are x, each plane of the weight, and x's scales. That order leaves the swizzled ones
    aligned to 1024 bytes.
    """

    format: Format
    schedule: Schedule

    @property
    def slots(self) -> int:
        return self.schedule.k_slices * self.schedule.stages

    @property
    def x_slot_bytes(self) -> int:
        return self.schedule.tokens * Layout(self.format).spans * SPAN_BYTES

    @property
    def weight_slot_bytes(self) -> int:
        return self.schedule.tiles * Layout(self.format).block_bytes

    @property
    def x_scale_slot_bytes(self) -> int:
        return self.schedule.tokens * 4 * bool(self.format.activation_group_size)

    def plane_ring(self, plane: int) -> int:
        earlier = self.schedule.tiles * sum(Layout(self.format).planes[:plane])
        return self.slots * (self.x_slot_bytes + earlier)

    @property
    def x_scale_ring(self) -> int:
        return self.slots * (self.x_slot_bytes + self.weight_slot_bytes)

    @property
    def inbox_bytes(self) -> int:
        schedule = self.schedule
        if not schedule.reduces:
            return 0
        pieces = schedule.warp_tiles * schedule.token_blocks
        most = max(
            int(ceil_div(pieces, split)) * split for split in range(1, schedule.max_split + 1)
        )
        return most * schedule.consumer_warps * PIECE_BYTES

    @property
    def _rings_bytes(self) -> int:
        return self.x_scale_ring + self.slots * self.x_scale_slot_bytes

    @property
    def staging(self) -> int:
        return int(round_up(self._rings_bytes, SWIZZLE_BYTES))

    @property
    def staged_tokens(self) -> int:
        """How many of a tile's tokens have room for their results beside the rings."""
        room = ARCHITECTURES["sm_90a"].shared_memory - self.staging - self.slots * 16
        blocks = room // (self.schedule.rows * 2 * TOKEN_BLOCK)
        return min(blocks * TOKEN_BLOCK, self.schedule.tokens)

    @property
    def barriers(self) -> int:
        if self.schedule.staged:
            return self.staging + self.staged_tokens * self.schedule.rows * 2
        return max(self._rings_bytes, self.inbox_bytes)

    @property
    def inbox_barrier(self) -> int:
        """After a full and an empty barrier for each slot."""
        return self.barriers + self.slots * 16 * self.schedule.uses_tma

    @property
    def pair_table(self) -> int:
        return int(round_up(self.inbox_barrier + 8, SPAN_BYTES))

    @property
    def total(self) -> int:
        if self.schedule.lookup:
            return self.pair_table + PAIR_TABLE_BYTES
        return self.inbox_barrier + 8 * self.schedule.can_split


def why_illegal(format: Format, schedule: Schedule, architecture: Architecture) -> str | None:
    """The first reason that this kernel cannot be built, or None."""
    wgmma = schedule.template == "wgmma"
    sizes = (schedule.tokens, schedule.tiles, schedule.k_slices, schedule.resident_blocks)
    if min(sizes) < 1 or schedule.stages < 2:
        return "every size must be at least 1, with at least 2 stages"
    if schedule.template not in architecture.templates:
        return f"{architecture.name} has only the templates {', '.join(architecture.templates)}"
    if schedule.tokens % TOKEN_BLOCK or schedule.tokens > 256:
        return "tokens must be a multiple of 8, up to 256"
    if wgmma and schedule.row_warps % WARPGROUP_WARPS:
        return "wgmma needs whole warpgroups along N"
    if wgmma and format.activation == "int4":
        return "wgmma has no 4-bit integers"
    if wgmma and format.activation == "int8" and schedule.tokens > 32 and schedule.tokens % 16:
        return "integer wgmma needs a multiple of 16 tokens beyond 32"
    if schedule.persistent and (not wgmma or schedule.k_slices > 1):
        return "only wgmma with one slice can be persistent"
    if not schedule.persistent and (schedule.staged or schedule.halved):
        return "only a persistent schedule can be staged or halved"
    if schedule.halved and (schedule.warp_tiles != 2 or schedule.trimmed_tiles):
        return "only 32 rows for each warp can be halved"
    if schedule.lookup and (schedule.staged or Layout(format).coding.method != "table"):
        return "only a table's levels can be looked up, and not beside staged results"
    swaps = swaps_operands(format, schedule)
    if schedule.trimmed_tiles and not swaps:
        return "a warp's rows must be a multiple of 16, unless both operands have scales in blocks"
    least_staged = schedule.tokens if swaps else schedule.tokens // 4
    if schedule.staged and SharedMemory(format, schedule).staged_tokens < least_staged:
        return "its stages leave too little shared memory for the results"
    registers = Registers(format, schedule)
    if registers.threads > 1024:
        return "a block has at most 1024 threads"
    barriers = schedule.k_slices + schedule.lookup
    if not schedule.uses_tma and schedule.row_warps > 1 and barriers > NAMED_BARRIERS:
        return "there are too few named barriers for the slices"
    if registers.needed > registers.consumer:
        return f"it would spill beyond {registers.consumer} registers"
    needed = (
        SharedMemory(format, schedule).total + RESERVED_SHARED_MEMORY
    ) * schedule.resident_blocks
    if needed > architecture.shared_memory + RESERVED_SHARED_MEMORY:
        return f"it needs {needed} bytes of shared memory"
    return None
