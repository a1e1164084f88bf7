"""The division of prompts among a kernel's blocks.

An *item* is a tile of rows of one sequence and KV head. A sequence's longest items come first, and
the blocks take them in rounds, forwards and then backwards, which evens out their sums. An item's
keys go by in *steps* that start at fixed places, so its rows' bits depend on nothing around them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Arguments
from precast_build.operators.attention.templates.sequences import Scan, Sequence
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value


@dataclass
class Item:
    sequence: Sequence
    kv_head: Value
    first_row: Value

    @property
    def fields(self) -> list[Value]:
        return [*self.sequence.fields, self.kv_head, self.first_row]

    def with_fields(self, fields: list[Value]) -> Item:
        *of_sequence, kv_head, first_row = fields
        sequence = Sequence(self.sequence.arguments, *of_sequence)
        return replace(self, sequence=sequence, kv_head=kv_head, first_row=first_row)

    def copy(self) -> Item:
        return self.with_fields([ir.variable("item", value) for value in self.fields])

    def steps(self, rows: int, keys: int) -> tuple[Value, Value]:
        """The first place of its first step, and how many it has, which is at least one."""
        sequence, by_group = self.sequence, self.sequence.arguments.by_group
        first_query = by_group.divide(self.first_row)[0]
        last_query = by_group.divide(ir.minimum(self.first_row + rows, sequence.rows) - 1)[0]
        origin = ir.variable("origin", sequence.first_seen(first_query) & -keys)
        return origin, do.ceil_divide(ir.maximum(sequence.stop_seen(last_query) - origin, 1), keys)


class Items:
    """One warp's walk over its block's items."""

    def __init__(self, arguments: Arguments, thread: ir.Thread, blocks: Value, rows: int) -> None:
        self._arguments, self._rows, self._blocks = arguments, rows, blocks
        self._block = thread.block[0]
        self.scan = Scan(arguments, thread.lane, self._weigh)
        self._round, self._number = ir.variable("round", 0), ir.variable("number", 0)
        self.coming = self._find()

    def _weigh(self, sequence: Sequence) -> Value:
        items = do.ceil_divide(sequence.rows, self._rows) * self._arguments.kv_heads
        return ir.select(sequence.rows > self._arguments.few_rows, items, 0)

    def _find(self) -> Item:
        in_round = ir.select((self._round & 1) > 0, self._blocks - 1 - self._block, self._block)
        ir.assign(self._number, self._round * self._blocks + in_round)
        sequence, within = self.scan.find(self._number)
        from_last, kv_head = self._arguments.by_kv_heads.divide(within)
        tile = do.ceil_divide(sequence.rows, self._rows) - 1 - from_last
        return Item(sequence, kv_head, ir.variable("first_row", tile * self._rows))

    def has_more(self) -> Value:
        """Whether `coming` is an item."""
        return self._number < self.scan.total

    def advance(self) -> None:
        ir.assign(self._round, self._round + 1)
        ir.assign_all(self.coming.fields, self._find().fields)
