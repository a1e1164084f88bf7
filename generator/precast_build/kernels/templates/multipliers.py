"""Matrix instructions. Weights are the A operand and tokens the B operand, so M pads only to 8.

Both keep a warp's sums in the same order: `sums[tile][4 * token block + i]`, where lane
`4 * pair + column` holds rows `2 * pair + i // 2` of tokens `2 * column + i % 2`.
"""

from __future__ import annotations

from collections.abc import Callable

from precast_build.kernels.layout import (
    CHUNK_BYTES,
    FRAGMENT_COLUMNS,
    FRAGMENTS_PER_HALF,
    FRAGMENTS_PER_STEP,
    X_ROW_BYTES,
)
from precast_build.kernels.templates import ir, numbers
from precast_build.kernels.templates.context import Context
from precast_build.kernels.templates.decoder import BlockDecoder
from precast_build.kernels.templates.ir import Value

Sums = list[list[Value]]


def zeroed_sums(context: Context) -> Sums:
    schedule = context.schedule
    sums = [
        ir.registers("sums", schedule.token_blocks * 4, "float32")
        for _ in range(schedule.warp_tiles)
    ]
    for tile in sums:
        for register in tile:
            ir.assign(register, ir.f32(0))
    return sums


def _decoders(context: Context, slot: Value) -> list[BlockDecoder]:
    first = ir.variable("block", context.block_address(slot, 0))
    return [
        BlockDecoder(context.layout, first + tile * context.layout.block_bytes, context.thread.lane)
        for tile in range(context.schedule.warp_tiles)
    ]


def _load_tokens(context: Context, x_row: Value, fragment: int) -> list[list[Value]]:
    """The B operands of this fragment and the next, for each token block."""
    lane, tokens = context.thread.lane, context.schedule.tokens
    half, chunk = divmod(fragment * 2, 8)
    swizzled = ((chunk + lane // 8) ^ (lane % 8)) * CHUNK_BYTES
    operands = []
    for first_token in range(0, tokens, 8):
        operands.append(ir.registers("tokens", 4))
        address = ir.u32(x_row + swizzled + (half * tokens + first_token) * X_ROW_BYTES)
        ir.ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *operands[-1], address)
    return operands


def mma_step(context: Context, slot: Value, sums: Sums) -> None:
    """Adds one slot's product to the sums with `mma.sync`."""
    schedule, per_group = context.schedule, context.layout.fragments_per_group
    element = numbers.PTX_TYPE[context.format.activation]
    instruction = f"mma.sync.aligned.m16n8k16.row.col.f32.{element}.{element}.f32"
    decoders = _decoders(context, slot)
    x_row = ir.variable("x_row", context.x_slot(slot) + context.thread.lane % 8 * X_ROW_BYTES)
    weights = ir.registers("weights", 4)
    targets, tokens = sums, []
    for fragment in range(FRAGMENTS_PER_STEP):
        if fragment % FRAGMENTS_PER_HALF == 0:
            for decoder in decoders:
                decoder.load_half(fragment // FRAGMENTS_PER_HALF)
        if fragment % 2 == 0:
            tokens = _load_tokens(context, x_row, fragment)
        if schedule.scales_sums and fragment % per_group == 0:
            targets = zeroed_sums(context)
        for decoder, target in zip(decoders, targets, strict=True):
            decoder.decode(fragment, weights, scaled=not schedule.scales_sums)
            for block, both in enumerate(tokens):
                piece, operand = target[4 * block : 4 * block + 4], both[fragment % 2 * 2 :][:2]
                ir.ptx(instruction, *piece, *weights, *operand, *piece)
        if schedule.scales_sums and (fragment + 1) % per_group == 0:
            for decoder, totals, group_sums in zip(decoders, sums, targets, strict=True):
                scales = [decoder.scale(fragment // per_group, row) for row in range(2)]
                for index, (total, part) in enumerate(zip(totals, group_sums, strict=True)):
                    ir.ptx("fma.rn.f32", total, part, scales[index // 2 % 2], total)


# A K-major operand with the 128-byte swizzle, and 1024 bytes from one token block to the next.
_DESCRIPTOR_FIELDS = 1 << 62 | (1024 >> 4) << 32 | 1 << 16


class Wgmma:
    """Decodes one half of a step while the tensor cores work on the half before it."""

    def __init__(self, context: Context, sums: Sums) -> None:
        self._context, self._sums = context, sums
        schedule = context.schedule
        element = numbers.PTX_TYPE[context.format.activation]
        shape = f"m64n{schedule.tokens}k16"
        self._instruction = f"wgmma.mma_async.sync.aligned.{shape}.f32.{element}.{element}"
        self._operands = [
            [ir.registers("weights", 4) for _ in sums] for _ in range(FRAGMENTS_PER_STEP)
        ]
        self._pin_sums()

    def step(self, slot: Value, previous_slot_is_free: Callable[[], None]) -> None:
        context = self._context
        decoders = _decoders(context, slot)
        address = ir.cast("uint64", (ir.u32(context.x_slot(slot)) & ir.u32(0x3FFFF)) >> ir.u32(4))
        descriptor = ir.variable("descriptor", address | ir.u64(_DESCRIPTOR_FIELDS), "uint64")
        for half in range(2):
            fragments = range(half * FRAGMENTS_PER_HALF, (half + 1) * FRAGMENTS_PER_HALF)
            for decoder in decoders:
                decoder.load_half(half)
            for fragment in fragments:
                for decoder, operand in zip(decoders, self._operands[fragment], strict=True):
                    decoder.decode(fragment, operand, scaled=True)
            ir.ptx("wgmma.fence.sync.aligned")
            for within, fragment in enumerate(fragments):
                offset = (
                    half * context.schedule.tokens * X_ROW_BYTES + within * FRAGMENT_COLUMNS * 2
                )
                for sums, operand in zip(self._sums, self._operands[fragment], strict=True):
                    # The last four: accumulate, the signs of A and B, and B not transposed.
                    tail = (descriptor + ir.u64(offset >> 4), ir.true(), 1, 1, 0)
                    ir.ptx(self._instruction, *sums, *operand, *tail)
            ir.ptx("wgmma.commit_group.sync.aligned")
            ir.ptx("wgmma.wait_group.sync.aligned", 1)
            if half == 0:
                previous_slot_is_free()

    def finish(self) -> None:
        ir.ptx("wgmma.wait_group.sync.aligned", 0)
        self._pin_sums()

    def _pin_sums(self) -> None:
        for tile in self._sums:
            for register in tile:
                ir.pin(register)
