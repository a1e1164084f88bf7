"""A warp's copies of rows whose addresses its lanes hold, one in each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.tiling import CHUNK_BYTES, WARP
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

SKIPPED = 1  # which no row has as its address

# Gives the shared address of a row's chunk. Each is a lane's own part and a number to add to it.
Layout = Callable[[Value, int, Value, int], Value]


class Chunk(NamedTuple):
    in_global: Value
    in_shared: Value
    row: Value  # its address, or 0


def padded(base: Value, pitch: int) -> Layout:
    def address(row: Value, more_rows: int, chunk: Value, more_chunks: int) -> Value:
        own = base + row * pitch + chunk * CHUNK_BYTES
        return own + (more_rows * pitch + more_chunks * CHUNK_BYTES)

    return address


def team_lanes(row_bytes: int) -> int:
    """The lanes that share a row, and so move a whole cache line where they can."""
    return next(lanes for lanes in (8, 4, 2) if row_bytes % (lanes * CHUNK_BYTES) == 0)


def shuffled(base: Value, row_bytes: int) -> Layout:
    """Dense rows, whose chunks are so ordered that those of 8 rows lie in different banks.

    Padding would do that too, but a copy to a row that is not aligned costs 5% of the bandwidth.
    """
    lanes = team_lanes(row_bytes)

    def address(row: Value, more_rows: int, chunk: Value, more_chunks: int) -> Value:
        """`chunk` is below `lanes`."""
        key = ir.divide(row + more_rows % 8, 8 // lanes)[0] & (lanes - 1)
        own = base + row * row_bytes + ((chunk + more_chunks % lanes) ^ key) * CHUNK_BYTES
        return own + (more_rows * row_bytes + more_chunks // lanes * lanes * CHUNK_BYTES)

    return address


def chunks_of(
    addresses: Value, first_lane: Value, rows: int, row_bytes: int, layout: Layout, lane: Value
) -> Iterator[Chunk]:
    """This lane's share. Lane `first_lane + r` has row r's address, or 0 if there is none."""
    lanes = team_lanes(row_bytes)
    row, chunk = ir.divide(lane, lanes)
    for more_rows in range(0, rows, WARP // lanes):
        address = do.address_from_lane(addresses, first_lane + row + more_rows)
        own = ir.variable("own", address + ir.i64(chunk * CHUNK_BYTES), "int64")
        for more in range(0, row_bytes // CHUNK_BYTES, lanes):
            in_shared = layout(row, more_rows, chunk, more)
            yield Chunk(own + more * CHUNK_BYTES, in_shared, address)


def start_copies(chunks: Iterator[Chunk], may_skip: bool = False) -> None:
    """A row that does not exist becomes zeros, so that it cannot hold a NaN.

    With `may_skip`, one whose address is SKIPPED is left as it is.
    """
    for source, target, row in chunks:
        size = ir.u32(ir.select(ir.equal(row, 0), 0, CHUNK_BYTES))
        operands = ir.u32(target), ir.pointer(source), CHUNK_BYTES, size
        with ir.when((ir.u32(row) & ir.u32(SKIPPED)) < ir.u32(1)) if may_skip else nullcontext():
            ir.ptx("cp.async.cg.shared.global", *operands)
