"""Small kernels beside the matmuls: one tidies up x, and one checks a result on the GPU."""

from __future__ import annotations

from precast_build.kernels.layout import ceil_div
from precast_build.kernels.templates import ir, numbers

THREADS = 256
COLUMNS_PER_THREAD = 8
MAX_COLUMN_BLOCKS = 1024


def gather() -> ir.Function:
    """Copies x, whatever its strides, into aligned rows of y with zeros before and after.

    x has three row axes: the outermost, then `middle_rows`, then `inner_rows`.
    """
    with ir.function() as kernel:
        m, k, offset, middle_rows, inner_rows = (
            kernel.parameter(name, "int32")
            for name in ("M", "K", "group_offset", "middle_rows", "inner_rows")
        )
        x, outer_stride, middle_stride, inner_stride, column_stride, y = (
            kernel.parameter(name)
            for name in ("x", "outer_stride", "middle_stride", "x_stride", "column_stride", "y")
        )
        width = kernel.parameter("y_stride", "int32")
        block_columns = THREADS * COLUMNS_PER_THREAD
        column_blocks = ir.minimum(ceil_div(ir.i64(width), block_columns), MAX_COLUMN_BLOCKS)
        thread = kernel.enter([m, ir.i32(column_blocks)], THREADS)
        row = thread.block[0]
        rest, inner = ir.divide(row, inner_rows)
        outer, middle = ir.divide(rest, middle_rows)
        start = ir.i64(outer) * outer_stride + ir.i64(middle) * middle_stride
        source = ir.variable("source", x + (start + ir.i64(inner) * inner_stride) * 2, "int64")
        first = thread.block[1] * THREADS + thread.index
        chunks, stride = width // COLUMNS_PER_THREAD, ir.i32(column_blocks) * THREADS
        with ir.loop("chunk", first, chunks, stride) as chunk:
            values = [ir.variable("value", ir.u32(0), "uint32") for _ in range(COLUMNS_PER_THREAD)]
            for index, value in enumerate(values):
                column = chunk * COLUMNS_PER_THREAD + index - offset
                with ir.when(ir.all_of(column >= 0, column < k)):
                    address = source + ir.i64(column) * column_stride * 2
                    ir.ptx("ld.global.u16", value, ir.pointer(address))
            words = [values[i] | values[i + 1] << ir.u32(16) for i in range(0, len(values), 2)]
            ir.store("global", y + ir.i64(row) * ir.i64(width) * 2 + ir.i64(chunk) * 16, words)
    return kernel


def compare(activation: str) -> ir.Function:
    """Adds to `report` the number of outputs within bounds, and a checksum of all their bits.

    `bounds` is float32 [m_period][n_period][lowest, highest], and repeats over the output.
    """
    with ir.function() as kernel:
        m, n, m_period, n_period = (
            kernel.parameter(name, "int32") for name in ("M", "N", "m_period", "n_period")
        )
        y, bounds, report = (kernel.parameter(name) for name in ("y", "bounds", "report"))
        thread = kernel.enter([m], THREADS)
        row = thread.block[0]
        inside, checksum = (ir.variable(name, ir.u32(0), "uint32") for name in ("inside", "sum"))
        with ir.loop("column", thread.index, n, THREADS) as column:
            position = ir.i64(row) * ir.i64(n) + ir.i64(column)
            bits = ir.compute("ld.global.u16", "uint32", ir.pointer(y + position * 2))
            value = numbers.widen(activation, bits)
            cell = ir.divide(row, m_period)[1] * n_period + ir.divide(column, n_period)[1]
            lowest, highest = ir.load("global", "bounds", 2, bounds + ir.i64(cell) * 8, "float32")
            with ir.when(ir.all_of(value >= lowest, value <= highest)):
                ir.assign(inside, inside + ir.u32(1))
            ir.assign(
                checksum, checksum + bits * (ir.u32(position) * ir.u32(2654435761) | ir.u32(1))
            )
        for index, partial in enumerate((inside, checksum)):
            total = ir.compute("redux_sync.add.u32", "uint32", partial, ir.u32(ir.ALL_LANES))
            with ir.when(ir.equal(thread.lane, 0)):
                ir.ptx(
                    "red.global.add.u64", ir.pointer(report + index * 8), ir.cast("uint64", total)
                )
    return kernel
