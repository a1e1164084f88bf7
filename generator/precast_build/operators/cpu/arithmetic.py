"""The instructions that turn codes into levels, exactly, and that multiply those by x.

Each lane of a vector is one row of the weight, and holds one, two or four of its columns.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from precast_build.operators.cpu.formats import ARITHMETIC_BITS, Format
from precast_build.spec.cpu import INTEGER_CODINGS
from precast_build.targets.cpu import floats, ir
from precast_build.targets.cpu.ir import Pointer, Value

_FLOAT_CODES = {"fp8_e4m3": floats.E4M3, "fp8_e5m2": floats.E5M2}
_TABLE_SIZE = 16
_EACH_BYTE = 0x01010101

# TVM's LLVM backend crashes on a vector of bfloat16, so that type stays inside this function.
_BFLOAT16_DOT = """
define <16 x float> @bfloat16_dot(<16 x float> %total, <16 x i32> %w, <16 x i32> %x) {
  %a = bitcast <16 x i32> %w to <32 x bfloat>
  %b = bitcast <16 x i32> %x to <32 x bfloat>
  %sum = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %total, <32 x bfloat> %a, <32 x bfloat> %b)
  ret <16 x float> %sum
}
"""


class Arithmetic(ABC):
    sum_type = "float32"
    together = 1  # the parts that one call of `dot` takes
    keeps_zeros = False  # If so, it multiplies the codes, and sums must be corrected afterwards.

    def __init__(self, format: Format, table: Pointer) -> None:
        """`table` has 16 floats, if the coding has one."""
        self.format, self.lanes, self.bits = format, format.instructions.lanes, format.bits
        self._element_bits = ARITHMETIC_BITS[format.arithmetic]
        if format.coding == "table4":
            self._table = ir.variable(table.load("float32", _TABLE_SIZE))

    def zeros(self, points: Value) -> Value:
        """Zero points of one byte, in the form that `levels` takes."""
        return self._in_each_element(ir.cast("uint32", points))

    @abstractmethod
    def levels(self, words: Value, part: int, zeros: Value) -> Value:
        """One part of the words' columns, in lanes of uint32."""

    @abstractmethod
    def dot(self, total: Value, levels: Sequence[Value], xs: Sequence[Value]) -> Value:
        """`total` plus the products."""

    def _in_each_element(self, number: Value) -> Value:
        return number * sum(1 << shift for shift in range(0, 32, self._element_bits))

    def _codes(self, words: Value, part: int) -> Value:
        if self.bits == self._element_bits:
            return words
        return (words >> self.bits * part) & self._in_each_element(2**self.bits - 1)

    def _float(self, words: Value, column: int, zeros: Value) -> Value:
        """The level of one of each word's columns, for a coding that has no table."""
        codes = (words >> self.bits * column) & (2**self.bits - 1)
        if self.format.coding in INTEGER_CODINGS:
            return ir.cast("float32", ir.view("int32", codes) - ir.view("int32", zeros))
        return floats.widened(
            _FLOAT_CODES.get(self.format.coding, self.format.coding), ir.cast("uint16", codes)
        )


class _Float32(Arithmetic):
    def levels(self, words: Value, part: int, zeros: Value) -> Value:
        if self.format.coding == "table4":
            return ir.view("uint32", self._looked_up(ir.variable(words >> self.bits * part)))
        return ir.view("uint32", self._float(words, part, zeros))

    def _looked_up(self, codes: Value) -> Value:
        """Only the lowest four bits of each lane count."""
        name, lanes = self.format.instructions.name, self.lanes
        dtype, indices = ir.vector("float32", lanes), ir.view("int32", codes)
        firsts = range(0, _TABLE_SIZE, lanes)
        tables = [ir.shuffle([self._table], range(first, first + lanes)) for first in firsts]
        if name == "avx512":
            return ir.llvm(dtype, "x86.avx512.permvar.sf.512", self._table, indices)
        if name == "avx2":
            low, high = (ir.llvm(dtype, "x86.avx2.permps", table, indices) for table in tables)
            return ir.select((indices << 28) < 0, high, low)
        places = ir.view("int8", (codes & 15) * (4 * _EACH_BYTE) + 0x03020100)  # of a float's bytes
        quarters = (ir.view("int8", table) for table in tables)
        return ir.llvm("int8x16", "aarch64.neon.tbl4", *quarters, places)

    def dot(self, total: Value, levels: Sequence[Value], xs: Sequence[Value]) -> Value:
        return ir.fma(ir.view("float32", levels[0]), ir.view("float32", xs[0]), total)


