"""Outputs that leave through shared memory, so that their stores overlap the next tile's products.

Each warpgroup *stages* its results in *panels* of [tokens][rows], and the copy engine takes them
from there. Tokens for which the rings leave no room are stored as usual.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from precast_build.operators.fixed.conditions import choose, is_positive
from precast_build.operators.matmul.layout import CHUNK_BYTES, SPAN_BYTES, TILE_ROWS, WARP
from precast_build.operators.matmul.resources import SharedMemory
from precast_build.operators.matmul.schedule import TOKEN_BLOCK, WARPGROUP_WARPS
from precast_build.operators.matmul.templates.context import Context, Work
from precast_build.operators.matmul.templates.epilogue import Output
from precast_build.operators.matmul.templates.multipliers import Sums
from precast_build.operators.matmul.templates.position import Position
from precast_build.operators.matmul.templates.wgmma import in_usual_order
from precast_build.spec.expression import Expression, combine
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_TENSOR_STORE = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"
_FIRST_TEAM_BARRIER = 6
_TILE_BYTES = TILE_ROWS * 2  # of one token


class Panels:
    """The copy engine's view of y. Declare it before the kernel is entered."""

    def __init__(self, kernel: ir.Function, memory: SharedMemory, tile_tokens: Value) -> None:
        self._memory = memory
        team_bytes = memory.schedule.team_tiles * _TILE_BYTES
        self._is_swizzled = team_bytes % SPAN_BYTES == 0
        self._row_bytes = SPAN_BYTES if self._is_swizzled else team_bytes
        self._count = team_bytes // self._row_bytes

        y, stride, width = Expression("y"), Expression("y_stride"), Expression("N") * 2
        faults = y % CHUNK_BYTES + stride % CHUNK_BYTES + width % CHUNK_BYTES
        fits = 1 - is_positive(faults + combine("max", width - stride, 0))
        self.can_be_used = kernel.parameter("stages_y", "int32", fits) > 0
        # A map must be valid even where it is not used.
        kernel.derived["staged_y"] = y - y % CHUNK_BYTES
        self._map = kernel.tensor_map(
            "staged_y",
            dims=[
                kernel.parameter("staged_width", value=choose(fits, width, CHUNK_BYTES)),
                kernel.parameter("staged_height", value=Expression("M")),
            ],
            byte_strides=[
                kernel.parameter("staged_stride", value=choose(fits, stride, CHUNK_BYTES))
            ],
            box=[self._row_bytes, ir.minimum(tile_tokens, memory.staged_tokens)],
            is_swizzled=self._is_swizzled,
        )

    def _panel(self, context: Context, number: int) -> Value:
        size = self._memory.staged_tokens * self._row_bytes
        return (
            context.thread.shared
            + self._memory.staging
            + (context.team * self._count + number) * size
        )

    def address(self, context: Context, token: Value, byte: Value, panel: int = 0) -> Value:
        """Of a byte in one token's row of a panel."""
        if self._is_swizzled:
            byte = byte ^ (token & 7) * CHUNK_BYTES
        return ir.variable("staged", self._panel(context, panel) + token * self._row_bytes + byte)

    def block_bytes(self) -> int:
        """From one token block to the next."""
        return TOKEN_BLOCK * self._row_bytes

    def place_of(self, tile: int) -> tuple[int, int]:
        """The panel of one of a warpgroup's tiles, and its first byte in a row."""
        return divmod(tile * _TILE_BYTES, self._row_bytes)

    @contextmanager
    def filled(self, context: Context, work: Work) -> Iterator[None]:
        """The body writes the warpgroup's panels, once the previous ones have left."""
        barrier, threads = _FIRST_TEAM_BARRIER + context.team, WARPGROUP_WARPS * WARP
        leads = ir.equal(context.thread.index % threads, 0)
        self.await_departure()
        ir.sync_threads(barrier, threads)
        yield
        ir.ptx("fence.proxy.async.shared::cta")
        ir.sync_threads(barrier, threads)
        with ir.when(leads):
            first_byte = (work.first_tile + context.team_tile) * _TILE_BYTES
            for number in range(self._count):
                corner = first_byte + number * self._row_bytes, work.first_token
                ir.ptx(_TENSOR_STORE, self._map, *corner, ir.u32(self._panel(context, number)))
            ir.ptx("cp.async.bulk.commit_group")

    def await_departure(self) -> None:
        """A block must not end before this, since its shared memory would go to another."""
        ir.ptx("cp.async.bulk.wait_group.read", 0)


