"""From finished sums to the output: the scales, the bias, the epilogue and one rounding."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

from precast_build.operators.matmul.layout import TILE_ROWS, WARP
from precast_build.operators.matmul.schedule import TOKEN_BLOCK
from precast_build.operators.matmul.templates.context import Context, Work
from precast_build.operators.matmul.templates.fusion import Fusion
from precast_build.operators.matmul.templates.multipliers import Sums
from precast_build.operators.matmul.templates.position import Position, at_token
from precast_build.spec.dtypes import DTYPE_CODES
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

BLOCKS_PER_WARP_OF_TOKENS = WARP // TOKEN_BLOCK
TILES_PER_WARP_OF_ROWS = WARP // TILE_ROWS
RUN_BLOCKS = 8
NARROW_NEGATIVE_ZERO = 0x8000  # in float16 and in bfloat16


class RowTerms(NamedTuple):
    scale: Value  # float32
    bias: Value  # its bits


def _pairs(sums: list[Value]) -> list[list[Value]]:
    """A token block's four sums are in the order [row][token]."""
    return [sums[first + odd : first + 4 : 2] for first in range(0, len(sums), 4) for odd in (0, 1)]


@contextmanager
def _in_turn(name: str, registers: list[Value], size: int) -> Iterator[Value]:
    """A loop that brings each `size` registers to the front, since they cannot be indexed."""
    if len(registers) <= size:
        yield 0
        return
    with ir.repeat(name, ceil_div(len(registers), size)) as turn:
        yield turn
        ir.assign_all(registers[:-size], registers[size:])


