"""Kernels that bring x into the form that a matmul reads: aligned rows, with zeros as padding.

This one only copies, and quantize.py has the other. A thread takes *runs* of 8 positions.
"""

from __future__ import annotations

from precast_build.operators.matmul.layout import CHUNK_BYTES, WARP
from precast_build.operators.matmul.templates.overlap import await_previous_kernel
from precast_build.operators.matmul.templates.portable import source_column
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

RUN = 8
THREADS = 256
MAX_COLUMN_BLOCKS = 1024


class Rows:
    """x has three row axes: the outermost, then `middle_rows`, then `inner_rows`."""

    def __init__(self, kernel: ir.Function, source_bits: int, target_bits: int) -> None:
        self._source_bits, self._target_bits = source_bits, target_bits
        self._m, self._k, self._offset, self._positions, self._width = (
            kernel.parameter(name, "int32")
            for name in ("M", "K", "group_offset", "positions", "width")
        )
        self._sizes = [kernel.parameter(name, "int32") for name in ("middle_rows", "inner_rows")]
        self._strides = [kernel.parameter(f"{axis}_stride") for axis in ("outer", "middle", "x")]
        self._x, self._column_stride, self._order, self._y, self._y_stride = map(
            kernel.parameter, ("x", "column_stride", "column_order", "y", "y_stride")
        )
        self._kernel, self.runs = kernel, self._width // RUN

    def enter(self, whole_rows: bool) -> ir.Thread:
        """Sets `row`, and the thread's `first_run` and `run_stride`. It lets the matmul start."""
        blocks = 1 if whole_rows else ir.minimum(ceil_div(self.runs, THREADS), MAX_COLUMN_BLOCKS)
        thread = self._kernel.enter([self._m, blocks], THREADS, WARP * 4 * whole_rows)
        self.row = thread.block[0]
        self.first_run, self.run_stride = thread.block[1] * THREADS + thread.index, blocks * THREADS
        self._source = ir.variable("source", self._x + ir.i64(self.row) * self._strides[2], "int64")
        with ir.when(self.row >= self._sizes[1]):  # so a matrix is spared the divisions
            rest, inner = ir.divide(self.row, self._sizes[1])
            places = zip((*ir.divide(rest, self._sizes[0]), inner), self._strides, strict=True)
            ir.assign(self._source, self._x + sum(ir.i64(at) * stride for at, stride in places))
        await_previous_kernel()
        return thread

    def _has_vectors(self) -> Value:
        irregular = self._order | ir.i64(self._offset) | self._source % CHUNK_BYTES
        is_dense = ir.equal(self._column_stride, max(self._source_bits // 8, 1))
        return ir.all_of(ir.equal(irregular, 0), is_dense)

    def are_regular(self) -> Value:
        """Whether each of the row's runs is either one aligned vector or all padding."""
        return ir.all_of(self._has_vectors(), ir.equal(self._k % RUN, 0))

    def load_words(self, run: Value, are_regular: bool) -> list[Value]:
        """Of a 16-bit source. A run past the row's end is zeros."""
        if not are_regular:
            values = self.load(run)
            pairs = zip(values[::2], values[1::2], strict=True)
            return [ir.variable("word", low | high << ir.u32(16), "uint32") for low, high in pairs]
        words = ir.registers("words", RUN // 2)
        ir.assign_all(words, [ir.u32(0)] * len(words))
        with ir.when(run < self._k // RUN):
            ir.ptx("ld.global.v4.b32", *words, ir.pointer(self._source + ir.i64(run) * CHUNK_BYTES))
        return words

    def load(self, run: Value) -> list[Value]:
        """The bits of each element."""
        bits = self._source_bits
        values = [ir.variable("value", ir.u32(0), "uint32") for _ in range(RUN)]
        whole = ir.all_of(self._has_vectors(), run < self._k // RUN)

        def at_once() -> None:
            words = ir.load("global", "words", bits // 4, self._source + ir.i64(run) * bits)
            for index, value in enumerate(values):
                word, shift = divmod(index * bits, 32)
                ir.assign(value, words[word] >> ir.u32(shift) & ir.u32((1 << bits) - 1))

        def one_by_one() -> None:
            positions = [run * RUN + index for index in range(RUN)]
            columns = [
                source_column(at, self._offset, self._order, self._positions) for at in positions
            ]
            for column, value in zip(columns, values, strict=True):
                with ir.when(ir.all_of(column >= 0, column < self._k)):
                    element = column // 2 if bits == 4 else column
                    address = self._source + ir.i64(element) * self._column_stride
                    ir.ptx(f"ld.global.u{max(bits, 8)}", value, ir.pointer(address))
                    if bits == 4:
                        ir.assign(value, value >> ir.u32(column % 2 * 4) & ir.u32(0xF))

        ir.either(whole, at_once, one_by_one)
        return values

    def store(self, run: Value, values: list[Value], bits: int) -> None:
        """Each value has `bits` bits: one element, or several."""
        per_word, mask = 32 // bits, ir.u32((1 << bits) - 1)
        words = [ir.u32(0)] * (len(values) // per_word)
        for index, value in enumerate(values):
            words[index // per_word] |= (value & mask) << ir.u32(index % per_word * bits)
        target = self._y + ir.i64(self.row) * self._y_stride + ir.i64(run) * self._target_bits
        ir.store("global", target, words)


def gather(source_bits: int, target_bits: int) -> ir.Function:
    """Only signed 4-bit integers are ever widened."""
    with ir.function() as kernel:
        rows = Rows(kernel, source_bits, target_bits)
        rows.enter(whole_rows=False)
        with ir.loop("run", rows.first_run, rows.runs, rows.run_stride) as run:
            values = rows.load(run)
            if target_bits > source_bits:
                values = [(value ^ ir.u32(8)) - ir.u32(8) for value in values]
            rows.store(run, values, target_bits)
    return kernel
