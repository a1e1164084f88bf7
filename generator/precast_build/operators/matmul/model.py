"""The hardware model. It ranks the tuner's candidates, and the dispatcher evaluates it too.

The constants are a least-squares fit to H100 times of 4-bit integers, and other decoders are rated
by their instructions. Other cards scale it by their own rates.
"""

from __future__ import annotations

import functools
from typing import Any

from precast_build.operators.matmul.layout import FRAGMENT_BYTES, TILE_ROWS, Layout
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.resources import (
    RESERVED_SHARED_MEMORY,
    Registers,
    SharedMemory,
    scales_sums,
)
from precast_build.operators.matmul.schedule import Schedule
from precast_build.operators.matmul.support import matmul_format
from precast_build.spec.expression import ceil_div, combine
from precast_build.targets.cuda.architectures import Architecture

PROCESSOR_REGISTERS = 65536
WARP_SCHEDULERS = 4

# One step of one block is tensor-core work, decoding and loading, which overlap only in part.
TENSOR_WEIGHT = {"wgmma": 0.614, "decode": 1.21, "mma": 1.21}
DECODE_NS_PER_FRAGMENT = {
    "raw": 0.8,
    "mantissa": 2.65,
    "split_byte": 3.4,
    "float": 2.65,
    "table": 6.0,
    "high_bits": 1.8,
    "low_bits": 3.0,
    "fp8_doubled": 3.0,
    "fp8_difference": 6.0,
}
LOOKUP_NS_PER_FRAGMENT = 3.2
SCALING_NS_PER_FRAGMENT = 0.86
PROMOTION_NS_PER_SUM = 0.004
LOAD_BYTES_PER_NS = 223
UNHIDDEN_SHARE = 0.548
# A lone warp cannot overlap them at all.
LONE_WARP_FACTOR = 1.2
WGMMA_WAIT_NS = 77

LAUNCH_NS = 590
TENSOR_MAP_NS = 200
FILL_AND_DRAIN_NS = 1500
CLUSTER_NS = 200
STORE_NS_PER_SUM = 0.053
STAGE_NS_PER_SUM = 0.035
REDUCE_NS_PER_SUM = 0.014
SEND_NS_PER_SUM = 0.135
HALVING_PERCENT = 45  # of a wave, which tiles of half the rows spare
CONTENTION_PERCENT = 18  # what it adds when the SMs and memory are equally busy


@functools.cache
def step_nanoseconds(
    format: Format, schedule: Schedule, architecture: Architecture
) -> tuple[int, int]:
    """A step's share of a busy SM, and the time that one warp needs for it."""
    memory, layout = SharedMemory(format, schedule), Layout(format)
    # A fragment takes as long whatever its type: as long as one of 16-bit numbers.
    flops = schedule.rows * schedule.tokens * layout.fragments * FRAGMENT_BYTES
    tensor = flops / architecture.processor_flops_per_ns * TENSOR_WEIGHT[schedule.template]
    per_fragment = DECODE_NS_PER_FRAGMENT[layout.coding.method]
    if schedule.lookup:
        per_fragment = LOOKUP_NS_PER_FRAGMENT
    if layout.is_grouped and not scales_sums(format, schedule):
        per_fragment += SCALING_NS_PER_FRAGMENT
    decode = schedule.tiles * layout.fragments * per_fragment
    if layout.promotes:
        decode += schedule.rows * schedule.tokens * layout.groups * PROMOTION_NS_PER_SUM
    load = (memory.weight_slot_bytes + memory.x_slot_bytes) / LOAD_BYTES_PER_NS
    longest = max(tensor, decode, load)
    throughput = longest + UNHIDDEN_SHARE * (tensor + decode + load - longest)
    latency = LONE_WARP_FACTOR * (tensor + decode) * WARP_SCHEDULERS / schedule.row_warps
    return round(throughput), round(latency) + WGMMA_WAIT_NS * (schedule.template == "wgmma")


@functools.cache
def _resident_blocks(format: Format, schedule: Schedule, architecture: Architecture) -> int:
    registers = Registers(format, schedule)
    if schedule.persistent or registers.borrows:
        return 1
    shared = SharedMemory(format, schedule).total + RESERVED_SHARED_MEMORY
    by_memory = (architecture.shared_memory + RESERVED_SHARED_MEMORY) // shared
    by_registers = PROCESSOR_REGISTERS // (registers.threads * registers.needed)
    return max(1, min(by_memory, by_registers))


@functools.cache
def _step(format: Format, architecture: Architecture) -> tuple[Format, int, int]:
    """The kernels' format, and a step's columns and bytes. Finding them outweighs the formula."""
    layout = Layout(matmul_format(format, architecture))
    return layout.format, layout.step_columns, layout.block_bytes


def _output_nanoseconds(schedule: Schedule, split: Any) -> Any:
    sums = schedule.rows * schedule.tokens
    if schedule.staged:
        return round(sums * STAGE_NS_PER_SUM)
    parts = sums * schedule.k_slices * schedule.reduces
    shared_out = round(sums * STORE_NS_PER_SUM) + round(parts * SEND_NS_PER_SUM) * (split - 1)
    return round(parts * REDUCE_NS_PER_SUM) + shared_out // split


def modelled_nanoseconds(
    format: Format,
    schedule: Schedule,
    architecture: Architecture,
    m: Any,
    n: Any,
    k: Any,
    split: Any,
    processors: Any,
) -> Any:
    """The last five are ints, or `Expression`s. `processors` is how many SMs the split can fill."""
    format, step_columns, block_bytes = _step(format, architecture)
    throughput, latency = step_nanoseconds(format, schedule, architecture)
    steps = ceil_div(k, step_columns)
    share = ceil_div(steps, split)
    blocks = ceil_div(m, schedule.tokens) * ceil_div(n, schedule.rows) * split
    waves = ceil_div(blocks, processors)
    rounds = ceil_div(waves, _resident_blocks(format, schedule, architecture))
    turns = ceil_div(share, schedule.k_slices)
    busy = combine("max", waves * share * throughput, rounds * turns * latency)
    if schedule.halved:
        spared_halves = 2 * waves - ceil_div(2 * blocks, processors)
        busy -= busy * spared_halves * HALVING_PERCENT // (100 * waves)

    weight_bytes = ceil_div(n, TILE_ROWS) * steps * block_bytes
    memory = weight_bytes // architecture.memory_bytes_per_ns
    longer, shorter = combine("max", busy, memory), combine("min", busy, memory)
    contention = shorter * CONTENTION_PERCENT // longer * shorter // 100

    start = FILL_AND_DRAIN_NS + CLUSTER_NS * combine("min", split - 1, 1)
    overhead = LAUNCH_NS + TENSOR_MAP_NS * schedule.uses_tma
    overhead += start if schedule.persistent else rounds * start
    return overhead + longer + contention + waves * _output_nanoseconds(schedule, split)
