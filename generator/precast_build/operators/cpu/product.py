"""The kernel that multiplies one panel of a weight by one block of staged tokens.

A lone token meets each word of codes as it is decoded, and more tokens are taken in tiles. Every
way adds the same terms in the same order, so a result depends neither on its batch, nor on the
schedule, nor on the threads.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from precast_build.operators.cpu import epilogue, signatures
from precast_build.operators.cpu.arithmetic import arithmetic_of
from precast_build.operators.cpu.formats import WORD_BYTES, Format
from precast_build.operators.cpu.operands import operands_of
from precast_build.operators.cpu.schedules import DIRECT, FIRST, SLAB, Schedule, Tile
from precast_build.operators.cpu.staging import StagedRun, staged_run
from precast_build.spec.cpu import BLOCK_TOKENS, INTEGER_CODINGS, LONGEST_RUN, PANEL_ROWS
from precast_build.spec.expression import Expression, ceil_div, combine
from precast_build.targets.cpu import ir
from precast_build.targets.cpu.arrays import FLOATS, Row, load_floats, new_row
from precast_build.targets.cpu.ir import LINE_BYTES, Kernel, Pointer, Value

_PANEL_WORD_BYTES = PANEL_ROWS * WORD_BYTES  # one word of each of a panel's rows
_PREFETCHED_BYTES = 4096  # how far ahead of a lone token's reads
_TILES_PREFETCHED_BYTES = 8192
_PREFETCHED_RUNS = 4  # of scales

Vectors = list[Value]
Levels = Callable[[int, int], Value]  # of one word's part, for one of a piece's vectors


class _Piece(NamedTuple):
    """Some vectors of a panel's rows, in one run."""

    panel: Value
    results: Row  # the panel's
    first_row: Value
    rows: range  # the first of each vector, counted from `first_row`
    run: Value
    words: Value  # of each row
    codes: Pointer
    zeros: Vectors  # as the arithmetic takes them. They are None for a coding without any


class _Token(NamedTuple):
    """One token's share of a tile."""

    x: StagedRun
    sums: Vectors
    results: Row


class _Share(NamedTuple):
    """The tokens of a block that one kind of tile takes."""

    tile: Tile
    first: Value
    end: Value


