"""The kernel for sequences of few queries, which is bound by reading their keys and values.

An *item* is 16 rows of one sequence, and a *step* is 64 of its keys. The steps of all items lie end
to end, and each *team* takes an equal *share* of them, wherever that cuts an item. A team has a
block for each KV head, so that all the heads of a token are read at about the same time. In a step
each warp copies and multiplies its own 16 keys, and waits for no other warp.
"""

from __future__ import annotations

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Arguments
from precast_build.operators.attention.templates.merging import Merger, Piece
from precast_build.operators.attention.templates.parameters import Divisor, Parameters
from precast_build.operators.attention.templates.ring import Keys, Ring, ring_bytes
from precast_build.operators.attention.templates.sequences import Scan, Sequence, zero_spare_tokens
from precast_build.operators.attention.templates.softmax import Softmax
from precast_build.operators.attention.templates.staging import Staging
from precast_build.operators.attention.templates.warp_products import WarpProducts, query_pitch
from precast_build.operators.attention.tiling import (
    DECODING_BLOCKS_PER_SM,
    WARP,
    WARP_KEYS,
    WARP_ROWS,
    decoding_warps,
    step_keys,
)
from precast_build.operators.fixed.conditions import is_positive
from precast_build.spec.expression import Expression
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

# Shared memory that keeps a third block off an SM, where an early start would otherwise put it.
_THIRD_OF_HOPPER = 76 * 1024
_UNCUT_STEPS = 3  # An item of no more is done sooner than its parts could be merged.
_PARTS_WORTH_A_STEP = 80  # rows of parts that are merged in the time of one step


