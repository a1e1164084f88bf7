"""The generator's floor, for the formats that are benchmarked."""

import sys
from pathlib import Path

from formats import FORMATS, Format

# From the checkout, since installing the generator would bring TVM in among the peers.
sys.path.append(str(Path(__file__).parent.parent / "generator"))

from precast_build.operators.matmul import floor


def floor_microseconds(format_name: str, m: int, n: int, k: int) -> float:
    format = FORMATS[format_name]
    grouping = format.group_size, format.block_rows, format.scale_bytes
    weight = floor.weight_bytes(n, k, format.bits, *grouping)
    return floor.floor_microseconds(m, n, k, weight, format.activation_bytes)


def experts_floor_microseconds(
    format: Format, tokens: int, top_k: int, touched: int, hidden: int, inner: int
) -> float:
    """The longer of moving the touched experts, x and y once, and of the arithmetic."""
    grouping = format.group_size, format.block_rows, format.scale_bytes
    expert_bytes = 3 * floor.weight_bytes(inner, hidden, format.bits, *grouping)
    x_bytes = y_bytes = 2 * tokens * hidden
    moving = (touched * expert_bytes + x_bytes + y_bytes) / floor.MEMORY_BYTES_PER_MICROSECOND
    flops = 2 * tokens * top_k * 3 * hidden * inner
    return max(moving, flops / floor.FLOPS_PER_MICROSECOND[format.activation_bytes])


def attention_floor_microseconds(moved_bytes: int, flops: int) -> float:
    """The longer of the moving and of the arithmetic, which is in 16 bits."""
    moving = moved_bytes / floor.MEMORY_BYTES_PER_MICROSECOND
    return max(moving, flops / floor.FLOPS_PER_MICROSECOND[2])
