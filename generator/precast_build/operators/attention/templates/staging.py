"""A decoding block's work on the call's own tokens: it turns their heads, and puts them in place.

Queries go to shared memory. New keys and values go to the cache, and also to the ring where that
has already been filled around them.
"""

from __future__ import annotations

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Place, tokens_of
from precast_build.operators.attention.templates.merging import Piece
from precast_build.operators.attention.templates.ring import Keys, Ring
from precast_build.operators.attention.templates.sequences import Row
from precast_build.operators.attention.templates.turning import (
    KEY,
    NOTHING,
    QUERY,
    VALUE,
    Rotary,
    Team,
    team_lanes,
)
from precast_build.operators.attention.templates.warp_products import query_pitch
from precast_build.operators.attention.tiling import FAR, WARP, decoding_warps
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value


class Staging:
    def __init__(self, kernel: ir.Function, format: Format) -> None:
        self._format, self._rotary = format, Rotary(kernel)
        self._new_k, self._new_v = tokens_of(kernel, "new_k"), tokens_of(kernel, "new_v")

    def enter(self, thread: ir.Thread, queries: Value) -> None:
        format, lanes = self._format, team_lanes(self._format.head_size)
        self._team = Team(self._rotary, format.dtype, format.head_size, lanes, thread)
        self._teams, self._queries = decoding_warps(format) * WARP // lanes, queries

    def first_new(self, piece: Piece, keys: Keys) -> Value:
        """The place of the piece's first key that the call brings."""
        first = ir.maximum(keys.first, piece.sequence.place_of(0))
        return ir.variable("first_new", ir.select(self._new_k.address > 0, first, FAR))

    def run(self, piece: Piece, keys: Keys, ring: Ring) -> None:
        """A *job* is one head: first the rows, and then a key and a value for each new token."""
        first_new = self.first_new(piece, keys)
        jobs = ir.variable("jobs", piece.rows + 2 * ir.maximum(keys.stop - first_new, 0))
        with ir.loop("first_job", 0, jobs, self._teams) as first_job:
            job = ir.variable("job", first_job + self._team.number)
            among_new = job - piece.rows
            kind = ir.select(among_new < 0, QUERY, KEY + (among_new & 1))
            kind = self._team.own_kind(ir.select(job < jobs, kind, NOTHING))
            row = Row.of(piece.sequence, piece.kv_head, piece.first_row + job)
            places = piece.sequence.place_of(row.query), first_new + (among_new >> 1)
            place = ir.variable("place", ir.select(among_new < 0, *places))
            head = ir.variable("head", ir.select(among_new < 0, row.head, piece.kv_head))
            self._do_job(piece, ring, job, kind, place, head)

    def _do_job(
        self, piece: Piece, ring: Ring, job: Value, kind: Value, place: Value, head: Value
    ) -> None:
        format, team, sequence = self._format, self._team, piece.sequence
        arguments, is_value = sequence.arguments, ir.equal(kind, VALUE)
        token = sequence.first_token + place - sequence.place_of(0)
        arrays = (arguments.q, self._new_k, self._new_v)
        first_head = ir.choose(kind, [item.at(sequence.number, token, 0) for item in arrays])
        first_head = ir.variable("first_head", first_head, "int64")
        head_stride = ir.choose(kind, [item.strides[2] for item in arrays])
        source = ir.variable("source", first_head + ir.i64(head) * head_stride, "int64")
        target = Place(arguments, sequence.number, place, ir.all_of(kind > QUERY, kind < NOTHING))
        is_in_ring, in_ring = ring.chunk_of(place, is_value, team.chunk * (8 * format.cache_bytes))
        scale = None
        if format.has_fp8_cache:
            cache = arguments.cache
            scale = ir.select(is_value, cache.v_scale.load(head), cache.k_scale.load(head))

        def load_turned() -> None:
            weights = team.load_weights(kind, head)
            angles = team.angles(ir.variable("position", ir.maximum(place - sequence.start, 0)))
            do.await_previous_kernel()
            loaded = team.load(kind, source)
            team.turn(loaded, weights, angles, team.token_squares(kind, first_head, head_stride))
            ir.assign_all(words, loaded.words)

        def load_plain() -> None:
            do.await_previous_kernel()
            ir.assign_all(words, team.load(kind, source).words)

        words = ir.registers("words", 4)
        ir.either(self._rotary.turned > 0, load_turned, load_plain)
        with ir.when(ir.equal(kind, QUERY)):
            team.store("shared", self._queries + job * query_pitch(format), words)
        with ir.when(ir.all_of(kind > QUERY, kind < NOTHING)):
            address = target.address(is_value, head)
            with ir.when(address > 0):
                stored = team.stored_words(words, format.cache, scale)
                team.store("global", address, stored)
                with ir.when(is_in_ring):
                    ir.store("shared", in_ring, stored)
