"""From finished float32 sums to the output: the row scale, the bias, one rounding and the store."""

from __future__ import annotations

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


def fetch_row_terms(context: Context, row: Value) -> RowTerms:
    """Starts the loads. Call it before the main loop, which then hides their latency."""
    arguments = context.arguments
    terms = RowTerms(
        ir.variable("row_scale", ir.f32(0), "float32"), ir.variable("row_bias", ir.u32(0), "uint32")
    )
    row = ir.variable("row", row)
    with ir.when(row < arguments.n):
        ir.ptx("ld.global.f32", terms.scale, ir.pointer(arguments.row_scales + ir.i64(row) * 4))
        with ir.when(arguments.bias > 0):
            address = arguments.bias + ir.i64(row) * arguments.bias_stride * 2
            ir.ptx("ld.global.u16", terms.bias, ir.pointer(address))
    return terms


class PairWriter:
    """Writes one lane's pair of neighbouring outputs, for any number of token blocks."""

    def __init__(self, context: Context, row: Value, token: Value, terms: list[RowTerms]) -> None:
        self._context, self._dtype = context, context.format.activation
        arguments = context.arguments
        row, token = ir.variable("row", row), ir.variable("token", token)
        self._scales = [term.scale for term in terms]
        self._biases = [numbers.widen(self._dtype, term.bias) for term in terms]
        self._rows_left = ir.variable("rows_left", arguments.n - row)
        self._tokens_left = ir.variable("tokens_left", arguments.m - token)
        offset = ir.i64(token) * arguments.y_stride + ir.i64(row)
        self._address = ir.variable("output", arguments.y + offset * 2, "int64")

    def write(self, sums: list[Value]) -> None:
        arguments = self._context.arguments
        aligned = ir.equal((arguments.y | arguments.y_stride * 2) & 3, 0)
        ir.either(
            ir.all_of(aligned, self._rows_left >= 2),
            lambda: self._write(sums, whole_words=True),
            lambda: self._write(sums, whole_words=False),
        )

    def _write(self, sums: list[Value], whole_words: bool) -> None:
        address, token_bytes = self._address, self._context.arguments.y_stride * 2
        for block in range(len(sums) // 4):
            for odd in range(2):
                pair = [self._finish(sums[4 * block + 2 * row + odd], row) for row in range(2)]
                word = numbers.narrow_pair(self._dtype, *pair)
                with ir.when(block * TOKEN_BLOCK + odd < self._tokens_left):
                    self._store(address, word, whole_words)
                # As PTX, or the compiler keeps every multiple of the stride in a register.
                ir.ptx("add.s64", address, address, token_bytes * (TOKEN_BLOCK - 1 if odd else 1))

    def _store(self, address: Value, word: Value, whole_word: bool) -> None:
        if whole_word:
            ir.store("global", address, [word])
            return
        for row in range(2):
            with ir.when(row < self._rows_left):
                ir.ptx("st.global.b16", ir.pointer(address + 2 * row), word >> ir.u32(16 * row))

    def _finish(self, total: Value, row: int) -> Value:
        """The hook for everything that happens to a sum before it is rounded."""
        return ir.compute("fma.rn.f32", "float32", total, self._scales[row], self._biases[row])


def lane_row(context: Context, tile: Value) -> Value:
    """The first of the lane's two rows in a tile."""
    return tile * TILE_ROWS + context.thread.lane // 4 * 2


def lane_token(context: Context, first_token: Value) -> Value:
    return first_token + context.thread.lane % 4 * 2


class DirectOutput:
    """For a warp that has summed all of K by itself."""

    def __init__(self, context: Context, work: Work) -> None:
        self._context, self._work = context, work
        first_tile = work.first_tile + context.warp_tile
        self._rows = [lane_row(context, first_tile + t) for t in range(context.schedule.warp_tiles)]
        self._terms = [[fetch_row_terms(context, row + i) for i in range(2)] for row in self._rows]

    def write(self, sums: Sums) -> None:
        token = lane_token(self._context, self._work.first_token)
        for row, terms, tile_sums in zip(self._rows, self._terms, sums, strict=True):
            PairWriter(self._context, row, token, terms).write(tile_sums)
