"""Kernels that bring x into the form that a matmul reads: aligned rows, with zeros as padding.

One only copies, and one quantises 16-bit floats. A thread takes a *run* of 8 positions at a time.
"""

from __future__ import annotations

from precast_build.operators.matmul.layout import CHUNK_BYTES, WARP
from precast_build.operators.matmul.templates.overlap import await_previous_kernel
from precast_build.operators.matmul.templates.portable import source_column
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

RUN = 8
THREADS = 256
ROW_THREADS = 512  # where one block must see a whole row
MAX_COLUMN_BLOCKS = 1024
LARGEST_CODE = {"int8": 127, "int4": 7, "fp8_e4m3": 448, "fp8_e5m2": 57344}
SMALLEST_SCALE_BITS = numbers.power_of_two("float32", -126)


class _Rows:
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
        """Sets `row`, and the thread's `first_run` and `run_stride`."""
        threads = ROW_THREADS if whole_rows else THREADS
        blocks = 1 if whole_rows else ir.minimum(ceil_div(self.runs, threads), MAX_COLUMN_BLOCKS)
        thread = self._kernel.enter([self._m, blocks], threads, WARP * 4 * whole_rows)
        self.row = thread.block[0]
        self.first_run, self.run_stride = thread.block[1] * threads + thread.index, blocks * threads
        rest, inner = ir.divide(self.row, self._sizes[1])
        places = (*ir.divide(rest, self._sizes[0]), inner)
        start = sum(ir.i64(p) * stride for p, stride in zip(places, self._strides, strict=True))
        self._source = ir.variable("source", self._x + start, "int64")
        return thread

    def load(self, run: Value) -> list[Value]:
        """The bits of each element."""
        bits = self._source_bits
        values = [ir.variable("value", ir.u32(0), "uint32") for _ in range(RUN)]
        irregular = self._order | ir.i64(self._offset) | self._source % CHUNK_BYTES
        whole = ir.all_of(
            ir.equal(irregular, 0),
            ir.equal(self._column_stride, max(bits // 8, 1)),
            run < self._k // RUN,
        )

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
        """Each value has `bits` bits: one element, or two."""
        per_word, mask = 32 // bits, ir.u32((1 << bits) - 1)
        words = [ir.u32(0)] * (len(values) // per_word)
        for index, value in enumerate(values):
            words[index // per_word] |= (value & mask) << ir.u32(index % per_word * bits)
        target = self._y + ir.i64(self.row) * self._y_stride + ir.i64(run) * self._target_bits
        ir.store("global", target, words)


def gather(source_bits: int, target_bits: int) -> ir.Function:
    """Only signed 4-bit integers are ever widened."""
    with ir.function() as kernel:
        rows = _Rows(kernel, source_bits, target_bits)
        rows.enter(whole_rows=False)
        with ir.loop("run", rows.first_run, rows.runs, rows.run_stride) as run:
            values = rows.load(run)
            if target_bits > source_bits:
                values = [(value ^ ir.u32(8)) - ir.u32(8) for value in values]
            rows.store(run, values, target_bits)
    return kernel


def quantize(
    activation: str, target_bits: int, group_size: int, waits: bool = False
) -> ir.Function:
    """A scale for each token, or for each of its groups: the given one, or one that just fits.

    If it `waits` for the previous kernel, it may be launched before that has ended.
    """
    with ir.function() as kernel:
        rows = _Rows(kernel, 16, target_bits)
        quantizer = _Quantizer(kernel, rows, activation, target_bits)
        thread = rows.enter(whole_rows=not group_size)
        if waits:
            await_previous_kernel()
        if group_size:
            quantizer.by_group(thread, group_size // RUN)
        else:
            quantizer.by_token(thread)
    return kernel


def _largest(values: list[Value], largest: Value) -> Value:
    """Magnitudes are in the order of their bits, with NaN last."""
    for value in values:
        largest = ir.maximum(largest, value & ir.u32(numbers.SIGN_BIT - 1))
    return largest


class _Quantizer:
    def __init__(self, kernel: ir.Function, rows: _Rows, activation: str, bits: int) -> None:
        self._rows, self._activation, self._bits = rows, activation, bits
        self._is_float16 = ir.equal(kernel.parameter("x_dtype", "int32"), numbers.FLOAT16)
        self._given, self._given_stride, self._given_group_stride, self._scales = map(
            kernel.parameter, ("x_scale", "x_scale_stride", "x_scale_group_stride", "y_scale")
        )

    def by_token(self, thread: ir.Thread) -> None:
        rows, all_lanes = self._rows, ir.u32(ir.ALL_LANES)
        largest = ir.variable("largest", ir.u32(0), "uint32")
        with ir.when(ir.equal(self._given, 0)):
            with ir.loop("run", rows.first_run, rows.runs, rows.run_stride) as run:
                ir.assign(largest, _largest(rows.load(run), largest))
            in_warp = ir.compute("redux_sync.max.u32", "uint32", largest, all_lanes)
            with ir.when(ir.equal(thread.lane, 0)):
                ir.store("shared", thread.shared + thread.warp * 4, [in_warp])
            ir.ptx("bar.sync", ir.u32(0))
            address = thread.shared + thread.lane % (ROW_THREADS // WARP) * 4
            (of_warp,) = ir.load("shared", "largest", 1, address)
            ir.ptx("redux_sync.max.u32", largest, of_warp, all_lanes)
        inverse = self._inverse_scale(largest, 0, 1, ir.equal(thread.index, 0))
        with ir.loop("run", rows.first_run, rows.runs, rows.run_stride) as run:
            self._store(run, rows.load(run), inverse)

    def by_group(self, thread: ir.Thread, group_runs: int) -> None:
        rows, within = self._rows, thread.lane % group_runs
        groups = ceil_div(rows.runs, group_runs)
        with ir.loop("run", rows.first_run, groups * group_runs, rows.run_stride) as run:
            values = rows.load(run)
            lanes = ir.u32((1 << group_runs) - 1) << ir.u32(thread.lane - within)
            largest = ir.compute("redux_sync.max.u32", "uint32", _largest(values, ir.u32(0)), lanes)
            inverse = self._inverse_scale(largest, run // group_runs, groups, ir.equal(within, 0))
            with ir.when(run < rows.runs):
                self._store(run, values, inverse)

    def _inverse_scale(self, largest: Value, group: Value, groups: Value, writes: Value) -> Value:
        row, limit = ir.i64(self._rows.row), ir.f32(LARGEST_CODE[self._activation])
        magnitude = numbers.widen_either(self._is_float16, largest)
        fitted = numbers.as_bits(ir.compute("div.rn.f32", "float32", magnitude, limit))
        scale = numbers.as_float(ir.maximum(fitted, ir.u32(SMALLEST_SCALE_BITS)))
        with ir.when(self._given > 0):
            offset = row * self._given_stride + ir.i64(group) * self._given_group_stride
            ir.ptx("ld.global.f32", scale, ir.pointer(self._given + offset))
        with ir.when(writes):
            index = row * ir.i64(groups) + ir.i64(group)
            ir.store("global", self._scales + index * 4, [scale], "float32")
        return ir.compute("rcp.rn.f32", "float32", scale)

    def _store(self, run: Value, values: list[Value], inverse: Value) -> None:
        wide = [numbers.widen_either(self._is_float16, value) for value in values]
        scaled = [ir.compute("mul.rn.f32", "float32", value, inverse) for value in wide]
        if self._activation.startswith("fp8"):
            convert = f"cvt.rn.satfinite.{numbers.PTX_TYPE[self._activation]}x2.f32"
            pairs = zip(scaled[1::2], scaled[::2], strict=True)
            codes = [ir.u32(ir.compute(convert, "uint16", *pair)) for pair in pairs]
            self._rows.store(run, codes, 16)
            return
        limit = LARGEST_CODE[self._activation]
        rounded = [ir.compute("cvt.rni.s32.f32", "int32", value) for value in scaled]
        codes = [ir.u32(ir.maximum(ir.minimum(value, limit), -limit - 1)) for value in rounded]
        self._rows.store(run, codes, self._bits)
