"""The load pipelines of sm_80 and later, whose slots are those of pipelines.py."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from precast_build.operators.matmul.layout import CHUNK_BYTES, SPAN_BYTES, WARP
from precast_build.operators.matmul.templates.context import Context, Work
from precast_build.operators.matmul.templates.pipelines import Cursor, XScales, count_turns
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

ASYNC_COPY = "cp.async.cg.shared.global"

# An `if` may become a branch, across which the compiler moves no instruction.
_COPY_IF_POSITIVE = f"""
__device__ __forceinline__ void copy_if_positive(int room, uint32_t to, int64_t from, int size) {{
  asm volatile("{{ .reg .pred p; setp.gt.s32 p, %0, 0;"
    "@p {ASYNC_COPY} [%1], [%2], {CHUNK_BYTES}, %3; }}"
    :: "r"(room), "r"(to), "l"(from), "r"(size) : "memory");
}}
"""


class AsyncCopyPipeline:
    """The warps of a slice fill their own slots with `cp.async`."""

    def __init__(self, context: Context, x: Value, work: Work) -> None:
        self._context, self._work = context, work
        arguments = context.arguments
        self._threads = context.schedule.row_warps * WARP
        self._member = ir.variable("member", context.row_warp * WARP + context.thread.lane)
        self._tiles = ir.uniform("tiles", ir.u32(context.tiles(work)))
        self._tokens = ir.uniform("tokens", ir.u32(context.tokens(work)))
        self._x_step_bytes = context.layout.spans * SPAN_BYTES
        self._chunks_per_token = self._x_step_bytes // CHUNK_BYTES
        self._token, self._chunk = ir.divide(self._member, self._chunks_per_token)
        row = ir.i64(work.first_token + self._token) * arguments.x_stride
        self._filled = Cursor(context, context.slice, context.schedule.k_slices)
        self._step = ir.variable("step", work.first_step + context.slice)
        # Addresses advance with the steps, or the compiler may work them out anew in every turn.
        within_row = ir.i64(self._step) * self._x_step_bytes + ir.i64(self._chunk * CHUNK_BYTES)
        self._x = ir.variable("x_source", x + row + within_row, "int64")
        self._weights = [
            ir.variable(
                "weight_source",
                context.weight_source(work, self._step, plane) + ir.i64(self._member * CHUNK_BYTES),
                "int64",
            )
            for plane in range(len(context.layout.planes))
        ]
        self._x_scales = None
        if context.format.activation_group_size:
            turns = (self._step, context.schedule.k_slices)
            self._x_scales = XScales(context, work, *turns, self._member, self._threads)
        with ir.repeat("stage", context.schedule.stages - 1):
            self._fill()

    def _start_copies(self) -> None:
        with ir.when(self._step < self._work.stop_step):
            self._copy_x()
            for plane in range(len(self._context.layout.planes)):
                self._copy_weights(plane)
            if self._x_scales:
                self._x_scales.copy(self._filled.slot)

    def _fill(self) -> None:
        self._start_copies()
        ir.ptx("cp.async.commit_group")
        slices = self._context.schedule.k_slices
        ir.assign(self._step, self._step + slices)
        ir.ptx("add.s64", self._x, self._x, ir.i64(slices * self._x_step_bytes))
        for source in self._weights:
            ir.ptx("add.s64", source, source, self._context.arguments.step_bytes * slices)
        self._filled.advance()

    def _copy_weights(self, plane: int) -> None:
        context, offset = self._context, self._member * CHUNK_BYTES
        tile_bytes, source = context.layout.planes[plane], self._weights[plane]
        target = ir.variable("target", context.weight_slot(self._filled.slot, plane) + offset)
        for start in range(0, context.schedule.tiles * tile_bytes, self._threads * CHUNK_BYTES):
            with ir.when(offset + start < self._tiles * tile_bytes):
                operands = ir.u32(target + start), ir.pointer(source + start)
                ir.ptx(ASYNC_COPY, *operands, CHUNK_BYTES)

    def _x_chunk_size(self) -> Value:
        """Columns past K are filled with zeros."""
        layout = self._context.layout
        column = self._step * layout.step_columns + self._chunk * layout.column_multiple
        size = ir.u32(ir.select(column < self._context.arguments.k, CHUNK_BYTES, 0))
        return ir.variable("size", size, "uint32")

    def _x_span(self) -> Value:
        span_bytes = self._context.schedule.tokens * SPAN_BYTES
        return self._context.x_slot(self._filled.slot) + self._chunk // 8 * span_bytes

    def _x_target(self, span: Value, token: Value) -> Value:
        return span + token * SPAN_BYTES + (self._chunk % 8 ^ token % 8) * CHUNK_BYTES

    def _copy_x(self) -> None:
        """Tokens past M are left as they are."""
        context, tokens = self._context, self._context.schedule.tokens
        size, source = self._x_chunk_size(), ir.variable("source", self._x, "int64")
        span = self._x_span()
        tokens_at_once = self._threads // self._chunks_per_token

        def copy(turn: int) -> None:
            token = self._token + turn * tokens_at_once
            with ir.when(token < self._tokens):
                target = self._x_target(span, token)
                ir.ptx(ASYNC_COPY, ir.u32(target), ir.pointer(source), CHUNK_BYTES, size)
            ir.assign(source, source + context.arguments.x_stride * tokens_at_once)

        copy(0)
        if later_turns := range(1, ceil_div(tokens, tokens_at_once)):
            with ir.when(self._tokens > tokens_at_once):  # one jump, for a lone token
                for turn in later_turns:
                    copy(turn)

    @contextmanager
    def steps(self, cursor: Cursor) -> Iterator[None]:
        context = self._context
        with ir.repeat("turn", count_turns(context, self._work)):
            ir.ptx("cp.async.wait_group", context.schedule.stages - 2)
            if self._threads == WARP:
                ir.sync_warp()
            else:
                ir.sync_threads(context.slice + 1, self._threads)
            self._begin_step()
            yield
            cursor.advance()
        ir.ptx("cp.async.wait_group", 0)

    def _begin_step(self) -> None:
        self._fill()

    def after_first_loads(self) -> None:
        """Each step calls this once it has started to read its slot."""


class InterleavedCopyPipeline(AsyncCopyPipeline):
    """For tiles of many tokens, whose copies are too many to start before a step's products.

    The copies have no branch around them, so the compiler puts them between the products.
    """

    def _start_copies(self) -> None:
        layout, is_due = self._context.layout, self._step < self._work.stop_step
        self._copy_tokens(ir.variable("due_tokens", ir.select(is_due, ir.i32(self._tokens), 0)))
        tiles = ir.variable("due_tiles", ir.select(is_due, ir.i32(self._tiles), 0))
        for plane in range(len(layout.planes)):
            self._copy_tiles(plane, tiles)
        if self._x_scales:
            with ir.when(is_due):
                self._x_scales.copy(self._filled.slot)

    def _copy_tokens(self, count: Value) -> None:
        size, source = self._x_chunk_size(), ir.variable("source", self._x, "int64")
        tokens_at_once = self._threads // self._chunks_per_token
        for first in range(0, self._context.schedule.tokens, tokens_at_once):
            laps, rest = divmod(first, 8)  # of the swizzle
            target = self._x_target(self._x_span(), self._token + rest) + laps * 8 * SPAN_BYTES
            _copy_if_positive(count - self._token - first, target, source, size)
            ir.assign(source, source + self._context.arguments.x_stride * tokens_at_once)

    def _copy_tiles(self, plane: int, count: Value) -> None:
        context, offset = self._context, self._member * CHUNK_BYTES
        tile_bytes, source = context.layout.planes[plane], self._weights[plane]
        target = ir.variable("target", context.weight_slot(self._filled.slot, plane) + offset)
        room = ir.variable("room", count * tile_bytes - offset)
        for start in range(0, context.schedule.tiles * tile_bytes, self._threads * CHUNK_BYTES):
            _copy_if_positive(room - start, target + start, source + start, ir.u32(CHUNK_BYTES))

    def _begin_step(self) -> None:
        """The copies wait for `after_first_loads`."""

    def after_first_loads(self) -> None:
        self._fill()


def _copy_if_positive(room: Value, target: Value, source: Value, size: Value) -> None:
    ir.call("copy_if_positive", _COPY_IF_POSITIVE, room, ir.u32(target), source, size)
