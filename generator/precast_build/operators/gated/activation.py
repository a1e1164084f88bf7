"""The kernel that computes `function(gate) * up` of two 16-bit matrices."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from precast_build.operators.gated.programs import ANYHOW, IN_RUNS, RUN
from precast_build.operators.matmul.templates.overlap import await_previous_kernel
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

FUNCTIONS = Path(__file__).parents[2] / "targets/cuda/functions.cuh"
_THREADS = 128
_WORDS = RUN // 2


class _Matrix(NamedTuple):
    """Both strides count bytes."""

    address: Value
    stride: Value
    step: Value

    @classmethod
    def declare(cls, kernel: ir.Function, name: str) -> _Matrix:
        return cls(*(kernel.parameter(name + part) for part in ("", "_stride", "_step")))

    def at(self, row: Value, column: Value) -> Value:
        return self.address + ir.i64(row) * self.stride + ir.i64(column) * self.step


def activation() -> ir.Function:
    """A thread has a run of one row's columns."""
    with ir.function() as kernel:
        rows, inner, function, is_float16, arrangement = (
            kernel.parameter(name, "int32")
            for name in ("m", "inner", "function", "is_float16", "arrangement")
        )
        gate, up, y = (_Matrix.declare(kernel, name) for name in ("gate", "up", "y"))
        blocks = kernel.parameter("row_blocks", "int32", ceil_div(inner, RUN * _THREADS))
        thread = kernel.enter([rows * ceil_div(inner, RUN * _THREADS)], _THREADS)
        row, block = (ir.variable("place", part) for part in ir.divide(thread.block[0], blocks))
        first = ir.variable("first", (block * _THREADS + thread.index) * RUN)
        gates, ups = (ir.registers(name, RUN, "float32") for name in ("gates", "ups"))
        is_half = is_float16 > 0

        def widened(words: list[Value]) -> list[Value]:
            return [numbers.widen_either(is_half, word, half) for word in words for half in (0, 1)]

        def load_runs() -> None:
            loaded = [ir.load("global", "run", _WORDS, part.at(row, first)) for part in (gate, up)]
            ir.assign_all(gates + ups, widened(loaded[0] + loaded[1]))

        def load_alternating() -> None:
            starts = (gate.at(row, first + half * _WORDS) for half in (0, 1))
            loaded = [ir.load("global", "pairs", _WORDS, start) for start in starts]
            values = widened(loaded[0] + loaded[1])
            ir.assign_all(gates + ups, values[0::2] + values[1::2])

        def load_apart() -> None:
            for matrix, values in ((gate, gates), (up, ups)):
                for index, value in enumerate(values):
                    address = matrix.at(row, ir.minimum(first + index, inner - 1))
                    bits = ir.compute("ld.global.u16", "uint32", ir.pointer(address))
                    ir.assign(value, numbers.widen_either(is_half, bits))

        def store_apart() -> None:
            for index in range(RUN):
                with ir.when(first + index < inner):
                    bits = ir.shifted(words[index // 2], 16 * (index % 2))
                    ir.ptx("st.global.b16", ir.pointer(y.at(row, first + index)), bits)

        await_previous_kernel()
        with ir.when(first < inner):
            is_irregular = ir.equal(arrangement, ANYHOW)
            ir.either(
                is_irregular,
                load_apart,
                lambda: ir.either(ir.equal(arrangement, IN_RUNS), load_runs, load_alternating),
            )
            ir.call("apply_function", FUNCTIONS.read_text(), function, gates[0], RUN)
            results = [
                ir.compute("mul.rn.f32", "float32", *pair) for pair in zip(gates, ups, strict=True)
            ]
            words = [
                numbers.narrow_pair_to_either(is_half, *results[at : at + 2])
                for at in range(0, RUN, 2)
            ]
            ir.either(
                is_irregular, store_apart, lambda: ir.store("global", y.at(row, first), words)
            )
    return kernel
