"""The CPU's dense convolution, which is a product whose x has a row for each pixel of the result.

A task has some rows and a *panel* of filters. It takes the depth in *slabs*, and copies its rows of
each slab to its own memory, which pads and widens them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from precast_build.operators.dense.signatures import STRIP, result_sizes
from precast_build.operators.dense.tiles import TILE_ROWS, Matrix, add_product
from precast_build.spec.dtypes import OPERAND_BYTES
from precast_build.spec.epilogues import FUNCTION_CODES, OPERAND_CODES
from precast_build.spec.expression import Expression, ceil_div, round_up
from precast_build.spec.routines import CONV_PAIRS, OPERAND_ADDRESS
from precast_build.targets.cpu import floats, ir
from precast_build.targets.cpu.arrays import Row, load_floats, new_row
from precast_build.targets.cpu.ir import Kernel, Pointer, Value

_MOST_ROWS, _PANEL, _SLAB = 22 * TILE_ROWS, 128, 256
_SLAB_PITCH = _SLAB + STRIP  # so that neighbouring rows lie in different sets of the cache


def write(kernel: Kernel, dtype: str) -> list[Any]:
    height, width = result_sizes()
    rows = Expression("batch") * height * width
    task_rows = round_up(ceil_div(rows, ceil_div(rows, _MOST_ROWS)), TILE_ROWS)
    blocks = ceil_div(rows, task_rows)
    _Task(kernel, dtype, rows, task_rows, blocks).write()
    return [ceil_div(Expression("filters"), _PANEL), blocks * Expression("matrices")]


class _Task:
    def __init__(self, kernel: Kernel, dtype: str, rows: Any, task_rows: Any, blocks: Any) -> None:
        self._kernel, self._dtype, self._size = kernel, dtype, OPERAND_BYTES[dtype]
        all_rows, task_rows, blocks = map(kernel.integer, (rows, task_rows, blocks))
        self._matrix = ir.variable(ir.quotient(kernel.task[1], blocks))
        top = ir.remainder(kernel.task[1], blocks) * task_rows
        self._rows = ir.variable(ir.minimum(task_rows, all_rows - top))
        self._top = ir.variable(self._matrix * all_rows + top)  # among the rows of all matrices
        self._filters, self._channels = kernel.integer("filters"), kernel.integer("channels")
        self._left = ir.variable(kernel.task[0] * _PANEL)
        self._columns = ir.variable(ir.minimum(self._filters - self._left, _PANEL))
        self._window = {
            pair: [kernel.integer(f"{pair}.{axis}") for axis in range(2)] for pair in CONV_PAIRS
        }
        self._sums = Matrix(new_row(kernel, _MOST_ROWS * _PANEL), _PANEL)
        self._slab = Matrix(new_row(kernel, _MOST_ROWS * _SLAB_PITCH), _SLAB_PITCH)
        self._corners = kernel.shared(_MOST_ROWS * 3 * 8)

    def write(self) -> None:
        kernel, size = self._kernel, self._size
        depth = ir.variable(self._window["kernel"][0] * self._window["kernel"][1] * self._channels)
        strip_bytes = ir.variable(depth * (STRIP * size))
        strips = kernel.integer(ceil_div(Expression("filters"), STRIP))
        first_strip = self._matrix * strips + ir.quotient(self._left, STRIP)
        weight = (kernel.pointer("weight") + first_strip * strip_bytes).held()
        columns = ir.variable(round_up(self._columns, STRIP))
        self._find_corners()
        self._start_sums(columns)
        with ir.loop(0, depth, _SLAB) as first:
            count = ir.variable(ir.minimum(depth - first, _SLAB))
            self._copy_slab(first, count)

            def right(column: Value) -> Callable[[Value, int], Value]:
                strip = weight + ir.quotient(column, STRIP) * strip_bytes + first * (STRIP * size)
                start = strip.held()

                def load(step: Value, offset: int) -> Value:
                    place = offset // STRIP * strip_bytes + (step * STRIP + offset % STRIP) * size
                    return load_floats(start + place, self._dtype, kernel.lanes)

                return load

            add_product(kernel, self._sums, self._slab, right, (self._rows, columns, count))
        self._finish()

    def _corner(self, row: Value, field: int) -> Pointer:
        place: Pointer = self._corners + (row * 3 + field) * 8
        return place

    def _find_corners(self) -> None:
        """Notes each row's image, and the line and the column at which its window starts."""
        height, width = map(self._kernel.integer, result_sizes())
        line = ir.variable(ir.quotient(self._top, width))
        image, down = (
            ir.variable(ir.quotient(line, height)),
            ir.variable(ir.remainder(line, height)),
        )
        across = ir.variable(ir.remainder(self._top, width))
        strides, paddings = self._window["stride"], self._window["padding"]
        with ir.loop(0, self._rows) as row:
            self._corner(row, 0).store(image)
            self._corner(row, 1).store(down * strides[0] - paddings[0])
            self._corner(row, 2).store(across * strides[1] - paddings[1])
            ir.assign(across, across + 1)
            for inner, extent, outer in ((across, width, down), (down, height, image)):
                with ir.when(inner == extent):
                    ir.assign(inner, 0)
                    ir.assign(outer, outer + 1)

    def _start_sums(self, columns: Value) -> None:
        kernel, lanes, first = self._kernel, self._kernel.lanes, self._sums.start
        first.clear(0, columns, lanes)
        with ir.when(kernel.integer("bias") != 0):
            bias = Row(kernel.pointer("bias")) + self._left
            for index, count in ir.pieces(self._columns, lanes):
                first.store(index, bias.load(index, count))
        with ir.loop(1, self._rows) as row, ir.loop(0, columns, lanes) as index:
            self._sums.row(row).store(index, first.load(index, lanes))

    def _copy_slab(self, first: Value, count: Value) -> None:
        """A *stretch* is those of the slab's columns that lie side by side in the image."""
        kernel, channels = self._kernel, self._channels
        x, height, width = kernel.pointer("x"), kernel.integer("height"), kernel.integer("width")
        kernel_width, dilations = self._window["kernel"][1], self._window["dilation"]
        done = ir.variable(0)
        with ir.repeat_while(done < count):
            tap = ir.variable(ir.quotient(first + done, channels))
            channel = ir.variable(first + done - tap * channels)
            line = ir.variable(ir.quotient(tap, kernel_width))
            column = ir.variable(tap - line * kernel_width)
            taps = ir.select(dilations[1] == 1, kernel_width - column, 1)
            length = ir.variable(ir.minimum(taps * channels - channel, count - done))
            with ir.loop(0, self._rows) as row:
                image, top, left = (self._corner(row, field).load("int64") for field in range(3))
                down = ir.variable(top + line * dilations[0])
                along = ir.variable((left + column * dilations[1]) * channels + channel)
                end = ir.variable(ir.minimum(length, width * channels - along))
                start = ir.variable(ir.maximum(-along, 0))
                inside = ir.variable(ir.select(ir.is_index(down, height), end - start, 0))
                target = self._slab.row(row) + done
                with ir.when(inside < length):
                    target.clear(0, length, kernel.lanes)
                offset = (image * height + down) * width * channels + along + start
                source, target = (x + offset * self._size).held(), target + start
                for index, lanes in ir.pieces(ir.maximum(inside, 0), kernel.lanes):
                    target.store(
                        index, load_floats(source + index * self._size, self._dtype, lanes)
                    )
            ir.assign(done, done + length)

    def _finish(self) -> None:
        """y = function(sums + residual) * gate."""
        kernel, dtype, size = self._kernel, self._dtype, self._size
        y, operand = kernel.pointer("y"), kernel.pointer(OPERAND_ADDRESS)
        role, function = kernel.integer("operand"), kernel.integer("epilogue")
        for name in ir.cases(function, FUNCTION_CODES):
            with ir.loop(0, self._rows) as row:
                start = ir.variable(((self._top + row) * self._filters + self._left) * size)
                for index, lanes in ir.pieces(self._columns, kernel.lanes):
                    place = start + index * size
                    z = ir.variable(self._sums.row(row).load(index, lanes))
                    with ir.when(role == OPERAND_CODES["residual"]):
                        ir.assign(z, z + load_floats(operand + place, dtype, lanes))
                    if name != "none":
                        ir.assign(z, floats.activated(name, z))
                    with ir.when(role == OPERAND_CODES["gate"]):
                        ir.assign(z, z * load_floats(operand + place, dtype, lanes))
                    (y + place).store(floats.narrowed(dtype, z))
