"""Lays out everything but the codes, for every format: terms, row scales and the table."""

from __future__ import annotations

from precast_build.operators.matmul.layout import (
    SHARED_ROW_SCALE,
    TABLE_BYTES,
    TILE_ROWS,
    WARP,
    ScaleType,
)
from precast_build.operators.matmul.templates.portable import Portable
from precast_build.spec.weight_types import FLOAT_ZEROS, INTEGER_ZEROS
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

TABLE_ENTRIES = TABLE_BYTES // 2
LARGEST_EXPONENT = 126  # whose power of two and its inverse are both normal float32 numbers


def prepare_terms() -> ir.Function:
    """A block for each tile, and a warp for each of its rows."""
    with ir.function() as kernel:
        terms = _Terms(kernel)
        thread = kernel.enter([terms.source.tiles], TILE_ROWS * WARP)
        terms.write_row(thread.block[0], thread.warp, thread.lane)
    return kernel


def _power_of_two(exponent: Value) -> Value:
    biased = exponent + numbers.EXPONENT_BIAS["float32"]
    return numbers.as_float(ir.u32(biased << numbers.MANTISSA_BITS["float32"]))


def _exponent(value: Value) -> Value:
    biased = ir.i32(numbers.as_bits(value) >> ir.u32(numbers.MANTISSA_BITS["float32"])) & 0xFF
    return biased - numbers.EXPONENT_BIAS["float32"]


def _largest_in_warp(exponent: Value) -> Value:
    largest = ir.compute("redux_sync.max.s32", "int32", exponent, ir.u32(ir.ALL_LANES))
    return ir.variable("exponent", ir.maximum(ir.minimum(largest, LARGEST_EXPONENT), -126))


def _product(*factors: Value) -> Value:
    """From left to right, which keeps powers of two from overflowing among themselves."""
    result, *others = factors
    for factor in others:
        result = ir.compute("mul.rn.f32", "float32", result, factor)
    return result


def _optional_float(address: Value, index: Value, default: Value) -> Value:
    value = ir.variable("value", default, "float32")
    with ir.when(address > 0):
        ir.ptx("ld.global.f32", value, ir.pointer(address + ir.i64(index) * 4))
    return value


