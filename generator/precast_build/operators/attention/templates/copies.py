"""How rows lie in shared memory, and a warp's copies of rows whose addresses its lanes hold."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.tiling import CHUNK_BYTES, WARP
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_BANK_ROWS = 8  # that one load of a matrix reads together


@dataclass(frozen=True)
class Layout:
    """A row is made of *runs* of chunks. Its number decides the order of the chunks in each."""

    pitch: int  # from one row to the next
    run_chunks: int
    run_pitch: int
    spread: int = 1  # A chunk's number is multiplied by this.

    @classmethod
    def padded(cls, pitch: int) -> Layout:
        return cls(pitch, 1, CHUNK_BYTES)

    @classmethod
    def dense(cls, row_bytes: int) -> Layout:
        """A copy to a row that padding has put out of line would cost 5% of the bandwidth."""
        lanes = team_lanes(row_bytes)
        return cls(row_bytes, lanes, lanes * CHUNK_BYTES)

    def _parts(self, row: Value, chunk: Value) -> tuple[Value, Value]:
        """The offset of the run, and the chunk's within that."""
        column, last = chunk * self.spread, self.run_chunks - 1
        key = row >> (_BANK_ROWS // self.run_chunks).bit_length() - 1
        run = row * self.pitch + (column >> last.bit_length()) * self.run_pitch
        return run, ((column ^ key) & last) * CHUNK_BYTES

    def offset(self, row: Value, chunk: Value) -> Value:
        run, within = self._parts(row, chunk)
        return run + within

    def moved(self, address: Value, rows: int, chunks: int) -> Value:
        """Another chunk's address. These numbers share no bit with those of the given one."""
        run, within = self._parts(rows, chunks)
        return (address ^ within if within else address) + run


def team_lanes(row_bytes: int) -> int:
    """The lanes that share a row, and so move a whole cache line where they can."""
    return next(lanes for lanes in (8, 4, 2) if row_bytes % (lanes * CHUNK_BYTES) == 0)


class Chunk(NamedTuple):
    in_global: Value
    in_shared: Value
    exists: Value


class Copier:
    """One lane's share of the copies of rows of one size."""

    def __init__(self, row_bytes: int, layout: Layout, lane: Value) -> None:
        self._row_bytes, self._layout, self._lanes = row_bytes, layout, team_lanes(row_bytes)
        row, chunk = ir.divide(lane, self._lanes)
        self._row, self._in_row = do.held(row), do.held(chunk * CHUNK_BYTES)
        self._in_shared = do.held(layout.offset(row, chunk))

    def _places(self, base: Value, rows: int) -> Iterator[tuple[int, list[tuple[int, Value]]]]:
        first = ir.variable("first_chunk", base + self._in_shared)
        columns = range(0, self._row_bytes // CHUNK_BYTES, self._lanes)
        for row in range(0, rows, WARP // self._lanes):
            yield row, [(chunk, self._layout.moved(first, row, chunk)) for chunk in columns]

    def shared_chunks(self, base: Value, rows: int) -> list[Value]:
        return [address for _, chunks in self._places(base, rows) for _, address in chunks]

    def chunks(self, addresses: Value, existing: Value, base: Value, rows: int) -> Iterator[Chunk]:
        """Lane r has the address of row r, and bit r of `existing` says whether there is one."""
        existing = ir.variable("existing", existing >> ir.u32(self._row), "uint32")
        for row, chunks in self._places(base, rows):
            address = do.address_from_lane(addresses, self._row + row)
            address = ir.variable("own", address + ir.i64(ir.u32(self._in_row)), "int64")
            exists = (existing & ir.u32(1 << row)) > ir.u32(0)
            for chunk, in_shared in chunks:
                yield Chunk(address + chunk * CHUNK_BYTES, in_shared, exists)

    def start(self, addresses: Value, existing: Value, base: Value, rows: int) -> None:
        """A row that does not exist becomes zeros, so that it cannot hold a NaN."""
        for source, target, exists in self.chunks(addresses, existing, base, rows):
            size = ir.u32(ir.select(exists, CHUNK_BYTES, 0))
            operands = ir.u32(target), ir.pointer(source), CHUNK_BYTES, size
            ir.ptx("cp.async.cg.shared.global", *operands)
