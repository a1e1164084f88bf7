"""The epilogue that a call may ask for: `function(value + residual) * gate`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from precast_build.kernels.templates import ir, numbers
from precast_build.kernels.templates.context import Arguments
from precast_build.kernels.templates.ir import Value
from precast_build.kernels.templates.position import Position, at_token

RESIDUAL, GATE = 1, 2  # values of `operand_kind`
_FUNCTIONS = Path(__file__).parents[2] / "emit" / "functions.cuh"


class Fusion:
    """The *operand* is the residual or the gate, which has the output's shape and type."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._is_narrow = arguments.y_dtype <= numbers.BFLOAT16

    def prefetch(self, token: Value, row: Value) -> None:
        ir.ptx("prefetch.global.L1", ir.pointer(self._address(token, row)))

    def apply(self, values: list[Value], at: Position, token: Value) -> None:
        """`values` are one array of registers, [token][row], whose first belongs to `token`."""
        kind = self._arguments.operand_kind
        operand = [ir.variable("operand", ir.u32(0), "uint32") for _ in values]

        def combine(instruction: str) -> None:
            for value, bits in zip(values, operand, strict=True):
                ir.ptx(instruction, value, value, numbers.as_float(bits))

        with ir.when(kind > 0):
            address = self._address(token, self._arguments.n - at.rows_left)
            self._load(operand, at._replace(address=ir.variable("source", address, "int64")))
            with ir.when(ir.equal(kind, RESIDUAL)):
                combine("add.rn.f32")
        source = _FUNCTIONS.read_text()
        ir.call("apply_function", source, self._arguments.epilogue, values[0], len(values))
        with ir.when(ir.equal(kind, GATE)):
            combine("mul.rn.f32")

    def _address(self, token: Value, row: Value) -> Value:
        arguments = self._arguments
        row_offset = ir.i64(row) * ir.i64(ir.select(self._is_narrow, 2, 4))
        return arguments.operand + ir.i64(token) * arguments.operand_stride + row_offset

    def _load(self, operand: list[Value], at: Position) -> None:
        """As the bits of float32."""
        arguments = self._arguments
        pairs = [operand[first : first + 2] for first in range(0, len(operand), 2)]

        def for_each_token(load: Callable[[list[Value]], None]) -> None:
            for index, pair in enumerate(pairs):
                with at_token(at, arguments.operand_stride, index):
                    load(pair)

        def load_together(pair: list[Value]) -> None:
            ir.ptx("ld.global.b32", pair[0], ir.pointer(at.address))

        def load_apart(pair: list[Value]) -> None:
            for row, bits in enumerate(pair):
                for size, narrow in (
                    (2, self._is_narrow),
                    (4, arguments.y_dtype > numbers.BFLOAT16),
                ):
                    with ir.when(ir.all_of(at.rows_left > row, narrow)):
                        ir.ptx(f"ld.global.u{8 * size}", bits, ir.pointer(at.address + row * size))

        def load_pairs() -> None:
            for_each_token(load_together)
            for low, high in pairs:
                ir.assign(high, low >> ir.u32(16))

        misalignment = (arguments.operand | arguments.operand_stride | ir.i64(arguments.n) * 2) & 3
        paired = ir.all_of(ir.equal(misalignment, 0), self._is_narrow)
        ir.either(paired, load_pairs, lambda: for_each_token(load_apart))
        with ir.when(self._is_narrow):
            is_float16 = ir.equal(arguments.y_dtype, numbers.FLOAT16)
            for bits in operand:
                ir.assign(bits, numbers.as_bits(numbers.widen_either(is_float16, bits)))
