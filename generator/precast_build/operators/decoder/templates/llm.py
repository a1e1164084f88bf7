"""The kernels that only `precast.llm` needs: moving rows, routing tokens, and a soft cap."""

from __future__ import annotations

from precast_build.operators.decoder.sizes import RUN, WARP
from precast_build.operators.decoder.templates import floats
from precast_build.operators.decoder.templates.logits import Token
from precast_build.operators.decoder.templates.rows import Row
from precast_build.operators.decoder.templates.teams import warp_largest, warp_sum
from precast_build.operators.matmul.templates.overlap import await_previous_kernel
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

_THREADS = 128
_SERIES_END = 1 / 8  # for tanh


def _enter_runs(kernel: ir.Function, width: Value) -> tuple[Value, Value]:
    """A thread for each run of each row. It returns the two, once the previous kernel has ended."""
    row_blocks = ceil_div(width, _THREADS * RUN)
    thread = kernel.enter([kernel.parameter("count", "int32") * row_blocks], _THREADS)
    row, part = ir.divide(thread.block[0], row_blocks)
    place = (
        ir.variable("row", ir.i64(row), "int64"),
        ir.variable("run", part * _THREADS + thread.index),
    )
    await_previous_kernel()
    return place


def gather() -> ir.Function:
    """It copies rows of 16-bit halves. A row that the table lacks becomes zeros."""
    with ir.function() as kernel:
        table, table_row_bytes, entries, rows, y, y_row_bytes = map(
            kernel.parameter, ("table", "table_row_bytes", "entries", "rows", "y", "y_row_bytes")
        )
        halves, dtype = (kernel.parameter(name, "int32") for name in ("halves", "dtype"))
        scale = kernel.parameter("scale", "float32")
        row, run = _enter_runs(kernel, halves)
        entry = ir.compute("ld.global.s32", "int64", ir.pointer(rows + row * 4))
        width = ir.variable("width", ir.select(ir.all_of(entry >= 0, entry < entries), halves, 0))
        words = Row(table + entry * table_row_bytes, width, 2).load(run)
        is_scaled = ir.any_of(scale < ir.f32(1), scale > ir.f32(1))
        for name, code in (("float16", numbers.FLOAT16), ("bfloat16", numbers.BFLOAT16)):
            with ir.when(ir.all_of(is_scaled, ir.equal(dtype, code))):
                factors = numbers.narrow_pair(name, scale, scale)
                ir.assign_all(words, [numbers.multiply_pairs(name, w, factors) for w in words])
        Row(y + row * y_row_bytes, halves, 2).store(run, words)
    return kernel


def transpose() -> ir.Function:
    """Of 32-bit words. A warp reads along x's rows, and each thread writes a run of one of y's."""
    with ir.function() as kernel:
        x, y, y_stride = map(kernel.parameter, ("x", "y", "y_stride"))
        count, width = (kernel.parameter(name, "int32") for name in ("count", "width"))
        runs = ceil_div(width, RUN)
        thread = kernel.enter([ceil_div(count, _THREADS) * runs], _THREADS)
        band, run = ir.divide(thread.block[0], runs)
        row = ir.variable("row", ir.i64(band) * _THREADS + ir.i64(thread.index), "int64")
        first = ir.variable("first", run * RUN)
        await_previous_kernel()
        with ir.when(row < ir.i64(count)):
            columns = [ir.i64(ir.minimum(first + index, width - 1)) for index in range(RUN)]
            sources = (x + (column * ir.i64(count) + row) * 4 for column in columns)
            words = [ir.load("global", "word", 1, source) for source in sources]
            for column, word in zip(columns, words, strict=True):  # The last may be stored again.
                ir.store("global", y + (row * y_stride + column) * 4, word)
    return kernel


def soft_cap() -> ir.Function:
    with ir.function() as kernel:
        logits, row_stride, column_stride = map(
            kernel.parameter, ("logits", "row_stride", "column_stride")
        )
        width, cap = kernel.parameter("width", "int32"), kernel.parameter("cap", "float32")
        row, run = _enter_runs(kernel, width)
        own, inverse = (
            Row(logits + row * row_stride * 4, width, 4, column_stride),
            floats.reciprocal(cap),
        )
        values = floats.unpacked("float32", own.load(run))
        capped = [floats.multiply(_tanh(floats.multiply(x, inverse)), cap) for x in values]
        own.store(run, list(map(numbers.as_bits, capped)))
    return kernel


def _tanh(x: Value) -> Value:
    """The GPU's own instruction has only 11 right bits."""
    square = floats.multiply(x, x)
    series = floats.fma(
        floats.fma(floats.fma(square, -17 / 315, 2 / 15), square, -1 / 3), square, 1
    )
    power = floats.exp2(floats.multiply(x, 2 * floats.LOG2_E))
    far = floats.fma(
        ir.compute("rcp.approx.ftz.f32", "float32", floats.add(power, 1)), ir.f32(-2), 1
    )
    return ir.select(square < ir.f32(_SERIES_END**2), floats.multiply(series, x), far)


def route() -> ir.Function:
    """A warp for each token, whose lane i keeps slot i. A NaN makes all its token's weights NaN."""
    with ir.function() as kernel:
        logits, row_stride, column_stride, ids, weights = map(
            kernel.parameter, ("logits", "row_stride", "column_stride", "ids", "weights")
        )
        tokens, experts, top_k, normalizes = (
            kernel.parameter(name, "int32") for name in ("tokens", "experts", "top_k", "normalizes")
        )
        thread = kernel.enter([tokens], WARP)
        token = ir.i64(thread.block[0])
        await_previous_kernel()

        def logit(expert: Value) -> Value:
            address = logits + (token * row_stride + ir.i64(expert) * column_stride) * 4
            return ir.load("global", "logit", 1, address, "float32")[0]

        last, own = _new_token(ir.ALL_LANES), _new_token(0)
        with ir.repeat("slot", top_k) as slot:
            best = _new_token(0)
            with ir.loop("expert", thread.lane, experts, WARP) as expert:
                key = floats.key_of(floats.larger(logit(expert), floats.minus_infinity()))
                candidate = Token(key, ~ir.u32(expert))
                standing = ir.variable("standing", candidate.standing, "uint64")
                with ir.when(ir.all_of(standing < last.standing, standing > best.standing)):
                    ir.assign_all(best, candidate)
            ir.assign_all(last, warp_largest(best))
            with ir.when(ir.equal(thread.lane, slot)):
                ir.assign_all(own, last)
        top = floats.value_of(ir.shuffle(own.key, 0))

        def chance(value: Value) -> Value:
            return floats.exp2(floats.multiply(floats.subtract(value, top), floats.LOG2_E))

        of_all = floats.variable("of_all", 0)
        with ir.loop("expert", thread.lane, experts, WARP) as expert:
            ir.assign(of_all, floats.add(of_all, chance(logit(expert))))
        has_slot = thread.lane < top_k
        share = ir.select(has_slot, chance(floats.value_of(own.key)), ir.f32(0))
        total = warp_sum(ir.select(normalizes > 0, floats.fma(of_all, 0, share), of_all))
        with ir.when(has_slot):
            offset = (token * ir.i64(top_k) + ir.i64(thread.lane)) * 4
            ir.store("global", ids + offset, [~own.place])
            ir.store("global", weights + offset, [floats.divide(share, total)], "float32")
    return kernel


def _new_token(word: int) -> Token:
    return Token(*(ir.variable(name, ir.u32(word), "uint32") for name in Token._fields))