class _Bfloat16(Arithmetic):
    """Codes of up to four bits are looked up, by an instruction that reads five bits of each."""

    def __init__(self, format: Format, table: Pointer) -> None:
        super().__init__(format, table)
        ir.define(_BFLOAT16_DOT)
        if format.coding == "table4":
            levels = ir.shuffle([self._table] * 2, range(2 * _TABLE_SIZE))
        else:
            levels = ir.cast("float32", ir.lane_numbers(2 * _TABLE_SIZE) - _TABLE_SIZE)
        self._halves = ir.variable(ir.cast("uint16", ir.view("uint32", levels) >> 16))

    def zeros(self, points: Value) -> Value:
        points = ir.cast("uint32", points)
        return points if self.bits == 8 else (_TABLE_SIZE - points) * _EACH_BYTE

    def levels(self, words: Value, part: int, zeros: Value) -> Value:
        if self.bits == 16:
            return words
        if self.bits == 8:
            low, high = (ir.view("uint32", self._float(words, part + n, zeros)) for n in (0, 2))
            return low >> 16 | high
        if self.format.coding == "table4":
            indices = words >> self.bits * part
        else:  # Two parts lie in the two bytes of each half, and so share this work.
            byte, shift = divmod(self.bits * part, 8)
            indices = (((words >> shift) & (2**self.bits - 1) * _EACH_BYTE) + zeros) >> 8 * byte
        halves = ir.view("uint16", indices)
        levels = ir.llvm(ir.type_of(halves), "x86.avx512.permvar.hi.512", self._halves, halves)
        return ir.view("uint32", levels)

    def dot(self, total: Value, levels: Sequence[Value], xs: Sequence[Value]) -> Value:
        return ir.call(ir.type_of(total), "bfloat16_dot", total, levels[0], xs[0])


class _Integers(Arithmetic):
    sum_type = "int32"

    def levels(self, words: Value, part: int, zeros: Value) -> Value:
        codes = self._codes(words, part)
        if self.keeps_zeros:
            return codes
        return ir.view("uint32", self._elements(codes) - self._elements(zeros))

    def _elements(self, words: Value) -> Value:
        return ir.view(f"uint{self._element_bits}", words)


class _Vnni(_Integers):
    keeps_zeros = True  # The instruction takes unsigned bytes on one side.

    def dot(self, total: Value, levels: Sequence[Value], xs: Sequence[Value]) -> Value:
        operands = map(self._elements, (levels[0], xs[0]))
        return ir.llvm(ir.type_of(total), "x86.avx512.vpdpbusd.512", total, *operands)


class _Avx2Bytes(_Integers):
    keeps_zeros = True
    together = 2  # Sums of four products of such small codes still fit 16 bits.

    def dot(self, total: Value, levels: Sequence[Value], xs: Sequence[Value]) -> Value:
        first, second = (
            ir.llvm("int16x16", "x86.avx2.pmadd.ub.sw", *map(self._elements, pair))
            for pair in zip(levels, xs, strict=True)
        )
        ones = ir.constant(1, "int16", 2 * self.lanes)
        return total + ir.llvm(ir.type_of(total), "x86.avx2.pmadd.wd", first + second, ones)


class _Avx2Shorts(_Integers):
    def dot(self, total: Value, levels: Sequence[Value], xs: Sequence[Value]) -> Value:
        operands = map(self._elements, (levels[0], xs[0]))
        return total + ir.llvm(ir.type_of(total), "x86.avx2.pmadd.wd", *operands)


class _NeonBytes(_Integers):
    def dot(self, total: Value, levels: Sequence[Value], xs: Sequence[Value]) -> Value:
        operands = map(self._elements, (levels[0], xs[0]))
        return ir.llvm(ir.type_of(total), "aarch64.neon.sdot", total, *operands)


def arithmetic_of(format: Format, table: Pointer) -> Arithmetic:
    of_bytes: dict[str, type[Arithmetic]] = {
        "avx512": _Vnni,
        "avx2": _Avx2Bytes,
        "neon": _NeonBytes,
    }
    kinds: dict[str, type[Arithmetic]] = {
        "float32": _Float32,
        "bfloat16": _Bfloat16,
        "int16": _Avx2Shorts,
        "int8": of_bytes[format.instructions.name],
    }
    return kinds[format.arithmetic](format, table)
