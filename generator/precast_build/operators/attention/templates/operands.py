"""A kernel's view of each kind of operand. An array that a call leaves out has the address 0."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.parameters import Parameters
from precast_build.operators.attention.tiling import CHUNK_BYTES, CHUNK_ELEMENTS, FAR
from precast_build.operators.fixed.conditions import is_given, is_positive, stride
from precast_build.spec.expression import Expression
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value


class Heads:
    """Whole heads under three axes: batch, token and head, or page, slot and head."""

    def __init__(self, address: Value, strides: list[Value]) -> None:
        """The strides count chunks."""
        self.address, self.strides = address, strides

    @classmethod
    def declare(cls, parameters: Parameters, name: str, strides: list[Any]) -> Heads:
        """These strides count bytes."""
        steps = [
            parameters.integer(f"{name}_stride_{axis}", step // CHUNK_BYTES)
            for axis, step in enumerate(strides)
        ]
        return cls(parameters.wide(name), steps)

    @classmethod
    def chosen(cls, index: Value, arrays: Sequence[Heads]) -> Heads:
        """Each lane may choose another."""
        address = ir.choose(index, [array.address for array in arrays])
        strides = zip(*(array.strides for array in arrays), strict=True)
        held = [do.held(ir.choose(index, steps)) for steps in strides]
        return cls(ir.variable("heads", address, "int64"), held)

    def at(self, outer: Value, token: Value, head: Value) -> Value:
        chunks = ir.i64(0)
        for index, step in zip((head, token, outer), reversed(self.strides), strict=True):
            if not isinstance(index, int) or index:
                chunks = do.advanced(chunks, index, step)
        return ir.variable("head_address", self.address + chunks * CHUNK_BYTES, "int64")


def byte_strides(operand: str, element_bytes: Any = 2, axes: int = 3) -> list[Any]:
    return [stride(operand, axis) * element_bytes for axis in range(axes)]


class Indices:
    """An array of int32, or the int64 one that a call may pass in its place."""

    def __init__(self, parameters: Parameters, name: str, axes: int = 1) -> None:
        wide = f"wide_{name}"
        self._address = parameters.wide(name, Expression(name) + Expression(wide))
        self.is_given = parameters.flag(is_given(name) + is_given(wide))
        self._is_wide = parameters.flag(is_given(wide))
        self._strides = [ir.select(self._is_wide, 8, 4)]
        if axes > 1:
            self._strides = [
                parameters.integer(
                    f"{name}_{axis}", stride(name, axis) * 4 + stride(wide, axis) * 8
                )
                for axis in range(axes)
            ]

    def fetch(self, *indices: Value, otherwise: Value, wanted: Value = None) -> list[Value]:
        """Starts to load an element, and gives the words for `value`. It does not wait for them."""
        words = ir.registers("index", 2, "int32")
        ir.assign_all(words, [ir.i32(otherwise), ir.i32(0)])
        address = self._address
        for index, step in zip(indices, self._strides, strict=True):
            address = do.advanced(address, index, step)
        is_read = self.is_given if wanted is None else ir.all_of(self.is_given, wanted)
        do.load_if(is_read, words[0], address)
        do.load_if(ir.all_of(is_read, self._is_wide), words[1], address + 4)
        return words

    def value(self, words: list[Value]) -> Value:
        """The element. One beyond int32 keeps its sign, and is at least FAR if that is positive."""
        low, high = words
        is_far = ir.all_of(self._is_wide, ir.u32(high ^ (low >> 31)) > ir.u32(0))
        return ir.variable("element", ir.select(is_far, ir.variable("far", high | FAR), low))


class Floats:
    """An array of float32, or the 16-bit one that a call may pass in its place."""

    def __init__(self, parameters: Parameters, name: str) -> None:
        narrow = f"narrow_{name}"
        self.address = parameters.wide(name, Expression(name) + Expression(narrow))
        self._is_given = parameters.flag(is_given(name) + is_given(narrow))
        self.is_narrow = parameters.flag(is_given(narrow))

    def load(self, dtype: str, index: Value, otherwise: Value) -> Value:
        value = ir.variable("float", otherwise, "float32")

        def narrow() -> None:
            address = ir.pointer(do.advanced(self.address, index, 2))
            bits = ir.compute("ld.global.u16", "uint16", address)
            ir.assign(value, numbers.widen(dtype, ir.u32(bits)))

        def wide() -> None:
            ir.ptx("ld.global.f32", value, ir.pointer(do.advanced(self.address, index, 4)))

        with ir.when(self._is_given):
            ir.either(self.is_narrow, narrow, wide)
        return value


class Scales:
    """The factors of an FP8 cache: one, or one for each KV head."""

    def __init__(self, parameters: Parameters, name: str) -> None:
        self._address = parameters.wide(f"{name}_scale")
        self._has_many = parameters.flag(is_positive(Expression(f"{name}_scales") - 1))

    def load(self, kv_head: Value) -> Value:
        (scale,) = do.floats("scale", 1, 1)
        address = do.advanced(self._address, ir.select(self._has_many, kv_head, 0), 4)
        with ir.when(self._address > 0):
            ir.ptx("ld.global.f32", scale, ir.pointer(address))
        return scale


def widen_chunk(dtype: str, words: list[Value]) -> list[Value]:
    return [numbers.widen(dtype, words[index // 2], index % 2) for index in range(CHUNK_ELEMENTS)]


def narrow_pairs(dtype: str, values: list[Value]) -> list[Value]:
    pairs = zip(values[::2], values[1::2], strict=True)
    return [numbers.narrow_pair(dtype, low, high) for low, high in pairs]
