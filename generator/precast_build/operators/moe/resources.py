"""What an experts' kernel needs of an SM, beyond what the matmul's of the same schedule needs.

Every schedule has two tiles for each warp: one from each *half* of its work. The halves are the
gate's rows and the up projection's, or else two runs of rows of one matrix.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from precast_build.operators.matmul import resources
from precast_build.operators.matmul.layout import WARP
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.schedule import TOKEN_BLOCK, WARPGROUP_WARPS, Schedule
from precast_build.targets.cuda.architectures import Architecture

HALVES = 2
TABLE_ROW_BYTES = 16
HEADER_BYTES = 32
WIDTH_STEP = 16
_ENTRIES = 4  # that the scheduling warp may be ahead


def has_token_scales(format: Format) -> bool:
    return not (format.has_wide_activations or format.activation_group_size)


def team_warps(schedule: Schedule) -> int:
    """The warps that one instruction covers, and so the adjacent tiles of one half."""
    return WARPGROUP_WARPS if schedule.template == "wgmma" else 1


def widths(format: Format, schedule: Schedule) -> list[int]:
    """The numbers of tokens for which a `wgmma` kernel has a main loop, from the least."""
    every = range(WIDTH_STEP, schedule.tokens + 1, WIDTH_STEP)
    if not resources.swaps_operands(format, schedule):
        return list(every)
    # Beyond one warpgroup's rows, only the swapped product is fast.
    rows = resources.WARPGROUP_ROWS
    return [width for width in every if width <= rows or width % rows == 0]


def token_unit(format: Format, schedule: Schedule) -> int:
    """A tile with a multiple of this many tokens wastes no part of a product."""
    if schedule.template != "wgmma":
        return TOKEN_BLOCK
    return resources.WARPGROUP_ROWS if resources.swaps_operands(format, schedule) else WIDTH_STEP


def block_threads(schedule: Schedule) -> int:
    producers = WARPGROUP_WARPS if schedule.uses_tma else 0
    return (schedule.consumer_warps + producers) * WARP


def producer_registers(schedule: Schedule) -> int:
    """A gathering thread keeps the place of every eighth token."""
    return 40 if schedule.tokens <= 144 else 56


def consumer_registers(schedule: Schedule) -> int:
    """What a `wgmma` kernel's consumers have, once the producers have lent them theirs."""
    warpgroups = schedule.consumer_warps // WARPGROUP_WARPS
    each = resources.SCHEDULER_REGISTERS // ((warpgroups + 1) * schedule.resident_blocks) // 8 * 8
    pool = min(each, resources.MAX_REGISTERS) * (warpgroups + 1) - producer_registers(schedule)
    return min(resources.MAX_REGISTERS, pool // warpgroups // 8 * 8)


@dataclass(frozen=True)
class Entries:
    """Byte offsets of the *entries*, which follow the matmul's shared memory.

    An entry describes one piece of work. After its header it has 4-byte arrays: for each token its
    row of the result, its row of x and perhaps its scale; for each row its scale and its bias.
    """

    format: Format
    schedule: Schedule

    pairs = HEADER_BYTES

    @property
    def count(self) -> int:
        return _ENTRIES if self.schedule.persistent else 1

    @property
    def sources(self) -> int:
        return self.pairs + 4 * self.schedule.tokens

    @property
    def token_scales(self) -> int:
        return self.sources + 4 * self.schedule.tokens

    @property
    def row_scales(self) -> int:
        scaled_tokens = self.schedule.tokens if has_token_scales(self.format) else 0
        return self.token_scales + 4 * scaled_tokens

    @property
    def biases(self) -> int:
        return self.row_scales + 4 * self.schedule.rows

    @property
    def entry_bytes(self) -> int:
        return self.biases + 4 * self.schedule.rows

    @property
    def first(self) -> int:
        return -(-resources.SharedMemory(self.format, self.schedule).total // 16) * 16

    @property
    def barriers(self) -> int:
        """A full one for each entry, an empty one for each, and one that asks for the next."""
        return self.first + self.count * self.entry_bytes

    @property
    def total(self) -> int:
        return self.barriers + 16 * self.count + 8


def why_illegal(format: Format, schedule: Schedule, architecture: Architecture) -> str | None:
    if schedule.warp_tiles != HALVES or schedule.template == "decode":
        return "experts need the template mma or wgmma, with 32 rows for each warp"
    if schedule.persistent != (schedule.template == "wgmma"):
        return "wgmma must be persistent"
    if schedule.persistent and schedule.tokens % WIDTH_STEP:
        return f"wgmma needs a multiple of {WIDTH_STEP} tokens"
    # The producers' registers are not the matmul's, so the build's spill check decides.
    counted = replace(schedule, tokens=WIDTH_STEP) if schedule.persistent else schedule
    if reason := resources.why_illegal(format, counted, architecture):
        return reason
    reserved = resources.RESERVED_SHARED_MEMORY
    needed = (Entries(format, schedule).total + reserved) * schedule.resident_blocks
    if needed > architecture.shared_memory + reserved:
        return f"it needs {needed} bytes of shared memory"
    return None
