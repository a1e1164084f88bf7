"""The schedules that are worth building for experts, and the ways to pair them."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

from precast_build.operators.matmul.layout import Layout
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.resources import arithmetic
from precast_build.operators.matmul.schedule import TOKEN_BLOCK, Schedule
from precast_build.operators.moe.resources import why_illegal
from precast_build.targets.cuda.architectures import SMALLEST_SHARED_MEMORY, Architecture

# Each search has those of the narrower ones too. Stages are the most that help, as far as they
# fit. The last minimal schedule is the one whose arithmetic batch invariance keeps to.
_PORTABLE = {
    "minimal": "mma_m8_n32x2_slices4_stages3 mma_m32_n32x4_slices1_stages4",
    "basic": "mma_m64_n32x4_slices1_stages3",
    "full": "",
}
_HOPPER = {
    "minimal": "mma_m8_n32x2_slices4_stages3 wgmma_m64_n32x8_slices1_stages8_persistent",
    "basic": """
        mma_m8_n32x4_slices1_stages4
        wgmma_m128_n32x8_slices1_stages6_persistent
    """,
    "full": """
        mma_m8_n32x1_slices8_stages2
        mma_m8_n32x1_slices4_stages3
        mma_m8_n32x4_slices2_stages3
        wgmma_m16_n32x4_slices1_stages6_resident3_persistent
        wgmma_m32_n32x12_slices1_stages8_persistent
        wgmma_m144_n32x8_slices1_stages4_persistent
        wgmma_m160_n32x8_slices1_stages4_persistent
        wgmma_m64_n32x4_slices1_stages6_resident2_persistent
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
    fitted = (_fit(format, schedule, architecture) for schedule in wanted)
    return tuple(dict.fromkeys(schedule for schedule in fitted if schedule))


def _fit(format: Format, schedule: Schedule, architecture: Architecture) -> Schedule | None:
    if Layout(format).promotes and schedule.template == "mma" and schedule.tokens > 32:
        return None  # A warp has no room for two sets of so many sums.
    if schedule.tokens > (
        128 if Layout(format).promotes else 256 if Layout(format).is_raw else 144
    ):
        return None
    shallower = (replace(schedule, stages=stages) for stages in range(schedule.stages, 1, -1))
    return next((s for s in shallower if not why_illegal(format, s, architecture)), None)


@functools.cache
def tilings(format: Format, architecture: Architecture, search: str) -> tuple[Tiling, ...]:
    """Both products read one table of tiles, so their schedules have as many tokens."""
    found = schedules(format, architecture, search)
    pairs = [(up, down) for up in found for down in found if up.tokens == down.tokens]
    direct = [(up, down) for up, down in pairs if up.tokens == TOKEN_BLOCK]
    return (*(Tiling(*pair, True) for pair in pairs), *(Tiling(*pair, False) for pair in direct))


def is_invariant(format: Format, architecture: Architecture, tiling: Tiling) -> bool:
    """Whether it is among those that all give a token the same bits."""
    chosen = arithmetic(format, schedules(format, architecture, "minimal")[-1])
    return {arithmetic(format, tiling.up), arithmetic(format, tiling.down)} == {chosen}
