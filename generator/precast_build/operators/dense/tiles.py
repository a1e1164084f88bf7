"""The CPU's inner loops of dense products: a tile of sums stays in registers along the depth."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from precast_build.targets.cpu import ir
from precast_build.targets.cpu.arrays import Row
from precast_build.targets.cpu.ir import Kernel, Value

TILE_ROWS = 6
_HEIGHTS = (TILE_ROWS, 2, 1)
# Of vectors, by the instruction set's lanes. With its sums, the widest tile fills the registers.
_WIDTHS = {16: (4, 2, 1), 8: (2,), 4: (4,)}


class Matrix(NamedTuple):
    """float32 values in a task's own memory."""

    start: Row
    pitch: Value

    def row(self, index: Value) -> Row:
        row: Row = self.start + index * self.pitch
        return row


# Given a tile's first column, it gives a function that loads a vector of the right-hand matrix,
# from a step along the depth and a number of columns after that first one.
Columns = Callable[[Value], Callable[[Value, int], Value]]


def _in_pieces(count: Value, sizes: tuple[int, ...]) -> Iterator[tuple[Value, int]]:
    """Covers `count` with as many pieces as fit of each size in turn."""
    first = ir.variable(0)
    for size in sizes:
        with ir.repeat_while(first + size <= count):
            yield first, size
            ir.assign(first, first + size)


def add_product(
    kernel: Kernel,
    sums: Matrix,
    left: Matrix,
    right: Columns,
    shape: tuple[Value, Value, Value],
) -> None:
    """`shape` has the rows, the columns and the depth. The columns are a multiple of 16."""
    (rows, columns, depth), lanes = shape, kernel.lanes
    zero = ir.constant(0, "float32", lanes)
    for column, width in _in_pieces(columns, tuple(count * lanes for count in _WIDTHS[lanes])):
        load, offsets = right(column), range(0, width, lanes)
        for top, height in _in_pieces(rows, _HEIGHTS):
            places = [sums.row(top + row) + column for row in range(height)]
            # Sums that start from 0 lose fewer digits than those that go on from an earlier part.
            tile = [[ir.variable(zero) for _ in offsets] for _ in places]
            with ir.loop(0, depth) as step:
                vectors = [ir.variable(load(step, offset)) for offset in offsets]
                for row, totals in enumerate(tile):
                    factor = ir.variable(ir.broadcast(left.row(top + row).load(step), lanes))
                    for total, vector in zip(totals, vectors, strict=True):
                        ir.assign(total, ir.fma(factor, vector, total))
            for place, totals in zip(places, tile, strict=True):
                for offset, total in zip(offsets, totals, strict=True):
                    place.store(offset, place.load(offset, lanes) + total)
