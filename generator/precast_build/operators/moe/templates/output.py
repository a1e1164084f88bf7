"""From finished sums to each pair's row: the scales, the bias, the function and one rounding.

A result's rows hold whole tiles, so every store is an aligned pair of numbers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from precast_build.operators.matmul.layout import TILE_ROWS
from precast_build.operators.matmul.schedule import TOKEN_BLOCK
from precast_build.operators.matmul.templates.context import Context
from precast_build.operators.matmul.templates.multipliers import Sums
from precast_build.operators.moe.resources import HALVES, has_token_scales
from precast_build.operators.moe.templates.entries import Entry
from precast_build.operators.moe.templates.work import Arguments, Item, Rows, offset_by
from precast_build.spec.experts import FUNCTION_CODES
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

_SOURCES = (
    Path(__file__).parents[3] / "targets/cuda/functions.cuh",
    Path(__file__).with_name("activation.cuh"),
)
_SILU = FUNCTION_CODES["silu"]
_ELEMENT_BYTES = 2
_EARLY_EXITS, _BLOCKS_AT_ONCE = (1, 2), 4  # blocks of tokens, before which a tile may end
# Behind a branch, the compiler would put off a store's arithmetic until it knew the outcome.
_STORE_IF = """
__device__ __forceinline__ void store_if(int is_wanted, long long address, uint32_t word) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.b32 [%1], %2; }"
               :: "r"(is_wanted), "l"(address), "r"(word));
}
"""

# Takes the lane's two rows of each half for one token, and a function that stores one half.
Finish = Callable[[list[list[Value]], Callable[[int], None]], None]


class _Tile(NamedTuple):
    """What a lane needs for its two rows of one of the warp's tiles."""

    scales: list[Value]
    biases: list[Value]
    number: Value  # within its matrix