class _Prefetcher:
    """Fetches memory at an even pace: `step` bytes in every so many `turns`."""

    def __init__(self, start: Pointer, step: int, turns: Value = 1) -> None:
        self._next, self._lines = start.held(), -(-step // LINE_BYTES)
        self._pace = ir.variable(ir.quotient(ir.i64(turns) + (-(-step // self._lines) - 1), turns))

    def move_to(self, start: Pointer) -> None:
        ir.assign(self._next.offset, start.offset)

    def fetch(self) -> None:
        for _ in range(self._lines):
            self._next.prefetch()
            self.move_to(self._next + self._pace)


def write(kernel: Kernel, format: Format, schedule: Schedule) -> list[Any]:
    _Product(kernel, format, schedule).write()
    blocks = combine("max", Expression("block_count"), ceil_div(Expression("rows"), BLOCK_TOKENS))
    return ["panels", blocks]


class _Product:
    def __init__(self, kernel: Kernel, format: Format, schedule: Schedule) -> None:
        self._kernel, self._format, self._lanes = kernel, format, kernel.lanes
        self._schedule, self._staging = schedule, format.staging
        operand = operands_of(kernel, signatures.matmul("", ""))
        self._rows, self._run = kernel.integer("rows"), kernel.integer("run")
        self._runs, self._words = kernel.integer("runs"), kernel.integer("words")
        self._run_words = ir.variable(ir.quotient(self._run * format.bits, 8 * WORD_BYTES))
        self._panel, block = kernel.task
        self._matrix, self._first = ir.variable(0), ir.variable(block * BLOCK_TOKENS)
        self._tokens = ir.variable(ir.minimum(self._rows - self._first, BLOCK_TOKENS))
        blocks = operand("blocks")
        with ir.when(blocks.is_given):
            for place, fact in enumerate((self._matrix, self._first, self._tokens)):
                ir.assign(fact, blocks.integer(block, place))

        self._codes, self._zeros = operand("codes"), operand("zeros")
        self._scales, self._offsets = operand("scales", *FLOATS), operand("offsets")
        self._common_zero = kernel.integer("common_zero")
        self._wants_integers = operand("y").has_type("int32")
        self._arithmetic = arithmetic_of(format, operand("table").at(self._matrix))
        self._results = new_row(kernel, BLOCK_TOKENS * PANEL_ROWS)

    def write(self) -> None:
        """With lone tokens, the first of each few tasks takes the others' panels too."""
        tile_tokens, together = self._schedule.small.tokens, self._schedule.lone_panels
        is_lone = self._tokens <= self._schedule.most_lone_tokens
        is_idle = ir.all_of(is_lone, ir.remainder(self._panel, together) != 0)
        with ir.when(ir.all_of(self._tokens > 0, ir.negation(is_idle))):
            left = self._kernel.integer("panels") - self._panel
            panels = ir.variable(ir.select(is_lone, ir.minimum(left, together), 1))
            padded = ir.select(
                is_lone, self._tokens * together, (self._tokens + tile_tokens - 1) & -tile_tokens
            )
            self._results.clear(0, padded * PANEL_ROWS, self._lanes)
            with ir.when(is_lone), ir.loop(0, self._tokens) as token:
                self._multiply_alone(token, panels)
            with ir.when(ir.negation(is_lone)):
                self._multiply_in_tiles()
            with ir.loop(0, panels) as number:
                rows = epilogue.Rows(self._matrix, self._panel + number, self._first, self._tokens)
                epilogue.write(self._kernel, self._results_of(number), rows)

    def _results_of(self, number: Value) -> Row:
        """Of one of the task's panels."""
        results: Row = self._results + number * self._tokens * PANEL_ROWS
        return results

    def _multiply_alone(self, token: Value, panels: Value) -> None:
        """The weight's last panel stands in for any that would lie beyond it."""
        prefetches = self._kernel.integer("prefetches") != 0
        homes = [
            (ir.variable(self._panel + ir.minimum(panels - 1, number)), self._results_of(number))
            for number in range(self._schedule.lone_panels)
        ]
        for pieces in self._pieces(self._format.lone_vectors, homes):
            tiles = [self._new_tile(piece, token, 1) for piece in pieces]
            with ir.loop(0, pieces[0].words) as word:
                with ir.when(prefetches):
                    for piece in pieces:
                        ahead = piece.codes + (word * _PANEL_WORD_BYTES + _PREFETCHED_BYTES)
                        for line in range(0, piece.rows.stop * WORD_BYTES, LINE_BYTES):
                            (ahead + line).prefetch()
                for piece, tile in zip(pieces, tiles, strict=True):
                    self._multiply_word(tile, word, self._decoder(piece, word))
            for piece, tile in zip(pieces, tiles, strict=True):
                self._add_tile(piece, tile, self._scales_of(piece))

    def _multiply_in_tiles(self) -> None:
        large, small = self._schedule.large, self._schedule.small
        if large is None:
            self._multiply_share(_Share(small, 0, self._tokens))
            return
        step = math.gcd(large.tokens, small.tokens)
        padded = ir.variable((self._tokens + (step - 1)) & -step)
        split = ir.variable(padded - ir.remainder(padded, large.tokens))
        for _ in range(small.tokens // step - 1):  # until the small tiles end where the tokens do
            with ir.when(ir.remainder(padded - split, small.tokens) != 0):
                ir.assign(split, ir.maximum(split - large.tokens, 0))
        shares = [_Share(large, 0, split), _Share(small, split, self._tokens)]
        if (large.vectors, large.decoding, small.decoding) == (small.vectors, SLAB, SLAB):
            self._multiply_with_slab(shares)
            return
        for share in shares:
            with ir.when(share.end > share.first):
                self._multiply_share(share)

    def _multiply_share(self, share: _Share) -> None:
        if share.tile.decoding == DIRECT:
            with ir.loop(share.first, share.end, share.tile.tokens) as token:
                self._multiply_directly(share.tile, token)
        else:
            self._multiply_with_slab([share])

    def _multiply_directly(self, shape: Tile, token: Value) -> None:
        """One tile of tokens passes over the whole panel, and fetches its next span of x too."""
        x_bytes = shape.tokens * self._staging.entry_bytes
        turns = LONGEST_RUN * self._format.bits // (8 * WORD_BYTES) * PANEL_ROWS
        turns //= shape.vectors * self._lanes  # of the innermost loop, in a span
        start = self._kernel.pointer("scratch") + (self._first + token) * self._staging.entry_bytes
        coming_x = _Prefetcher(start, -(-x_bytes // turns))
        for (piece,) in self._pieces(shape.vectors, [(self._panel, self._results)]):
            column = ir.variable(piece.run * self._run)
            with ir.when(ir.all_of(piece.first_row == 0, column & (LONGEST_RUN - 1) == 0)):
                span = ir.quotient(column, LONGEST_RUN) + 1
                coming_x.move_to(start + span * self._rows * self._staging.entry_bytes)
            coming, scales = self._coming_codes(piece, 1), self._scales_of(piece)
            tile = self._new_tile(piece, token, shape.tokens)
            with ir.loop(0, piece.words) as word:
                coming.fetch()
                coming_x.fetch()
                self._multiply_word(tile, word, self._decoder(piece, word))
            self._add_tile(piece, tile, scales)

    def _coming_codes(self, piece: _Piece, tiles: Value) -> _Prefetcher:
        """So many tiles fetch as many codes as the piece has, from further on."""
        start = self._codes.at(self._matrix, self._panel, piece.run * self._run_words)
        own = piece.first_row * self._run_words * WORD_BYTES
        return _Prefetcher(
            start + (own + _TILES_PREFETCHED_BYTES), piece.rows.stop * WORD_BYTES, tiles
        )

    def _x_after(self, piece: _Piece, first: Value, token: Value, end: Value) -> Pointer:
        """The x of the tile that starts at `token`. From `end` on, that is the next piece's."""
        ends_run = ir.all_of(token >= end, piece.first_row + piece.rows.stop == PANEL_ROWS)
        row = self._first + ir.select(token < end, token, ir.i64(first))
        run = piece.run + ir.i64(ends_run)
        return staged_run(self._kernel, self._staging, row, run).values

    def _multiply_with_slab(self, shares: list[_Share]) -> None:
        """As float32, a block's x outgrows the nearest cache, so each tile fetches the next's."""
        (_, vectors, decoding), entry_bytes = shares[0].tile, self._staging.entry_bytes
        parts, vector_bytes = self._format.parts, self._lanes * WORD_BYTES
        row_bytes = LONGEST_RUN * self._staging.element_bytes
        slab = self._kernel.shared(vectors * self._lanes * row_bytes)
        tiles = sum(
            ir.quotient(end - first + (tile.tokens - 1), tile.tokens) for tile, first, end in shares
        )

        def place(word: Value, part: int, vector: int) -> Any:
            return slab + (word * (parts * vectors) + (part * vectors + vector)) * vector_bytes

        def kept(piece: _Piece, word: Value) -> Levels:
            def keep(part: int, vector: int) -> Value:
                levels = ir.variable(decode(part, vector))
                place(word, part, vector).store(levels)
                return levels

            decode = self._decoder(piece, word)
            return keep

        def stored(piece: _Piece, word: Value) -> Levels:
            return lambda part, vector: place(word, part, vector).load("uint32", self._lanes)

        passes = [(share, stored) for share in shares]
        if decoding == FIRST:
            (share,) = shares
            second = share.first + share.tile.tokens
            passes = [(share._replace(end=second), kept), (share._replace(first=second), stored)]
        for (piece,) in self._pieces(vectors, [(self._panel, self._results)]):
            if decoding == SLAB:
                with ir.loop(0, piece.words) as word:
                    keep = kept(piece, word)
                    for part, vector in itertools.product(range(parts), range(vectors)):
                        keep(part, vector)
            coming, scales = self._coming_codes(piece, tiles), self._scales_of(piece)
            for share, levels_at in passes:
                with ir.loop(share.first, share.end, share.tile.tokens) as token:
                    count = share.tile.tokens
                    tile = self._new_tile(piece, token, count)
                    next_x = self._x_after(piece, shares[0].first, token + count, shares[-1].end)
                    with ir.loop(0, piece.words) as word:
                        coming.fetch()
                        for number in range(count if self._format.arithmetic == "float32" else 0):
                            distance = word * (parts * WORD_BYTES) + number * entry_bytes
                            (next_x + distance).prefetch()
                        self._multiply_word(tile, word, levels_at(piece, word))
                    self._add_tile(piece, tile, scales)

    def _pieces(self, vectors: int, homes: list[tuple[Value, Row]]) -> Iterator[list[_Piece]]:
        """A `for` over this is the kernel's loop over some panels, which come with their sums."""
        rows = range(0, vectors * self._lanes, self._lanes)
        with ir.loop(0, self._runs) as run, ir.loop(0, PANEL_ROWS, rows.stop) as first_row:
            word = run * self._run_words
            words = ir.minimum(self._run_words, self._words - word)
            words = ir.variable(ir.maximum(words, 1))  # which tells LLVM that no loop is empty
            pieces = []
            for panel, results in homes:
                codes = (self._codes.at(self._matrix, panel, word) + first_row * WORD_BYTES).held()
                piece = _Piece(panel, results, first_row, rows, run, words, codes, [None] * vectors)
                if self._format.coding in INTEGER_CODINGS:
                    zeros = map(self._arithmetic.zeros, self._zero_points(piece))
                    piece = piece._replace(zeros=list(map(ir.variable, zeros)))
                pieces.append(piece)
            yield pieces

    def _zero_points(self, piece: _Piece) -> Vectors:
        start = self._zeros.at(self._matrix, piece.panel, piece.run, piece.first_row).held()
        return [(start + row).load("uint8", self._lanes) for row in piece.rows]

    def _scales_of(self, piece: _Piece) -> Vectors:
        scales = [ir.variable(ir.constant(0, "float32", self._lanes)) for _ in piece.rows]
        for dtype in self._scales.each_type():
            place, size = (self._matrix, piece.panel), ir.bits_of(dtype) // 8
            start = self._scales.at(*place, piece.run, piece.first_row, dtype=dtype).held()
            for scale, row in zip(scales, piece.rows, strict=True):
                ir.assign(scale, load_floats(start + row * size, dtype, self._lanes))
            for line in range(0, piece.rows.stop * size, LINE_BYTES):
                (start + (_PREFETCHED_RUNS * PANEL_ROWS * size + line)).prefetch()
        return scales

    def _decoder(self, piece: _Piece, word: Value) -> Levels:
        start = piece.codes + word * _PANEL_WORD_BYTES
        loads = ((start + row * WORD_BYTES).load("uint32", self._lanes) for row in piece.rows)
        words = list(map(ir.variable, loads))
        return lambda part, v: self._arithmetic.levels(words[v], part, piece.zeros[v])

    def _new_tile(self, piece: _Piece, first: Value, count: int) -> list[_Token]:
        """Its tokens past the block's last are computed, but never used."""
        start = staged_run(self._kernel, self._staging, self._first + first, piece.run)
        results = Row((piece.results + (first * PANEL_ROWS + piece.first_row)).start.held())
        tile = []
        for number in range(count):
            x = StagedRun(*(pointer + self._staging.entry_bytes * number for pointer in start))
            zeros = ir.constant(0, self._arithmetic.sum_type, self._lanes)
            sums = [ir.variable(zeros) for _ in piece.rows]
            tile.append(_Token(x, sums, results + number * PANEL_ROWS))
        if self._arithmetic.keeps_zeros:
            self._start_without_zeros(piece, tile)
        return tile

    def _start_without_zeros(self, piece: _Piece, tile: list[_Token]) -> None:
        """Each sum starts at minus what the zero points will add to it."""
        for token in tile:
            for total in token.sums:
                ir.assign(total, self._spread(self._sum_of_x(token.x)))
        with ir.when(self._common_zero == 0):
            points = [ir.variable(ir.cast("int32", item)) for item in self._zero_points(piece)]
            for token in tile:
                for total, point in zip(token.sums, points, strict=True):
                    ir.assign(total, total * point)

    def _sum_of_x(self, x: StagedRun) -> Value:
        return x.sum.load(self._arithmetic.sum_type)

    def _spread(self, value: Value) -> Value:
        return ir.variable(ir.broadcast(value, self._lanes))

    def _multiply_word(self, tile: list[_Token], word: Value, levels_of: Levels) -> None:
        """Whichever are fewer, tokens or vectors, stay in registers while the others pass."""
        count, together = self._format.parts, self._arithmetic.together
        tokens, vectors = range(len(tile)), range(len(tile[0].sums))
        pairs = list(itertools.product(tokens, vectors))
        if 1 < len(tokens) < len(vectors):
            pairs.sort(key=lambda pair: pair[1])
        for first in range(0, count, together):
            parts = range(first, first + together)
            levels: dict[int, Vectors] = {}
            xs: dict[int, Vectors] = {}
            for t, v in pairs:
                if v not in levels:
                    levels[v] = [ir.variable(levels_of(part, v)) for part in parts]
                if t not in xs:
                    start = tile[t].x.values + word * (count * WORD_BYTES)
                    words = ((start + part * WORD_BYTES).load("uint32") for part in parts)
                    xs[t] = list(map(self._spread, words))
                total = tile[t].sums[v]
                ir.assign(total, self._arithmetic.dot(total, levels[v], xs[t]))

    def _add_tile(self, piece: _Piece, tile: list[_Token], scales: Vectors) -> None:
        if self._staging.is_integer:
            self._add_integers(piece, tile, scales)
            return
        for token in tile:
            self._add_products(piece, token, token.sums, scales)
        if self._format.coding in INTEGER_CODINGS:
            with ir.when(self._offsets.is_given):
                start = Row(self._offsets.at(self._matrix, piece.panel, piece.run, piece.first_row))
                offsets = [ir.variable(-start.load(row, self._lanes)) for row in piece.rows]
                for token in tile:
                    sum_of_x = self._spread(self._sum_of_x(token.x))
                    self._add_products(piece, token, offsets, [sum_of_x] * len(offsets))

    def _add_integers(self, piece: _Piece, tile: list[_Token], scales: Vectors) -> None:
        with ir.when(self._wants_integers):
            for token in tile:
                for row, total in zip(piece.rows, token.sums, strict=True):
                    old = ir.view("int32", token.results.load(row, self._lanes))
                    token.results.store(row, old + total)
        with ir.when(ir.negation(self._wants_integers)):
            for token in tile:
                x_scale = self._spread(token.x.scale.load("float32"))
                pairs = zip(token.sums, scales, strict=True)
                sums = [ir.cast("float32", total) * scale for total, scale in pairs]
                self._add_products(piece, token, sums, [x_scale] * len(sums))

    def _add_products(self, piece: _Piece, token: _Token, lefts: Vectors, rights: Vectors) -> None:
        for row, left, right in zip(piece.rows, lefts, rights, strict=True):
            token.results.store(row, ir.fma(left, right, token.results.load(row, self._lanes)))
