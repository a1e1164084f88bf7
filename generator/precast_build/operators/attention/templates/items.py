"""The division of prompts among a kernel's blocks.

An *item* is a tile of rows of one sequence and KV head. A sequence's longest items come first, and
the blocks take them in rounds, forwards and then backwards, which evens out their sums. An item's
keys go by in *steps* that start at fixed places, so its rows' bits depend on nothing around them.

Where there are few items, each has several blocks, and a long one is cut into *pieces* for them.
There is then only one round. The last of those blocks has the first piece, and finishes the item.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Arguments
from precast_build.operators.attention.templates.parameters import Divisor, Parameters
from precast_build.operators.attention.templates.sequences import Scan, Sequence
from precast_build.operators.attention.tiling import LEAST_PIECE_KEYS
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

LOCKER_BYTES = 48


class Division:
    """How a kernel divides its work."""

    def __init__(self, parameters: Parameters, rows: int, keys: int) -> None:
        self.rows, self.keys = rows, keys  # of an item, and of a step
        self.blocks = parameters.integer("blocks")
        self.cuts = Divisor(parameters, "cuts")  # the blocks of each item
        self.scratch = parameters.wide("scratch")


class Steps(NamedTuple):
    origin: Value  # the first place of the first
    number: Value  # at least 1, unless the item has no such piece
    pieces: Value  # that the item has


@dataclass
class Item:
    division: Division
    sequence: Sequence
    kv_head: Value
    first_row: Value
    piece: Value

    @property
    def fields(self) -> list[Value]:
        return [*self.sequence.fields, self.kv_head, self.first_row, self.piece]

    def copy(self) -> Item:
        *of_sequence, kv_head, first_row, piece = (do.held(value) for value in self.fields)
        sequence = Sequence(self.sequence.arguments, *of_sequence)
        return Item(self.division, sequence, kv_head, first_row, piece)

    def steps(self) -> Steps:
        """Those of its piece."""
        sequence, group = self.sequence, self.sequence.arguments.group
        keys, cuts = self.division.keys, self.division.cuts
        stop_row = ir.minimum(self.first_row + self.division.rows, sequence.rows)
        origin = ir.variable("origin", sequence.first_seen(group.divide(self.first_row)[0]) & -keys)
        stop = sequence.stop_seen(group.divide(stop_row - 1)[0])
        number, pieces = (
            do.ceil_divide(ir.maximum(stop - origin, 1), keys),
            ir.variable("pieces", 1),
        )
        with ir.when(cuts.value > 1):
            share = ir.maximum(cuts.ceil_divide(number), LEAST_PIECE_KEYS // keys)
            share = ir.variable("share", share)
            ir.assign(pieces, do.ceil_divide(number, share))
            ir.assign(origin, origin + self.piece * share * keys)
            ir.assign(number, ir.minimum(number - self.piece * share, share))
        return Steps(origin, number, pieces)


class Items:
    """One warp's walk over its block's items."""

    def __init__(
        self, arguments: Arguments, division: Division, thread: ir.Thread, locker: Value
    ) -> None:
        """Between items it leaves its registers in `locker`, the thread's own shared memory."""
        self._arguments, self._division, self._block = arguments, division, thread.block[0]
        self._locker, self._scan = locker, Scan(arguments, thread.lane, self._weigh)
        self._round, self._found = ir.variable("round", 0), ir.variable("found", 0)
        self.coming = self._find()
        with ir.when(self.coming.piece > 0), ir.when(self.coming.steps().number < 1):
            ir.assign(self._found, 0)

    def _weigh(self, sequence: Sequence) -> Value:
        tiles = do.ceil_divide(sequence.rows, self._division.rows)
        is_ours = sequence.rows > self._arguments.few_rows
        return ir.select(is_ours, tiles * self._arguments.kv_heads.value, 0)

    def _find(self) -> Item:
        division, blocks = self._division, self._division.blocks
        in_round = ir.select((self._round & 1) > 0, blocks - 1 - self._block, self._block)
        number, block = division.cuts.divide(self._round * blocks + in_round)
        sequence, within = self._scan.find(number)
        ir.assign(self._found, ir.select(number < self._scan.total, 1, 0))
        self._move_state(is_stored=True)
        from_last, kv_head = self._arguments.kv_heads.divide(within)
        tile = do.ceil_divide(sequence.rows, division.rows) - 1 - from_last
        first_row = ir.variable("first_row", tile * division.rows)
        piece = ir.variable("piece", division.cuts.value - 1 - block)
        return Item(division, sequence, kv_head, first_row, piece)

    def has_more(self) -> Value:
        """Whether `coming` is an item."""
        return self._found > 0

    def _move_state(self, is_stored: bool) -> None:
        state = [*self._scan.state, self._round, self._found]
        for first in range(0, len(state), 4):
            address, words = ir.u32(self._locker + first * 4), state[first : first + 4]
            if is_stored:
                ir.ptx("st.shared.v4.b32", address, *words)
            else:
                ir.ptx("ld.shared.v4.b32", *words, address)

    def span(self) -> list[Value]:
        """That of all the sequences, once there are no more items."""
        self._move_state(is_stored=False)
        self._scan.finish(lambda sequence: None)
        return self._scan.span

    def advance(self) -> None:
        self._move_state(is_stored=False)
        ir.assign(self._round, self._round + 1)
        ir.assign_all(self.coming.fields, self._find().fields)
