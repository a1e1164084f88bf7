"""Matrix instructions. Weights are the A operand and tokens the B operand, so M pads only to 8.

All keep a warp's sums in the same order: `sums[tile][4 * token block + i]`, where lane
`4 * pair + column` holds rows `2 * pair + i // 2` of tokens `2 * column + i % 2`.
"""

from __future__ import annotations

from collections.abc import Callable

from precast_build.operators.matmul.layout import (
    CHUNK_BYTES,
    FRAGMENT_BYTES,
    FRAGMENTS_PER_SPAN,
    SPAN_BYTES,
    TABLE_BYTES,
)
from precast_build.operators.matmul.resources import scales_sums
from precast_build.operators.matmul.schedule import TOKEN_BLOCK
from precast_build.operators.matmul.templates import pair_table
from precast_build.operators.matmul.templates.context import Context
from precast_build.operators.matmul.templates.decoder import DECODERS, Decoder, PairLookup
from precast_build.operators.matmul.templates.terms import BlockTerms
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

Sums = list[list[Value]]
MANY_TOKENS = 64
_MANY_SUMS = 96  # of one lane


class Multiplier:
    """Adds the product of one slot after another to a warp's `sums`."""

    def __init__(self, context: Context) -> None:
        self._context, self._layout, self._schedule = context, context.layout, context.schedule
        format = context.format
        self._product_dtype = "uint32" if format.has_integer_activations else "float32"
        x_type = numbers.PTX_TYPE[format.activation]
        is_fp8 = self._layout.is_raw and format.activation.startswith("fp8")
        self._operand_types = f"{format.weight_type.codes if is_fp8 else x_type}.{x_type}"
        self._sum_type = "s32" if format.has_integer_activations else "f32"
        self._depth = FRAGMENT_BYTES * 8 // format.activation_bits
        self._decoder, self._table = DECODERS[self._layout.coding.method], []
        if self._schedule.lookup:
            self._decoder, self._table = PairLookup, [pair_table.own_column(context)]
        elif self._layout.coding.method == "table":
            for offset in range(0, TABLE_BYTES, CHUNK_BYTES):
                self._table += ir.load("global", "table", 4, context.arguments.table + offset)
        self.sums = self._zeroed(context.sum_dtype)

    def _sum_shape(self) -> tuple[int, int]:
        return self._schedule.warp_tiles, self._schedule.token_blocks * 4

    def _zeroed(self, dtype: str) -> Sums:
        sets, count = self._sum_shape()
        sums = [ir.registers("sums", count, dtype) for _ in range(sets)]
        for tile in sums:
            for register in tile:
                ir.assign(register, ir.cast(dtype, 0))
        return sums

    def _decoders(self, slot: Value) -> list[Decoder]:
        context, layout, lane = self._context, self._layout, self._context.thread.lane
        firsts = [
            ir.variable("block", context.weight_slot(slot, plane, context.share.first_tile))
            for plane in range(len(layout.planes))
        ]
        decoders = []
        for tile in range(self._schedule.warp_tiles):
            codes, *others = (
                first + tile * context.share.tile_stride * size
                for first, size in zip(firsts, layout.planes, strict=True)
            )
            terms = BlockTerms(layout, others[0] if others else codes + layout.code_bytes, lane)
            decoders.append(self._decoder(layout, codes, terms, lane, self._table))
        return decoders

    def _promote(
        self, slot: Value, scales: list[Value], parts: list[Value], totals: list[Value]
    ) -> None:
        """Adds one group's sums of one tile to its totals, times the rows' and tokens' scales."""
        context = self._context
        for block in range(self._schedule.token_blocks):
            factors = [[scale, scale] for scale in scales]  # by row, then by token
            if context.format.activation_group_size:
                token = block * TOKEN_BLOCK + context.thread.lane % 4 * 2
                address = context.x_scale_slot(slot) + token * 4
                pair = ir.load("shared", "x_scales", 2, address, "float32")
                factors = [
                    [ir.compute("mul.rn.f32", "float32", scale, x_scale) for x_scale in pair]
                    for scale in scales
                ]
            for index in range(4):
                total, part = totals[4 * block + index], parts[4 * block + index]
                if context.format.has_integer_activations:
                    part = ir.cast("float32", ir.i32(part))
                if factors:
                    ir.ptx(
                        "fma.rn.f32",
                        total,
                        part,
                        factors[index // 2 % len(scales)][index % 2],
                        total,
                    )
                else:
                    ir.ptx("add.rn.f32", total, total, part)


class Mma(Multiplier):
    def step(self, slot: Value, after_first_loads: Callable[[], None] = lambda: None) -> None:
        context, layout = self._context, self._layout
        per_group, apart = layout.fragments_per_group, scales_sums(context.format, self._schedule)
        types = f"{self._sum_type}.{self._operand_types}.{self._sum_type}"
        instruction = f"mma.sync.aligned.m16n8k{self._depth}.row.col.{types}"
        decoders = self._decoders(slot)
        x_row = ir.variable("x_row", context.x_slot(slot) + context.thread.lane % 8 * SPAN_BYTES)
        targets, tokens = self.sums, []
        for fragment in range(layout.fragments):
            if self._holds_loads_back(fragment):
                ir.sync_warp()  # or ptxas starts with every load of x, and runs out of registers
            if fragment % FRAGMENTS_PER_SPAN == 0:
                for decoder in decoders:
                    decoder.load_span(fragment // FRAGMENTS_PER_SPAN)
            if fragment % 2 == 0:
                tokens = self._load_tokens(x_row, fragment)
            if fragment == 0:
                after_first_loads()
            if apart and fragment % per_group == 0:
                targets = self._zeroed(self._product_dtype)
            for decoder, target in zip(decoders, targets, strict=True):
                weights = decoder.decode(fragment, scaled=not apart)
                for block, both in enumerate(tokens):
                    piece, operand = target[4 * block : 4 * block + 4], both[fragment % 2 * 2 :][:2]
                    ir.ptx(instruction, *piece, *weights, *operand, *piece)
            if apart and (fragment + 1) % per_group == 0:
                for decoder, parts, totals in zip(decoders, targets, self.sums, strict=True):
                    self._promote(slot, decoder.terms.scales(fragment // per_group), parts, totals)

    def _holds_loads_back(self, fragment: int) -> bool:
        if sum(map(len, self.sums)) >= _MANY_SUMS:
            return fragment > 0 and fragment % 2 == 0
        return fragment == self._layout.fragments // 2 and self._schedule.tokens >= MANY_TOKENS

    def _load_tokens(self, x_row: Value, fragment: int) -> list[list[Value]]:
        """The B operands of this fragment and the next, for each token block."""
        lane, tokens = self._context.thread.lane, self._schedule.tokens
        span, chunk = divmod(fragment * 2, 8)
        swizzled = ((chunk + lane // 8) ^ (lane % 8)) * CHUNK_BYTES
        operands = []
        for first_token in range(0, tokens, TOKEN_BLOCK):
            operands.append(ir.registers("tokens", 4))
            address = ir.u32(x_row + swizzled + (span * tokens + first_token) * SPAN_BYTES)
            ir.ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *operands[-1], address)
        return operands
