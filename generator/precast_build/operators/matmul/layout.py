"""The prepared weight: one layout for every template and every M.

The weight is cut into *tiles* of 16 rows and *steps* of 64, 128 or 256 columns. One tile of one
step is a *block*, which has codes and *terms*: scales, then zero points, then offsets.

    blocks      [step][plane][tile][the plane's bytes]
    row scales  float32 [tiles * 16]
    table       the low bytes of its 16 entries, then the high bytes

Steps come first, so that any run of tiles is one contiguous copy and the whole GPU walks through
memory in order.

A *fragment* is the A operand of `mma.sync` or `wgmma`: 16 rows by 32 bytes of activations. Four
make a *span*. The instructions give a lane rows r and r + 8; the layout puts weight rows 2r and
2r + 1 there, so that a lane's two results for a token are neighbours in the output.

    packed codes  uint32 [chunk][32 lanes][up to 4 words], as coding.py says; then the terms
    raw codes     [16 rows][128 bytes], swizzled like x; the terms are a plane of their own
    terms         [8 row pairs][groups][2 rows]

A weight is `((level - zero) * scale + offset) * row scale`. The float32 row scale is a per-channel
format's whole scale. It also holds every constant factor, and the power of two that keeps narrow
scales and decoded weights clear of overflow and underflow. Where a block has a single
scale, all rows have the same row scale, and it is kept once, after the first block's scale.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from precast_build.operators.matmul.coding import Coding, coding_of
from precast_build.operators.matmul.problem import Format
from precast_build.spec.expression import ceil_div
from precast_build.spec.weight_types import FLOAT_ZEROS, NO_ZEROS, PER_CHANNEL

WARP = 32
TILE_ROWS = 16
ROW_PAIRS = TILE_ROWS // 2
SPAN_BYTES = 128  # of one token, which is the width of the swizzle
CHUNK_BYTES = 16  # the unit of a copy, and of the swizzle
CHUNK_WORDS = CHUNK_BYTES // 4
FRAGMENT_BYTES = 32
FRAGMENTS_PER_SPAN = SPAN_BYTES // FRAGMENT_BYTES
TABLE_BYTES = 32
SHARED_ROW_SCALE = 4  # its place among the first block's terms


class ScaleType(IntEnum):
    NONE = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    FLOAT32 = 3
    TILE_FLOAT32 = 4  # one for the whole block


# The exponent of a row's largest scale, for codes that are floats: in float16, then in bfloat16.
_FLOAT_HEADROOM = {"e2m1": (14, 123), "e4m3": (13, 112), "e5m2": (-1, 96)}
_FLOAT16_HEADROOM = 14
# A scale that is kept in a byte has the 16 bits `(byte << shift) + base`.
_SCALE_BYTES = {
    ("mxfp4", "float16"): (10, 0),
    ("mxfp4", "bfloat16"): (7, 0),
    ("nvfp4", "float16"): (7, 0),
    ("nvfp4", "bfloat16"): (4, 127 + _FLOAT_HEADROOM["e2m1"][1] - 31 << 7),
}


@dataclass(frozen=True)
class Layout:
    format: Format

    @property
    def coding(self) -> Coding:
        return coding_of(self.format)

    @property
    def is_raw(self) -> bool:
        """Whether the matrix instruction takes the codes as they are."""
        return self.coding.method == "raw"

    @property
    def is_grouped(self) -> bool:
        return self.format.group_size != PER_CHANNEL

    @property
    def promotes(self) -> bool:
        """Whether each group's sums must be made apart, and then added in float32.

        An 8-bit weight cannot take its scale, and FP8 instructions keep only some 13 bits of a sum.
        """
        return not (self.format.has_wide_activations or self.format.has_integer_sums)

    @property
    def spans(self) -> int:
        return 1 if self.is_raw or self.promotes else 2

    @property
    def fragments(self) -> int:
        return self.spans * FRAGMENTS_PER_SPAN

    @property
    def step_columns(self) -> int:
        return self.spans * SPAN_BYTES * 8 // self.format.activation_bits

    @property
    def column_multiple(self) -> int:
        """Of the x that a kernel reads."""
        return CHUNK_BYTES * 8 // self.format.activation_bits

    @property
    def largest_k(self) -> int:
        """Up to here no int32 sum can overflow."""
        largest_product = 4**self.format.activation_bits // 4 * self.format.has_integer_sums
        return int((2**31 - 1) // max(largest_product, 1))

    @property
    def groups(self) -> int:
        """Terms of each kind per row and step."""
        return self.step_columns // (self.format.group_size or self.step_columns)

    @property
    def fragments_per_group(self) -> int:
        return self.fragments // self.groups

    @property
    def code_bytes(self) -> int:
        return TILE_ROWS * self.step_columns * self.coding.bits // 8

    @property
    def lane_words(self) -> int:
        return self.code_bytes // (WARP * 4)

    @property
    def scale_type(self) -> ScaleType:
        if not self.is_grouped:
            return ScaleType.NONE
        if self.is_raw:
            return ScaleType.TILE_FLOAT32 if self.format.block_rows > 1 else ScaleType.FLOAT32
        return ScaleType.BFLOAT16 if self.format.activation == "bfloat16" else ScaleType.FLOAT16

    @property
    def scale_byte(self) -> tuple[int, int] | None:
        """The shift and the base, where a scale is kept in a byte."""
        return _SCALE_BYTES.get((self.format.weight, self.format.activation))

    @property
    def scale_size(self) -> int:
        return 1 if self.scale_byte else (0, 2, 2, 4, 4)[self.scale_type]

    @property
    def has_zeros(self) -> bool:
        """A byte for each. A float zero point is split into a whole one and an offset."""
        return self.format.weight_type.zeros != NO_ZEROS

    @property
    def has_offsets(self) -> bool:
        """Of the scales' type."""
        return self.format.weight_type.zeros == FLOAT_ZEROS

    @property
    def headroom(self) -> int | None:
        """The exponent that a row's largest scale is given, or None if scales stay as they are."""
        codes, bfloat16 = self.format.weight_type.codes, self.format.activation == "bfloat16"
        if self.coding.method == "float" and (self.is_grouped or bfloat16):
            return _FLOAT_HEADROOM[codes][bfloat16]
        if self.scale_type != ScaleType.FLOAT16:
            return None
        if not self.format.has_wide_activations:
            return _FLOAT16_HEADROOM
        return _FLOAT16_HEADROOM - (1 if codes == "table" else self.coding.bits)

    @property
    def roundings(self) -> int:
        """How often a weight may be rounded to the activation's type."""
        if not (self.format.has_wide_activations and self.is_grouped):
            return 0
        if self.scale_byte:
            return 1
        return 2 + (self.coding.method == "table" or self.has_offsets)

    @property
    def zeros_offset(self) -> int:
        """Among a block's terms."""
        if self.scale_type == ScaleType.TILE_FLOAT32:
            return CHUNK_BYTES
        return TILE_ROWS * self.groups * self.scale_size

    @property
    def offsets_offset(self) -> int:
        return self.zeros_offset + TILE_ROWS * self.groups * self.has_zeros

    @property
    def term_bytes(self) -> int:
        return self.offsets_offset + TILE_ROWS * self.groups * 2 * self.has_offsets

    @property
    def block_bytes(self) -> int:
        return self.code_bytes + self.term_bytes

    @property
    def planes(self) -> tuple[int, ...]:
        """A block's bytes in each. `wgmma` needs the raw codes of four tiles with no gap."""
        if self.is_raw and self.term_bytes:
            return self.code_bytes, self.term_bytes
        return (self.block_bytes,)

    @property
    def row_scale_stride(self) -> int:
        """In bytes. It is 0 where all rows have the same."""
        return 0 if self.scale_type == ScaleType.TILE_FLOAT32 else 4

    def row_scales_offset(self, tiles: Any, steps: Any) -> Any:
        if not self.row_scale_stride:
            return tiles * self.code_bytes + SHARED_ROW_SCALE
        return tiles * steps * self.block_bytes

    def total_bytes(self, rows: Any, columns: Any) -> Any:
        tiles = ceil_div(rows, TILE_ROWS)
        steps = ceil_div(columns, self.step_columns)
        table_bytes = TABLE_BYTES * (self.coding.method == "table")
        row_scale_bytes = tiles * (TILE_ROWS * self.row_scale_stride)
        return tiles * steps * self.block_bytes + row_scale_bytes + table_bytes
