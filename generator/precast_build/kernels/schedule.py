"""A schedule holds speed knobs only. Everything else about a matmul kernel is derived here."""

from __future__ import annotations

import re
from dataclasses import dataclass

from precast_build.architectures import Architecture
from precast_build.errors import BuildError
from precast_build.kernels.layout import STEP_COLUMNS, TILE_ROWS, Layout, ceil_div
from precast_build.problem import Format

WARP = 32
WARPGROUP_WARPS = 4
TOKEN_BLOCK = 8  # the narrowest B operand of a matrix instruction
PIECE_BYTES = TILE_ROWS * TOKEN_BLOCK * 4  # one tile's float32 sums for one token block
MAX_SPLIT = 8  # the largest cluster that every Hopper card allows
SCHEDULER_REGISTERS = 512  # per lane, shared by the warps on one of an SM's four schedulers
MAX_REGISTERS = 248
PRODUCER_REGISTERS = 24
NAMED_BARRIERS = 15
RESERVED_SHARED_MEMORY = 1024  # the driver takes this much for each resident block

_SPELLING = re.compile(
    r"([a-z]+)_m(\d+)_n(\d+)x(\d+)_slices(\d+)_stages(\d+)(?:_resident(\d+))?(_persistent)?"
)


@dataclass(frozen=True, order=True)
class Schedule:
    template: str  # decode, wgmma or mma
    tokens: int  # rows of x in a block's tile
    warp_tiles: int  # 16-row weight tiles that one warp multiplies
    row_warps: int  # warps side by side along N
    k_slices: int  # sets of such warps that take turns along K
    stages: int  # steps that each slice keeps in shared memory
    resident_blocks: int = 1  # blocks meant to share an SM
    persistent: bool = False  # one block for each SM, walking over the tiles

    @property
    def name(self) -> str:
        return (
            f"{self.template}_m{self.tokens}_n{self.warp_tiles * TILE_ROWS}x{self.row_warps}"
            f"_slices{self.k_slices}_stages{self.stages}"
            + (f"_resident{self.resident_blocks}" if self.resident_blocks > 1 else "")
            + ("_persistent" if self.persistent else "")
        )

    @classmethod
    def parse(cls, name: str) -> Schedule:
        match = _SPELLING.fullmatch(name)
        if match is None:
            raise BuildError(
                f"{name!r} is not a schedule; one looks like decode_m8_n32x1_slices8_stages4"
            )
        tokens, warp_rows, row_warps, k_slices, stages = map(int, match.group(2, 3, 4, 5, 6))
        sizes = (tokens, warp_rows // TILE_ROWS, row_warps, k_slices, stages, int(match[7] or 1))
        return cls(match[1], *sizes, persistent=bool(match[8]))

    @property
    def tiles(self) -> int:
        return self.warp_tiles * self.row_warps

    @property
    def rows(self) -> int:
        return self.tiles * TILE_ROWS

    @property
    def token_blocks(self) -> int:
        return self.tokens // TOKEN_BLOCK

    @property
    def consumer_warps(self) -> int:
        return self.row_warps * self.k_slices

    @property
    def uses_tma(self) -> bool:
        return self.template != "mma"

    @property
    def can_split(self) -> bool:
        """Whether a cluster of blocks can share one tile's K. Its size is a launch argument."""
        return self.uses_tma and not self.persistent

    @property
    def max_split(self) -> int:
        return MAX_SPLIT if self.can_split else 1

    @property
    def reduces(self) -> bool:
        """Whether partial sums meet in shared memory before they are stored."""
        return self.can_split or self.k_slices > 1

    @property
    def scales_sums(self) -> bool:
        """With few tokens it is cheaper to scale each group's sums than to scale its weights."""
        return self.template != "wgmma" and self.tokens <= 16

    @property
    def arithmetic(self) -> str:
        """Schedules that agree in this, and run with the same split, give the same bits."""
        instruction = "wgmma" if self.template == "wgmma" else "mma"
        return f"{instruction}_{'sums' if self.scales_sums else 'weights'}_slices{self.k_slices}"

    @property
    def accumulators(self) -> int:
        return self.warp_tiles * self.token_blocks * 4

    def _registers_with(self, producer_warps: int) -> int:
        warps = ceil_div((self.consumer_warps + producer_warps) * self.resident_blocks, 4)
        return int(min(MAX_REGISTERS, SCHEDULER_REGISTERS // warps // 8 * 8))

    @property
    def needed_registers(self) -> int:
        """An estimate; the build's spill check has the last word."""
        if self.template == "wgmma":
            return self.accumulators + self.warp_tiles * 40 + 24
        sums = self.accumulators * (2 if self.scales_sums else 1)
        return sums + 4 * self.token_blocks + 10 * self.warp_tiles + 30

    @property
    def borrows_registers(self) -> bool:
        """Whether the consumers take over the registers of a whole producer warpgroup."""
        return self.template == "wgmma" and self.needed_registers > self._registers_with(1)

    @property
    def producer_warps(self) -> int:
        if self.borrows_registers:
            return WARPGROUP_WARPS
        return min(self.k_slices, WARPGROUP_WARPS) if self.uses_tma else 0

    @property
    def threads(self) -> int:
        return (self.consumer_warps + self.producer_warps) * WARP

    @property
    def launch_registers(self) -> int:
        return self._registers_with(self.producer_warps)

    @property
    def consumer_registers(self) -> int:
        if not self.borrows_registers:
            return self.launch_registers
        warpgroups = self.consumer_warps // WARPGROUP_WARPS
        pool = self.launch_registers * (warpgroups + 1) - PRODUCER_REGISTERS
        return min(MAX_REGISTERS, pool // warpgroups // 8 * 8)


@dataclass(frozen=True)
class SharedMemory:
    """Byte offsets in a block's shared memory. The inbox of partial sums reuses the ring."""

    format: Format
    schedule: Schedule

    @property
    def slots(self) -> int:
        return self.schedule.k_slices * self.schedule.stages

    @property
    def x_slot_bytes(self) -> int:
        return self.schedule.tokens * STEP_COLUMNS * 2

    @property
    def weight_slot_bytes(self) -> int:
        return self.schedule.tiles * Layout(self.format).block_bytes

    @property
    def weight_slots(self) -> int:
        """The activations come first, because their swizzle needs 1024-byte alignment."""
        return self.slots * self.x_slot_bytes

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
    def barriers(self) -> int:
        return max(self.weight_slots + self.slots * self.weight_slot_bytes, self.inbox_bytes)

    @property
    def inbox_barrier(self) -> int:
        """After a full and an empty barrier for each slot."""
        return self.barriers + self.slots * 16 * self.schedule.uses_tma

    @property
    def total(self) -> int:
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
    if schedule.persistent and (not wgmma or schedule.k_slices > 1):
        return "only wgmma with one slice can be persistent"
    if schedule.threads > 1024:
        return "a block has at most 1024 threads"
    if not schedule.uses_tma and schedule.row_warps > 1 and schedule.k_slices > NAMED_BARRIERS:
        return "there are too few named barriers for the slices"
    if schedule.needed_registers > schedule.consumer_registers:
        return f"it would spill beyond {schedule.consumer_registers} registers"
    needed = (
        SharedMemory(format, schedule).total + RESERVED_SHARED_MEMORY
    ) * schedule.resident_blocks
    if needed > architecture.shared_memory + RESERVED_SHARED_MEMORY:
        return f"it needs {needed} bytes of shared memory"
    return None
