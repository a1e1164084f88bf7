"""Weight decoders: from a block in shared memory to A operands in registers.

There is one for each method of coding.py. It makes `level - zero point` exactly, but for the
coding's gain. Scales are applied afterwards, in the same way for all.
"""

from __future__ import annotations

from collections import defaultdict

from precast_build.operators.matmul.coding import EXPONENT_BITS, FRAGMENT_REGISTERS
from precast_build.operators.matmul.layout import (
    CHUNK_BYTES,
    CHUNK_WORDS,
    FRAGMENTS_PER_SPAN,
    SPAN_BYTES,
    WARP,
    Layout,
)
from precast_build.operators.matmul.templates.terms import BlockTerms
from precast_build.spec.dtypes import HALF_TYPES
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value
from precast_build.targets.cuda.numbers import ALL_BYTES, BOTH_HALVES, SIGN_BIT

BYTE_SIGNS = 0x80 * ALL_BYTES


class Decoder:
    """One lane's view of one block. `table` is the words of a table's entries, if there is one."""

    def __init__(
        self, layout: Layout, codes: Value, terms: BlockTerms, lane: Value, table: list[Value]
    ) -> None:
        self.layout, self.terms, self._codes, self._lane = layout, terms, codes, lane
        self._coding, self._dtype, self._table = layout.coding, layout.format.activation, table
        self._words: list[Value] = []
        terms.load_first_group()

    def load_span(self, span: int) -> None:
        """Loads the codes of the next four fragments."""
        words = self.layout.lane_words
        while len(self._words) < ceil_div(words * (span + 1), self.layout.spans):
            count = min(CHUNK_WORDS, words - len(self._words))
            address = self._codes + len(self._words) * WARP * 4 + self._lane * (count * 4)
            self._words += ir.load("shared", "codes", count, address)

    def decode(self, fragment: int, scaled: bool) -> list[Value]:
        """The four A registers, with their group's scale and offset if `scaled`."""
        group = fragment // self.layout.fragments_per_group
        levels = self._fragment(fragment, group)
        if not (scaled and self._dtype in HALF_TYPES):
            return levels
        return [self._scaled(level, group, index % 2) for index, level in enumerate(levels)]

    def _scaled(self, level: Value, group: int, row: int) -> Value:
        layout, dtype = self.layout, self._dtype
        if not layout.is_grouped:
            if layout.headroom is None:
                return level
            factor = numbers.power_of_two(dtype, layout.headroom) * BOTH_HALVES
            return numbers.multiply_pairs(dtype, level, factor)
        scale = self.terms.scale_pair(group, row)
        if layout.has_offsets:
            return numbers.fma_pairs(dtype, level, scale, self.terms.offset_pair(group, row))
        return numbers.multiply_pairs(dtype, level, scale)

    def _fragment(self, fragment: int, group: int) -> list[Value]:
        first = fragment * FRAGMENT_REGISTERS
        return [self._register(first + i, group, i % 2) for i in range(FRAGMENT_REGISTERS)]

    def _register(self, register: int, group: int, row: int) -> Value:
        raise NotImplementedError

    def _moved(self, register: int, targets: range | list[int], others: Value = 0) -> Value:
        """Bit i of each element's code at `targets[i]` of that element, among the other bits."""
        masks: dict[tuple[int, int], int] = defaultdict(int)
        for piece in self._coding.pieces(register):
            for bit in range(piece.width):
                target = targets[piece.code_bit + bit]
                masks[piece.word, piece.word_bit + bit - target] |= 1 << target
        every_element = BOTH_HALVES if self._coding.elements == 2 else ALL_BYTES
        for (word, shift), mask in masks.items():
            others = ir.and_or(ir.shifted(self._words[word], shift), mask * every_element, others)
        return others


class _Raw(Decoder):
    def load_span(self, span: int) -> None:
        """Each fragment is loaded when it is needed."""

    def _fragment(self, fragment: int, group: int) -> list[Value]:
        lane = self._lane
        chunk = (fragment % FRAGMENTS_PER_SPAN * 2 + lane // 16) ^ (lane % 8)
        operand = ir.registers("weights", FRAGMENT_REGISTERS)
        address = ir.u32(self._codes + lane % 16 * SPAN_BYTES + chunk * CHUNK_BYTES)
        ir.ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *operand, address)
        return operand


