"""Multipliers that use Hopper's `wgmma`. A step returns while its last product is under way."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from precast_build.operators.matmul.layout import (
    FRAGMENT_BYTES,
    FRAGMENTS_PER_SPAN,
    SPAN_BYTES,
    TILE_ROWS,
    WARP,
)
from precast_build.operators.matmul.resources import WARPGROUP_ROWS
from precast_build.operators.matmul.schedule import TOKEN_BLOCK, WARPGROUP_WARPS
from precast_build.operators.matmul.templates.context import Context
from precast_build.operators.matmul.templates.decoder import Decoder
from precast_build.operators.matmul.templates.multipliers import Multiplier, Sums
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

EIGHT_ROWS_BYTES = 8 * SPAN_BYTES
FIRST_TURN_BARRIER = 4
BOTH_WARPGROUPS = 2 * WARPGROUP_WARPS * WARP

Release = Callable[[Value], None]
Product = tuple[list[Value], list[Value]]  # a tile's sums, and the operands to add to them


def wgmma_multiplier(context: Context, release: Release) -> Wgmma:
    if context.swaps_operands:
        return _Swapped(context, release)
    return (_Promoting if context.layout.promotes else Running)(context, release)


def _alternates(context: Context) -> bool:
    """Two warpgroups with much to do between products gain by never starting one together."""
    schedule, layout = context.schedule, context.layout
    if context.swaps_operands and context.memory.schedule.staged:  # which runs faster unchecked
        return False
    are_two = schedule.k_slices == 1 and schedule.row_warps == 2 * WARPGROUP_WARPS
    return are_two and layout.promotes and layout.is_grouped


def await_turn(context: Context) -> None:
    ir.sync_threads(FIRST_TURN_BARRIER + context.team, BOTH_WARPGROUPS)


def pass_turn(context: Context) -> None:
    ir.ptx("bar.arrive", ir.u32(FIRST_TURN_BARRIER + 1 - context.team), ir.u32(BOTH_WARPGROUPS))


def give_first_turn(context: Context, takes_turns: bool = False) -> None:
    """Once in a kernel, before its first step. `takes_turns` is for a multiplier of its own."""
    if takes_turns or _alternates(context):
        with ir.when(context.team > 0):
            pass_turn(context)


def _descriptor(address: Value, stride: int = EIGHT_ROWS_BYTES) -> Value:
    """Of a K-major operand with the 128-byte swizzle, and `stride` from eight rows to the next."""
    start = ir.cast("uint64", (ir.u32(address) & ir.u32(0x3FFFF)) >> ir.u32(4))
    return ir.variable(
        "descriptor", start | ir.u64(1 << 62 | stride >> 4 << 32 | 1 << 16), "uint64"
    )


def _advanced(descriptor: Value, offset: int) -> Value:
    return descriptor + ir.u64(offset >> 4)


def pin_all(*tiles: list[Value]) -> None:
    for tile in tiles:
        for register in tile:
            ir.pin(register)


class Operands:
    """One slot's. `wgmma` reads raw weights from shared memory itself."""

    def __init__(self, context: Context, slot: Value, decoders: list[Decoder]) -> None:
        self._context, self.decoders = context, decoders
        self._x = _descriptor(context.x_slot(slot))
        if context.layout.is_raw:
            self._codes = _descriptor(context.weight_slot(slot, 0, context.team_tile))

    def of(self, tile: int, fragment: int) -> list[Value]:
        """A, then B."""
        layout, (span, within) = self._context.layout, divmod(fragment, FRAGMENTS_PER_SPAN)
        span_offset = span * self._context.schedule.tokens * SPAN_BYTES
        tokens = _advanced(self._x, span_offset + within * FRAGMENT_BYTES)
        if not layout.is_raw:
            return [*self.decoders[tile].decode(fragment, scaled=True), tokens]
        tile_offset = tile * WARPGROUP_WARPS * layout.code_bytes
        return [_advanced(self._codes, tile_offset + fragment * FRAGMENT_BYTES), tokens]


class Wgmma(Multiplier):
    """It calls `release` for each slot once that has been read, which is in the step after."""

    def __init__(self, context: Context, release: Release) -> None:
        super().__init__(context)
        self._release = release
        self._previous_slot = ir.variable("previous_slot", -1)

    def step(self, slot: Value) -> None:
        raise NotImplementedError

    def finish(self) -> Sums:
        raise NotImplementedError

    def _issue(self, sums: list[Value], operands: list[Value], adds: bool) -> None:
        format, shape = self._context.format, f"m64n{len(sums) * 2}k{self._depth}"
        instruction = f"wgmma.mma_async.sync.aligned.{shape}.{self._sum_type}.{self._operand_types}"
        if format.has_integer_activations:
            name = "add_product" if adds else "set_product"
            if self._schedule != self._context.memory.schedule:  # one of a kernel's several widths
                name += f"_{self._schedule.tokens}"
            _integer_wgmma(name, instruction, sums, operands[:-1], operands[-1], adds)
            return
        signs = [1, 1]
        not_transposed = [0] * (1 + self._layout.is_raw) if format.has_wide_activations else []
        ir.ptx(instruction, *sums, *operands, ir.boolean(adds), *signs, *not_transposed)