class _Terms:
    def __init__(self, kernel: ir.Function) -> None:
        self.source = Portable(kernel)
        self._settings = self.source.settings
        self._scale_dtype = kernel.parameter("scale_dtype", "int32")
        self._zeros, self._float_zeros, self._offsets, self._table, self._global_scale = map(
            kernel.parameter, ("zeros", "float_zeros", "offsets", "table", "global_scale")
        )

    def write_row(self, tile: Value, tile_row: Value, lane: Value) -> None:
        source, settings = self.source, self._settings
        # Rows past N repeat the last one.
        row = ir.variable("row", ir.minimum(tile * TILE_ROWS + tile_row, source.n - 1))
        groups = ir.variable("step_groups", source.steps * settings.step_groups)
        group_columns = ir.divide(settings.step_columns, settings.step_groups)[0]
        # A per-channel scale is left to the row scale, unless offsets depend on it.
        whole_row = ir.all_of(ir.equal(source.group_size, 0), settings.zeros < FLOAT_ZEROS)

        def terms_of(group: Value) -> tuple[Value, Value, Value]:
            index = source.term_index(row, group * group_columns)
            scale = self._scale(index)
            kept = ir.variable("scale", ir.select(whole_row, ir.f32(1), scale), "float32")
            return kept, *self._zero_and_offset(index, scale)

        exponent = ir.variable("exponent", -LARGEST_EXPONENT)
        with ir.loop("group", lane, groups, WARP) as group:
            scale, _, offset = terms_of(group)
            offset_steps = offset / ir.cast("float32", settings.middle_code)
            larger = ir.maximum(_exponent(scale), _exponent(offset_steps))
            ir.assign(exponent, ir.maximum(exponent, larger))
        exponent = ir.variable("exponent", _largest_in_warp(exponent) * settings.normalises)

        with ir.loop("group", lane, groups, WARP) as group:
            scale, zero, offset = terms_of(group)
            scale, offset = (
                _product(term, _power_of_two(-exponent), _power_of_two(settings.headroom))
                for term in (scale, offset)
            )
            self._store_terms(tile, tile_row, group, scale, offset, zero)

        row_scales = source.step_address(source.steps)
        table = row_scales + ir.i64(source.tiles) * (TILE_ROWS * 4)
        row_scale = _product(
            ir.select(whole_row, self._scale(source.term_index(row, 0)), _power_of_two(exponent)),
            _optional_float(self._global_scale, 0, ir.f32(1)),
            self._write_table(table, ir.equal(tile + tile_row, 0), lane),
            _power_of_two(settings.gain - settings.headroom),
        )
        number, is_shared = tile * TILE_ROWS + tile_row, self._has_tile_scales()
        first_terms = source.step_address(0) + ir.i64(source.tiles) * ir.i64(settings.code_bytes)
        address = ir.select(
            is_shared, first_terms + SHARED_ROW_SCALE, row_scales + ir.i64(number) * 4
        )
        with ir.when(ir.equal(lane + ir.select(is_shared, number, 0), 0)):
            ir.store("global", address, [row_scale], "float32")

    def _scale(self, index: Value) -> Value:
        scales, dtype = self.source.scales, self._scale_dtype
        scale = ir.variable("scale", ir.f32(1), "float32")
        with ir.when(scales > 0):
            with ir.when(ir.equal(dtype, numbers.FLOAT32)):
                ir.ptx("ld.global.f32", scale, ir.pointer(scales + index * 4))
            with ir.when(dtype <= numbers.BFLOAT16):
                bits = ir.compute("ld.global.u16", "uint32", ir.pointer(scales + index * 2))
                ir.assign(scale, numbers.widen_either(ir.equal(dtype, numbers.FLOAT16), bits))
            with ir.when(dtype >= numbers.FLOAT8_E4M3):
                byte = ir.compute("ld.global.u8", "uint32", ir.pointer(scales + index))
                # E8M0's 0 is 2 ** -127. E4M3 loses its sign, which the codes take over.
                e8m0 = numbers.as_float(ir.maximum(byte << ir.u32(23), ir.u32(1 << 22)))
                e4m3 = numbers.as_float((byte & ir.u32(0x7F)) << ir.u32(20)) * ir.f32(2.0**120)
                ir.assign(scale, ir.select(ir.equal(dtype, numbers.FLOAT8_E8M0), e8m0, e4m3))
        return scale

    def _zero_and_offset(self, index: Value, scale: Value) -> tuple[Value, Value]:
        """The code nearest to a float zero point is exact, and the offset makes up the rest."""
        largest_code = self._settings.middle_code * 2 - 1
        zero = ir.variable("zero", self._settings.implied_zero)
        offset = ir.variable("offset", ir.f32(0), "float32")
        with ir.when(self._zeros > 0):
            ir.ptx("ld.global.u8", zero, ir.pointer(self._zeros + index))
            ir.assign(zero, zero & largest_code)
        with ir.when((self._float_zeros | self._offsets) > 0):
            given_zero = _optional_float(self._float_zeros, index, ir.f32(0))
            given_offset = _optional_float(self._offsets, index, ir.f32(0))
            nearest = ir.compute("cvt.rni.s32.f32", "int32", given_zero + given_offset / scale)
            ir.assign(zero, ir.maximum(ir.minimum(nearest, largest_code), 0))
            ir.assign(offset, (ir.cast("float32", zero) - given_zero) * scale - given_offset)
        return ir.u32(zero), offset

    def _store_terms(
        self, tile: Value, tile_row: Value, group: Value, scale: Value, offset: Value, zero: Value
    ) -> None:
        source, settings = self.source, self._settings
        step, within = ir.divide(group, settings.step_groups)
        term_bytes = settings.block_bytes - settings.code_bytes
        place = ir.select(
            settings.first_plane_bytes < settings.block_bytes,
            ir.i64(source.tiles) * ir.i64(settings.code_bytes) + ir.i64(tile) * ir.i64(term_bytes),
            ir.i64(tile) * ir.i64(settings.block_bytes) + ir.i64(settings.code_bytes),
        )
        terms = ir.variable("terms", source.step_address(step) + place, "int64")
        index = ir.i64((tile_row // 2 * settings.step_groups + within) * 2 + tile_row % 2)

        def store(condition: Value, size: int, first: Value, bits: Value) -> None:
            with ir.when(condition):
                ir.ptx(f"st.global.b{8 * size}", ir.pointer(first + index * size), bits)

        kind, in_byte = settings.scale_type, settings.scale_shift > 0
        narrow = numbers.narrow_pair_to_either(self._is_float16(), scale, offset)
        above_base = ir.maximum(ir.i32(narrow & ir.u32(0xFFFF)) - settings.scale_base, 0)
        is_narrow = ir.all_of(kind > int(ScaleType.NONE), kind < int(ScaleType.FLOAT32))
        store(in_byte, 1, terms, ir.u32(above_base >> settings.scale_shift))
        store(ir.all_of(is_narrow, ir.equal(settings.scale_shift, 0)), 2, terms, narrow)
        store(ir.equal(kind, int(ScaleType.FLOAT32)), 4, terms, numbers.as_bits(scale))
        is_first = ir.all_of(self._has_tile_scales(), ir.equal(tile_row, 0))
        store(is_first, 4, terms, numbers.as_bits(scale))
        zeros = terms + ir.i64(settings.zeros_offset)
        store(settings.zeros >= INTEGER_ZEROS, 1, zeros, zero)
        offsets = zeros + ir.i64(settings.step_groups * TILE_ROWS)
        store(ir.equal(settings.zeros, FLOAT_ZEROS), 2, offsets, narrow >> ir.u32(16))

    def _has_tile_scales(self) -> Value:
        return ir.equal(self._settings.scale_type, int(ScaleType.TILE_FLOAT32))

    def _is_float16(self) -> Value:
        return ir.equal(self._settings.scale_type, int(ScaleType.FLOAT16))

    def _write_table(self, target: Value, writes: Value, lane: Value) -> Value:
        """Its largest entry is brought between 1 and 2. Returns the factor that undoes that."""
        entry = _optional_float(self._table, lane % TABLE_ENTRIES, ir.f32(1))
        exponent = _largest_in_warp(_exponent(entry))
        entry = _product(entry, _power_of_two(-exponent))
        bits = numbers.narrow_pair_to_either(self._is_float16(), entry, entry)
        with ir.when(ir.all_of(self._table > 0, writes)):
            byte = bits >> ir.u32(lane // TABLE_ENTRIES * 8)
            ir.ptx("st.global.b8", ir.pointer(target + ir.i64(lane)), byte)
        return _power_of_two(exponent)
