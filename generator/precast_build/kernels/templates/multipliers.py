"""Matrix instructions. Weights are the A operand and tokens the B operand, so M pads only to 8.

All keep a warp's sums in the same order: `sums[tile][4 * token block + i]`, where lane
`4 * pair + column` holds rows `2 * pair + i // 2` of tokens `2 * column + i % 2`.
"""

from __future__ import annotations

from collections.abc import Callable

from precast_build.kernels.layout import (
    CHUNK_BYTES,
    FRAGMENT_BYTES,
    FRAGMENTS_PER_SPAN,
    SPAN_BYTES,
    TABLE_BYTES,
    ScaleType,
)
from precast_build.kernels.resources import scales_sums
from precast_build.kernels.schedule import TOKEN_BLOCK
from precast_build.kernels.templates import ir, numbers
from precast_build.kernels.templates.context import Context
from precast_build.kernels.templates.decoder import DECODERS, Decoder
from precast_build.kernels.templates.ir import Value
from precast_build.kernels.templates.terms import BlockTerms

Sums = list[list[Value]]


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
        self._table = []
        if self._layout.coding.method == "table":
            for offset in range(0, TABLE_BYTES, CHUNK_BYTES):
                self._table += ir.load("global", "table", 4, context.arguments.table + offset)
        self.sums = self._zeroed(context.sum_dtype)

    def _zeroed(self, dtype: str) -> Sums:
        count = self._schedule.token_blocks * 4
        sums = [ir.registers("sums", count, dtype) for _ in range(self._schedule.warp_tiles)]
        for tile in sums:
            for register in tile:
                ir.assign(register, ir.cast(dtype, 0))
        return sums

    def _decoders(self, slot: Value) -> list[Decoder]:
        context, layout, lane = self._context, self._layout, self._context.thread.lane
        firsts = [
            ir.variable("block", context.weight_slot(slot, plane, context.warp_tile))
            for plane in range(len(layout.planes))
        ]
        decoders = []
        for tile in range(self._schedule.warp_tiles):
            codes, *others = (
                first + tile * self._schedule.tile_stride * size
                for first, size in zip(firsts, layout.planes, strict=True)
            )
            terms = BlockTerms(layout, others[0] if others else codes + layout.code_bytes, lane)
            decoders.append(DECODERS[layout.coding.method](layout, codes, terms, lane, self._table))
        return decoders

    def _promote(
        self, slot: Value, terms: BlockTerms, group: int, parts: list[Value], totals: list[Value]
    ) -> None:
        """Adds one group's sums of one tile to its totals, times their scales."""
        context, layout = self._context, self._layout
        rows = 1 if layout.scale_type == ScaleType.TILE_FLOAT32 else 2
        scales = [terms.scale(group, row) for row in range(rows)] if layout.is_grouped else []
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
                    ir.ptx("fma.rn.f32", total, part, factors[index // 2 % rows][index % 2], total)
                else:
                    ir.ptx("add.rn.f32", total, total, part)


class Mma(Multiplier):
    def step(self, slot: Value) -> None:
        context, layout = self._context, self._layout
        per_group, apart = layout.fragments_per_group, scales_sums(context.format, self._schedule)
        types = f"{self._sum_type}.{self._operand_types}.{self._sum_type}"
        instruction = f"mma.sync.aligned.m16n8k{self._depth}.row.col.{types}"
        decoders = self._decoders(slot)
        x_row = ir.variable("x_row", context.x_slot(slot) + context.thread.lane % 8 * SPAN_BYTES)
        targets, tokens = self.sums, []
        for fragment in range(layout.fragments):
            if fragment % FRAGMENTS_PER_SPAN == 0:
                for decoder in decoders:
                    decoder.load_span(fragment // FRAGMENTS_PER_SPAN)
            if fragment % 2 == 0:
                tokens = self._load_tokens(x_row, fragment)
            if apart and fragment % per_group == 0:
                targets = self._zeroed(self._product_dtype)
            for decoder, target in zip(decoders, targets, strict=True):
                weights = decoder.decode(fragment, scaled=not apart)
                for block, both in enumerate(tokens):
                    piece, operand = target[4 * block : 4 * block + 4], both[fragment % 2 * 2 :][:2]
                    ir.ptx(instruction, *piece, *weights, *operand, *piece)
            if apart and (fragment + 1) % per_group == 0:
                for decoder, parts, totals in zip(decoders, targets, self.sums, strict=True):
                    self._promote(slot, decoder.terms, fragment // per_group, parts, totals)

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


# A K-major operand with the 128-byte swizzle, and 1024 bytes from eight rows to the next eight.
_DESCRIPTOR_FIELDS = 1 << 62 | (1024 >> 4) << 32 | 1 << 16


def _descriptor(address: Value) -> Value:
    start = ir.cast("uint64", (ir.u32(address) & ir.u32(0x3FFFF)) >> ir.u32(4))
    return ir.variable("descriptor", start | ir.u64(_DESCRIPTOR_FIELDS), "uint64")


class _Operands:
    """One slot's operands for `wgmma`. It reads raw weights from shared memory itself."""

    def __init__(self, context: Context, slot: Value, decoders: list[Decoder]) -> None:
        self._context, self._decoders = context, decoders
        self._x = _descriptor(context.x_slot(slot))
        if context.layout.is_raw:
            self._codes = _descriptor(context.weight_slot(slot, 0, context.team_tile))

    def weights(self, tile: int, fragment: int, scaled: bool) -> list[Value]:
        layout = self._context.layout
        if not layout.is_raw:
            return self._decoders[tile].decode(fragment, scaled)
        offset = tile * self._context.schedule.tile_stride * layout.code_bytes
        return [self._codes + ir.u64(offset + fragment * FRAGMENT_BYTES >> 4)]

    def tokens(self, fragment: int) -> Value:
        span, within = divmod(fragment, FRAGMENTS_PER_SPAN)
        offset = span * self._context.schedule.tokens * SPAN_BYTES + within * FRAGMENT_BYTES
        return self._x + ir.u64(offset >> 4)


class _Wgmma(Multiplier):
    def _issue(self, sums: list[Value], weights: list[Value], tokens: Value, adds: bool) -> None:
        format, shape = self._context.format, f"m64n{self._schedule.tokens}k{self._depth}"
        instruction = f"wgmma.mma_async.sync.aligned.{shape}.{self._sum_type}.{self._operand_types}"
        if format.has_integer_activations:
            _integer_wgmma(instruction, sums, weights, tokens, adds)
            return
        signs = [1, 1]
        not_transposed = [0] * (1 + self._layout.is_raw) if format.has_wide_activations else []
        ir.ptx(instruction, *sums, *weights, tokens, ir.boolean(adds), *signs, *not_transposed)


def _integer_wgmma(
    instruction: str, sums: list[Value], weights: list[Value], tokens: Value, adds: bool
) -> None:
    """Spelt out, because TVM knows this instruction only up to 224 tokens."""
    from_registers = len(weights) > 1
    kinds = ["+r"] * len(sums) + (["r"] * len(weights) if from_registers else ["l"]) + ["l"]
    types = {"+r": "uint32_t&", "r": "uint32_t", "l": "uint64_t"}
    parameters = ", ".join(f"{types[kind]} a{index}" for index, kind in enumerate(kinds))
    bound = [f'"{kind}"(a{index})' for index, kind in enumerate(kinds)]
    *places, b = (f"%{index}" for index in range(len(kinds)))
    d, a = ", ".join(places[: len(sums)]), ", ".join(places[len(sums) :])
    text = f"{instruction} {{{d}}}, {f'{{{a}}}' if from_registers else a}, {b}, {int(adds)};"
    name = "add_product" if adds else "set_product"
    source = (
        f"__device__ __forceinline__ void {name}({parameters}) {{\n"
        f'  asm volatile("{text}" : {", ".join(bound[: len(sums)])}\n'
        f'    : {", ".join(bound[len(sums) :])} : "memory");\n}}\n'
    )
    ir.call(name, source, *sums, *weights, tokens)


def _pin(*tiles: list[Value]) -> None:
    for tile in tiles:
        for register in tile:
            ir.pin(register)


class RunningWgmma(_Wgmma):
    """Decodes one span while the tensor cores add the span before it to the sums."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        _pin(*self.sums)

    def step(self, slot: Value, previous_slot_is_free: Callable[[], None]) -> None:
        decoders, tiles = self._decoders(slot), range(self._schedule.warp_tiles)
        operands = _Operands(self._context, slot, decoders)
        for span in range(self._layout.spans):
            fragments = range(span * FRAGMENTS_PER_SPAN, (span + 1) * FRAGMENTS_PER_SPAN)
            for decoder in decoders:
                decoder.load_span(span)
            weights = {(f, t): operands.weights(t, f, True) for f in fragments for t in tiles}
            ir.ptx("wgmma.fence.sync.aligned")
            for (fragment, tile), operand in weights.items():
                self._issue(self.sums[tile], operand, operands.tokens(fragment), adds=True)
            ir.ptx("wgmma.commit_group.sync.aligned")
            ir.ptx("wgmma.wait_group.sync.aligned", 1)
            if span == 0:
                previous_slot_is_free()

    def finish(self) -> None:
        ir.ptx("wgmma.wait_group.sync.aligned", 0)
        _pin(*self.sums)


class PromotingWgmma(_Wgmma):
    """Sums each tile's group apart, and waits for it. Other warpgroups fill the gap."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._parts = ir.registers("parts", self._schedule.token_blocks * 4, self._product_dtype)

    def step(self, slot: Value, slot_is_free: Callable[[], None]) -> None:
        layout, decoders = self._layout, self._decoders(slot)
        operands = _Operands(self._context, slot, decoders)
        reads_x_scales = bool(self._context.format.activation_group_size)
        turns = [(tile, group) for tile in range(len(decoders)) for group in range(layout.groups)]
        decoders[0].load_span(0)
        for tile, group in turns:
            first = group * layout.fragments_per_group
            fragments = range(first, first + layout.fragments_per_group)
            weights = [operands.weights(tile, fragment, False) for fragment in fragments]
            _pin(self._parts)
            ir.ptx("wgmma.fence.sync.aligned")
            for fragment, operand in zip(fragments, weights, strict=True):
                self._issue(self._parts, operand, operands.tokens(fragment), fragment > first)
            ir.ptx("wgmma.commit_group.sync.aligned")
            ir.ptx("wgmma.wait_group.sync.aligned", 0)
            _pin(self._parts)
            if tile + 1 < len(decoders):  # only now are there registers for its codes
                decoders[tile + 1].load_span(0)
            if (tile, group) == turns[-1] and not reads_x_scales:
                slot_is_free()
            self._promote(slot, decoders[tile].terms, group, self._parts, self.sums[tile])
        if reads_x_scales:
            slot_is_free()
