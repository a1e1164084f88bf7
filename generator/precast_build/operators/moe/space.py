"""The schedules that are worth building for experts, and the ways to pair them."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

from precast_build.operators.matmul.layout import Layout
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.resources import arithmetic, swaps_operands
from precast_build.operators.matmul.schedule import TOKEN_BLOCK, Schedule
from precast_build.operators.moe.resources import why_illegal
from precast_build.targets.cuda.architectures import SMALLEST_SHARED_MEMORY, Architecture

# Each search has those of the narrower ones too. Stages are the most that help, as far as they
# fit. No build can do without the first two, and batch invariance keeps to the second's arithmetic.
_PORTABLE = {
    "minimal": "mma_m8_n32x2_slices4_stages3 mma_m64_n32x4_slices1_stages3",
    "basic": "",
    "full": "mma_m16_n32x4_slices1_stages4",
}
_HOPPER = {
    "minimal": """
        mma_m8_n32x2_slices4_stages3
        wgmma_m64_n32x8_slices1_stages8_persistent
        wgmma_m160_n32x8_slices1_stages4_persistent
    """,
    "basic": """
        mma_m8_n32x1_slices4_stages3
        mma_m8_n32x4_slices1_stages4
        wgmma_m16_n32x4_slices1_stages6_resident3_persistent
    """,
    "full": """
        mma_m8_n32x4_slices2_stages3
        wgmma_m64_n32x4_slices1_stages6_resident2_persistent
        wgmma_m128_n32x8_slices1_stages4_persistent
    """,
}


class Tiling(NamedTuple):
    """The schedules of a layer's two products. Without the sort, each pair is a tile."""

    up: Schedule
    down: Schedule
    is_sorted: bool

    @property
    def name(self) -> str:
        return f"{'sorted' if self.is_sorted else 'direct'}_{self.up.name}_then_{self.down.name}"


@functools.cache
def schedules(format: Format, architecture: Architecture, search: str) -> tuple[Schedule, ...]:
    table = _HOPPER
    if "wgmma" not in architecture.templates:
        # The same code must also run on the later cards with the least shared memory.
        table, architecture = _PORTABLE, replace(architecture, shared_memory=SMALLEST_SHARED_MEMORY)
    searches = list(table)[: list(table).index(search) + 1]
    wanted = [Schedule.parse(name) for item in searches for name in table[item].split()]
    fitted = [_fit(format, schedule, architecture) for schedule in wanted]
    # Eight bits with float zero points in groups of 16 leave room for only one warp's rows.
    fitted[0] = fitted[0] or _fit(format, replace(wanted[0], row_warps=1), architecture)
    return tuple(dict.fromkeys(schedule for schedule in fitted if schedule))


def _fit(format: Format, schedule: Schedule, architecture: Architecture) -> Schedule | None:
    schedule = replace(schedule, tokens=min(schedule.tokens, _most_tokens(format, schedule)))
    shallower = (replace(schedule, stages=stages) for stages in range(schedule.stages, 1, -1))
    return next((s for s in shallower if not why_illegal(format, s, architecture)), None)


def _most_tokens(format: Format, schedule: Schedule) -> int:
    """As far as the registers go.

    A tile of somewhat over 128 is worth having, since experts often get about 128 or 256 tokens.
    """
    layout = Layout(format)
    if schedule.template == "mma":
        return 32 if layout.promotes else 64
    if layout.promotes:
        return 128 if swaps_operands(format, replace(schedule, tokens=128)) else 96
    return 160 if layout.is_raw else 144


@functools.cache
def tilings(format: Format, architecture: Architecture, search: str) -> tuple[Tiling, ...]:
    """Both products read one table of tiles, so their schedules have as many tokens."""
    found = schedules(format, architecture, search)
    pairs = [(up, down) for up in found for down in found if up.tokens == down.tokens]
    direct = [(up, down) for up, down in pairs if up.tokens == TOKEN_BLOCK]
    return (*(Tiling(*pair, True) for pair in pairs), *(Tiling(*pair, False) for pair in direct))


def is_required(format: Format, architecture: Architecture, tiling: Tiling) -> bool:
    return {tiling.up, tiling.down} <= set(schedules(format, architecture, "minimal")[:2])


def is_invariant(format: Format, architecture: Architecture, tiling: Tiling) -> bool:
    """Whether it is among those that all give a token the same bits."""
    chosen = arithmetic(format, schedules(format, architecture, "minimal")[1])
    return {arithmetic(format, tiling.up), arithmetic(format, tiling.down)} == {chosen}
