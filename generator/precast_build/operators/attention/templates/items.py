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

LOCKER_BYTES = 48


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
        sequence, group = self.sequence, self.sequence.arguments.group
        first_query = group.divide(self.first_row)[0]
        last_query = group.divide(ir.minimum(self.first_row + rows, sequence.rows) - 1)[0]
        origin = ir.variable("origin", sequence.first_seen(first_query) & -keys)
        return origin, do.ceil_divide(ir.maximum(sequence.stop_seen(last_query) - origin, 1), keys)


class Items:
    """One warp's walk over its block's items."""

    def __init__(
        self, arguments: Arguments, thread: ir.Thread, blocks: Value, rows: int, locker: Value
    ) -> None:
        """Between items it leaves its registers in `locker`, the thread's own shared memory."""
        self._arguments, self._rows, self._blocks = arguments, rows, blocks
        self._block = thread.block[0]
        self._locker, self._scan = locker, Scan(arguments, thread.lane, self._weigh)
        self._round, self._found = ir.variable("round", 0), ir.variable("found", 0)
        self.coming = self._find()

    def _weigh(self, sequence: Sequence) -> Value:
        items = do.ceil_divide(sequence.rows, self._rows) * self._arguments.kv_heads.value
        return ir.select(sequence.rows > self._arguments.few_rows, items, 0)

    def _find(self) -> Item:
        in_round = ir.select((self._round & 1) > 0, self._blocks - 1 - self._block, self._block)
        number = ir.variable("number", self._round * self._blocks + in_round)
        sequence, within = self._scan.find(number)
        ir.assign(self._found, ir.select(number < self._scan.total, 1, 0))
        self._move_state(is_stored=True)
        from_last, kv_head = self._arguments.kv_heads.divide(within)
        tile = do.ceil_divide(sequence.rows, self._rows) - 1 - from_last
        return Item(sequence, kv_head, ir.variable("first_row", tile * self._rows))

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
        return self._scan.span

    def advance(self) -> None:
        self._move_state(is_stored=False)
        ir.assign(self._round, self._round + 1)
        ir.assign_all(self.coming.fields, self._find().fields)