class _Decoding:
    def __init__(self, kernel: ir.Function, format: Format, least_bytes: int) -> None:
        self._format, self._step_keys = format, step_keys(format)
        self._warps, self._threads = decoding_warps(format), decoding_warps(format) * WARP
        parameters = Parameters(kernel)
        self._arguments = Arguments(parameters, format.cache_bytes)
        self._staging = Staging(parameters, format)
        self._teams = Divisor(parameters, "teams")
        # An item's steps count as a multiple of this, so that equal items are cut alike.
        self._cuts = Divisor(parameters, "cuts")
        self._reads_ahead = parameters.flag(is_positive(Expression("read_ahead")))
        scratch = parameters.wide("scratch")

        rings_bytes = self._warps * ring_bytes(format)
        shared_bytes = max(rings_bytes + WARP_ROWS * query_pitch(format), least_bytes)
        grid = [self._arguments.kv_heads.value, self._teams.value]
        thread = kernel.enter(grid, self._threads, shared_bytes, DECODING_BLOCKS_PER_SM)
        self._thread, self._queries = thread, thread.shared + rings_bytes
        self._merger = Merger(format, thread, scratch, thread.shared, ring_bytes(format))

    def run(self) -> None:
        """A block that reads ahead waits only where it stages its heads, or stores anything."""
        arguments, thread = self._arguments, self._thread
        kv_head, team = thread.block
        with ir.when(do.is_false(self._reads_ahead)):
            do.await_previous_kernel()
        scan = Scan(arguments, thread.lane, self._weigh)
        share = self._share(scan)
        span = [ir.variable("span", token) for token in scan.span]
        # Later shares go to earlier teams, for the sake of the merging.
        part = ir.variable("part", self._teams.value - 1 - team)
        with ir.when(ir.i64(part) * ir.i64(share) < ir.i64(scan.total)):
            position = ir.variable("position", part * share)
            end = ir.variable("end", ir.minimum(position + share, scan.total))
            scan.go_back_to(position)
            with ir.count_while("piece", position < end):
                self._take_piece(scan, position, end, part, share)
                with ir.when(position < end):
                    ir.sync_threads(0, self._threads)
        block = team * arguments.kv_heads.value + kv_head
        with ir.when(ir.equal(part, 0)):  # so that the kernel never ends before the previous one
            do.await_previous_kernel()
        warp = block * self._warps + thread.warp
        warps = self._teams.value * arguments.kv_heads.value * self._warps
        zero_spare_tokens(arguments, span, self._format.head_size, warp, warps, thread.lane)

    def _steps(self, sequence: Sequence) -> tuple[Value, Value]:
        """The first place of an item's first step, and how many it has."""
        first, stop = sequence.reach()
        origin = ir.variable("origin", first & -WARP_KEYS)
        return origin, do.ceil_divide(ir.maximum(stop - origin, 1), self._step_keys)

    def _padded(self, steps: Value) -> Value:
        return ir.variable("padded", self._cuts.ceil_divide(steps) * self._cuts.value)

    def _weigh(self, sequence: Sequence) -> Value:
        items = do.ceil_divide(sequence.rows, WARP_ROWS)
        is_ours = sequence.rows <= self._arguments.few_rows
        return ir.select(is_ours, items * self._padded(self._steps(sequence)[1]), 0)

    def _share(self, scan: Scan) -> Value:
        """One block merges all the parts of an item, so the longest must not have too many."""
        longest = ir.variable("longest", 0)

        def visit(sequence: Sequence) -> None:
            rows = ir.select(sequence.rows <= self._arguments.few_rows, sequence.rows, 0)
            size = self._steps(sequence)[1] * ir.minimum(rows, WARP_ROWS)
            ir.assign(longest, ir.maximum(longest, size))

        scan.finish(visit)
        longest = ir.compute("redux_sync.max.s32", "int32", longest, ir.u32(ir.ALL_LANES))
        worth = do.multiply(ir.cast("float32", longest), 1 / _PARTS_WORTH_A_STEP)
        least = ir.maximum(ir.i32(do.square_root(worth)), 1)
        return ir.variable("share", ir.maximum(self._teams.ceil_divide(scan.total), least))

    def _take_piece(
        self, scan: Scan, position: Value, end: Value, part: Value, share: Value
    ) -> None:
        """Does the block's steps of the item at `position`, and moves that past them."""
        sequence, within = scan.find(position)
        origin, steps = self._steps(sequence)
        padded = self._padded(steps)
        tile, first_step = ir.variable("tile", 0), ir.variable("first_step", within)
        with ir.when(within >= padded):
            ir.assign_all([tile, first_step], do.divide(within, padded))
        is_cut = steps > _UNCUT_STEPS
        in_share = ir.minimum(steps, first_step + end - position)
        stop_step = ir.variable("stop_step", ir.select(is_cut, in_share, steps))
        ir.assign(position, position + padded - first_step)
        with ir.when(first_step < ir.select(is_cut, steps, 1)):
            kv_head = self._thread.block[0]
            first_row = ir.variable("first_row", tile * WARP_ROWS)
            later_parts = ir.variable("later_parts", 0)
            with ir.when(ir.all_of(first_step <= 0, stop_step < steps)):
                ir.assign(later_parts, do.ceil_divide(steps - stop_step, share))
            rows = ir.variable("rows", ir.minimum(sequence.rows - first_row, WARP_ROWS))
            number = kv_head * self._teams.value + part
            piece = Piece(sequence, kv_head, first_row, rows, number, first_step > 0, later_parts)
            seen_first, seen_stop = sequence.reach()
            begin = ir.variable("begin", origin + first_step * self._step_keys)
            first = ir.variable("first", ir.maximum(begin, seen_first))
            stop = ir.variable("stop", ir.minimum(origin + stop_step * self._step_keys, seen_stop))
            self._attend(piece, Keys(begin, first, stop))

    def _attend(self, piece: Piece, keys: Keys) -> None:
        format, lane = self._format, self._thread.lane
        ring = Ring(format, piece, keys, self._thread)
        self._staging.start(piece, ring, self._thread, self._queries)
        softmax = Softmax(format, piece.sequence, piece.kv_head, piece.first_row, lane)
        products = WarpProducts(format, self._queries, lane)
        result = self._merger.prepare(piece)
        self._staging.finish(piece, keys, ring)
        with ring.steps() as (key_tile, value_tile):
            scores = products.scores(key_tile, tiles=1)
            factor = softmax.scale(scores)
            softmax.hide(scores, ring.first_key, [ring.present])
            softmax.exponentiate(scores, factor)
            softmax.shrink(products.sums)
            products.add_values(value_tile, scores)
        self._merger.show(piece, softmax, products)
        self._merger.merge(piece, result)


def decoding_kernel(kernel: ir.Function, format: Format, is_hopper: bool) -> None:
    _Decoding(kernel, format, _THIRD_OF_HOPPER if is_hopper else 0).run()
