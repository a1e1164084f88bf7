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
    Rotary,
    Team,
    team_lanes,
)
from precast_build.operators.attention.tiling import FAR
from precast_build.spec.dtypes import DTYPE_CODES
from precast_build.spec.expression import Expression
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_THREADS = 256
_HEADS_AT_ONCE = 3  # for each team, which keeps enough loads on their way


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
        self._teams = parameters.integer("teams", _THREADS // team_lanes(Expression("head_size")))
        self._cache_type = parameters.integer("cache_type")
        self._counts = [parameters.integer(f"{name}_count") for name in "qkv"]  # of heads
        self.blocks = parameters.integer("blocks")

    def enter(self, kernel: ir.Function, resident_blocks: int) -> ir.Thread:
        thread = kernel.enter([self.blocks], _THREADS, resident_blocks=resident_blocks)
        self._team = Team(self._rotary, self._dtype, self._head_size, self._lanes, thread)
        do.await_previous_kernel()
        return thread

    def do_token(self, token: _Token) -> None:
        team, counts = self._team, self._counts
        outer, number = token.outer, token.number
        squares = do.floats("squares", 2, 0)
        with ir.when(ir.maximum(*self._rotary.widths) > self._head_size):
            for kind, source in zip((QUERY, KEY), self._sources, strict=False):
                ir.assign(squares[kind], team.token_squares(kind, source, outer, number))
            ir.sync_threads(0, _THREADS)  # All have read the token before any head is replaced.
        ends = [counts[0], counts[0] + counts[1], sum(counts)]
        with ir.loop("first", 0, ends[-1], self._teams * _HEADS_AT_ONCE) as first:
            loaded = []
            for turn in range(_HEADS_AT_ONCE):
                job = first + team.number + turn * self._teams
                kind = ir.variable("kind", sum(ir.select(job >= end, 1, 0) for end in ends))
                head = ir.variable("head", job - ir.choose(kind, [0, *ends[:2]]))
                address = Heads.chosen(kind, self._sources).at(outer, number, head)
                loaded.append((team.load(team.own_kind(kind), address), head))
            angles, slot = team.angles(token.position()), token.slot()
            for item, head in loaded:
                with ir.when(do.in_any_lane(item.kind < VALUE)):
                    weights = team.load_weights(item.kind, head)
                    team.turn(item, weights, angles, partial(ir.choose, item.kind, squares))
                self._store(item, head, token, *slot)

    def _store(self, item: Head, head: Value, token: _Token, page: Value, offset: Value) -> None:
        team, cache = self._team, self._cache
        for kind, target in enumerate(self._targets):
            with ir.when(ir.equal(item.kind, kind)):
                team.store("global", target.at(token.outer, token.number, head), item.words)
        with ir.when(ir.all_of(item.kind > QUERY, item.kind < NOTHING, cache.has(page))):
            is_value = ir.equal(item.kind, VALUE)
            address = cache.half(is_value).at(page, offset, head)
            with ir.when(ir.equal(self._cache_type, DTYPE_CODES[self._dtype])):
                team.store("global", address, item.words)
            for name in FP8_CACHES:
                with ir.when(ir.equal(self._cache_type, DTYPE_CODES[name])):
                    scale = ir.select(is_value, cache.v_scale.load(head), cache.k_scale.load(head))
                    team.store("global", address, team.stored_words(item.words, name, scale))


def rope_kernel(kernel: ir.Function, dtype: str) -> None:
    parameters = Parameters(kernel)
    sources = [Heads.declare(parameters, name, [0, *byte_strides(name, axes=2)]) for name in "qkv"]
    cache = Cache(parameters, ("k_cache", "v_cache"), Expression("cache_bytes"))
    positions, slots = Indices(parameters, "positions"), Indices(parameters, "slots")
    storing = _Storing(parameters, dtype, cache, sources, targets=sources[:2])
    (number,) = storing.enter(kernel, resident_blocks=3).block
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
    thread = storing.enter(kernel, resident_blocks=2)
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
