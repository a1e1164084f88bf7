"""A decoding block's work on the call's own tokens: it turns their heads, and puts them in place.

Queries go to shared memory. New keys and values go to the cache, and also to the ring where that
has already loaded their slots.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from precast_build.operators.attention.signature import Format
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import Place, tokens_of
from precast_build.operators.attention.templates.merging import Piece
from precast_build.operators.attention.templates.operands import Heads
from precast_build.operators.attention.templates.parameters import Parameters
from precast_build.operators.attention.templates.ring import Keys, Ring
from precast_build.operators.attention.templates.sequences import Row
from precast_build.operators.attention.templates.turning import (
    KEY,
    NOTHING,
    QUERY,
    Norm,
    Rotary,
    Team,
    team_lanes,
)
from precast_build.operators.attention.templates.warp_products import query_pitch
from precast_build.operators.attention.tiling import CHUNK_BYTES, WARP, decoding_warps
from precast_build.operators.fixed.conditions import is_given
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value


class _Job(NamedTuple):
    number: Value
    kind: Value
    place: Value
    head: Value


class Staging:
    def __init__(self, parameters: Parameters, format: Format) -> None:
        self._format, self._rotary = format, Rotary(parameters)
        self._threads = decoding_warps(format) * WARP
        self._appends = parameters.flag(is_given("new_k"))
        with parameters.rare():
            self._new = [tokens_of(parameters, name) for name in ("new_k", "new_v")]

    def start(self, piece: Piece, ring: Ring, thread: ir.Thread, queries: Value) -> None:
        """It starts the ring too: after queries that are only copied, or they would wait for it."""
        format, lanes = self._format, team_lanes(self._format.head_size)
        self._team = Team(self._rotary, format.dtype, format.head_size, lanes, thread)
        self._teams, self._queries = self._threads // lanes, queries
        with ir.when(do.is_false(self._appends)):
            self._copy_queries(piece)
        ir.ptx("cp.async.commit_group")
        ring.start()

    def finish(self, piece: Piece, keys: Keys, ring: Ring) -> None:
        with ir.when(self._appends):
            self._stage_all(piece, keys, ring)
        ir.ptx("cp.async.wait_group", ring.stages)
        ir.sync_threads(0, self._threads)

    def _query_row(self, number: Value) -> Value:
        return self._queries + number * query_pitch(self._format)

    def _copy_queries(self, piece: Piece) -> None:
        team = self._team
        stop, in_row = ir.select(team.is_inside, piece.rows, 0), team.chunk * CHUNK_BYTES
        with ir.loop("row", team.number, stop, self._teams) as number:
            row = Row.of(piece.sequence, piece.kv_head, piece.first_row + number)
            source = ir.pointer(row.address_in(piece.sequence.arguments.q) + ir.i64(in_row))
            target = ir.u32(self._query_row(number) + in_row)
            ir.ptx("cp.async.cg.shared.global", target, source, CHUNK_BYTES)

    def _stage_all(self, piece: Piece, keys: Keys, ring: Ring) -> None:
        """A *job* is one head: first the rows, and then a key and a value for each new token."""
        first_new = ir.variable("first_new", ir.maximum(keys.first, piece.sequence.place_of(0)))
        jobs = ir.variable("jobs", piece.rows + 2 * ir.maximum(keys.stop - first_new, 0))
        patches_ring = ir.all_of(first_new < keys.stop, ring.has_loaded(first_new))
        with ir.loop("first_job", 0, jobs, self._teams) as first_job:
            job = ir.variable("job", first_job + self._team.number)
            among_new = job - piece.rows
            kind = ir.select(among_new < 0, QUERY, KEY + (among_new & 1))
            kind = self._team.own_kind(ir.select(job < jobs, kind, NOTHING))
            row = Row.of(piece.sequence, piece.kv_head, piece.first_row + job)
            places = piece.sequence.place_of(row.query), first_new + (among_new >> 1)
            place = ir.variable("place", ir.select(among_new < 0, *places))
            head = ir.variable("head", ir.select(among_new < 0, row.head, piece.kv_head))
            self._do_job(piece, ring, _Job(job, kind, place, head), patches_ring)

    def _do_job(self, piece: Piece, ring: Ring, job: _Job, patches_ring: Value) -> None:
        """It does all that it can before it waits for the previous kernel."""
        format, team, sequence = self._format, self._team, piece.sequence
        arguments, cache = sequence.arguments, sequence.arguments.cache
        is_new, is_value = ir.all_of(job.kind > QUERY, job.kind < NOTHING), job.kind > KEY
        target = Place(arguments, sequence.number, job.place, is_new)
        weights = team.load_weights(job.kind, job.head)
        angles = team.angles(ir.variable("position", ir.maximum(job.place - sequence.start, 0)))
        scale = None
        if format.has_fp8_cache:
            scales = cache.v_scale.load(piece.kv_head), cache.k_scale.load(piece.kv_head)
            scale = ir.select(is_value, *scales)
        array = Heads.chosen(job.kind, [arguments.q, *self._new])
        token = ir.variable("token", sequence.first_token + job.place - sequence.place_of(0))
        source, half = array.at(sequence.number, token, job.head), cache.half(is_value)
        in_ring = ring.address_of(job.place, is_value, team.chunk * (8 * format.cache_bytes))

        do.await_previous_kernel()
        head = team.load(job.kind, source)
        page = target.page()
        in_cache = half.at(page, target.offset, job.head)
        with ir.when(self._rotary.is_given):
            squares = partial(team.token_squares, job.kind, array, sequence.number, token)
            team.turn(head, angles, lambda: Norm(weights, squares()))
        with ir.when(ir.equal(job.kind, QUERY)):
            team.store("shared", self._query_row(job.number), head.words)
        with ir.when(patches_ring):  # What the slots held before must have arrived.
            ir.ptx("cp.async.wait_group", 0)
            ir.sync_threads(0, self._threads)
        with ir.when(cache.has(page)):
            stored = team.stored_words(head.words, format.cache, scale)
            team.store("global", in_cache, stored)
            with ir.when(ring.has_loaded(job.place)):
                ir.store("shared", in_ring, stored)