def _integer_wgmma(
    name: str, instruction: str, sums: list[Value], weights: list[Value], tokens: Value, adds: bool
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
    source = (
        f"__device__ __forceinline__ void {name}({parameters}) {{\n"
        f'  asm volatile("{text}" : {", ".join(bound[: len(sums)])}\n'
        f'    : {", ".join(bound[len(sums) :])} : "memory");\n}}\n'
    )
    ir.call(name, source, *sums, *weights, tokens)


class Running(Wgmma):
    """Decodes one span while the tensor cores add the span before it to the sums."""

    def __init__(self, context: Context, release: Release) -> None:
        super().__init__(context, release)
        pin_all(*self.sums)

    def step(self, slot: Value) -> None:
        operands = Operands(self._context, slot, self._decoders(slot))
        for span in range(self._layout.spans):
            self._start(self._decode(operands, span, range(len(self.sums))))
            ir.ptx("wgmma.wait_group.sync.aligned", 1)
            if span == 0:
                with ir.when(self._previous_slot >= 0):
                    self._release(self._previous_slot)
        ir.assign(self._previous_slot, slot)

    def _decode(self, operands: Operands, span: int, tiles: Sequence[int]) -> list[Product]:
        for tile in tiles:
            operands.decoders[tile].load_span(span)
        return [
            (self.sums[tile], operands.of(tile, span * FRAGMENTS_PER_SPAN + within))
            for within in range(FRAGMENTS_PER_SPAN)
            for tile in tiles
        ]

    def _start(self, products: list[Product]) -> None:
        ir.ptx("wgmma.fence.sync.aligned")
        for product in products:
            self._issue(*product, adds=True)
        ir.ptx("wgmma.commit_group.sync.aligned")

    def finish(self) -> Sums:
        ir.ptx("wgmma.wait_group.sync.aligned", 0)
        pin_all(*self.sums)
        if self._schedule.persistent:
            self._release(self._previous_slot)
        return self.sums


class _Turn(NamedTuple):
    """One group of one set of sums. `begin` starts its loads, and `scales` reads its scales."""

    totals: list[Value]
    begin: Callable[[], object]
    operands: Sequence[Callable[[], list[Value]]]
    scales: Callable[[], list[Value]]


class _Promoting(Wgmma):
    """Each turn's sums are made apart, and then added to their totals.

    A warpgroup has the registers for only one turn, so the others must fill its pauses.
    """

    def __init__(self, context: Context, release: Release) -> None:
        super().__init__(context, release)
        self._parts = ir.registers("parts", len(self.sums[0]), self._product_dtype)
        self._last_scales = [
            ir.variable("scale", ir.f32(0), "float32") for _ in range(self._scale_count())
        ]
        for part in self._parts:  # or the compiler keeps them through the last tile's epilogue
            ir.assign(part, ir.cast(self._product_dtype, 0))
        self._reads_x_scales_late = bool(context.format.activation_group_size)

    def _turns(self, slot: Value) -> list[_Turn]:
        operands = Operands(self._context, slot, self._decoders(slot))
        size = self._layout.fragments_per_group

        def turn(tile: int, group: int) -> _Turn:
            decoder, fragments = operands.decoders[tile], range(group * size, (group + 1) * size)
            makers = [functools.partial(operands.of, tile, fragment) for fragment in fragments]
            begin = functools.partial(decoder.load_span, 0)
            return _Turn(
                self.sums[tile], begin, makers, functools.partial(decoder.terms.scales, group)
            )

        return [
            turn(t, group) for t in range(len(self.sums)) for group in range(self._layout.groups)
        ]

    def step(self, slot: Value) -> None:
        turns = self._turns(slot)
        # Integers need more registers to promote, which can leave none for the next codes.
        begins_late = self._context.registers.are_scarce and self._product_dtype != "float32"
        for number, turn in enumerate(turns):
            if not begins_late:
                turn.begin()
            self._await_parts()
            if begins_late:
                turn.begin()
            if number == 0:
                self._finish_previous_step()
            else:
                earlier = turns[number - 1]
                self._promote(slot, earlier.scales(), self._parts, earlier.totals)
            self._start(turn)
        for kept, scale in zip(self._last_scales, turns[-1].scales(), strict=True):
            ir.assign(kept, scale)
        ir.assign(self._previous_slot, slot)

    def _start(self, turn: _Turn) -> None:
        """The second half is decoded while the first is multiplied."""
        middle = len(turn.operands) if self._layout.is_raw else ceil_div(len(turn.operands), 2)
        for first, batch in ((0, turn.operands[:middle]), (middle, turn.operands[middle:])):
            operands = [make() for make in batch]
            if first == 0:
                pin_all(self._parts)
                self._await_turn()
            if operands:
                ir.ptx("wgmma.fence.sync.aligned")
            for index, both in enumerate(operands, first):
                self._issue(self._parts, both, adds=index > 0)
        ir.ptx("wgmma.commit_group.sync.aligned")
        if _alternates(self._context):
            pass_turn(self._context)

    def _await_turn(self) -> None:
        if _alternates(self._context):
            await_turn(self._context)

    def _scale_count(self) -> int:
        return 0 if not self._layout.is_grouped else 1 if self._context.format.block_rows > 1 else 2

    def _await_parts(self) -> None:
        ir.ptx("wgmma.wait_group.sync.aligned", 0)
        pin_all(self._parts)

    def _finish_previous_step(self) -> None:
        slot = self._previous_slot
        with ir.when(slot >= 0):
            if not self._reads_x_scales_late:
                self._release(slot)
            self._promote(slot, self._last_scales, self._parts, self.sums[-1])
            if self._reads_x_scales_late:
                self._release(slot)

    def finish(self) -> Sums:
        self._await_parts()
        self._finish_previous_step()
        return self.sums


class _Swapped(_Promoting):
    """A turn is 64 tokens, as A, by all the warpgroup's rows, as B.

    Turns take every other token block, so that each warp ends up with one run of tokens.
    """

    def __init__(self, context: Context, release: Release) -> None:
        super().__init__(context, release)
        self._reads_x_scales_late = False

    def _sum_shape(self) -> tuple[int, int]:
        schedule = self._schedule
        return schedule.tokens // WARPGROUP_ROWS, schedule.team_tiles * TILE_ROWS // 2

    def _tiles_alike(self) -> int:
        """So many of the warpgroup's tiles surely lie in one block, and so have one scale."""
        return math.gcd(self._schedule.team_tiles, WARPGROUP_WARPS)

    def _scale_count(self) -> int:
        return self._schedule.team_tiles // self._tiles_alike() + 2

    def _turns(self, slot: Value) -> list[_Turn]:
        context, count = self._context, len(self.sums)
        x = _descriptor(context.x_slot(slot), count * EIGHT_ROWS_BYTES)
        codes = _descriptor(context.weight_slot(slot, 0, context.team_tile))
        first_token = context.share.first_token + context.thread.lane // 4

        def operands(number: int, fragment: int) -> list[Value]:
            offset = fragment * FRAGMENT_BYTES
            return [_advanced(x, number * EIGHT_ROWS_BYTES + offset), _advanced(codes, offset)]

        def scales(number: int) -> list[Value]:
            """Of the rows, then of the lane's two tokens."""
            tiles = range(0, context.share.tiles, self._tiles_alike())
            tokens = [first_token + (number + half * count) * TOKEN_BLOCK for half in range(2)]
            of_rows = [
                _load_scale(context.weight_slot(slot, 1, context.team_tile + t)) for t in tiles
            ]
            of_tokens = [_load_scale(context.x_scale_slot(slot) + token * 4) for token in tokens]
            return of_rows + of_tokens

        def turn(number: int) -> _Turn:
            makers = [functools.partial(operands, number, f) for f in range(FRAGMENTS_PER_SPAN)]
            once = functools.cache(functools.partial(scales, number))
            return _Turn(self.sums[number], once, makers, once)

        return [turn(number) for number in range(count)]

    def _promote(
        self, slot: Value, scales: list[Value], parts: list[Value], totals: list[Value]
    ) -> None:
        products = [
            ir.compute("mul.rn.f32", "float32", a, b) for a in scales[:-2] for b in scales[-2:]
        ]
        for index, (part, total) in enumerate(zip(parts, totals, strict=True)):
            scale = products[index // (self._tiles_alike() * TILE_ROWS // 2) * 2 + index // 2 % 2]
            ir.ptx("fma.rn.f32", total, part, scale, total)

    def finish(self) -> Sums:
        """In the usual order, unless they are to be staged."""
        sums = super().finish()
        return sums if self._schedule.staged else in_usual_order(self._context, sums)


def in_usual_order(context: Context, turns: Sums) -> Sums:
    """Transposes the sums of swapped operands."""
    return [
        [
            value
            for half in range(2)
            for turn in turns
            for row in range(2)
            for value in _transposed(turn[8 * tile + 4 * row + 2 * half :][:2])
        ]
        for tile in range(context.share.tiles)
    ]


def _load_scale(address: Value) -> Value:
    return ir.load("shared", "scale", 1, address, "float32")[0]


def _transposed(pair: list[Value]) -> list[Value]:
    """An 8 x 8 matrix of floats, of which each lane has two. The instruction moves only halves."""

    def regrouped(words: list[Value]) -> list[Value]:
        return [ir.permute(words[0], words[1], selector) for selector in (0x5410, 0x7632)]

    halves = regrouped([numbers.as_bits(value) for value in pair])
    moved = [ir.compute("movmatrix.sync.aligned.m8n8.trans.b16", "uint32", half) for half in halves]
    return [numbers.as_float(word) for word in regrouped(moved)]
