"""From finished float32 sums to the output: the row scale, the bias, one rounding and the store."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from precast_build.kernels.layout import TILE_ROWS
from precast_build.kernels.schedule import TOKEN_BLOCK
from precast_build.kernels.templates import ir, numbers
from precast_build.kernels.templates.context import Context, Work
from precast_build.kernels.templates.ir import Value
from precast_build.kernels.templates.multipliers import Sums


class RowTerms(NamedTuple):
    scale: Value  # float32
    bias: Value  # the bits of the activation's type


class Position(NamedTuple):
    """Where a lane's first pair of outputs goes, and how far that is from the output's edges."""

    address: Value
    rows_left: Value
    tokens_left: Value


class Output:
    """Writes the sums of a warp that has walked all of K by itself.

    Make it before the main loop, which then hides the latency of its loads.
    """

    def __init__(self, context: Context, work: Work) -> None:
        self._context, self._work = context, work
        self._terms = [
            [self._fetch_terms(self._first_row() + tile * TILE_ROWS + row) for row in range(2)]
            for tile in range(context.schedule.warp_tiles)
        ]

    def write(self, sums: Sums) -> None:
        corner = self._corner()

        def write_tiles(whole_words: bool) -> None:
            for tile, (terms, tile_sums) in enumerate(zip(self._terms, sums, strict=True)):
                self._write_tile(self._moved(corner, tile, 0), terms, tile_sums, whole_words)

        self._by_alignment(write_tiles)

    def _first_row(self) -> Value:
        first_tile = self._work.first_tile + self._context.warp_tile
        return first_tile * TILE_ROWS + self._context.thread.lane // 4 * 2

    def _fetch_terms(self, row: Value) -> RowTerms:
        arguments, row = self._context.arguments, ir.variable("row", row)
        scale = ir.variable("row_scale", ir.f32(0), "float32")
        bias = ir.variable("row_bias", ir.u32(0), "uint32")
        with ir.when(row < arguments.n):
            ir.ptx("ld.global.f32", scale, ir.pointer(arguments.row_scales + ir.i64(row) * 4))
            with ir.when(arguments.bias > 0):
                address = arguments.bias + ir.i64(row) * arguments.bias_stride * 2
                ir.ptx("ld.global.u16", bias, ir.pointer(address))
        return RowTerms(scale, bias)

    def _corner(self) -> Position:
        arguments, lane = self._context.arguments, self._context.thread.lane
        row = ir.variable("row", self._first_row())
        token = ir.variable("token", self._work.first_token + lane % 4 * 2)
        address = arguments.y + (ir.i64(token) * arguments.y_stride + ir.i64(row)) * 2
        return Position(
            ir.variable("corner", address, "int64"),
            ir.variable("rows_left", arguments.n - row),
            ir.variable("tokens_left", self._context.tokens(self._work) - lane % 4 * 2),
        )

    def _moved(self, corner: Position, tile: Value, token_block: Value) -> Position:
        rows, tokens = tile * TILE_ROWS, token_block * TOKEN_BLOCK
        offset = (ir.i64(tokens) * self._context.arguments.y_stride + ir.i64(rows)) * 2
        address = ir.variable("output", corner.address + offset, "int64")
        return Position(address, corner.rows_left - rows, corner.tokens_left - tokens)

    def _by_alignment(self, write: Callable[[bool], None]) -> None:
        """A pair is one 4-byte store, unless N is odd or the output's rows are unaligned."""
        arguments = self._context.arguments
        misalignment = (arguments.y | arguments.y_stride * 2 | ir.i64(arguments.n) * 2) & 3
        ir.either(ir.equal(misalignment, 0), lambda: write(True), lambda: write(False))

    def _write_tile(
        self, at: Position, terms: list[RowTerms], sums: list[Value], whole_words: bool
    ) -> None:
        dtype, token_bytes = self._context.format.activation, self._context.arguments.y_stride * 2
        biases = [numbers.widen(dtype, term.bias) for term in terms]
        tokens_left = ir.variable("tokens_left", ir.select(at.rows_left > 0, at.tokens_left, 0))
        for block in range(len(sums) // 4):
            for odd in range(2):
                pair = [
                    _finish(sums[4 * block + 2 * row + odd], terms[row].scale, biases[row])
                    for row in range(2)
                ]
                word = numbers.narrow_pair(dtype, *pair)
                with ir.when(block * TOKEN_BLOCK + odd < tokens_left):
                    _store_pair(at, word, whole_words)
                # As PTX, or the compiler keeps every multiple of the stride in a register.
                step = token_bytes * (TOKEN_BLOCK - 1 if odd else 1)
                ir.ptx("add.s64", at.address, at.address, step)


def _finish(total: Value, scale: Value, bias: Value) -> Value:
    """The hook for everything that happens to a sum before it is rounded."""
    return ir.compute("fma.rn.f32", "float32", total, scale, bias)


def _store_pair(at: Position, word: Value, whole_word: bool) -> None:
    if whole_word:
        ir.store("global", at.address, [word])
        return
    ir.ptx("st.global.b16", ir.pointer(at.address), word)
    with ir.when(at.rows_left > 1):
        ir.ptx("st.global.b16", ir.pointer(at.address + 2), word >> ir.u32(16))
