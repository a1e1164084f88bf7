"""Top-k among so few tokens that each can have a thread, which then needs no pass over the row."""

from __future__ import annotations

from collections.abc import Iterator

from precast_build.operators.decoder.templates import floats
from precast_build.operators.decoder.templates.logits import Logits, Token
from precast_build.operators.decoder.templates.teams import Team
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

ENTRY_BYTES = 16
_ENTRIES_AT_ONCE = 4
_WHOLE_CHANCE = 2.0**31


class Shortlist:
    """Its order is left to chance, so the tokens' chances are added as whole numbers."""

    def __init__(self, thread: ir.Thread, team: Team, capacity: int, logits: Logits) -> None:
        self._thread, self._team, self._capacity, self._logits = thread, team, capacity, logits
        self._entries, self._counter = team.reserve(capacity * ENTRY_BYTES), team.reserve(16)

    def fill(self, tokens: Iterator[Token], floor: Value, top: Value) -> Value:
        """Lists those at the floor or above, and returns whether they all had room."""
        with ir.when(ir.equal(self._thread.index, 0)):
            ir.store("shared", self._counter, [ir.u32(0)])
        ir.ptx("bar.sync", ir.u32(0))
        for token in tokens:
            with ir.when(token.standing >= floor):
                self._add(token, top)
        ir.ptx("bar.sync", ir.u32(0))
        self._count = ir.i32(ir.load("shared", "count", 1, self._counter)[0])
        return self._count <= self._capacity

    def _add(self, token: Token, top: Value) -> None:
        slot = ir.compute("atom.shared.add.u32", "uint32", ir.u32(self._counter), ir.u32(1))
        with ir.when(slot < ir.u32(self._capacity)):
            chance = floats.exp2(self._logits.exponent(floats.value_of(token.key), top))
            whole = ir.compute("cvt.rni.u32.f32", "uint32", floats.multiply(chance, _WHOLE_CHANCE))
            ir.store("shared", self._entries + ir.i32(slot) * ENTRY_BYTES, [*token, whole, whole])

    def _entry(self, slot: Value) -> tuple[Token, Value]:
        """A slot beyond the last reads the last."""
        address = self._entries + ir.minimum(slot, self._count - 1) * ENTRY_BYTES
        key, place, chance, _ = ir.load("shared", "entry", 4, address)
        return Token(key, place), ir.cast("uint64", chance)

    def draw(self, k: Value, top_p: Value, top: Value) -> Value:
        """The winner's place."""
        own, chance = self._entry(self._thread.index)
        rank, ahead = ir.variable("rank", 0), ir.variable("ahead", ir.u64(0), "uint64")
        is_listed = self._thread.index < self._count
        with ir.when(is_listed), ir.loop("first", 0, self._count, _ENTRIES_AT_ONCE) as first:
            slots = [first + offset for offset in range(_ENTRIES_AT_ONCE)]
            for slot, (other, its_chance) in [(slot, self._entry(slot)) for slot in slots]:
                with ir.when(ir.all_of(slot < self._count, other.standing > own.standing)):
                    ir.assign_all([rank, ahead], [rank + 1, ahead + its_chance])
        is_in_k = ir.all_of(is_listed, rank < k)
        through = numbers.as_bits(ir.cast("float32", ahead + chance))
        (total,) = self._team.largest([ir.select(is_in_k, through, ir.u32(0))])
        is_in_p = ir.cast("float32", ahead) < floats.multiply(top_p, numbers.as_float(total))
        is_kept = ir.all_of(is_in_k, ir.any_of(is_in_p, top_p >= ir.f32(1), ir.equal(rank, 0)))
        score = floats.key_of(self._logits.score(own, top))
        return self._team.largest([ir.select(is_kept, score, ir.u32(0)), own.place])[1]
