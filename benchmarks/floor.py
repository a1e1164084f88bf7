"""The time that no kernel can beat on an H100 SXM."""

from formats import FORMATS

MEMORY_BYTES_PER_MICROSECOND = 3.18e6  # measured by reading 2 GiB
# By the bytes of an activation: cuBLAS at 8192 x 8192 x 8192 in bfloat16 and FP8, in a short burst.
FLOPS_PER_MICROSECOND = {2: 797e6, 1: 1507e6}


def floor_microseconds(format_name: str, m: int, n: int, k: int) -> float:
    """The longer of moving each operand once, and of the arithmetic."""
    format = FORMATS[format_name]
    scales = n / format.block_rows * k / (format.group_size or k)
    weight = n * k * format.bits / 8 + scales * format.scale_bytes
    moved = weight + m * k * format.activation_bytes + m * n * 2
    rate = FLOPS_PER_MICROSECOND[format.activation_bytes]
    return max(moved / MEMORY_BYTES_PER_MICROSECOND, 2 * m * n * k / rate)
