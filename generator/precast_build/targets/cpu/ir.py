"""A thin layer over TVM's IR builder, so that the CPU's kernels are ordinary Python.

Python's `for` and `if` run while a kernel is built; `loop` and `when` run in the kernel. Integers
are int64, and pointers count bytes. A kernel runs once for each *task* of its grid, as

    void kernel(const int64* arguments, void* shared, int64 x, int64 y)

where `shared` is memory that the task has to itself, aligned to a cache line. TVM promises LLVM
that no arithmetic of 32 bits or more wraps, even if it is unsigned.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from precast_build.core.launch import Argument, Launch
from precast_build.core.program import Module
from precast_build.spec.expression import round_up
from precast_build.targets.cpu import lowering
from precast_build.targets.cpu.architectures import InstructionSet
from precast_build.targets.cpu.linker import ENTRY

Value = Any  # a TVM expression, or a Python number that TVM turns into one

LINE_BYTES = 64
_ENDLESS = 2**62  # the size of a buffer that stands for a pointer
_READ, _INTO_L1, _DATA = 0, 3, 1  # the operands of llvm.prefetch

minimum, maximum, all_of, any_of, negation = tirx.min, tirx.max, tirx.all, tirx.any, tirx.Not
quotient, remainder = T.truncdiv, T.truncmod  # of values that are not negative


def vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def type_of(value: Value) -> str:
    return str(value.ty.dtype)


def lanes_of(value: Value) -> int:
    return int(value.ty.dtype.lanes)


def bits_of(dtype: str) -> int:
    parsed = tvm.DataType(dtype)
    return int(parsed.bits * parsed.lanes)


def i64(value: Value) -> Value:
    return T.int64(value) if isinstance(value, int) else cast("int64", value)


def constant(number: float, element: str, lanes: int = 1) -> Value:
    return broadcast(tirx.const(number, element), lanes)


def broadcast(value: Value, lanes: int) -> Value:
    return value if lanes == 1 else T.Broadcast(value, lanes)


def lane_numbers(lanes: int) -> Value:
    return T.Ramp(0, 1, lanes)


def cast(element: str, value: Value) -> Value:
    """Each lane's value in another type."""
    return T.Cast(vector(element, lanes_of(value)), value)