class StagedOutput(Output):
    def __init__(self, context: Context, work: Work, panels: Panels) -> None:
        super().__init__(context, work)
        self._panels = panels

    def _write_all_plainly(self, corner: Position, sums: Sums) -> None:
        blocks = self._context.memory.staged_tokens // TOKEN_BLOCK
        if blocks < self._context.schedule.token_blocks:
            for tile, tile_sums in enumerate(sums):
                at = self._moved(corner, tile, blocks, plain=True)
                self._write_plain(at, self._terms_of(tile), tile_sums[4 * blocks :])
        front = [tile_sums[: 4 * blocks] for tile_sums in sums]
        directly = super()._write_all_plainly
        ir.either(
            self._panels.can_be_used,
            lambda: self._stage(corner, front),
            lambda: directly(corner, front),
        )

    def _stage(self, corner: Position, sums: Sums) -> None:
        context, panels, lane = self._context, self._panels, self._context.thread.lane
        byte = context.row_warp % WARPGROUP_WARPS * _TILE_BYTES + lane // 4 * 4
        with panels.filled(context, self._work):
            for tile, tile_sums in enumerate(sums):
                firsts = [panels.address(context, lane % 4 * 2 + odd, byte, tile) for odd in (0, 1)]
                pairs = self._finished_pairs(corner, self._terms_of(tile), tile_sums, plain=True)
                for index, pair in enumerate(pairs):
                    block, odd = divmod(index, 2)
                    address = firsts[odd] + block * panels.block_bytes()
                    ir.store("shared", address, [self._narrow(pair, plain=True)])


class SwappedStagedOutput(Output):
    """Takes the sums of swapped operands as they lie, with four neighbouring rows in a lane."""

    def __init__(self, context: Context, work: Work, panels: Panels) -> None:
        super().__init__(context, work)
        self._panels = panels

    def write(self, sums: Sums) -> None:
        directly = super().write
        ir.either(
            ir.all_of(self._is_plain(), self._panels.can_be_used),
            lambda: self._stage(sums),
            lambda: directly(in_usual_order(self._context, sums)),
        )

    def _stage(self, turns: Sums) -> None:
        context, panels, lane = self._context, self._panels, self._context.thread.lane
        token = self._share.first_token + lane // 4
        scale = ir.shuffle(self._row_terms[0].scale, 0, "float32")  # All rows have the same.
        with panels.filled(context, self._work):
            for tile in range(self._share.tiles):
                panel, byte = panels.place_of(tile)
                first = panels.address(context, token, byte + lane % 4 * 8, panel)
                biases = self._biases(tile)
                for block in range(2 * len(turns)):
                    half, turn = divmod(block, len(turns))
                    sums = [turns[turn][8 * tile + 2 * half + place] for place in (0, 4, 1, 5)]
                    values = [
                        self._finish(total, scale, None, bias)
                        for total, bias in zip(sums, biases, strict=True)
                    ]
                    words = [self._narrow(pair, plain=True) for pair in (values[:2], values[2:])]
                    ir.store("shared", first + block * panels.block_bytes(), words)

    def _biases(self, tile: int) -> list[Value]:
        """Of the lane's four rows."""
        held = self._float_bias(self._row_terms[tile // 2].bias, plain=True)
        first = tile % 2 * TILE_ROWS + self._context.thread.lane % 4 * 4
        return [ir.shuffle(held, first + row, "float32") for row in range(4)]
