"""The kernel that quantises a 16-bit x. It keeps a run as four words, with two elements in each."""

from __future__ import annotations

from precast_build.operators.matmul.layout import WARP
from precast_build.operators.matmul.templates.staging import RUN, THREADS, Rows
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

LARGEST_CODE = {"int8": 127, "int4": 7, "fp8_e4m3": 448, "fp8_e5m2": 57344}
SMALLEST_SCALE_BITS = numbers.power_of_two("float32", -126)
_RUNS_AT_ONCE = 4  # that a thread loads before it looks at any

# TVM's table of PTX instructions lacks this one.
_PACK = """
__device__ __forceinline__ uint32_t pack_bytes(int a, int b, int c, int d) {
  uint32_t word;
  asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, 0;" : "=r"(word) : "r"(c), "r"(d));
  asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, %0;" : "+r"(word) : "r"(a), "r"(b));
  return word;
}
"""

Loaded = list[tuple[Value, list[Value]]]  # runs, each with its words


def quantize(activation: str, target_bits: int, group_size: int) -> ir.Function:
    """A scale for each token, or for each of its groups: the given one, or one that just fits."""
    with ir.function() as kernel:
        rows = Rows(kernel, 16, target_bits)
        quantizer = _Quantizer(kernel, rows, activation, target_bits)
        thread = rows.enter(whole_rows=not group_size)
        if group_size:
            quantizer.by_group(thread, group_size // RUN)
        else:
            ir.either(
                rows.are_regular(),
                lambda: quantizer.by_token(thread, are_regular=True),
                lambda: quantizer.by_token(thread, are_regular=False),
            )
    return kernel


def largest_magnitude(words: list[Value], so_far: Value) -> Value:
    """The magnitude is in the top 15 bits, where NaN is the largest."""
    for word in words:
        so_far = ir.maximum(so_far, ir.maximum(word << ir.u32(1), word << ir.u32(17)))
    return so_far


class _Quantizer:
    def __init__(self, kernel: ir.Function, rows: Rows, activation: str, bits: int) -> None:
        self._rows, self._activation, self._bits = rows, activation, bits
        self._is_float16 = ir.equal(kernel.parameter("x_dtype", "int32"), numbers.FLOAT16)
        self._given, self._given_stride, self._given_group_stride, self._scales = map(
            kernel.parameter, ("x_scale", "x_scale_stride", "x_scale_group_stride", "y_scale")
        )

    def by_token(self, thread: ir.Thread, are_regular: bool) -> None:
        """A thread holds its first runs, and reads any others twice."""
        rows, count = self._rows, _RUNS_AT_ONCE if are_regular else 1
        largest = ir.variable("largest", ir.u32(0), "uint32")

        def load(first: Value) -> Loaded:
            runs = [first + number * THREADS for number in range(count)]
            return [(run, rows.load_words(run, are_regular)) for run in runs]

        def look_at(loaded: Loaded) -> None:
            for _, words in loaded:
                ir.assign(largest, largest_magnitude(words, largest))

        held, later = (
            load(thread.index),
            (thread.index + count * THREADS, rows.runs, count * THREADS),
        )
        with ir.when(ir.equal(self._given, 0)):
            with ir.loop("run", *later) as first:
                look_at(load(first))
            look_at(held)
            _share_in_block(largest, thread)
        inverse = self._inverse_scale(largest, 0, 1, ir.equal(thread.index, 0))
        self._store(held, inverse)
        with ir.loop("run", *later) as first:
            self._store(load(first), inverse)

    def by_group(self, thread: ir.Thread, group_runs: int) -> None:
        rows, within = self._rows, thread.lane % group_runs
        groups = ceil_div(rows.runs, group_runs)
        with ir.loop("run", rows.first_run, groups * group_runs, rows.run_stride) as run:
            words = ir.registers("words", RUN // 2)
            ir.either(
                rows.are_regular(),
                lambda: ir.assign_all(words, rows.load_words(run, are_regular=True)),
                lambda: ir.assign_all(words, rows.load_words(run, are_regular=False)),
            )
            lanes = ir.u32((1 << group_runs) - 1) << ir.u32(thread.lane - within)
            own = largest_magnitude(words, ir.u32(0))
            largest = ir.compute("redux_sync.max.u32", "uint32", own, lanes)
            inverse = self._inverse_scale(largest, run // group_runs, groups, ir.equal(within, 0))
            self._store([(run, words)], inverse)

    def _inverse_scale(self, largest: Value, group: Value, groups: Value, writes: Value) -> Value:
        row, limit = ir.i64(self._rows.row), ir.f32(LARGEST_CODE[self._activation])
        magnitude = numbers.widen_either(self._is_float16, largest >> ir.u32(17))
        fitted = numbers.as_bits(ir.compute("div.rn.f32", "float32", magnitude, limit))
        scale = numbers.as_float(ir.maximum(fitted, ir.u32(SMALLEST_SCALE_BITS)))
        with ir.when(self._given > 0):
            offset = row * self._given_stride + ir.i64(group) * self._given_group_stride
            ir.ptx("ld.global.f32", scale, ir.pointer(self._given + offset))
        with ir.when(writes):
            index = row * ir.i64(groups) + ir.i64(group)
            ir.store("global", self._scales + index * 4, [scale], "float32")
        return ir.compute("rcp.rn.f32", "float32", scale)

    def _store(self, loaded: Loaded, inverse: Value) -> None:
        def store_as(dtype: str) -> None:
            for run, words in loaded:
                with ir.when(run < self._rows.runs):
                    wide = [numbers.widen(dtype, word, half) for word in words for half in (0, 1)]
                    scaled = [ir.compute("mul.rn.f32", "float32", item, inverse) for item in wide]
                    self._rows.store(run, *self._codes(scaled))

        ir.either(self._is_float16, lambda: store_as("float16"), lambda: store_as("bfloat16"))

    def _codes(self, scaled: list[Value]) -> tuple[list[Value], int]:
        """With the bits that each of them takes."""
        if self._activation.startswith("fp8"):
            convert = f"cvt.rn.satfinite.{numbers.PTX_TYPE[self._activation]}x2.f32"
            pairs = zip(scaled[1::2], scaled[::2], strict=True)
            return [ir.u32(ir.compute(convert, "uint16", *pair)) for pair in pairs], 16
        rounded = [ir.compute("cvt.rni.s32.f32", "int32", value) for value in scaled]
        if self._activation == "int8":
            return [
                ir.call_for_word("pack_bytes", _PACK, *four) for four in (rounded[:4], rounded[4:])
            ], 32
        limit = LARGEST_CODE[self._activation]
        codes = [ir.u32(ir.maximum(ir.minimum(value, limit), -limit - 1)) for value in rounded]
        return codes, self._bits


def _share_in_block(largest: Value, thread: ir.Thread) -> None:
    all_lanes = ir.u32(ir.ALL_LANES)
    in_warp = ir.compute("redux_sync.max.u32", "uint32", largest, all_lanes)
    with ir.when(ir.equal(thread.lane, 0)):
        ir.store("shared", thread.shared + thread.warp * 4, [in_warp])
    ir.ptx("bar.sync", ir.u32(0))
    (of_warp,) = ir.load(
        "shared", "largest", 1, thread.shared + thread.lane % (THREADS // WARP) * 4
    )
    ir.ptx("redux_sync.max.u32", largest, of_warp, all_lanes)
