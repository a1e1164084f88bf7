"""The sizes of the kernels' tiles and scratch, which the script needs as well as the templates.

A *row* is one query of one head. The heads that share a KV head are neighbouring rows, so that
any group fills a tile.
"""

from __future__ import annotations

from precast_build.operators.attention.signature import Format

WARP = 32
CHUNK_BYTES = 16  # what a lane moves at once
CHUNK_ELEMENTS = 8  # of a 16-bit type
WARP_ROWS = 16
WARP_KEYS = 16  # that one warp copies at once

# No place, page or count of rows is beyond half of this, so a sum of two fits int32.
FAR = 2**30
WIDEST_HEAD = WARP * CHUNK_ELEMENTS

DECODING_BLOCKS_PER_SM = 2
FLAG_BYTES = 16
HOPPER_ROWS = 128
LEAST_PIECE_KEYS = 512  # of a prompt


def decoding_warps(format: Format) -> int:
    return 4


def step_keys(format: Format) -> int:
    """Those that a decoding block takes at once."""
    return decoding_warps(format) * WARP_KEYS


def part_row_bytes(format: Format) -> int:
    """A row of unfinished results: its float32 sums, and then its peak and its total."""
    return format.head_size * 4 + CHUNK_BYTES


def part_bytes(format: Format) -> int:
    """What one decoding block has of the scratch."""
    return WARP_ROWS * part_row_bytes(format) + FLAG_BYTES


def warp_part_bytes(format: Format) -> int:
    """What one warp that has a piece of a prompt has of the scratch."""
    return WARP * (format.head_size * 2 + CHUNK_BYTES) + FLAG_BYTES


def portable_warps(format: Format) -> int:
    """As many as 99 KiB of shared memory allow."""
    return 4 if format.head_size > 128 else 8
