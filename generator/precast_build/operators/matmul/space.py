"""The schedules that are worth building, and the model's ranking of them for a problem."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import NamedTuple

from precast_build.operators.matmul.layout import Layout
from precast_build.operators.matmul.model import modelled_nanoseconds
from precast_build.operators.matmul.problem import FORMATS, Format, Problem
from precast_build.operators.matmul.resources import SharedMemory, swaps_operands, why_illegal
from precast_build.operators.matmul.schedule import Schedule
from precast_build.operators.matmul.support import matmul_format
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda.architectures import SMALLEST_SHARED_MEMORY, Architecture

MAX_STAGES = 12
_USUAL_FORMAT = FORMATS["int4_g128_bfloat16"]

# Stages are the most that help the usual format. Smaller slots get more, as far as they fit.
_PORTABLE_MINIMAL = """
    mma_m16_n32x1_slices4_stages4
    mma_m64_n32x4_slices1_stages3
"""
_HOPPER_MINIMAL = """
    decode_m16_n32x1_slices8_stages2
    wgmma_m64_n16x4_slices1_stages5_resident2
    wgmma_m128_n16x8_slices1_stages5
"""
_PORTABLE = """
    mma_m8_n32x1_slices8_stages3
    mma_m16_n32x1_slices4_stages4
    mma_m16_n32x4_slices2_stages3
    mma_m32_n32x2_slices2_stages3
    mma_m64_n32x2_slices2_stages2
    mma_m64_n32x4_slices1_stages3
"""
# It decodes each weight for more tokens. With 128 of them, a warp would spill on most cards.
_PORTABLE_FULL = """
    mma_m96_n32x4_slices1_stages3
"""
# A warp that keeps two sets of sums has no room for 64 tokens by 32 rows, so these stand in.
_WITH_HALF_THE_SUMS = {
    "mma_m64_n32x2_slices2_stages2": "mma_m32_n32x4_slices1_stages3",
    "mma_m64_n32x4_slices1_stages3": "mma_m64_n16x8_slices1_stages3",
}
# Those with one slice share an arithmetic from 16 tokens to 256, which batch invariance needs.
_HOPPER_BASIC = """
    mma_m8_n32x1_slices8_stages3
    decode_m16_n32x1_slices8_stages2
    decode_m16_n32x7_slices2_stages2
    wgmma_m16_n16x4_slices1_stages6_resident2
    wgmma_m32_n16x4_slices4_stages4
    wgmma_m64_n16x4_slices1_stages5_resident2
    wgmma_m64_n16x8_slices2_stages4
    wgmma_m128_n16x8_slices1_stages5
"""
# The first of these that a format has the registers for is a basic one too.
_HOPPER_LARGEST = """
    wgmma_m256_n16x8_slices1_stages3_persistent
    wgmma_m128_n32x8_slices1_stages4_persistent
"""
# Mostly further tile heights, so that some tiling of any N comes close to one block for each SM.
_HOPPER_FULL = """
    mma_m8_n16x1_slices8_stages4
    mma_m8_n48x1_slices4_stages3
    mma_m8_n32x2_slices4_stages3
    mma_m8_n32x7_slices2_stages3
    mma_m8_n32x2_slices8_stages2
    mma_m8_n48x1_slices8_stages3
    mma_m8_n80x1_slices8_stages2
    decode_m16_n64x1_slices8_stages2
    decode_m8_n16x5_slices4_stages3
    decode_m8_n32x7_slices2_stages3
    decode_m16_n16x1_slices8_stages2
    decode_m16_n48x1_slices8_stages2
    decode_m16_n32x2_slices4_stages3
    decode_m16_n16x5_slices4_stages2
    decode_m16_n32x3_slices4_stages2
    decode_m32_n32x1_slices8_stages2
    wgmma_m16_n16x4_slices4_stages3
    wgmma_m16_n16x8_slices2_stages3
    wgmma_m16_n16x16_slices1_stages5
    wgmma_m32_n16x8_slices2_stages3
    wgmma_m32_n16x12_slices1_stages5
    wgmma_m32_n16x16_slices1_stages4_persistent
    wgmma_m64_n16x4_slices3_stages3
    wgmma_m64_n16x12_slices1_stages7
    wgmma_m64_n16x16_slices1_stages6_persistent
    wgmma_m64_n32x12_slices1_stages6_persistent
    wgmma_m96_n16x12_slices1_stages6_persistent
    wgmma_m128_n16x4_slices2_stages3
    wgmma_m128_n16x12_slices1_stages5
    wgmma_m128_n16x12_slices1_stages5_persistent
    wgmma_m128_n32x8_slices1_stages4_persistent
    wgmma_m128_n32x8_slices1_stages4
    wgmma_m176_n16x8_slices1_stages4_persistent
    wgmma_m256_n16x8_slices1_stages3
    wgmma_m128_n32x8_slices1_stages3_persistent_staged_halved
    wgmma_m256_n16x8_slices1_stages3_persistent_staged
