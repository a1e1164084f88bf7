"""A kernel's view of an operand, whose type and strides each call chooses.

Kernels compute on *rows*: runs of float32 in a task's own memory. An `Array` reads and writes
those.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from precast_build.spec.dtypes import HALF_TYPES, OPERAND_BYTES, OPERAND_TYPE_CODES
from precast_build.spec.signature import ANY_TYPE, Operand
from precast_build.targets.cpu import floats, ir
from precast_build.targets.cpu.ir import Kernel, Pointer, Value

FLOAT_BYTES = 4
FLOATS = (*HALF_TYPES, "float32")
CACHE_TYPES = (*HALF_TYPES, floats.E4M3, floats.E5M2)
INDICES = ("int32", "int64")


@dataclass(frozen=True)
class Row:
    start: Pointer

    def __add__(self, count: Value) -> Row:
        return Row(self.start + count * FLOAT_BYTES)

    def load(self, index: Value, lanes: int = 1) -> Value:
        return (self + index).start.load("float32", lanes)

    def store(self, index: Value, values: Value) -> None:
        (self + index).start.store(values)

    def clear(self, start: Value, stop: Value, lanes: int) -> None:
        for index, width in ir.pieces(stop - start, lanes):
            self.store(start + index, ir.constant(0, "float32", width))


def new_row(kernel: Kernel, count: Value) -> Row:
    """`count` is a number or an `Expression`."""
    return Row(kernel.shared(count * FLOAT_BYTES))


class Array:
    def __init__(self, kernel: Kernel, operand: Operand, types: Sequence[str] = ()) -> None:
        """An operand of any type must have one of `types`, or it is neither read nor written."""
        name, self._lanes = operand.name, kernel.lanes
        self._start, self.is_given = kernel.pointer(name), kernel.integer(name) != 0
        self.strides = [kernel.integer(f"{name}.stride.{n}") for n in range(len(operand.shape))]
        self._types = types or (operand.dtype,)
        self._code = kernel.integer(f"{name}.dtype") if operand.dtype == ANY_TYPE else None

    def has_type(self, dtype: str) -> Value:
        return self._code == OPERAND_TYPE_CODES[dtype]

    def each_type(self) -> Iterator[str]:
        if self._code is None:
            return iter(self._types)
        return ir.cases(self._code, {name: OPERAND_TYPE_CODES[name] for name in self._types})

    def at(self, *indices: Value, dtype: str | None = None) -> Pointer:
        """Indices that are left out are 0. `dtype` is needed if the array may have several."""
        offset = sum(stride * index for index, stride in zip(indices, self.strides, strict=False))
        return self._start + offset * OPERAND_BYTES[dtype or self._types[0]]

    def integer(self, *indices: Value) -> Value:
        value = ir.variable(0)
        for dtype in self.each_type():
            ir.assign(value, ir.i64(self.at(*indices, dtype=dtype).load(dtype)))
        return value

    def set_integer(self, *indices: Value, value: Value) -> None:
        (dtype,) = self._types
        self.at(*indices).store(ir.cast(dtype, ir.i64(value)))

    def real(self, *indices: Value, otherwise: float = 0) -> Value:
        """`otherwise` stands in for an operand that is left out."""
        value = ir.variable(ir.constant(otherwise, "float32"))
        with ir.when(self.is_given):
            for dtype in self.each_type():
                ir.assign(value, load_floats(self.at(*indices, dtype=dtype), dtype, 1))
        return value

    def read(self, indices: Sequence[Value], count: Value, row: Row) -> None:
        """Widens `count` elements along the last axis, from those at `indices` on."""
        for dtype, pointer, index, lanes in self._walk(indices, count):
            row.store(index, load_floats(pointer, dtype, lanes))

    def write(self, indices: Sequence[Value], count: Value, row: Row) -> None:
        for dtype, pointer, index, lanes in self._walk(indices, count):
            pointer.store(floats.narrowed(dtype, row.load(index, lanes)))

    def rounded(self, values: Value) -> Value:
        """The nearest values of its type, which has 16 bits."""
        values = ir.variable(values)
        half, brain = (floats.widened(t, floats.narrowed(t, values)) for t in HALF_TYPES)
        return ir.select(self.has_type("float16"), half, brain)

    def _walk(
        self, indices: Sequence[Value], count: Value
    ) -> Iterator[tuple[str, Pointer, Value, int]]:
        stride, count = self.strides[-1], ir.variable(count)
        whole = ir.variable(ir.select(stride == 1, count & -self._lanes, 0))
        for dtype in self.each_type():
            first, size = self.at(*indices, dtype=dtype).held(), OPERAND_BYTES[dtype]
            with ir.loop(0, whole, self._lanes) as index:
                yield dtype, first + index * size, index, self._lanes
            with ir.loop(whole, count) as index:
                yield dtype, first + index * stride * size, index, 1


def load_floats(pointer: Pointer, dtype: str, lanes: int) -> Value:
    return floats.widened(dtype, pointer.load(f"uint{8 * OPERAND_BYTES[dtype]}", lanes))
