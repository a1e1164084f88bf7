"""A kernel's view of each kind of operand. An array that a call leaves out has the address 0."""

from __future__ import annotations

from typing import Any

from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.tiling import CHUNK_ELEMENTS, FAR
from precast_build.operators.fixed.conditions import is_given, is_positive, stride
from precast_build.spec.expression import Expression, combine
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value


def integer(kernel: ir.Function, name: str, value: Any = None) -> Value:
    return kernel.parameter(name, "int32", value)


class Divisor:
    """A size that the host has inverted, so that dividing by it takes three instructions."""

    def __init__(self, kernel: ir.Function, name: str, value: Any) -> None:
        value = combine("max", value, 1)
        inverse = 2**62 // value + 1
        self.value = integer(kernel, f"{name}_divisor", value)
        self._inverse = kernel.parameter(f"{name}_inverse", value=inverse)

    def divide(self, dividend: Value) -> tuple[Value, Value]:
        """The quotient and the remainder of a value from 0 to below FAR."""
        scaled = ir.u32(dividend << 2)
        low, high = ir.u32(self._inverse), ir.u32(self._inverse >> 32)
        carried = ir.cast("uint64", ir.compute("mul.hi.u32", "uint32", scaled, low))
        product = ir.compute("mad.wide.u32", "uint64", scaled, high, carried)
        quotient = ir.variable("quotient", ir.i32(product >> ir.u64(32)))
        return quotient, ir.variable("remainder", dividend - quotient * self.value)

    def ceil_divide(self, dividend: Value) -> Value:
        return self.divide(dividend + self.value - 1)[0]


class Heads:
    """Whole heads under three axes: batch, token and head, or page, slot and head."""

    def __init__(self, kernel: ir.Function, name: str, address: Any, strides: list[Any]) -> None:
        """The strides count bytes."""
        self.address = kernel.parameter(f"{name}_address", value=address)
        self.strides = [
            kernel.parameter(f"{name}_stride_{axis}", value=value)
            for axis, value in enumerate(strides)
        ]

    def at(self, outer: Value, token: Value, head: Value) -> Value:
        address = self.address
        for index, step in zip((outer, token, head), self.strides, strict=True):
            address = address + ir.i64(index) * step
        return ir.variable("head_address", address, "int64")


def byte_strides(operand: str, element_bytes: Any = 2, axes: int = 3) -> list[Any]:
    return [stride(operand, axis) * element_bytes for axis in range(axes)]


class Indices:
    """An array of int32, or the int64 one that a call may pass in its place."""

    def __init__(self, kernel: ir.Function, name: str, axes: int = 1) -> None:
        wide = f"wide_{name}"
        self.address = kernel.parameter(
            f"{name}_address", value=Expression(name) + Expression(wide)
        )
        self._is_wide = integer(kernel, f"{name}_is_wide", 0 - is_given(wide))  # as a mask
        strides = [4 + 4 * is_given(wide)]
        if axes > 1:
            strides = [stride(name, axis) * 4 + stride(wide, axis) * 8 for axis in range(axes)]
        self._strides = [
            kernel.parameter(f"{name}_stride_{axis}", value=value)
            for axis, value in enumerate(strides)
        ]

    def address_of(self, *indices: Value) -> Value:
        address = self.address
        for index, step in zip(indices, self._strides, strict=True):
            address = address + ir.i64(index) * step
        return address

    def fetch(self, *indices: Value, otherwise: Value, wanted: Value = None) -> list[Value]:
        """Starts to load an element, and gives the words for `value`. It does not wait for them."""
        words = ir.registers("index", 2, "int32")
        ir.assign_all(words, [ir.i32(otherwise), ir.i32(0)])
        is_read = self.address > 0 if wanted is None else ir.all_of(self.address > 0, wanted)
        address = ir.variable("index_address", self.address_of(*indices), "int64")
        with ir.when(is_read):
            ir.ptx("ld.global.cg.b32", words[0], ir.pointer(address))
        with ir.when(ir.all_of(is_read, self._is_wide < 0)):
            ir.ptx("ld.global.cg.b32", words[1], ir.pointer(address + 4))
        return words

    def value(self, words: list[Value]) -> Value:
        """The element, clamped to the range from -1 to FAR."""
        low, high = words
        excess = ir.variable("excess", (high ^ (low >> 31)) & self._is_wide)
        far = ir.variable("far", high | FAR)
        near = ir.variable("near", ir.select(ir.equal(excess, 0), low, far))
        return ir.variable("element", do.clamp(near, -1, FAR))


class Floats:
    """An array of float32, or the 16-bit one that a call may pass in its place."""

    def __init__(self, kernel: ir.Function, name: str) -> None:
        narrow = f"narrow_{name}"
        either = Expression(name) + Expression(narrow)
        self.address = kernel.parameter(f"{name}_address", value=either)
        self.is_narrow = integer(kernel, f"{name}_is_narrow", is_given(narrow))

    def load(self, dtype: str, index: Value, otherwise: Value) -> Value:
        value = ir.variable("float", otherwise, "float32")
        with ir.when(self.is_narrow > 0):
            bits = ir.compute(
                "ld.global.u16", "uint16", ir.pointer(self.address + ir.i64(index) * 2)
            )
            ir.assign(value, numbers.widen(dtype, ir.u32(bits)))
        with ir.when(ir.all_of(self.address > 0, self.is_narrow <= 0)):
            ir.ptx("ld.global.f32", value, ir.pointer(self.address + ir.i64(index) * 4))
        return value


class Scales:
    """The factors of an FP8 cache: one, or one for each KV head."""

    def __init__(self, kernel: ir.Function, name: str) -> None:
        self._address = kernel.parameter(f"{name}_scale")
        has_many = is_positive(Expression(f"{name}_scales") - 1)
        self._stride = integer(kernel, f"{name}_scale_stride", has_many * 4)

    def load(self, kv_head: Value) -> Value:
        (scale,) = do.floats("scale", 1, 1)
        with ir.when(self._address > 0):
            address = self._address + ir.i64(kv_head * self._stride)
            ir.ptx("ld.global.f32", scale, ir.pointer(address))
        return scale


def widen_chunk(dtype: str, words: list[Value]) -> list[Value]:
    return [numbers.widen(dtype, words[index // 2], index % 2) for index in range(CHUNK_ELEMENTS)]


def narrow_pairs(dtype: str, values: list[Value]) -> list[Value]:
    pairs = zip(values[::2], values[1::2], strict=True)
    return [numbers.narrow_pair(dtype, low, high) for low, high in pairs]
