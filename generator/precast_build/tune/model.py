"""The hardware model. It ranks the tuner's candidates, and the dispatcher evaluates it too."""

from __future__ import annotations

from typing import Any

from precast_build.architectures import Architecture
from precast_build.expression import combine
from precast_build.kernels.layout import STEP_COLUMNS, TILE_ROWS, Layout, ceil_div
from precast_build.kernels.schedule import Schedule
from precast_build.problem import Format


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
    block_bytes = Layout(format.kernel_format).block_bytes
    steps = ceil_div(k, STEP_COLUMNS)
    blocks = ceil_div(m, schedule.tokens) * ceil_div(n, schedule.rows) * split
    waves = ceil_div(blocks, processors)
    turns = ceil_div(ceil_div(steps, split), schedule.k_slices)
    flops = 2 * schedule.rows * schedule.tokens * STEP_COLUMNS
    tensor = (
        flops / architecture.processor_flops_per_ns * (1 if schedule.template == "wgmma" else 1.6)
    )
    decode = schedule.tiles * (22 if schedule.scales_sums else 30)
    ingest = (schedule.tiles * block_bytes + schedule.tokens * 256) / 60
    step = int(max(tensor + decode / 4, decode + tensor / 4, ingest) * schedule.k_slices)
    tail = (300 if schedule.persistent else 1000) + schedule.rows * schedule.tokens // 16
    busy = waves * (turns * step + tail + combine("min", split - 1, 1) * 500)
    memory = ceil_div(n, TILE_ROWS) * steps * block_bytes // architecture.memory_bytes_per_ns
    return combine("max", busy, memory) + busy // 8 + 1000
