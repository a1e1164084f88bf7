"""The time of a layer, from the matmul's model of one step. The dispatcher evaluates it too.

The constants are a fit to H100 times of the default catalog's layers, each the mean of a uniform
routing's and a skewed one's. Other cards scale it by their own rates.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from precast_build.operators.matmul.layout import TILE_ROWS
from precast_build.operators.matmul.model import step_nanoseconds
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.resources import RESERVED_SHARED_MEMORY
from precast_build.operators.matmul.schedule import TOKEN_BLOCK, Schedule
from precast_build.operators.moe.resources import Entries
from precast_build.operators.moe.signature import EXPERTS, PAIRS, ROUTED, Stack, stacks_of
from precast_build.operators.moe.space import Tiling
from precast_build.spec.expression import Expression, ceil_div, combine
from precast_build.targets.cuda.architectures import Architecture

SORT_NS = 4050
BLOCK_START_NS = 2000  # from a block's start to its first weights
LOAD_NS = 1000  # which a portable block's stages share
PORTABLE_NS_PER_ROW = 1.8
OUTPUT_NS_PER_SUM = 0.27
TOKEN_WEIGHT = 0.78  # of what the matmul's model adds for a full tile
LONE_WARP_FACTOR = 5.7  # how much longer a warp takes for its share of a step if it has no company
MOST_PORTABLE_WARPS = 32  # on an SM
MEMORY_SHARE = 0.85  # of the card's rate
# In percent: of a tile that an expert's last leaves empty, of weights that a further tile reads
# from memory again, of a last wave that idles, and of the shorter of computing and reading.
EMPTY, READ_AGAIN, IDLE, IDLE_BLOCKS, CONTENTION = 53, 30, 30, 58, 20

_PROCESSORS = Expression("processors")
_LOCAL_PAIRS = PAIRS * EXPERTS // combine("max", ROUTED, EXPERTS) + 1
_TOUCHED = ceil_div(_LOCAL_PAIRS * EXPERTS, _LOCAL_PAIRS + EXPERTS)


def modelled_nanoseconds(format: Format, tiling: Tiling, architecture: Architecture) -> Any:
    total = SORT_NS * tiling.is_sorted
    for stack, schedule in zip(stacks_of(format), (tiling.up, tiling.down), strict=True):
        tiles = _LOCAL_PAIRS
        if tiling.is_sorted:
            filled = _LOCAL_PAIRS // schedule.tokens + _TOUCHED * EMPTY // 100
            tiles = combine("max", filled, _TOUCHED)
        working = _working(stack, schedule, tiles, architecture)
        reading = _reading(stack, tiles, architecture)
        total += combine("max", working, reading)
        total += combine("min", working, reading) * CONTENTION // 100
    return total


def _steps(stack: Stack) -> Any:
    return ceil_div(stack.positions, stack.layout.step_columns)


def _reading(stack: Stack, tiles: Any, architecture: Architecture) -> Any:
    matrix = ceil_div(stack.rows, TILE_ROWS) * _steps(stack) * stack.layout.block_bytes
    reads = _TOUCHED * (100 - READ_AGAIN) + tiles * READ_AGAIN
    rate = round(100 * architecture.memory_bytes_per_ns * MEMORY_SHARE)
    return matrix * stack.matrices_per_expert // rate * reads


def _working(stack: Stack, schedule: Schedule, tiles: Any, architecture: Architecture) -> Any:
    """The longer of what the SMs' throughput allows, and of what a single block's latency does."""
    format, steps = stack.layout.format, _steps(stack)
    items = tiles * ceil_div(stack.rows * stack.matrices_per_expert, schedule.rows)
    width = combine("min", _LOCAL_PAIRS // tiles, schedule.tokens)
    step, _ = step_nanoseconds(format, schedule, architecture)
    start, output = 0, width * round(schedule.rows * OUTPUT_NS_PER_SUM)
    if schedule.persistent:
        least, _ = step_nanoseconds(format, replace(schedule, tokens=TOKEN_BLOCK), architecture)
        step = least + width * round((step - least) * TOKEN_WEIGHT) // schedule.tokens
        turn = step * round(100 * LONE_WARP_FACTOR / schedule.row_warps) // 100
    else:
        start, output = BLOCK_START_NS, output + round(schedule.rows * PORTABLE_NS_PER_ROW)
        alone = round(step * LONE_WARP_FACTOR / schedule.row_warps)
        turn = max(alone, LOAD_NS // (schedule.stages - 1))
    busy = (items * 100 // _PROCESSORS + IDLE) * (steps * step + output) // 100
    room = _PROCESSORS * _resident_blocks(format, schedule, architecture)
    rounds = combine("max", items * 100 // room + IDLE_BLOCKS, 100)
    waiting = rounds * (ceil_div(steps, schedule.k_slices) * turn + start) // 100
    return combine("max", busy, waiting + (BLOCK_START_NS - start))


def _resident_blocks(format: Format, schedule: Schedule, architecture: Architecture) -> int:
    if schedule.persistent:
        return schedule.resident_blocks
    shared = Entries(format, schedule).total + RESERVED_SHARED_MEMORY
    by_memory = (architecture.shared_memory + RESERVED_SHARED_MEMORY) // shared
    return min(by_memory, MOST_PORTABLE_WARPS // schedule.consumer_warps)