"""
# Codes as wide as x come so fast that a further stage can be worth more than staging every token.
_HOPPER_RAW = """
    wgmma_m128_n32x8_slices1_stages4_persistent_staged_halved
"""
# Where tokens are the A operand, a warpgroup may have any number of rows.
_HOPPER_SWAPPED = """
    wgmma_m64_n12x4_slices1_stages12_persistent_staged
    wgmma_m64_n8x4_slices1_stages12_persistent_staged
    wgmma_m64_n24x8_slices1_stages6_persistent_staged
    wgmma_m128_n16x8_slices1_stages5_persistent_staged
    wgmma_m128_n20x8_slices1_stages5_persistent_staged
    wgmma_m128_n24x8_slices1_stages4_persistent_staged
"""
_MOST_TOKENS_WITH_LOOKUP = 64  # With more, the products hide a table's decoding.


class Candidate(NamedTuple):
    schedule: Schedule
    split: int


@functools.cache
def schedules(format: Format, architecture: Architecture, search: str) -> tuple[Schedule, ...]:
    """A minimal or basic search's all ship. A full search adds specialists."""
    format = matmul_format(format, architecture)

    def fitted(wanted: list[Schedule], limits: Architecture = architecture) -> list[Schedule]:
        return [item for schedule in wanted if (item := fit(format, schedule, limits))]

    if "wgmma" not in architecture.templates:
        # The same code must also run on the later cards with the least shared memory.
        smallest = replace(architecture, shared_memory=SMALLEST_SHARED_MEMORY)
        return tuple(fitted(_portable(Layout(format), search), smallest))

    def with_lookups(wanted: list[Schedule]) -> list[Schedule]:
        """Each schedule reads a table's levels from shared memory, if it gains and has the room."""
        found = []
        for schedule in wanted:
            lookup = replace(schedule, lookup=schedule.tokens <= _MOST_TOKENS_WITH_LOOKUP)
            found += fitted([lookup]) or fitted([schedule])
        return found

    if search == "minimal":
        return tuple(with_lookups(_parse(_HOPPER_MINIMAL)))
    found = fitted(_parse(_HOPPER_BASIC)) + fitted(_parse(_HOPPER_LARGEST))[:1]
    if search == "full":
        specialists = _parse(_HOPPER_BASIC + _HOPPER_FULL + _HOPPER_RAW * Layout(format).is_raw)
        specialists += [item for item in _parse(_HOPPER_SWAPPED) if swaps_operands(format, item)]
        found += with_lookups(specialists)
    return tuple(dict.fromkeys(found))


def _parse(names: str) -> list[Schedule]:
    return [Schedule.parse(name) for name in names.split()]


def _portable(layout: Layout, search: str) -> list[Schedule]:
    names = (_PORTABLE_MINIMAL if search == "minimal" else _PORTABLE).split()
    if layout.promotes:
        names = [_WITH_HALF_THE_SUMS.get(name, name) for name in names]
    elif search == "full" and layout.format.has_wide_activations and not layout.is_raw:
        names += _PORTABLE_FULL.split()
    return [Schedule.parse(name) for name in names]


def is_specialist(format: Format, schedule: Schedule, architecture: Architecture) -> bool:
    general = schedules(format, architecture, "minimal") + schedules(format, architecture, "basic")
    return schedule not in general


def fit(format: Format, schedule: Schedule, architecture: Architecture) -> Schedule | None:
    """The schedule with the stages that suit this format, unless it cannot be built."""
    ours, usual = SharedMemory(format, schedule), SharedMemory(_USUAL_FORMAT, schedule)
    deepening = max(
        usual.weight_slot_bytes / ours.weight_slot_bytes,
        (usual.weight_slot_bytes + usual.x_slot_bytes)
        / (ours.weight_slot_bytes + ours.x_slot_bytes),
    )
    most = min(max(round(schedule.stages * deepening), schedule.stages), MAX_STAGES)
    shallower = (replace(schedule, stages=stages) for stages in range(most, 1, -1))
    return next((s for s in shallower if not why_illegal(format, s, architecture)), None)


def ranked(problem: Problem, architecture: Architecture, search: str) -> list[Candidate]:
    """Every legal candidate, the one that the model expects to be fastest first."""
    steps = ceil_div(problem.k, Layout(matmul_format(problem.format, architecture)).step_columns)

    def nanoseconds(candidate: Candidate) -> int:
        sizes = (problem.m, problem.n, problem.k, candidate.split)
        processors = architecture.usable_processors(candidate.split)
        return int(
            modelled_nanoseconds(
                problem.format, candidate.schedule, architecture, *sizes, processors
            )
        )

    candidates = [
        Candidate(schedule, split)
        for schedule in schedules(problem.format, architecture, search)
        for split in range(1, min(schedule.max_split, steps) + 1)
    ]
    return sorted(candidates, key=nanoseconds)
