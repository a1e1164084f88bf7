"""The kernel that multiplies one panel of a weight by one block of staged tokens.

A lone token meets each word of codes as it is decoded. More tokens share a *slab*: the levels of
one run, which are decoded once. Both ways add the same terms in the same order, so a result depends
neither on its batch nor on the threads.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from precast_build.operators.cpu import epilogue, signatures
from precast_build.operators.cpu.arithmetic import arithmetic_of
from precast_build.operators.cpu.formats import WORD_BYTES, Format
from precast_build.operators.cpu.operands import operands_of
from precast_build.spec.cpu import BLOCK_TOKENS, INTEGER_CODINGS, LONGEST_RUN, PANEL_ROWS
from precast_build.spec.expression import Expression, ceil_div, combine
from precast_build.targets.cpu import ir
from precast_build.targets.cpu.arrays import FLOATS, Row, load_floats, new_row
from precast_build.targets.cpu.ir import LINE_BYTES, Kernel, Pointer, Value

_PANEL_WORD_BYTES = PANEL_ROWS * WORD_BYTES  # one word of each of a panel's rows
_PREFETCHED_BYTES = 4096  # how far ahead of a lone token's reads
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

    entry: Pointer
    sums: Vectors
    results: Row


def write(kernel: Kernel, format: Format) -> list[Any]:
    _Product(kernel, format).write()
    blocks = combine("max", Expression("block_count"), ceil_div(Expression("rows"), BLOCK_TOKENS))
    return ["panels", blocks]


class _Product:
    def __init__(self, kernel: Kernel, format: Format) -> None:
        self._kernel, self._format, self._lanes = kernel, format, kernel.lanes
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
        self._common_zero = ir.cast("int32", kernel.integer("common_zero"))
        self._wants_integers = operand("y").has_type("int32")
        self._arithmetic = arithmetic_of(format, operand("table").at(self._matrix))
        self._staged, self._staging = kernel.pointer("scratch"), format.staging
        self._entry_bytes = ir.variable(self._staging.entry_bytes(self._run))
        self._results = new_row(kernel, BLOCK_TOKENS * PANEL_ROWS)

    def write(self) -> None:
        """With lone tokens, the first of each few tasks takes the others' panels too."""
        (tile_tokens, _), together = self._format.tile, self._format.lone_panels
        is_lone = self._tokens <= self._format.most_lone_tokens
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
                self._multiply_in_slabs()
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
            for number in range(self._format.lone_panels)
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

    def _multiply_in_slabs(self) -> None:
        """While one run is multiplied, the codes of the next are fetched at an even pace."""
        tile_tokens, vectors = self._format.tile
        parts, vector_bytes = self._format.parts, self._lanes * WORD_BYTES
        row_bytes = LONGEST_RUN * self._staging.element_bytes
        slab = self._kernel.shared(vectors * self._lanes * row_bytes)
        lines = vectors * vector_bytes // LINE_BYTES
        tiles = ir.quotient(self._tokens + (tile_tokens - 1), tile_tokens)
        pace = ir.variable(ir.quotient(LINE_BYTES + tiles - 1, tiles))

        def place(word: Value, part: int, vector: int) -> Any:
            return slab + (word * (parts * vectors) + (part * vectors + vector)) * vector_bytes

        def decoded(piece: _Piece, word: Value) -> Levels:
            def keep(part: int, vector: int) -> Value:
                levels = ir.variable(decode(part, vector))
                place(word, part, vector).store(levels)
                return levels

            decode = self._decoder(piece, word)
            return keep

        def stored(piece: _Piece, word: Value) -> Levels:
            return lambda part, vector: place(word, part, vector).load("uint32", self._lanes)

        for (piece,) in self._pieces(vectors, [(self._panel, self._results)]):
            if self._format.decodes_in_tile:
                passes = [(0, tile_tokens, decoded), (tile_tokens, self._tokens, stored)]
            else:
                passes = [(0, self._tokens, stored)]
                with ir.loop(0, piece.words) as word:
                    keep = decoded(piece, word)
                    for part, vector in itertools.product(range(parts), range(vectors)):
                        keep(part, vector)
            scales = self._scales_of(piece)
            next_run = self._codes.at(self._matrix, self._panel, (piece.run + 1) * self._run_words)
            coming = (next_run + piece.first_row * self._run_words * WORD_BYTES).held()
            for first, end, levels_at in passes:
                with ir.loop(first, end, tile_tokens) as token:
                    tile = self._new_tile(piece, token, tile_tokens)
                    with ir.loop(0, piece.words) as word:
                        for _ in range(lines):
                            coming.prefetch()
                            ir.assign(coming.offset, coming.offset + pace)
                        self._multiply_word(tile, word, levels_at(piece, word))
                    self._add_tile(piece, tile, scales)

    def _pieces(self, vectors: int, homes: list[tuple[Value, Row]]) -> Iterator[list[_Piece]]:
        """A `for` over this is the kernel's loop over some panels, which come with their sums."""
        rows = range(0, vectors * self._lanes, self._lanes)
        with ir.loop(0, self._runs) as run, ir.loop(0, PANEL_ROWS, rows.stop) as first_row:
            word = run * self._run_words
            words = ir.variable(ir.minimum(self._run_words, self._words - word))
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
        start = self._staged + (piece.run * self._rows + self._first + first) * self._entry_bytes
        results = Row((piece.results + (first * PANEL_ROWS + piece.first_row)).start.held())
        tile = []
        for number in range(count):
            entry = (start + self._entry_bytes * number).held()
            total = ir.constant(0, self._arithmetic.sum_type)
            if self._arithmetic.keeps_zeros:
                total = -self._common_zero * self._sum_of_x(entry)
            sums = [ir.variable(ir.broadcast(total, self._lanes)) for _ in piece.rows]
            tile.append(_Token(entry, sums, results + number * PANEL_ROWS))
        return tile

    def _sum_of_x(self, entry: Pointer) -> Value:
        return (entry + self._staging.sum_offset(self._run)).load(self._arithmetic.sum_type)

    def _spread(self, value: Value) -> Value:
        return ir.variable(ir.broadcast(value, self._lanes))

    def _multiply_word(self, tile: list[_Token], word: Value, levels_of: Levels) -> None:
        count, together = self._format.parts, self._arithmetic.together
        vectors = range(len(tile[0].sums))
        for parts in (range(first, first + together) for first in range(0, count, together)):
            levels = [[ir.variable(levels_of(part, v)) for part in parts] for v in vectors]
            for token in tile:
                start = token.entry + word * (count * WORD_BYTES)
                xs = [self._spread((start + part * WORD_BYTES).load("uint32")) for part in parts]
                for total, own in zip(token.sums, levels, strict=True):
                    ir.assign(total, self._arithmetic.dot(total, own, xs))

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
                    sum_of_x = self._spread(self._sum_of_x(token.entry))
                    self._add_products(piece, token, offsets, [sum_of_x] * len(offsets))

    def _add_integers(self, piece: _Piece, tile: list[_Token], scales: Vectors) -> None:
        if self._arithmetic.keeps_zeros:
            with ir.when(self._common_zero == 0):
                points = [ir.variable(ir.cast("int32", item)) for item in self._zero_points(piece)]
                for token in tile:
                    sum_of_x = self._spread(self._sum_of_x(token.entry))
                    for total, point in zip(token.sums, points, strict=True):
                        ir.assign(total, total - point * sum_of_x)
        with ir.when(self._wants_integers):
            for token in tile:
                for row, total in zip(piece.rows, token.sums, strict=True):
                    old = ir.view("int32", token.results.load(row, self._lanes))
                    token.results.store(row, old + total)
        with ir.when(ir.negation(self._wants_integers)):
            for token in tile:
                place = token.entry + self._staging.scale_offset(self._run)
                x_scale = self._spread(place.load("float32"))
                pairs = zip(token.sums, scales, strict=True)
                sums = [ir.cast("float32", total) * scale for total, scale in pairs]
                self._add_products(piece, token, sums, [x_scale] * len(sums))

    def _add_products(self, piece: _Piece, token: _Token, lefts: Vectors, rights: Vectors) -> None:
        for row, left, right in zip(piece.rows, lefts, rights, strict=True):
            token.results.store(row, ir.fma(left, right, token.results.load(row, self._lanes)))
