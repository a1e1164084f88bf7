"""Entries: an item's pairs, scales and biases, which are copied into shared memory ahead of use."""

from __future__ import annotations

from precast_build.operators.matmul.layout import TILE_ROWS
from precast_build.operators.matmul.templates.context import Context
from precast_build.operators.moe.resources import HALVES, Entries, team_warps
from precast_build.operators.moe.templates.work import Arguments, Item, Rows
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_WORD_COPY = "cp.async.ca.shared.global"


def copy_word(target: Value, source: Value, is_present: Value = None) -> None:
    """Copies 4 bytes asynchronously, or writes zeros unless `is_present`."""
    size = [] if is_present is None else [ir.u32(ir.select(is_present, 4, 0))]
    ir.ptx(_WORD_COPY, ir.u32(target), ir.pointer(source), 4, *size)


class Entry:
    """One entry in shared memory. resources.py has its layout."""

    def __init__(self, context: Context, arguments: Arguments, number: Value = 0) -> None:
        self._context, self._arguments = context, arguments
        self.offsets = offsets = Entries(context.format, context.memory.schedule)
        address = context.thread.shared + offsets.first + number * offsets.entry_bytes
        self.address = ir.variable("entry", address)

    def write_header(self, item: Item) -> None:
        ir.store("shared", self.address, list(map(ir.u32, item)))

    def read_header(self) -> Item:
        return Item(*map(ir.i32, ir.load("shared", "header", 4, self.address)))

    def copy_pairs(self, item: Item, member: Value, threads: int) -> None:
        arguments, offsets = self._arguments, self.offsets
        with ir.loop("token", member, item.tokens, threads) as token:
            place, target = ir.i64(item.first + token) * 4, self.address + token * 4
            copy_word(target + offsets.pairs, arguments.pairs + place)
            copy_word(target + offsets.sources, arguments.sources + place)

    def copy_row_terms(self, item: Item, member: Value, threads: int) -> None:
        """A row past N gets zeros, so that the columns which pad a result are zero."""
        arguments, offsets, schedule = self._arguments, self.offsets, self._context.schedule
        rows = Rows(arguments, schedule, item.expert, item.row_tile)
        half_rows = team_warps(schedule) * TILE_ROWS
        with ir.repeat("turn", ceil_div(schedule.rows, threads)) as turn:
            place = ir.variable("place", turn * threads + member)
            run, within = ir.divide(place, half_rows)
            team, half = ir.divide(run, HALVES)
            row = ir.variable("row", rows.tile(team, half) * TILE_ROWS + within)
            nearest = ir.i64(ir.minimum(row, arguments.n - 1))
            scale = rows.matrix(half) + arguments.row_scales_offset
            scale += nearest * self._context.layout.row_scale_stride
            bias = arguments.bias + (rows.matrix_number(half) * ir.i64(arguments.n) + nearest) * 4
            has_bias = arguments.bias > 0
            with ir.when(place < schedule.rows):
                target = self.address + place * 4
                copy_word(target + offsets.row_scales, scale, row < arguments.n)
                source = ir.select(has_bias, bias, scale)
                copy_word(target + offsets.biases, source, ir.all_of(has_bias, row < arguments.n))

    def source_row(self, token: Value) -> Value:
        """The token's row of x, or junk beyond the item's tokens."""
        return ir.load("shared", "row", 1, self.address + self.offsets.sources + token * 4)[0]

    def copy_token_scale(self, token: Value, source_row: Value) -> None:
        source = self._arguments.x_scale + ir.i64(source_row) * 4
        copy_word(self.address + self.offsets.token_scales + token * 4, source)
