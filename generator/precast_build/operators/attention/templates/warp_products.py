"""A warp's two products by `mma.sync`, from rows in shared memory, 16 keys at a time.

An FP8 cache is widened in registers. A lane's word then has four neighbouring elements, where the
instruction expects two and two. The order of a sum is free, so q is read to match.
"""

from __future__ import annotations

from collections.abc import Iterator

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.copies import Layout
from precast_build.operators.attention.templates.operands import narrow_pairs
from precast_build.operators.attention.tiling import CHUNK_BYTES, WARP_KEYS
from precast_build.operators.fixed import fp8
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

_SPAN_BYTES = 2 * CHUNK_BYTES  # of each row, in one load of four matrices


def tile_bytes(format: Format) -> int:
    return WARP_KEYS * format.row_bytes


def query_pitch(format: Format) -> int:
    return format.head_size * 2 + (_SPAN_BYTES if format.has_fp8_cache else CHUNK_BYTES)


def _multiply(dtype: str, sums: list[Value], left: list[Value], right: list[Value]) -> None:
    types = ".".join([numbers.PTX_TYPE[dtype]] * 2)
    instruction = f"mma.sync.aligned.m16n8k16.row.col.f32.{types}.f32"
    ir.ptx(instruction, *sums, *left, *right, *sums)


class WarpProducts:
    def __init__(self, format: Format, queries: Value, lane: Value) -> None:
        """`queries` is the shared address of the warp's rows."""
        self._format, self._lane = format, lane
        self._spans = format.row_bytes // _SPAN_BYTES
        self._layout = Layout.dense(format.row_bytes)
        row, chunk = lane & 15, lane >> 4
        self._in_values = do.held(self._layout.offset(row, chunk))
        self._in_keys = do.held(self._layout.offset((lane & 7) + chunk * 8, (lane >> 3) & 1))
        in_queries = row * query_pitch(format) + chunk * CHUNK_BYTES
        if format.has_fp8_cache:
            in_queries = (lane >> 2) * query_pitch(format) + (lane & 3) * 8
        self._queries = do.held(queries + in_queries)
        self.sums = do.floats("sums", format.head_size // 2, 0)

    def scores(self, keys: Value, tiles: int) -> list[Value]:
        format, scores = self._format, do.floats("scores", 8 * tiles, 0)
        keys = ir.variable("keys", keys + self._in_keys)
        depth = 2 // format.cache_bytes  # the instructions that a span takes
        for span in range(self._spans):
            queries = [self._query_fragment(span * depth + part) for part in range(depth)]
            for tile in range(tiles):
                words = do.load_matrices(self._span_address(keys, tile, span))
                for part, fragment in enumerate(queries):
                    for block in range(2):  # of eight keys
                        right = words[2 * block :][:2]
                        if format.has_fp8_cache:
                            right = fp8.widen(format.cache, format.dtype, right[part])
                        sums = scores[8 * tile + 4 * block :][:4]
                        _multiply(format.dtype, sums, fragment, right)
        return scores

    def _span_address(self, own: Value, tile: int, span: int) -> Value:
        return self._layout.moved(own, tile * WARP_KEYS, 2 * span)

    def _query_fragment(self, number: int) -> list[Value]:
        address = self._queries + number * _SPAN_BYTES
        if not self._format.has_fp8_cache:
            return do.load_matrices(address)
        upper = ir.load("shared", "query", 2, address)
        lower = ir.load("shared", "query", 2, address + 8 * query_pitch(self._format))
        return [upper[0], lower[0], upper[1], lower[1]]

    def add_values(self, values: Value, weights: list[Value]) -> None:
        dtype = self._format.dtype
        values = ir.variable("values", values + self._in_values)
        for tile in range(len(weights) // 8):
            left = narrow_pairs(dtype, weights[8 * tile :][:8])
            for span in range(self._spans):
                address = self._span_address(values, tile, span)
                rights = self._value_fragments(do.load_matrices(address, transposed=True))
                for number, right in enumerate(rights, span * len(rights)):
                    _multiply(dtype, self.sums[4 * number :][:4], left, right)

    def _value_fragments(self, words: list[Value]) -> list[list[Value]]:
        """Each is for 8 columns. Codes give the even ones of 16, and then the odd ones."""
        format, pairs = self._format, [words[:2], words[2:]]
        if not format.has_fp8_cache:
            return pairs
        fragments = []
        for pair in pairs:
            early, late = (fp8.widen_by_parity(format.cache, format.dtype, word) for word in pair)
            fragments += [[early[parity], late[parity]] for parity in range(2)]
        return fragments

    def runs(self, half: int) -> Iterator[tuple[Value, list[Value]]]:
        """The lane's sums of one of its two rows: neighbours, with the column of the first."""
        pair = self._lane & 3
        blocks = [self.sums[first + 2 * half :][:2] for first in range(0, len(self.sums), 4)]
        if not self._format.has_fp8_cache:
            for number, block in enumerate(blocks):
                yield pair * 2 + 8 * number, block
            return
        for number, (even, odd) in enumerate(zip(blocks[::2], blocks[1::2], strict=True)):
            yield pair * 4 + 16 * number, [even[0], odd[0], even[1], odd[1]]
