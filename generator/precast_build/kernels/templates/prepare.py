"""Two kernels that turn the portable weight into the layout: row scales first, then blocks."""

from __future__ import annotations

from precast_build.kernels import layout as geometry
from precast_build.kernels.layout import CODE_BYTES, ROW_PAIRS, TILE_ROWS, Layout, ceil_div
from precast_build.kernels.schedule import WARP
from precast_build.kernels.templates import ir, numbers
from precast_build.kernels.templates.decoder import EMBEDDINGS
from precast_build.kernels.templates.ir import Value
from precast_build.problem import Format

FLOAT16, BFLOAT16, FLOAT32 = 1, 2, 3  # precast_dtype in precast.h
MANTISSA_BITS = 23
# A row's largest scale lands in [2**10, 2**11): 16 times it is still a finite float16.
FLOAT16_HEADROOM = 10


class _Source:
    """The portable weight. Column k lies at `k + group_offset` in the layout."""

    def __init__(self, kernel: ir.Function, format: Format) -> None:
        self.n, self.k, self.groups, self.group_size, self.group_offset, self._scale_dtype = (
            kernel.parameter(name, "int32")
            for name in ("N", "K", "groups", "group_size", "group_offset", "scale_dtype")
        )
        self.codes, self._scales, self.zeros, self.weight = (
            kernel.parameter(name) for name in ("codes", "scales", "zeros", "weight")
        )
        self.per_channel = ir.equal(self.group_size, 0)
        self.tiles = ceil_div(self.n, TILE_ROWS)
        self.steps = ceil_div(self.k + self.group_offset, geometry.STEP_COLUMNS)
        offset = Layout(format).row_scales_offset(ir.i64(self.tiles), ir.i64(self.steps))
        self._row_scales = self.weight + offset

    def row_scale_address(self, row: Value) -> Value:
        return self._row_scales + ir.i64(row) * 4

    def group_index(self, row: Value, group: Value) -> Value:
        return ir.i64(row) * ir.i64(self.groups) + ir.i64(group)

    def scale(self, row: Value, group: Value) -> Value:
        index = self.group_index(row, group)
        scale = ir.variable("scale", ir.f32(0), "float32")
        with ir.when(ir.equal(self._scale_dtype, FLOAT32)):
            ir.ptx("ld.global.f32", scale, ir.pointer(self._scales + index * 4))
        for code, dtype in ((FLOAT16, "float16"), (BFLOAT16, "bfloat16")):
            with ir.when(ir.equal(self._scale_dtype, code)):
                bits = ir.compute("ld.global.u16", "uint32", ir.pointer(self._scales + index * 2))
                ir.assign(scale, numbers.widen(dtype, bits))
        return scale


def row_scales(format: Format) -> ir.Function:
    """A block for each tile, and a warp for each of its rows."""
    with ir.function() as kernel:
        source = _Source(kernel, format)
        thread = kernel.enter([source.tiles], TILE_ROWS * WARP)
        row = thread.block[0] * TILE_ROWS + thread.warp
        result = ir.variable("result", ir.f32(1), "float32")
        with ir.when(row < source.n):
            if format.activation == "float16":
                ir.assign(result, _normaliser(source, row, thread.lane))
            with ir.when(source.per_channel):
                ir.assign(result, source.scale(row, 0))
        with ir.when(ir.equal(thread.lane, 0)):
            ir.store("global", source.row_scale_address(row), [result], "float32")
    return kernel


def _normaliser(source: _Source, row: Value, lane: Value) -> Value:
    exponent = ir.variable("exponent", ir.u32(FLOAT16_HEADROOM + 1), "uint32")
    with ir.loop("group", lane, source.groups, WARP) as group:
        bits = numbers.as_bits(source.scale(row, group))
        ir.assign(exponent, ir.maximum(exponent, bits >> ir.u32(MANTISSA_BITS) & ir.u32(0xFF)))
    largest = ir.compute("redux_sync.max.u32", "uint32", exponent, ir.u32(ir.ALL_LANES))
    return numbers.as_float(largest - ir.u32(FLOAT16_HEADROOM) << ir.u32(MANTISSA_BITS))


def blocks(format: Format) -> ir.Function:
    """A thread for each word of codes."""
    layout = Layout(format)
    with ir.function() as kernel:
        source = _Source(kernel, format)
        thread = kernel.enter([source.tiles * source.steps], CODE_BYTES // 4)
        step, tile = (ir.variable("at", part) for part in ir.divide(thread.block[0], source.tiles))
        block = source.weight + ir.i64(thread.block[0]) * layout.block_bytes
        word = _gather_codes(source, tile, step, thread.index)
        ir.store("global", block + ir.i64(thread.index * 4), [word])
        with ir.when(thread.index < ROW_PAIRS * layout.groups):
            pair, group = ir.divide(thread.index, layout.groups)
            row, group = tile * TILE_ROWS + pair * 2, step * layout.groups + group
            scales, zeros = _gather_group(source, format, row, group)
            ir.store("global", block + ir.i64(layout.scales_offset + thread.index * 4), [scales])
            if format.has_zero_points:
                address = block + ir.i64(layout.zeros_offset + thread.index * 2)
                ir.ptx("st.global.b16", ir.pointer(address), zeros)
    return kernel


def _gather_codes(source: _Source, tile: Value, step: Value, index: Value) -> Value:
    per_half = geometry.FRAGMENTS_PER_HALF
    half, lane = index // (WARP * per_half), index // per_half % WARP
    fragment = step * geometry.FRAGMENTS_PER_STEP + half * per_half + index % per_half
    first_column = ir.variable("first", fragment * geometry.FRAGMENT_COLUMNS - source.group_offset)
    word = ir.variable("word", ir.u32(0), "uint32")
    for nibble in range(8):
        row, column = geometry.nibble_source(lane, nibble)
        row, column = tile * TILE_ROWS + row, ir.variable("column", first_column + column)
        # Padding keeps code 0, which meets only zeros of x or rows that are never stored.
        with ir.when(ir.all_of(row < source.n, column >= 0, column < source.k)):
            offset = ir.i64(row) * ir.i64(ceil_div(source.k, 2)) + ir.i64(column // 2)
            byte = ir.compute("ld.global.u8", "uint32", ir.pointer(source.codes + offset))
            code = byte >> ir.u32(column % 2 * 4) & ir.u32(0xF)
            ir.assign(word, word | code << ir.u32(nibble * 4))
    return word


def _gather_group(source: _Source, format: Format, row: Value, group: Value) -> tuple[Value, Value]:
    """The packed scales and zero points of a row pair."""
    group = ir.variable("group", ir.select(source.per_channel, 0, group))
    scales = [ir.variable("scale", ir.f32(0), "float32") for _ in range(2)]
    zeros = ir.variable("zeros", ir.u32(0), "uint32")
    for second, embedding in enumerate(EMBEDDINGS[format.activation]):
        with ir.when(ir.all_of(row + second < source.n, group < source.groups)):
            address = source.row_scale_address(row + second)
            (row_scale,) = ir.load("global", "row_scale", 1, address, "float32")
            scale = source.scale(row + second, group) / row_scale
            ir.assign(scales[second], ir.select(source.per_channel, ir.f32(1), scale))
            if format.has_zero_points:
                address = source.zeros + source.group_index(row + second, group)
                zero = ir.compute("ld.global.u8", "uint32", ir.pointer(address)) & ir.u32(0xF)
                ir.assign(zeros, zeros | zero << ir.u32(8 * second + embedding.position))
    return numbers.narrow_pair(format.activation, *scales), zeros
