"""The prepared weight: one layout for every template and every M.

The weight is cut into *tiles* of 16 rows and *steps* of 128 columns. One tile of one step is a
*block*, which holds its codes, then its scales, then its zero points:

    blocks      [step][tile][block_bytes]
    row scales  float32 [tiles * 16]

Steps come first, so that any run of tiles is one contiguous copy and the whole GPU walks through
memory in order.

    codes       uint32 [2 halves][32 lanes][4 fragments]
    scales      uint32 [8 row pairs][groups]      two values of the activation's type
    zero points uint16 [8 row pairs][groups]      two bytes

A *fragment* is the 16 x 16 A operand of `mma.sync` or `wgmma`, and a lane's share of it is one
word. The instructions give a lane rows r and r + 8; the layout puts weight rows 2r and 2r + 1
there, so that a lane's two results for a token are neighbours in the output.

A weight is `(code - zero) * scale * row scale`. The float32 row scale is a per-channel format's
whole scale; for float16 groups it is the power of two that keeps the scales clear of underflow.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from precast_build.problem import Format

TILE_ROWS = 16
ROW_PAIRS = TILE_ROWS // 2
STEP_COLUMNS = 128
HALF_COLUMNS = 64
X_ROW_BYTES = HALF_COLUMNS * 2  # one token's half step, which is the span of the swizzle
CHUNK_BYTES = 16  # the unit of a copy, and of the swizzle
X_COLUMN_MULTIPLE = CHUNK_BYTES // 2
FRAGMENT_COLUMNS = 16
FRAGMENTS_PER_HALF = HALF_COLUMNS // FRAGMENT_COLUMNS
FRAGMENTS_PER_STEP = STEP_COLUMNS // FRAGMENT_COLUMNS
CODE_BITS = 4
CODE_BYTES = TILE_ROWS * STEP_COLUMNS * CODE_BITS // 8


def ceil_div(dividend: Any, divisor: Any) -> Any:
    return (dividend + (divisor - 1)) // divisor


def nibble_source(lane: Any, nibble: int) -> tuple[Any, Any]:
    """The row and column, within its fragment, of one nibble of a lane's word.

    Nibbles i and i + 4 become the low and high halves of A register i.
    """
    register, high_half = nibble % 4, nibble // 4
    return lane // 4 * 2 + register % 2, register // 2 * 8 + lane % 4 * 2 + high_half


@dataclass(frozen=True)
class Layout:
    format: Format

    @property
    def groups(self) -> int:
        """Scales per row and step."""
        return STEP_COLUMNS // self.format.group_size

    @property
    def fragments_per_group(self) -> int:
        return self.format.group_size // FRAGMENT_COLUMNS

    @property
    def scales_offset(self) -> int:
        return CODE_BYTES

    @property
    def zeros_offset(self) -> int:
        return self.scales_offset + TILE_ROWS * self.groups * 2

    @property
    def block_bytes(self) -> int:
        return self.zeros_offset + TILE_ROWS * self.groups * self.format.has_zero_points

    def row_scales_offset(self, tiles: Any, steps: Any) -> Any:
        return tiles * steps * self.block_bytes

    def total_bytes(self, rows: Any, columns: Any) -> Any:
        tiles = ceil_div(rows, TILE_ROWS)
        steps = ceil_div(columns, STEP_COLUMNS)
        return self.row_scales_offset(tiles, steps) + tiles * (TILE_ROWS * 4)
