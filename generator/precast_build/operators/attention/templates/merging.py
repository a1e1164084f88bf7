"""Joins the decoding kernel's unfinished results: a block's warps', and then several blocks'."""

from __future__ import annotations

from dataclasses import dataclass

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import flags
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.sequences import Row, Sequence
from precast_build.operators.attention.templates.softmax import NO_PEAK, Finish, Softmax
from precast_build.operators.attention.templates.warp_products import WarpProducts
from precast_build.operators.attention.tiling import (
    FLAG_BYTES,
    WARP,
    WARP_ROWS,
    decoding_warps,
    part_bytes,
    part_row_bytes,
)
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_RUN = 4  # the columns of one thread
_FEW_PARTS, _MANY_PARTS = 3, 16  # that are loaded at once


@dataclass
class Piece:
    """A block's work on one tile of rows."""

    sequence: Sequence
    kv_head: Value
    first_row: Value
    rows: Value
    part: Value  # this block's number among the parts
    is_later: Value  # whether another block has the tile's first keys, and so finishes it
    later_parts: Value  # If not, how many further blocks have its other keys.


@dataclass
class _Unfinished:
    peak: Value
    total: Value
    sums: list[Value]

    @classmethod
    def empty(cls) -> _Unfinished:
        (peak,), (total,) = do.floats("peak", 1, NO_PEAK), do.floats("total", 1, 0)
        return cls(peak, total, do.floats("sums", _RUN, 0))

    def load(self, space: str, row: Value, column: Value, head_size: int) -> None:
        operand = ir.u32 if space == "shared" else ir.pointer
        ir.ptx(f"ld.{space}.v2.f32", self.peak, self.total, operand(row + head_size * 4))
        ir.ptx(f"ld.{space}.v4.f32", *self.sums, operand(row + column))

    def absorb(self, others: list[_Unfinished]) -> None:
        peak = do.joined(do.larger, [item.peak for item in (self, *others)])
        own = [self.total, *self.sums]
        weight = do.exp2(do.subtract(self.peak, peak))
        ir.assign_all(own, [do.multiply(value, weight) for value in own])
        for other in others:
            weight = do.exp2(do.subtract(other.peak, peak))
            for value, addend in zip(own, [other.total, *other.sums], strict=True):
                ir.assign(value, do.multiply_add(addend, weight, value))
        ir.assign(self.peak, peak)


class Run:
    """Some neighbouring results of one row, which one thread finishes."""

    def __init__(self, format: Format, piece: Piece, number: Value) -> None:
        arguments = piece.sequence.arguments
        self.number = ir.variable("run", number)
        row_number, in_row = do.divide(number, format.head_size // _RUN)
        self.row, self.column = do.held(row_number), do.held(in_row * _RUN)
        live_row = piece.first_row + ir.minimum(self.row, piece.rows - 1)
        row = Row.of(piece.sequence, piece.kv_head, live_row)
        self.finish = Finish(format, arguments, row, piece.kv_head)
        self.address = do.held(do.advanced(row.address_in(arguments.y), self.column, 2), "int64")

    def become(self, other: Run) -> None:
        ir.assign_all(
            [self.row, self.column, self.address, self.finish.sink],
            [other.row, other.column, other.address, other.finish.sink],
        )


class Merger:
    def __init__(
        self, format: Format, thread: ir.Thread, scratch: Value, boards: Value, board_bytes: int
    ) -> None:
        """Each warp has a *board* in shared memory, on which it shows its results."""
        self._format, self._thread, self._scratch = format, thread, scratch
        self._boards, self._board_bytes = boards, board_bytes
        self._row_bytes, self._threads = part_row_bytes(format), decoding_warps(format) * WARP

    def _part(self, number: Value) -> Value:
        return self._scratch + ir.i64(number * part_bytes(self._format))

    def _flag(self, number: Value) -> Value:
        return self._part(number + 1) - FLAG_BYTES

    def show(self, piece: Piece, softmax: Softmax, products: WarpProducts) -> None:
        thread = self._thread
        for half, total in enumerate(softmax.row_totals()):
            row = (thread.lane >> 2) + 8 * half
            with ir.when(row < piece.rows):
                board = self._boards + thread.warp * self._board_bytes
                address = ir.variable("row", board + row * self._row_bytes)
                for column, sums in products.runs(half):
                    ir.store("shared", address + column * 4, sums, "float32")
                statistics = [softmax.peaks[half], total]
                ir.store("shared", address + self._format.head_size * 4, statistics, "float32")

    def prepare(self, piece: Piece) -> Run:
        """The thread's first run. This is worked out while the keys are on their way."""
        return Run(self._format, piece, self._thread.index)

    def merge(self, piece: Piece, run: Run) -> None:
        self._await_later_parts(piece)
        ir.sync_threads(0, self._threads)
        with ir.count_while("turn", run.row < piece.rows):
            self._merge_run(piece, run)
            ir.assign(run.number, run.number + self._threads)
            ir.assign(run.row, WARP_ROWS)
            with ir.when(run.number < piece.rows * (self._format.head_size // _RUN)):
                run.become(Run(self._format, piece, run.number))
        with ir.when(piece.is_later):
            ir.sync_threads(0, self._threads)
            with ir.when(ir.equal(self._thread.index, 0)):
                flags.raise_flag(self._flag(piece.part))

    def _await_later_parts(self, piece: Piece) -> None:
        with ir.loop("later", self._thread.index, piece.later_parts, self._threads) as later:
            flags.await_flag(self._flag(piece.part + 1 + later))

    def _absorb_later_parts(
        self, piece: Piece, run: Run, result: _Unfinished, at_once: int
    ) -> None:
        format = self._format
        with ir.loop("first", 0, piece.later_parts, at_once) as first:
            row = self._part(piece.part + 1 + first) + ir.i64(run.row * self._row_bytes)
            row = ir.variable("part", row, "int64")
            others = [_Unfinished.empty() for _ in range(at_once)]
            for later, item in enumerate(others):
                with ir.when(first + later < piece.later_parts):
                    theirs = row + later * part_bytes(format)
                    item.load("global.cg", theirs, ir.i64(run.column * 4), format.head_size)
            result.absorb(others)

    def _merge_run(self, piece: Piece, run: Run) -> None:
        format, column = self._format, run.column
        in_part = ir.variable("in_part", run.row * self._row_bytes)
        result, *others = (_Unfinished.empty() for _ in range(decoding_warps(format)))
        for warp, item in enumerate((result, *others)):
            board = self._boards + warp * self._board_bytes
            item.load("shared", board + in_part, column * 4, format.head_size)
        result.absorb(others)
        ir.either(
            piece.later_parts > _FEW_PARTS,
            lambda: self._absorb_later_parts(piece, run, result, _MANY_PARTS),
            lambda: self._absorb_later_parts(piece, run, result, _FEW_PARTS),
        )

        def hand_over() -> None:
            address = self._part(piece.part) + ir.i64(in_part)
            ir.store("global", address + ir.i64(column * 4), result.sums, "float32")
            with ir.when(ir.equal(column, 0)):
                statistics = [result.peak, result.total]
                ir.store("global", address + format.head_size * 4, statistics, "float32")

        def store() -> None:
            run.finish.take(result.peak, result.total)
            ir.store("global", run.address, run.finish.words(result.sums))

        ir.either(piece.is_later, hand_over, store)