class Output:
    """Writes the sums of a warp that has walked all of K by itself.

    Make it before the main loop, which then hides the latency of its loads. Each lane fetches what
    belongs to one row and to one token, and lends that to the others.

    A *plain* output has 16-bit floats in aligned pairs. It gets straight code; every other kind
    shares a compact loop. So does an epilogue, unless the kernel applies it *in place*, to all the
    sums ahead of the straight code. That is faster, but too much code for every kernel to have.
    """

    def __init__(self, context: Context, work: Work) -> None:
        self._context, self._work, self._arguments = context, work, context.arguments
        self._share, self._tile_rows = context.share, context.share.tile_stride * TILE_ROWS
        self._first_token = work.first_token + self._share.first_token
        self._tokens = context.tokens(work) - self._share.first_token
        if self._share.tokens < context.schedule.tokens:
            self._tokens = ir.maximum(ir.minimum(self._tokens, self._share.tokens), 0)
        firsts = range(0, self._share.tiles, TILES_PER_WARP_OF_ROWS)
        self._row_terms = [self._fetch_row_terms(first) for first in firsts]
        format = context.format
        by_token = not (format.has_wide_activations or format.activation_group_size)
        firsts = range(0, self._share.tokens * by_token, WARP)
        self._token_scales = [self._fetch_token_scale(first) for first in firsts]
        self._fusion = Fusion(context.arguments)
        self._fuses_in_place = context.schedule.persistent and format.has_wide_activations
        if not context.schedule.reduces:
            self._prefetch_operand()

    def write(self, sums: Sums) -> None:
        corner = self._corner()

        def write_plainly() -> None:
            if self._fuses_in_place:
                with ir.when(self._fusion.is_asked_for()):
                    self._fuse_in_place(corner, sums)
            self._write_all_plainly(corner, sums)

        ir.either(self._is_plain(), write_plainly, lambda: self._write_in_a_loop(corner, sums))

    def _write_all_plainly(self, corner: Position, sums: Sums) -> None:
        for tile, tile_sums in enumerate(sums):
            self._write_plain(self._moved(corner, tile, 0, True), self._terms_of(tile), tile_sums)

    def _first_row(self) -> Value:
        return (self._work.first_tile + self._share.first_tile) * TILE_ROWS

    def _fetch_row_terms(self, first_tile: int) -> RowTerms:
        arguments, lane = self._arguments, self._context.thread.lane
        within = (first_tile + lane // TILE_ROWS) * self._tile_rows + lane % TILE_ROWS
        row = ir.variable("row", self._first_row() + within)
        scale = ir.variable("row_scale", ir.f32(0), "float32")
        bias = ir.variable("row_bias", ir.u32(0), "uint32")
        with ir.when(row < arguments.n):
            offset = ir.i64(row) * self._context.layout.row_scale_stride
            ir.ptx("ld.global.f32", scale, ir.pointer(arguments.row_scales + offset))
            with ir.when(arguments.bias > 0):
                address = ir.pointer(arguments.bias + ir.i64(row) * arguments.bias_stride)
                ir.either(
                    arguments.bias_dtype <= numbers.BFLOAT16,
                    lambda: ir.ptx("ld.global.u16", bias, address),
                    lambda: ir.ptx("ld.global.b32", bias, address),
                )
        return RowTerms(scale, bias)

    def _terms_of(self, tile: Value) -> list[RowTerms]:
        """For the lane's two rows."""
        scale, bias = (
            ir.choose(tile // TILES_PER_WARP_OF_ROWS, held)
            for held in zip(*self._row_terms, strict=True)
        )
        first = tile % TILES_PER_WARP_OF_ROWS * TILE_ROWS + self._context.thread.lane // 4 * 2
        return [
            RowTerms(ir.shuffle(scale, lane, "float32"), ir.shuffle(bias, lane))
            for lane in (first, first + 1)
        ]

    def _fetch_token_scale(self, first: int) -> Value:
        context, token = self._context, first + self._context.thread.lane
        scale = ir.variable("token_scale", ir.f32(1), "float32")
        with ir.when(ir.all_of(self._arguments.x_scale > 0, token < self._tokens)):
            address = context.x_scale_source(self._first_token + token)
            ir.ptx("ld.global.f32", scale, ir.pointer(address))
        return scale

    def _prefetch_operand(self) -> None:
        """Nothing else would hide the latency of its loads."""
        share, lane = self._share, self._context.thread.lane
        if self._context.schedule.tokens <= 2 * TOKEN_BLOCK:  # even skipping it would cost time
            return
        with (
            ir.when(self._arguments.operand_kind > 0),
            ir.repeat("line", share.tiles * ceil_div(share.tokens, WARP)) as line,
        ):
            warp_of_tokens, tile = ir.divide(line, share.tiles)
            token, row = warp_of_tokens * WARP + lane, self._first_row() + tile * self._tile_rows
            with ir.when(ir.all_of(token < self._tokens, row < self._arguments.n)):
                self._fusion.prefetch(self._first_token + token, row)

    def _element_bytes(self, plain: bool) -> Value:
        dtype = self._arguments.y_dtype
        other = ir.select(ir.equal(dtype, numbers.INT8), 1, 4)
        return 2 if plain else ir.select(dtype <= numbers.BFLOAT16, 2, other)

    def _corner(self) -> Position:
        """Its address is that of the token's first row."""
        arguments, lane = self._arguments, self._context.thread.lane
        token = ir.variable("token", self._first_token + lane % 4 * 2)
        return Position(
            ir.variable("corner", arguments.y + ir.i64(token) * arguments.y_stride, "int64"),
            ir.variable("rows_left", arguments.n - self._first_row() - lane // 4 * 2),
            ir.variable("tokens_left", self._tokens - lane % 4 * 2),
            0,
        )

    def _moved(self, corner: Position, tile: Value, token_block: Value, plain: bool) -> Position:
        rows_left, tokens = corner.rows_left - tile * self._tile_rows, token_block * TOKEN_BLOCK
        row_offset = ir.i64(self._arguments.n - rows_left) * ir.i64(self._element_bytes(plain))
        address = corner.address + ir.i64(tokens) * self._arguments.y_stride + row_offset
        tokens_left = ir.select(rows_left > 0, corner.tokens_left - tokens, 0)
        return Position(
            ir.variable("output", address, "int64"),
            rows_left,
            ir.variable("tokens_left", tokens_left),
            token_block,
        )

    def _misalignment(self) -> Value:
        arguments = self._arguments
        return (arguments.y | arguments.y_stride | ir.i64(arguments.n) * 2) & 3

    def _is_plain(self) -> Value:
        arguments, format = self._arguments, self._context.format
        if format.has_wide_activations:
            usual_type = ir.equal(arguments.y_dtype, DTYPE_CODES[format.activation])
        else:
            usual_type = arguments.y_dtype <= numbers.BFLOAT16
        if self._fuses_in_place:
            epilogue_fits = self._fusion.has_aligned_pairs()
        else:
            epilogue_fits = ir.equal(arguments.epilogue | arguments.operand_kind, 0)
        return ir.all_of(ir.equal(self._misalignment(), 0), usual_type, epilogue_fits)

    def _fuse_in_place(self, corner: Position, sums: Sums) -> None:
        """Leaves nothing but the rounding to do."""
        tile_blocks = len(sums[0]) // 4
        # Tiles of few tokens come with many warps, which have few registers each.
        blocks = math.gcd(tile_blocks, 4 if tile_blocks > RUN_BLOCKS else 2)  # in a batch
        batches = tile_blocks // blocks  # in a tile

        def locate(batch: Value) -> tuple[Position, Value]:
            tile, within = ir.divide(batch, batches)
            at = self._moved(corner, tile, within * blocks, plain=True)
            return at, self._lane_token(at.token_block)

        values = []
        for tile, tile_sums in enumerate(sums):
            finished = self._finished_pairs(corner, self._terms_of(tile), tile_sums, plain=True)
            in_order = list(chain.from_iterable(_pairs(tile_sums)))
            ir.assign_all(in_order, chain.from_iterable(finished))
            values += in_order
        self._fusion.apply_in_place(values, 4 * blocks, locate, self._context.format.activation)
        # Adding -0 changes no value, whereas adding +0 would turn a result of -0 into +0.
        for terms in self._row_terms:
            ir.assign_all(terms, [ir.f32(1), ir.u32(NARROW_NEGATIVE_ZERO)])

    def _lane_token(self, token_block: Value) -> Value:
        return self._first_token + self._context.thread.lane % 4 * 2 + token_block * TOKEN_BLOCK

    def _write_in_a_loop(self, corner: Position, sums: Sums) -> None:
        """In runs of token blocks, so that few registers move for each batch."""
        front = sums[0]
        at_once = 2 if len(front) > 4 * RUN_BLOCKS else 1  # more would spill
        with _in_turn("tile", list(chain.from_iterable(sums)), len(front)) as tile:
            terms = self._terms_of(tile)
            with (
                _in_turn("run", front, 4 * RUN_BLOCKS) as run,
                _in_turn("batch", front[: 4 * RUN_BLOCKS], 4 * at_once) as batch,
            ):
                at = self._moved(corner, tile, run * RUN_BLOCKS + batch * at_once, plain=False)
                self._write_any(at, terms, front[: 4 * at_once])

    def _finished_pairs(
        self, at: Position, terms: list[RowTerms], sums: list[Value], plain: bool
    ) -> Iterator[list[Value]]:
        """For each of the lane's tokens, its two rows."""
        biases = [self._float_bias(term.bias, plain) for term in terms]
        for index, totals in enumerate(_pairs(sums)):
            token_scale = self._token_scale(at.token_block + index // 2, index % 2)
            yield [
                self._finish(total, term.scale, token_scale, bias)
                for total, term, bias in zip(totals, terms, biases, strict=True)
            ]

    def _write_plain(self, at: Position, terms: list[RowTerms], sums: list[Value]) -> None:
        for index, pair in enumerate(self._finished_pairs(at, terms, sums, plain=True)):
            word = self._narrow(pair, plain=True)
            with at_token(at, self._arguments.y_stride, index):
                ir.store("global", at.address, [word])

    def _write_any(self, at: Position, terms: list[RowTerms], sums: list[Value]) -> None:
        arguments = self._arguments
        values = ir.registers("values", len(sums), "float32")
        finished = chain.from_iterable(self._finished_pairs(at, terms, sums, plain=False))
        ir.assign_all(values, finished)
        self._fusion.apply(values, at, self._lane_token(at.token_block))
        pairs = [values[first : first + 2] for first in range(0, len(values), 2)]
        words = [self._narrow(pair, plain=False) for pair in pairs]

        def store_in_pairs() -> None:
            for index, word in enumerate(words):
                with at_token(at, arguments.y_stride, index):
                    ir.store("global", at.address, [word])

        def store_apart() -> None:
            for index, parts in enumerate(zip(words, pairs, _pairs(sums), strict=True)):
                with at_token(at, arguments.y_stride, index):
                    self._store_apart(at, *parts, terms)

        paired = ir.all_of(ir.equal(self._misalignment(), 0), arguments.y_dtype <= numbers.BFLOAT16)
        ir.either(paired, store_in_pairs, store_apart)

    def _float_bias(self, bits: Value, plain: bool) -> Value:
        format, dtype = self._context.format, self._arguments.bias_dtype
        if plain and format.has_wide_activations:
            return numbers.widen(format.activation, bits)
        narrow = numbers.widen_either(ir.equal(dtype, numbers.FLOAT16), bits)
        bias = ir.select(dtype <= numbers.BFLOAT16, narrow, numbers.as_float(bits))
        return ir.variable("bias", bias, "float32")

    def _token_scale(self, token_block: Value, odd: int) -> Value:
        if not self._token_scales:
            return None
        held = ir.choose(token_block // BLOCKS_PER_WARP_OF_TOKENS, self._token_scales)
        first = token_block % BLOCKS_PER_WARP_OF_TOKENS * TOKEN_BLOCK
        return ir.shuffle(held, first + self._context.thread.lane % 4 * 2 + odd, "float32")

    def _finish(self, total: Value, row_scale: Value, token_scale: Value, bias: Value) -> Value:
        if self._context.format.has_integer_sums:
            total = ir.cast("float32", ir.i32(total))
        if token_scale is None:
            return ir.compute("fma.rn.f32", "float32", total, row_scale, bias)
        scaled = ir.compute("mul.rn.f32", "float32", total, row_scale)
        return ir.compute("fma.rn.f32", "float32", scaled, token_scale, bias)

    def _narrow(self, pair: list[Value], plain: bool) -> Value:
        format = self._context.format
        if plain and format.has_wide_activations:
            return numbers.narrow_pair(format.activation, *pair)
        is_float16 = ir.equal(self._arguments.y_dtype, numbers.FLOAT16)
        return numbers.narrow_pair_to_either(is_float16, *pair)

    def _store_apart(
        self,
        at: Position,
        narrow_pair: Value,
        floats: list[Value],
        totals: list[Value],
        terms: list[RowTerms],
    ) -> None:
        dtype, size = self._arguments.y_dtype, self._element_bytes(plain=False)
        integers = self._context.format.has_integer_sums
        for row in range(2):
            narrow = narrow_pair >> ir.u32(16 * row)
            bits = ir.select(dtype <= numbers.BFLOAT16, narrow, numbers.as_bits(floats[row]))
            if integers:
                exact = self._integer(totals[row], terms[row].bias)
                bits = ir.select(dtype >= numbers.INT8, exact, bits)
            bits = ir.variable("bits", bits, "uint32")
            for width in (1, 2, 4) if integers else (2, 4):
                with ir.when(ir.all_of(at.rows_left > row, ir.equal(size, width))):
                    ir.ptx(f"st.global.b{8 * width}", ir.pointer(at.address + row * width), bits)

    def _integer(self, total: Value, bias: Value) -> Value:
        exact = ir.i32(total) >> -self._context.layout.coding.gain
        result = ir.compute("add.sat.s32", "int32", exact, ir.i32(bias))
        saturated = ir.maximum(ir.minimum(result, 127), -128)
        return ir.u32(ir.select(ir.equal(self._arguments.y_dtype, numbers.INT8), saturated, result))
