"""Integer layers, which several formats share, in the simplest form that keeps their values."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precast._formats import INTEGER_BITS, group_count, pack_rows, packed_bytes, unpack_bits
from precast._parts import Parts, check_range

KERNEL_TYPES = ("int4", "uint4")
KERNEL_GROUP_SIZES = (None, 128, 64, 32)  # from the widest


def word_count(fields: int, bits: int) -> int:
    """The 32-bit words of a bit stream."""
    return -(-fields * bits // 32)


def stream_bytes(words: NDArray[Any], count: int, bits: int) -> NDArray[np.uint8]:
    """Rows of 32-bit words as streams of `count` fields. It clears the padding in place."""
    packed = np.ascontiguousarray(words).view(np.uint8)[:, : packed_bytes(count, bits)]
    if used_bits := count * bits % 8:
        packed[:, -1] &= 2**used_bits - 1
    return packed


def stream_fields(words: NDArray[Any], count: int, bits: int) -> NDArray[np.uint8]:
    """The first `count` fields of each row of 32-bit words."""
    return unpack_bits(np.ascontiguousarray(words).view(np.uint8), bits, count)


def integer_parts(
    packed: NDArray[np.uint8],
    scales: NDArray[Any],
    zeros: NDArray[np.uint8] | None,
    *,
    bits: int,
    k: int,
    group_size: int | None,
    block_rows: int = 1,
    g_idx: NDArray[Any] | None = None,
) -> Parts:
    """From unsigned fields and their zero points, which are 2**(bits - 1) if None."""
    middle = 2 ** (bits - 1)
    if zeros is not None and (zeros == middle).all():
        zeros = None
    if bits not in INTEGER_BITS:
        shift, narrow, narrow_bits = np.uint8(128 - middle), packed, bits
        packed = pack_rows(
            (len(packed), k), 8, lambda rows: unpack_bits(narrow[rows], narrow_bits, k) + shift
        )
        bits, zeros = 8, None if zeros is None else zeros + shift
    group_index = None
    if g_idx is not None:
        check_range(g_idx, "g_idx", group_count(k, group_size))
        if not np.array_equal(g_idx, np.arange(k) // (group_size or k)):
            group_index = g_idx.astype(np.int32)
    dtype = f"int{bits}" if zeros is None else f"uint{bits}"
    parts = Parts(
        packed, scales, zeros, dtype, k, group_size, block_rows=block_rows, group_index=group_index
    )
    return _regroup_for_kernels(parts) if dtype in KERNEL_TYPES else parts


def _regroup_for_kernels(parts: Parts) -> Parts:
    """Repeat or reorder scales, if that gives groups that the kernels have: 256 is twice 128."""
    if (
        parts.group_size in KERNEL_GROUP_SIZES
        and parts.group_index is None
        and parts.block_rows == 1
    ):
        return parts
    groups = parts.column_groups()
    for size in KERNEL_GROUP_SIZES:
        firsts = groups[:: size or parts.k]
        if np.array_equal(groups, firsts.repeat(size or parts.k)[: parts.k]):
            chosen = np.ix_(parts.row_blocks(), firsts)
            arrays: dict[str, Any] = {name: a[chosen] for name, a in parts.group_arrays().items()}
            return replace(parts, group_size=size, group_index=None, block_rows=1, **arrays)
    return parts
