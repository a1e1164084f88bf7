"""A table in shared memory that gives the two levels of a byte of codes in one load.

It lies as uint32 [256 bytes][32 lanes], so that each lane has a bank to itself.
"""

from __future__ import annotations

from precast_build.operators.matmul.layout import CHUNK_BYTES, CHUNK_WORDS, TABLE_BYTES, WARP
from precast_build.operators.matmul.resources import NAMED_BARRIERS, PAIR_TABLE_BYTES
from precast_build.operators.matmul.templates.context import Context
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_LEVELS = TABLE_BYTES // 2
_CHUNKS_PER_ENTRY = WARP // CHUNK_WORDS
_LOW_HALVES = 0x5410


def own_column(context: Context) -> Value:
    """The address of the lane's first entry."""
    address = context.thread.shared + context.memory.pair_table + context.thread.lane * 4
    return ir.variable("pairs", ir.u32(address), "uint32")


def fill(context: Context) -> None:
    """For all of a block's consumers, once the previous kernel has ended."""
    if not context.schedule.lookup:
        return
    thread, threads = context.thread, context.schedule.consumer_warps * WARP
    source = context.arguments.table + ir.i64(thread.lane % _LEVELS)
    low, high = (
        ir.compute("ld.global.u8", "uint32", ir.pointer(source + offset)) for offset in (0, _LEVELS)
    )
    level = ir.variable("level", low | high << ir.u32(8), "uint32")
    chunks = PAIR_TABLE_BYTES // CHUNK_BYTES
    for first in range(0, chunks, threads):
        chunk = first + thread.index
        second_code, first_code = ir.divide(chunk // _CHUNKS_PER_ENTRY, _LEVELS)
        pair = ir.permute(
            ir.shuffle(level, first_code), ir.shuffle(level, second_code), _LOW_HALVES
        )
        with ir.when(chunk < chunks):
            address = thread.shared + context.memory.pair_table + chunk * CHUNK_BYTES
            ir.store("shared", address, [pair] * CHUNK_WORDS)
    ir.sync_threads(NAMED_BARRIERS, threads)
