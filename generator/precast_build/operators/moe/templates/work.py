"""A kernel's arguments, and how it finds its work.

A *pair* is one slot of one token, and has the number `token * top_k + slot`. The sort lists the
pairs by expert, and writes a table with a row for each tile of tokens:

    the expert, where its pairs start in the list, how many it has, and its first row of the table

Rows that are not needed have no pairs. One more row has the number of those in use, and a counter
of tickets for each product. An *item* is one tile of tokens by one tile of rows. Within an expert
the tokens change fastest, so that its weights are read from memory only once.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from precast_build.operators.matmul.layout import TILE_ROWS, Layout
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.schedule import Schedule
from precast_build.operators.moe.resources import HALVES, TABLE_ROW_BYTES, team_warps, token_unit
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_MOST_PIECES = 4
_EXPERT_OF = Path(__file__).parents[1] / "expert_of.cuh"


class Arguments:
    """Strides count bytes, and K fills whole chunks of x. N is the rows of one matrix."""

    def __init__(self, kernel: ir.Function, format: Format, schedule: Schedule) -> None:
        def integers(*names: str) -> list[Value]:
            return [kernel.parameter(name, "int32") for name in names]

        self.n, self.k, self.is_gated, self.token_tiles = integers("N", "K", "gated", "token_tiles")
        self.x_stride, self.x_scale_stride, self.y_stride = integers(
            "x_stride", "x_scale_stride", "y_stride"
        )
        self.x, self.x_scale, self.y, self.bias = map(
            kernel.parameter, ("x", "x_scale", "y", "bias")
        )
        self.weight, self.matrix_bytes = map(kernel.parameter, ("weight", "matrix_bytes"))
        # The sorted pairs, and the row of x for each. Without a table, each pair is a tile.
        self.routes, self.pairs, self.sources = map(
            kernel.parameter, ("routes", "pairs", "sources")
        )
        # Whether the routing was written before the previous kernel's own wait ended.
        (self.is_routed_early,) = integers("routed_early")
        (self.function,) = integers("function")
        self.limit, self.slope, self.offset = (
            kernel.parameter(name, "float32") for name in ("limit", "slope", "offset")
        )
        if schedule.persistent:
            self.streams_weights, self.likely_experts = integers(
                "streams_weights", "likely_experts"
            )
            self.tickets = kernel.parameter("tickets")  # a counter that starts at 0, or none
        else:
            self.ids, self.map = map(kernel.parameter, ("ids", "map"))
            self.has_wide_ids, self.routed, self.experts, self.pairs_per_source = integers(
                "wide_ids", "routed", "experts", "pairs_per_source"
            )
        self.token_unit = token_unit(format, schedule)
        self._derive(kernel, Layout(format), schedule)

    def _derive(self, kernel: ir.Function, layout: Layout, schedule: Schedule) -> None:
        """The host works these out, which shortens the time to a block's first load."""
        self.tiles = kernel.parameter("tiles", "int32", ceil_div(self.n, TILE_ROWS))
        self.steps = kernel.parameter("steps", "int32", ceil_div(self.k, layout.step_columns))
        tiles, steps = ir.i64(self.tiles), ir.i64(self.steps)
        self.step_bytes = kernel.parameter("step_bytes", value=tiles * layout.block_bytes)
        row_scales = layout.row_scales_offset(tiles, steps)
        self.row_scales_offset = kernel.parameter("row_scales_offset", value=row_scales)
        # All the matrices have the first one's.
        self.table = self.weight + self.row_scales_offset + tiles * (TILE_ROWS * 4)
        item_tiles = schedule.row_warps * (HALVES - self.is_gated)
        self.row_tiles = kernel.parameter("row_tiles", "int32", ceil_div(self.tiles, item_tiles))


def offset_by(address: Value, index: Value, stride: Value) -> Value:
    """In one instruction, where the compiler would multiply in 64 bits."""
    operands = ir.u32(index), ir.u32(stride), ir.pointer(address)
    return ir.i64(ir.compute("mad.wide.u32", "uint64", *operands))


class Item(NamedTuple):
    expert: Value
    row_tile: Value
    first: Value  # among the sorted pairs
    tokens: Value  # 0 if there is no such item