def view(element: str, value: Value) -> Value:
    """The same bits, as lanes of another type."""
    dtype = vector(element, bits_of(type_of(value)) // bits_of(element))
    return value if dtype == type_of(value) else T.reinterpret(dtype, value)


def shuffle(vectors: Sequence[Value], lanes: Sequence[int]) -> Value:
    return T.Shuffle(list(vectors), list(lanes))


def select(condition: Value, then: Value, otherwise: Value) -> Value:
    """Either of the two values may be a Python number."""
    model = otherwise if isinstance(then, int | float) else then
    element = type_of(model).partition("x")[0]
    then, otherwise = (
        constant(item, element, lanes_of(model)) if isinstance(item, int | float) else item
        for item in (then, otherwise)
    )
    return tirx.Select(condition, then, otherwise)


def is_index(value: Value, count: Value) -> Value:
    return all_of(value >= 0, value < count)


def llvm(dtype: str, name: str, *arguments: Value) -> Value:
    return T.call_llvm_pure_intrin(dtype, f"llvm.{name}", *arguments)


def fma(left: Value, right: Value, addend: Value) -> Value:
    return llvm(type_of(addend), "fma", left, right, addend)


def call(dtype: str, name: str, *arguments: Value) -> Value:
    """Of a function that `define` has added."""
    return T.call_pure_extern(dtype, name, *arguments)


def define(llvm_text: str) -> None:
    with T.attr(0, "pragma_import_llvm", llvm_text):
        T.evaluate(T.call_llvm_intrin("void", "llvm.donothing"))  # An attribute needs a body.


def variable(value: Value) -> Value:
    """A register that starts as `value`. TVM would otherwise repeat the expression at each use."""
    value = i64(value) if isinstance(value, int) else value
    cell = T.alloc_local((1,), type_of(value))
    T.buffer_store(cell, value, [0])
    return cell[0]


def assign(register: Value, value: Value) -> None:
    value = i64(value) if isinstance(value, int) else value
    T.buffer_store(register.source, value, list(register.indices))


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


@contextmanager
def repeat_while(condition: Value) -> Iterator[None]:
    with T.While(condition):
        yield


@contextmanager
def loop(start: Value, stop: Value, step: Value = 1) -> Iterator[Value]:
    index, end = variable(start), variable(stop)
    with T.While(index < end):
        yield index
        assign(index, index + step)


def cases(value: Value, codes: Mapping[str, int]) -> Iterator[str]:
    """The body of a `for` over this runs in the kernel only for the name whose code is `value`."""
    for name, code in codes.items():
        with when(value == code):
            yield name


def pieces(count: Value, lanes: int) -> Iterator[tuple[Value, int]]:
    """A `for` over this covers `count` elements with whole vectors, and then one by one.

    It gives the first element of a piece, and its lanes.
    """
    whole = variable(i64(count) & -lanes)
    with loop(0, whole, lanes) as index:
        yield index, lanes
    with loop(whole, count) as index:
        yield index, 1


@dataclass(frozen=True)
class Pointer:
    """LLVM assumes that pointers from different arguments share no memory."""

    buffer: Any
    offset: Value = 0

    def __add__(self, distance: Value) -> Pointer:
        return Pointer(self.buffer, self.offset + distance)

    def held(self) -> Pointer:
        """The same address, computed once."""
        return Pointer(self.buffer, variable(self.offset))

    def load(self, element: str, lanes: int = 1) -> Value:
        return view(element, self.buffer[self._bytes(bits_of(element) * lanes // 8)])

    def store(self, value: Value) -> None:
        stored = view("uint8", variable(value))  # TVM takes a reinterpreted 0 for a null pointer.
        T.buffer_store(self.buffer, stored, [self._bytes(lanes_of(stored))])

    def prefetch(self) -> None:
        address = T.address_of(self.buffer[self._bytes(1)])
        T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", address, _READ, _INTO_L1, _DATA))

    def _bytes(self, count: int) -> Value:
        start = i64(self.offset) if isinstance(self.offset, int) else self.offset
        return start if count == 1 else T.Ramp(start, i64(1), count)


class Kernel:
    """The kernel that is being built. Its launch passes the expressions that it asks for."""

    def __init__(self, instructions: InstructionSet) -> None:
        self.instructions, self.lanes = instructions, instructions.lanes
        arguments = T.arg("arguments", T.handle("int64"))
        shared = T.arg("shared", T.handle("uint8"))
        self.task = [T.arg(name, T.int64()) for name in ("x", "y")]
        self._arguments = T.decl_buffer((i64(_ENDLESS),), "int64", data=arguments)
        self._shared = _pointer_to(shared)
        self.expressions: list[str] = []
        self.shared_bytes: Any = 0

    def integer(self, expression: Any) -> Value:
        """The value of a name of the operator's signature, or of an `Expression` over such."""
        if str(expression) not in self.expressions:
            self.expressions.append(str(expression))
        return variable(self._arguments[i64(self.expressions.index(str(expression)))])

    def real(self, scalar: str) -> Value:
        return variable(cast("float32", view("float64", self.integer(scalar))))

    def address(self, expression: Any) -> Value:
        handle = tvm.ir.PointerType(tvm.ir.PrimType("uint8"))
        return T.Bind(T.reinterpret(handle, view("uint64", self.integer(expression))))

    def pointer(self, expression: Any) -> Pointer:
        return _pointer_to(self.address(expression))

    def shared(self, size: Any) -> Pointer:
        """Takes so many more bytes of the task's own memory. `size` may be an `Expression`."""
        start = self.shared_bytes
        self.shared_bytes = start + round_up(size, LINE_BYTES)
        return self._shared + (start if isinstance(start, int) else self.integer(start))


def _pointer_to(handle: Any) -> Pointer:
    return Pointer(T.decl_buffer((i64(_ENDLESS),), "uint8", data=handle))


def build(
    name: str, instructions: InstructionSet, write: Callable[[Kernel], Sequence[Any]]
) -> Module:
    """`write` adds the kernel's statements, and returns the one or two sizes of its grid."""
    with IRBuilder() as builder, T.prim_func():
        T.func_attr({"global_symbol": ENTRY})
        kernel = Kernel(instructions)
        grid = write(kernel)
    source = lowering.llvm_text(builder.get(), lowering.target_of(instructions, is_as_written=True))
    return Module(source, [launch_of(name, kernel.expressions, grid, kernel.shared_bytes)])


def launch_of(
    name: str, expressions: Sequence[str], grid: Sequence[Any], shared_bytes: Any = 0
) -> Launch:
    """Every argument is 8 bytes, since the value of a float scalar is the bits of a float64."""
    arguments = [Argument(f"slot{at}", "int64", text) for at, text in enumerate(expressions)]
    sizes = [*map(str, grid), "1", "1"][:3]
    return Launch(name, arguments, sizes, ["1", "1", "1"], 1, str(shared_bytes))
