"""The kernels that turn whole tokens and store them in the cache, for `rope` and for appending.

A block does all the heads of a token. It is one kernel for every head size and type of cache.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from precast_build.operators.attention.signature import FP8_CACHES
from precast_build.operators.attention.templates import instructions as do
from precast_build.operators.attention.templates.arguments import (
    Arguments,
    Cache,
    Place,
    tokens_of,
)
from precast_build.operators.attention.templates.operands import (
    Heads,
    Indices,
    byte_strides,
)
from precast_build.operators.attention.templates.parameters import Parameters
from precast_build.operators.attention.templates.sequences import Scan
from precast_build.operators.attention.templates.turning import (
    KEY,
    NOTHING,
    QUERY,
    VALUE,
    Head,
    Norm,
    Rotary,
    Team,
    team_lanes,
)
from precast_build.operators.attention.tiling import FAR
from precast_build.spec.dtypes import DTYPE_CODES
from precast_build.spec.expression import Expression, ceil_div, combine
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_THREADS = 128
_HEADS_AT_ONCE = {QUERY: 4, KEY: 1, VALUE: 1}  # that a team loads in one round


@dataclass
class _Token:
    outer: Value
    number: Value
    position: Callable[[], Value]  # These two are called once the token's loads have started.
    slot: Callable[[], tuple[Value, Value]]  # its page and its offset


class _Storing:
    def __init__(
        self,
        parameters: Parameters,
        dtype: str,
        cache: Cache,
        sources: list[Heads],
        targets: list[Heads],
    ) -> None:
        """`sources` are q, k and v. `targets` take the turned q, and k if there are two."""
        self._dtype, self._cache, self._sources, self._targets = dtype, cache, sources, targets
        self._rotary = Rotary(parameters)
        self._head_size = parameters.integer("head_size")
        self._lanes = parameters.integer("lanes", team_lanes(Expression("head_size")))
        teams = _THREADS // team_lanes(Expression("head_size"))
        self._teams = parameters.integer("teams", teams)
        of_queries = ceil_div(Expression("q_count"), teams * _HEADS_AT_ONCE[QUERY])
        rounds = combine("max", of_queries, ceil_div(Expression("k_count"), teams))
        self._rounds = parameters.integer("rounds", rounds)
        self._cache_type = parameters.integer("cache_type")
        self._counts = [parameters.integer(f"{name}_count") for name in "qkv"]  # of heads
        self.blocks = parameters.integer("blocks")

    def enter(self, kernel: ir.Function, resident_blocks: int, streams: bool) -> ir.Thread:
        thread = kernel.enter([self.blocks], _THREADS, resident_blocks=resident_blocks)
        self._team = Team(self._rotary, self._dtype, self._head_size, self._lanes, thread, streams)
        do.await_previous_kernel()
        return thread

    def do_token(self, token: _Token) -> None:
        team, counts = self._team, self._counts
        outer, number = token.outer, token.number
        squares = [ir.variable("squares", ir.cast("float64", 0), "float64") for _ in range(2)]
        with ir.when(ir.maximum(*self._rotary.widths) > self._head_size):
            for kind, source in zip((QUERY, KEY), self._sources, strict=False):
                ir.assign(squares[kind], team.token_squares(kind, source, outer, number))
            ir.sync_threads(0, _THREADS)  # All have read the token before any head is replaced.
        with ir.loop("round", 0, self._rounds) as round:
            loaded = []
            for kind, at_once in _HEADS_AT_ONCE.items():
                for turn in range(at_once):
                    head = (round * at_once + turn) * self._teams + team.number
                    head = ir.variable("head", head)
                    own_kind = team.own_kind(ir.select(head < counts[kind], kind, NOTHING))
                    address = self._sources[kind].at(outer, number, head)
                    loaded.append((kind, head, team.load(own_kind, address)))
            angles, (page, offset) = team.angles(token.position()), token.slot()
            for kind, head, item in loaded:
                exists = item.kind < NOTHING
                if kind != VALUE:
                    with ir.when(ir.all_of(self._rotary.is_given, ir.in_any_lane(exists))):
                        team.turn(item, angles, partial(self._norm, item, head, squares[kind]))
                if kind < len(self._targets):
                    with ir.when(exists):
                        team.store(
                            "global", self._targets[kind].at(outer, number, head), item.words
                        )
                if kind != QUERY:
                    with ir.when(ir.all_of(exists, self._cache.has(page))):
                        self._store(item, kind, head, page, offset)

    def _norm(self, item: Head, head: Value, token_squares: Value) -> Norm:
        return Norm(self._team.load_weights(item.kind, head), token_squares)

    def _store(self, item: Head, kind: int, head: Value, page: Value, offset: Value) -> None:
        team, cache = self._team, self._cache
        address = (cache.values if kind == VALUE else cache.keys).at(page, offset, head)
        with ir.when(ir.equal(self._cache_type, DTYPE_CODES[self._dtype])):
            team.store("global", address, item.words)
        for name in FP8_CACHES:
            with ir.when(ir.equal(self._cache_type, DTYPE_CODES[name])):
                scale = (cache.v_scale if kind == VALUE else cache.k_scale).load(head)
                team.store("global", address, team.stored_words(item.words, name, scale))


def rope_kernel(kernel: ir.Function, dtype: str) -> None:
    parameters = Parameters(kernel)
    sources = [Heads.declare(parameters, name, [0, *byte_strides(name, axes=2)]) for name in "qkv"]
    cache = Cache(parameters, ("k_cache", "v_cache"), Expression("cache_bytes"))
    positions, slots = Indices(parameters, "positions"), Indices(parameters, "slots")
    storing = _Storing(parameters, dtype, cache, sources, targets=sources[:2])
    (number,) = storing.enter(kernel, resident_blocks=6, streams=True).block
    position, slot = (array.fetch(number, otherwise=FAR) for array in (positions, slots))

    def find_slot() -> tuple[Value, Value]:
        value = slots.value(slot)
        page, offset = cache.page_size.divide(value)
        return ir.variable("page", ir.select(ir.all_of(value >= 0, value < FAR), page, FAR)), offset

    storing.do_token(_Token(0, number, lambda: positions.value(position), find_slot))


def appending_kernel(kernel: ir.Function, dtype: str) -> None:
    """It leaves the turned queries in the place of the results, where attention then reads them."""
    parameters = Parameters(kernel)
    arguments = Arguments(parameters, Expression("cache_bytes"))
    sources = [arguments.q, tokens_of(parameters, "new_k"), tokens_of(parameters, "new_v")]
    storing = _Storing(parameters, dtype, arguments.cache, sources, targets=[arguments.y])
    thread = storing.enter(kernel, resident_blocks=4, streams=False)
    scan = Scan(arguments, thread.lane, lambda sequence: sequence.queries)
    unit = ir.variable("unit", thread.block[0])
    with ir.count_while("turn", ir.any_of(unit < scan.total, scan.has_more())):
        sequence, query = scan.find(unit)
        with ir.when(unit < scan.total):
            place = ir.variable("place", sequence.place_of(query))
            target = Place(arguments, sequence.number, place, sequence.holds(place))
            position = ir.maximum(place - sequence.start, 0)
            token = _Token(
                sequence.number,
                sequence.first_token + query,
                position=lambda: position,
                slot=lambda: (target.page(), target.offset),
            )
            storing.do_token(token)
        ir.assign(unit, unit + storing.blocks)
