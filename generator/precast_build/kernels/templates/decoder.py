"""The weight decoder: from a block in shared memory to A operands in registers."""

from __future__ import annotations

from typing import NamedTuple

from precast_build.kernels.layout import CODE_BYTES, FRAGMENTS_PER_HALF, Layout
from precast_build.kernels.templates import ir, numbers
from precast_build.kernels.templates.ir import Value

AND_THEN_OR = 0xEA  # lop3's truth table for (a & b) | c
BOTH_HALVES = 0x00010001
SIGN_BIT = 0x80  # of a float's high byte
BFLOAT16_ONES = 0x3F80 * BOTH_HALVES
NEGATIVE_ZEROS = (SIGN_BIT << 8) * BOTH_HALVES
SYMMETRIC_ZERO = 8
SECOND_OPERAND = 4  # prmt numbers the bytes of its two operands from 0 to 7


class Embedding(NamedTuple):
    """A code placed at bit `position` of the float with the high byte `exponent` adds itself to it.

    Subtracting the zero point, embedded in the same way, leaves exactly `code - zero`.
    """

    position: int
    exponent: int


# For the first and the second row of a pair. float16 has mantissa enough to take the second
# row's nibble where it lies (in 64.0 instead of 1024.0), which saves two shifts a word.
EMBEDDINGS = {
    "float16": (Embedding(0, 0x64), Embedding(4, 0x54)),
    "bfloat16": (Embedding(0, 0x43), Embedding(0, 0x43)),
}


class BlockDecoder:
    """One lane's view of one block. Making it loads the block's scales and zero points."""

    def __init__(self, layout: Layout, block: Value, lane: Value) -> None:
        self._layout, self._block, self._lane = layout, block, lane
        self._dtype = layout.format.activation
        self._embeddings = EMBEDDINGS[self._dtype]
        self._words: list[Value] = []
        groups = layout.groups
        scales = block + layout.scales_offset + lane // 4 * (groups * 4)
        self._scales = [
            word
            for first in range(0, groups, 4)
            for word in ir.load("shared", "scales", min(groups, 4), scales + first * 4)
        ]
        self._zeros = self._load_zeros() if layout.format.has_zero_points else []
        self._group_terms: dict[tuple[str, int, int], Value] = {}

    def _load_zeros(self) -> list[Value]:
        groups = self._layout.groups
        address = self._block + self._layout.zeros_offset + self._lane // 4 * (groups * 2)
        if groups == 1:
            return [ir.compute("ld.shared.u16", "uint32", ir.u32(address))]
        return ir.load("shared", "zeros", groups // 2, address)

    def load_half(self, half: int) -> None:
        """Loads the codes of the next four fragments."""
        address = self._block + half * (CODE_BYTES // 2) + self._lane * 16
        self._words += ir.load("shared", "codes", FRAGMENTS_PER_HALF, address)

    def decode(self, fragment: int, operand: list[Value], scaled: bool) -> None:
        """Sets the four A registers to `code - zero`, times the group's scale if `scaled`."""
        group = fragment // self._layout.fragments_per_group
        for index, register in enumerate(operand):
            row = index % 2
            position, exponent = self._embeddings[row]
            word = self._words[fragment] >> ir.u32(4 * index - position)
            mask, base = (0xF << position) * BOTH_HALVES, (exponent << 8) * BOTH_HALVES
            ir.ptx("lop3.b32", register, word, ir.u32(mask), ir.u32(base), AND_THEN_OR)
            self._add(register, self._zero(group, row))
            if scaled:
                self._multiply(register, self._scale_pair(group, row))

    # Before sm_90, fma is bfloat16's only arithmetic.
    def _add(self, register: Value, addend: Value) -> None:
        if self._dtype == "float16":
            ir.ptx("add.rn.f16x2", register, register, addend)
        else:
            ir.ptx("fma.rn.bf16x2", register, register, ir.u32(BFLOAT16_ONES), addend)

    def _multiply(self, register: Value, factor: Value) -> None:
        if self._dtype == "float16":
            ir.ptx("mul.rn.f16x2", register, register, factor)
        else:
            ir.ptx("fma.rn.bf16x2", register, register, factor, ir.u32(NEGATIVE_ZEROS))

    def _zero(self, group: int, row: int) -> Value:
        """Minus the embedded zero point, in both halves."""
        position, exponent = self._embeddings[row]
        high_byte = exponent | SIGN_BIT
        if not self._zeros:
            return ir.u32((high_byte << 8 | SYMMETRIC_ZERO << position) * BOTH_HALVES)
        byte = group % 2 * 2 + row
        key = ("zero", group, row)
        return self._permuted(
            key, self._zeros[group // 2], ir.u32(high_byte), (byte, SECOND_OPERAND)
        )

    def _scale_pair(self, group: int, row: int) -> Value:
        word = self._scales[group]
        return self._permuted(("scale", group, row), word, word, (2 * row, 2 * row + 1))

    def _permuted(
        self, key: tuple[str, int, int], low: Value, high: Value, half: tuple[int, int]
    ) -> Value:
        """A word with these two bytes, low then high, in both halves. It is made only once."""
        if key not in self._group_terms:
            selector = (half[0] | half[1] << 4) * 0x0101
            self._group_terms[key] = ir.compute("prmt.b32", "uint32", low, high, ir.u32(selector))
        return self._group_terms[key]

    def scale(self, group: int, row: int) -> Value:
        """The scale of the pair's first or second row, as float32."""
        return numbers.widen(self._dtype, self._scales[group], row)