def _dealt(count: Value, unit: int, parts: Value, part: Value) -> tuple[Value, Value]:
    """The tokens before one part, and its own. Parts get whole units, as evenly as they can."""
    least, extra = ir.divide(ir.variable("units", ceil_div(count, unit)), parts)
    before = ir.variable("before", (part * least + ir.minimum(part, extra)) * unit)
    own = (least + ir.select(part < extra, 1, 0)) * unit
    return before, ir.maximum(ir.minimum(own, count - before), 0)


def count_items(arguments: Arguments) -> Value:
    last_row = arguments.routes + ir.i64(arguments.token_tiles) * TABLE_ROW_BYTES
    (routes,) = ir.load("global", "routes", 1, last_row)
    return ir.variable("items", ir.i32(routes) * arguments.row_tiles)


def find_share(
    arguments: Arguments, schedule: Schedule, number: Value, total: Value, workers: Value
) -> Item:
    """Like `find_item`, but a last wave that would leave most workers idle is cut into pieces."""
    rest = ir.variable("rest", ir.divide(total, workers)[1])
    first = ir.variable("first", total - rest)
    pieces, piece, whole = (
        ir.variable(*pair) for pair in (("pieces", 1), ("piece", 0), ("whole", number))
    )
    with ir.when(ir.all_of(number >= first, rest > 0)):
        ir.assign(pieces, ir.minimum(ir.divide(workers, rest)[0], _MOST_PIECES))
        ir.assign_all((piece, whole), ir.divide(number - first, rest))
        ir.assign(whole, first + whole)
    item = find_item(arguments, schedule, whole)
    before, tokens = _dealt(item.tokens, arguments.token_unit, pieces, piece)
    return item._replace(first=item.first + before, tokens=tokens)


def find_item(arguments: Arguments, schedule: Schedule, number: Value) -> Item:
    item = Item(*(ir.variable(name, 0) for name in Item._fields))
    route = ir.variable("route", ir.divide(number, arguments.row_tiles)[0])

    def from_table() -> None:
        address = arguments.routes + ir.i64(route) * TABLE_ROW_BYTES
        expert, start, count, first_route = map(ir.i32, ir.load("global", "route", 4, address))
        with ir.when(count > 0):
            parts = ir.variable("parts", ceil_div(count, schedule.tokens))
            row_tile, part = ir.divide(number - first_route * arguments.row_tiles, parts)
            before, tokens = _dealt(count, arguments.token_unit, parts, ir.variable("part", part))
            ir.assign_all(item, (expert, row_tile, start + before, tokens))

    def from_ids() -> None:
        routing = arguments.ids, arguments.has_wide_ids, arguments.map, arguments.routed
        source = _EXPERT_OF.read_text()
        expert = ir.call_for_word("expert_of", source, *routing, arguments.experts, route)
        is_local = expert < ir.u32(arguments.experts)  # To TVM, a cast word is never negative.
        row_tile = number - route * arguments.row_tiles
        ir.assign_all(item, (ir.i32(expert), row_tile, route, ir.select(is_local, 1, 0)))

    if schedule.persistent:
        with ir.when(route < arguments.token_tiles):
            from_table()
    else:
        ir.either(arguments.routes > 0, from_table, from_ids)
    return item


class Rows:
    """Where an item's weights lie. A slot holds each team's first half, and then its second."""

    def __init__(
        self, arguments: Arguments, schedule: Schedule, expert: Value, row_tile: Value
    ) -> None:
        self._arguments, self._schedule = arguments, schedule
        self._expert, self._row_tile = expert, row_tile

    def tile(self, team: Value, half: Value) -> Value:
        """The first of that half's tiles, within its matrix."""
        size, runs = team_warps(self._schedule), HALVES - self._arguments.is_gated
        teams = self._schedule.row_warps // size
        return ((self._row_tile * teams + team) * runs + half * (runs - 1)) * size

    def matrix_number(self, half: Value) -> Value:
        is_gated = self._arguments.is_gated
        return ir.i64(self._expert * (1 + is_gated) + half * is_gated)

    def matrix(self, half: Value) -> Value:
        return self._arguments.weight + self.matrix_number(half) * self._arguments.matrix_bytes