class _Mantissa(Decoder):
    """An integer in a power of two's mantissa, from the bit that is worth 1, adds itself to it.

    Any bit will do, with the right exponent, so one shift serves all the codes that fit.
    """

    def _register(self, register: int, group: int, row: int) -> Value:
        dtype, bits = self._dtype, self._coding.bits
        mantissa_bits, pieces = numbers.MANTISSA_BITS[dtype], self._coding.pieces(register)
        position = pieces[0].word_bit % (mantissa_bits // bits * bits) if len(pieces) == 1 else 0
        base = numbers.power_of_two(dtype, mantissa_bits - position)
        if bits == 8:
            byte = pieces[0].word_bit // 8
            embedded = ir.permute(self._words[pieces[0].word], base >> 8, 0x4240 + byte * 0x0101)
        else:
            embedded = self._moved(register, range(position, position + bits), base * BOTH_HALVES)
        return numbers.add_pairs(dtype, embedded, self._zero(group, row, position, base | SIGN_BIT))

    def _zero(self, group: int, row: int, position: int, negative_base: int) -> Value:
        """Minus the zero point, embedded in the same way."""
        if not self.layout.has_zeros:
            return (negative_base | 1 << self._coding.bits - 1 + position) * BOTH_HALVES
        if position == 0:
            return self.terms.zero_pair(group, row, negative_base >> 8)

        def embed() -> Value:
            zero = self.terms.zero_pair(group, row) * ir.u32(1 << position)
            return ir.variable("zero", zero + ir.u32(negative_base * BOTH_HALVES), "uint32")

        return self.terms.once(("embedded", group, row, position), embed)


class _SplitByte(Decoder):
    """A signed byte, too wide for bfloat16's mantissa, is 128 + its low bits, less 128 or 256."""

    def _register(self, register: int, group: int, row: int) -> Value:
        ((_, _, word, bit),) = self._coding.pieces(register)
        codes = ir.shifted(self._words[word], bit)
        base = numbers.power_of_two("bfloat16", 7)
        low = ir.and_or(codes, 0x7F * BOTH_HALVES, base * BOTH_HALVES)
        high = ir.and_or(codes, 0x80 * BOTH_HALVES, (base | SIGN_BIT) * BOTH_HALVES)
        level = numbers.add_pairs("bfloat16", low, high)
        if not self.layout.has_zeros:
            return level

        def from_middle() -> Value:
            zero = self.terms.zero_pair(group, row) & ir.u32(0xFF)
            difference = ir.cast("float32", 128 - ir.i32(zero))
            return numbers.narrow_pair("bfloat16", difference, difference)

        return numbers.add_pairs("bfloat16", level, self.terms.once((group, row, 0), from_middle))


class _Float(Decoder):
    """A narrow float's exponent goes to the low end of a wide one's, so subnormals carry over."""

    def _register(self, register: int, group: int, row: int) -> Value:
        magnitude_bits = self._coding.bits - 1
        mantissa_bits = magnitude_bits - EXPONENT_BITS[self.layout.format.weight_type.codes]
        lowest = numbers.MANTISSA_BITS[self._dtype] - mantissa_bits
        return self._moved(register, [*range(lowest, lowest + magnitude_bits), 15])


class _Table(Decoder):
    """Looks up four bytes at once, in each half of the table; a code's top bit then picks one."""

    def _fragment(self, fragment: int, group: int) -> list[Value]:
        word, levels = self._words[fragment], []
        within = ir.variable("within", word & ir.u32(0x77777777), "uint32")
        halves = ir.and_or(word >> ir.u32(1), 0x44444444, 0x32103210)
        for shift in (0, 16):
            entry, half = within >> ir.u32(shift), halves >> ir.u32(shift)
            low, high = (
                ir.permute(ir.permute(a, b, entry), ir.permute(c, d, entry), half)
                for a, b, c, d in (self._table[:4], self._table[4:])
            )
            levels += [ir.permute(low, high, 0x5140), ir.permute(low, high, 0x7362)]
        return levels


class PairLookup(Decoder):
    """Its `table` is the address of the lane's column in a table of pairs."""

    def _register(self, register: int, group: int, row: int) -> Value:
        word, byte = divmod(register, FRAGMENT_REGISTERS)
        codes = ir.permute(self._words[word], 0, 0x4440 + byte)
        address = ir.compute("mad.lo.u32", "uint32", codes, ir.u32(WARP * 4), self._table[0])
        return ir.load("shared", "pair", 1, address)[0]


class _HighBits(Decoder):
    """At the top of a byte, a signed code needs no sign extension."""

    def _register(self, register: int, group: int, row: int) -> Value:
        return self._moved(register, range(8 - self._coding.bits, 8))


class _LowBits(Decoder):
    def _register(self, register: int, group: int, row: int) -> Value:
        # With its top bit set, no byte borrows from its neighbour.
        raised = self._moved(register, range(self._coding.bits), BYTE_SIGNS)
        difference = (raised - self.terms.zero_bytes(group, row)) ^ ir.u32(BYTE_SIGNS)
        return ir.variable("level", difference, "uint32")


class _Fp8Doubled(Decoder):
    """The code 2m + s stands for m, or for -(m + 1). Adding s and a sign leaves twice that."""

    def _register(self, register: int, group: int, row: int) -> Value:
        code = self._moved(register, range(self._coding.bits))
        return ir.compute("mad.lo.u32", "uint32", code & ir.u32(ALL_BYTES), ir.u32(0x81), code)


class _Fp8Difference(Decoder):
    """Subtracts both ways, and keeps the difference that is not negative."""

    def _register(self, register: int, group: int, row: int) -> Value:
        code, signs = self._moved(register, range(self._coding.bits)), ir.u32(BYTE_SIGNS)
        zero = self.terms.zero_bytes(group, row)
        negative = ir.variable("negative", (zero | signs) - code, "uint32")
        positive = ((code | signs) - zero) ^ signs
        is_negative = ir.permute(negative, 0, 0xBA98)  # spreads each byte's top bit
        level = positive ^ ((positive ^ negative) & is_negative)
        return ir.variable("level", level, "uint32")


DECODERS: dict[str, type[Decoder]] = {
    "raw": _Raw,
    "mantissa": _Mantissa,
    "split_byte": _SplitByte,
    "float": _Float,
    "table": _Table,
    "high_bits": _HighBits,
    "low_bits": _LowBits,
    "fp8_doubled": _Fp8Doubled,
    "fp8_difference": _Fp8Difference,
}