class Output:
    """A gated SiLU and a plain product get straight code. All else shares one compact loop."""

    def __init__(
        self, context: Context, arguments: Arguments, dtype: str, entry: Entry, item: Item
    ) -> None:
        self._context, self._arguments, self._dtype = context, arguments, dtype
        self._entry, self._item, self._share = entry, item, context.share
        self._half_tiles = self._share.tiles // HALVES

    def write(self, sums: Sums) -> None:
        arguments, lane = self._arguments, self._context.thread.lane
        self._tiles = [self._read_tile(number) for number in range(self._share.tiles)]
        self._tokens = ir.variable("tokens", self._item.tokens - self._share.first_token)
        column = self._tiles[0].number * TILE_ROWS + lane // 4 * 2
        self._corner = ir.variable("corner", arguments.y + ir.i64(column * _ELEMENT_BYTES), "int64")

        def write_activated() -> None:
            ir.either(
                ir.all_of(ir.equal(arguments.function, _SILU), arguments.is_gated > 0),
                lambda: self._write_straight(sums, self._gated_silu),
                lambda: self._write_in_a_loop(sums),
            )

        ir.either(
            arguments.function > 0,
            write_activated,
            lambda: self._write_straight(sums, self._plain),
        )

    def _read_tile(self, number: int) -> _Tile:
        context, share, offsets = self._context, self._share, self._entry.offsets
        place = share.first_tile + number * share.tile_stride
        address = self._entry.address + (place * TILE_ROWS + context.thread.lane // 4 * 2) * 4
        scales = ir.load("shared", "scales", 2, address + offsets.row_scales, "float32")
        biases = ir.load("shared", "biases", 2, address + offsets.biases, "float32")
        half, within = divmod(number, self._half_tiles)
        rows = Rows(self._arguments, context.schedule, self._item.expert, self._item.row_tile)
        member = context.row_warp - context.team * share.tile_stride
        first = rows.tile(context.team, half) + (within if context.swaps_operands else member)
        return _Tile(scales, biases, ir.variable("tile", first))

    def _write_straight(self, sums: Sums, finish: Finish) -> None:
        """One jump leaves out all the blocks that have no token. Those between jumps overlap."""
        with ExitStack() as remaining_blocks:
            for block in range(self._share.tokens // TOKEN_BLOCK):
                if block in _EARLY_EXITS or block % _BLOCKS_AT_ONCE == 0:
                    remaining_blocks.enter_context(ir.when(block * TOKEN_BLOCK < self._tokens))
                self._write_block(block, [tile[4 * block :][:4] for tile in sums], finish)

    def _write_in_a_loop(self, sums: Sums) -> None:
        """Each turn brings the next sums to the front, since registers cannot be indexed."""
        tokens = ir.maximum(ir.minimum(self._tokens, self._share.tokens), 0)
        with ir.repeat("block", ceil_div(tokens, TOKEN_BLOCK)) as block:
            self._write_block(block, [tile[:4] for tile in sums], self._any)
            moved = [zip(tile[:-4], tile[4:], strict=True) for tile in sums]
            for target, value in chain.from_iterable(moved):
                ir.assign(target, value)

    def _write_block(self, block: Value, sums: Sums, finish: Finish) -> None:
        """`sums` has each tile's four, in the order [row][token]."""
        offsets, arguments = self._entry.offsets, self._arguments
        token = block * TOKEN_BLOCK + self._context.thread.lane % 4 * 2
        address = self._entry.address + (self._share.first_token + token) * 4
        pairs = ir.load("shared", "pairs", 2, address + offsets.pairs)
        scales = [None, None]
        if has_token_scales(self._context.format):
            scales = ir.load("shared", "scales", 2, address + offsets.token_scales, "float32")
        for odd in range(2):
            row = offset_by(self._corner, pairs[odd], arguments.y_stride)
            for first in range(self._half_tiles):
                numbers = (first, first + self._half_tiles)
                halves = [
                    self._scaled(self._tiles[n], sums[n][odd::2], scales[odd]) for n in numbers
                ]
                store = functools.partial(self._store, row, token + odd, numbers, halves)
                finish(halves, store)

    def _scaled(self, tile: _Tile, totals: list[Value], token_scale: Value) -> list[Value]:
        values = []
        for total, scale, bias in zip(totals, tile.scales, tile.biases, strict=True):
            if self._context.format.has_integer_sums:
                total = ir.cast("float32", ir.i32(total))
            if token_scale is not None:
                total, scale = ir.compute("mul.rn.f32", "float32", total, scale), token_scale
            values.append(ir.compute("fma.rn.f32", "float32", total, scale, bias))
        return values

    def _store(
        self, row: Value, token: Value, tiles: tuple[int, int], halves: Sums, half: int
    ) -> None:
        """Only a product that is not gated stores its second half, which then follows the first."""
        word = numbers.narrow_pair(self._dtype, *halves[half])
        offset = tiles[half] * self._share.tile_stride * TILE_ROWS * _ELEMENT_BYTES
        is_in_matrix = self._tiles[tiles[half]].number < self._arguments.tiles
        is_wanted = ir.select(ir.all_of(token < self._tokens, is_in_matrix), 1, 0)
        ir.call("store_if", _STORE_IF, is_wanted, row + offset, word)

    def _plain(self, halves: Sums, store: Callable[[int], None]) -> None:
        store(0)
        store(1)

    def _gated_silu(self, halves: Sums, store: Callable[[int], None]) -> None:
        for gate, up in zip(*halves, strict=True):
            self._activate(_SILU, 1, gate, up)
        store(0)

    def _any(self, halves: Sums, store: Callable[[int], None]) -> None:
        function, is_gated = self._arguments.function, self._arguments.is_gated
        for gate, up in zip(*halves, strict=True):
            self._activate(function, is_gated, gate, up)
        store(0)
        with ir.when(ir.equal(is_gated, 0)):
            for value in halves[1]:
                self._activate(function, 0, value, value)
            store(1)

    def _activate(self, function: Value, is_gated: Value, gate: Value, up: Value) -> None:
        arguments, source = self._arguments, "".join(path.read_text() for path in _SOURCES)
        settings = arguments.limit, arguments.slope, arguments.offset
        ir.call("activate", source, function, is_gated, *settings, gate, up)
