"""The time that no kernel can beat on an H100 SXM."""

MEMORY_BYTES_PER_MICROSECOND = 3.18e6  # measured by reading 2 GiB
FLOPS_PER_MICROSECOND = 797e6  # cuBLAS at 8192 x 8192 x 8192 in bfloat16, in a short burst
WEIGHT_BYTES = 0.5 + 2 / 128  # a code, and its share of a scale


def floor_microseconds(m: int, n: int, k: int) -> float:
    """The longer of moving each operand once, and of the arithmetic."""
    moved = n * k * WEIGHT_BYTES + 2 * m * (n + k)
    return max(moved / MEMORY_BYTES_PER_MICROSECOND, 2 * m * n * k / FLOPS_PER_MICROSECOND)
