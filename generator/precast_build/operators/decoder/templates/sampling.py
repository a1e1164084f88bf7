"""Sampling takes two kernels. The first summarises each chunk of 256 logits, all over the GPU.

The second has a block for each row. It needs only the summaries, unless top-k or top-p applies.
Both of those keep the tokens down to some *floor*, so it then reads again just the chunks whose
likeliest token reaches that.

Top-p needs no sort. A winner is checked against the chances of the tokens ahead of it, and if those
are too many, the floor rises above it and the next best is tried.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from precast_build.operators.decoder.sizes import WARP
from precast_build.operators.decoder.templates import floats
from precast_build.operators.decoder.templates.logits import Arguments, Draw, Logits, Token
from precast_build.operators.decoder.templates.ranks import Ranks
from precast_build.operators.decoder.templates.shortlist import ENTRY_BYTES, Shortlist
from precast_build.operators.decoder.templates.teams import Team, warp_sum
from precast_build.operators.matmul.templates.overlap import await_previous_kernel
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_SUMMARY_WARPS = 8
_CHOICE_THREADS = 512
_SHARED_BYTES = _CHOICE_THREADS * ENTRY_BYTES + 3072


def summarize(may_draw: bool) -> ir.Function:
    """The kernel that cannot draw needs half the registers, and so has more loads in flight."""
    with ir.function() as kernel:
        arguments, rows = Arguments(kernel), kernel.parameter("rows", "int32")
        row_blocks = ceil_div(arguments.chunks, _SUMMARY_WARPS)
        thread = kernel.enter([rows * row_blocks], _SUMMARY_WARPS * WARP)
        row, part = ir.divide(thread.block[0], row_blocks)
        row, chunk = (
            ir.variable("row", row),
            ir.variable("chunk", part * _SUMMARY_WARPS + thread.warp),
        )
        await_previous_kernel()
        with ir.when(chunk < arguments.chunks):
            logits = Logits(arguments, row, thread.lane)
            values = logits.load(chunk)
            likeliest = logits.likeliest(chunk, values)
            with ir.when(ir.equal(thread.lane, 0)):
                logits.store_top(chunk, likeliest)
            if may_draw:
                with ir.when(logits.is_random()):
                    _summarize_draw(logits, thread, chunk, values, floats.value_of(likeliest.key))
    return kernel


def _summarize_draw(
    logits: Logits, thread: ir.Thread, chunk: Value, values: list[Value], top: Value
) -> None:
    logits.prepare_to_draw()
    chances = [floats.exp2(logits.exponent(value, top)) for value in values]
    mass, draw = warp_sum(functools.reduce(floats.add, chances)), logits.draw(chunk, values, top)
    with ir.when(ir.equal(thread.lane, 0)):
        logits.store_draw(chunk, draw, mass)


def choose() -> ir.Function:
    with ir.function() as kernel:
        arguments = Arguments(kernel)
        rows, id_bytes = (kernel.parameter(name, "int32") for name in ("rows", "id_bytes"))
        ids, id_stride = kernel.parameter("ids"), kernel.parameter("id_stride")
        thread = kernel.enter([rows], _CHOICE_THREADS, _SHARED_BYTES)
        await_previous_kernel()
        token = _Choice(arguments, thread).token()
        address = ids + ir.i64(thread.block[0]) * id_stride * ir.i64(id_bytes)
        with ir.when(ir.equal(thread.index, 0)):
            ir.either(
                ir.equal(id_bytes, 4),
                lambda: ir.store("global", address, [token]),
                lambda: ir.store("global", address, [token, ir.u32(0)]),
            )
    return kernel


class _Choice:
    def __init__(self, arguments: Arguments, thread: ir.Thread) -> None:
        self._thread = thread
        self._chunks, self._vocabulary = arguments.chunks, arguments.vocabulary
        self._team = Team(thread, ir.i32(_CHOICE_THREADS), _SHARED_BYTES)
        self._logits = Logits(arguments, thread.block[0], thread.lane)

    def token(self) -> Value:
        logits = self._logits
        top_k, top_p = logits.integer_setting("top_k"), logits.float_setting("top_p")
        likeliest = self._likeliest()
        self._top, place = floats.value_of(likeliest.key), likeliest.place
        is_finite = ir.all_of(self._top > floats.minus_infinity(), self._top < floats.infinity())
        with ir.when(ir.all_of(logits.is_random(), is_finite)):
            logits.prepare_to_draw()
            self._floor = ir.variable("floor", ir.u64(0), "uint64")
            top_p, is_drawn = floats.smaller(top_p, 1), ir.variable("is_drawn", 0)
            with ir.when(ir.all_of(top_k > 0, top_k < ir.i64(self._vocabulary))):
                self._apply_top_k(ir.i32(top_k), top_p, place, is_drawn)
            with ir.when(ir.equal(is_drawn, 0)):
                self._draw_within(top_p, place)
        return ~place

    def _own_chunks(self) -> Iterator[Value]:
        """A loop in which each chunk has one thread."""
        with ir.loop("chunk", self._thread.index, self._chunks, _CHOICE_THREADS) as chunk:
            yield chunk

    def _shared_chunks(self, is_wanted: Callable[[Value], Value]) -> Iterator[Value]:
        """A loop in which each wanted chunk has one warp. Its lanes first look at 32 of them."""
        thread, warps = self._thread, self._team.warps
        with ir.loop("first", thread.warp, self._chunks, _CHOICE_THREADS) as first:
            own = ir.variable("own", first + thread.lane * warps)
            vote = ir.variable("vote", ir.u32(0), "uint32")
            with ir.when(own < self._chunks), ir.when(is_wanted(own)):
                ir.assign(vote, ir.u32(1) << ir.u32(thread.lane))
            lanes = ir.compute("redux_sync.or.b32", "uint32", vote, ir.u32(ir.ALL_LANES))
            with ir.count_while("turn", lanes > ir.u32(0)):
                lane = ir.compute("bfind.u32", "uint32", lanes)
                ir.assign(lanes, lanes ^ ir.u32(1) << lane)
                yield ir.variable("chunk", first + ir.i32(lane) * warps)

    def _reaches_floor(self, chunk: Value) -> Value:
        return self._logits.load_top(chunk).standing >= self._floor

    def _likeliest(self) -> Token:
        best = Token(*(ir.variable("best", ir.u32(0), "uint32") for _ in Token._fields))
        for chunk in self._own_chunks():
            top = self._logits.load_top(chunk)
            with ir.when(top.standing > best.standing):
                ir.assign_all(best, top)
        return Token(*self._team.largest(best))

    def _tokens_near_floor(self) -> Iterator[Token]:
        """A loop over the tokens of every chunk that reaches the floor."""
        for chunk in self._shared_chunks(self._reaches_floor):
            yield from self._logits.tokens(chunk, self._logits.load(chunk))

    def _apply_top_k(self, k: Value, top_p: Value, place: Value, is_drawn: Value) -> None:
        """It draws the winner's `place` from a shortlist, or else raises the floor to token k.

        The k likeliest tokens all lie in the k chunks with the likeliest tops.
        """
        logits, floor, ranks = self._logits, self._floor, Ranks(self._thread, self._team)
        with ir.when(k < self._chunks):
            ranks.raise_floor(floor, k, map(logits.load_top, self._own_chunks()))
            shortlist = Shortlist(self._thread, self._team, _CHOICE_THREADS, logits)
            with ir.when(shortlist.fill(self._tokens_near_floor(), floor, self._top)):
                ir.assign_all([place, is_drawn], [shortlist.draw(k, top_p, self._top), ir.i32(1)])
        with ir.when(ir.equal(is_drawn, 0)):
            ranks.raise_floor(floor, k, self._tokens_near_floor())

    def _draw_within(self, top_p: Value, place: Value) -> None:
        """Sets the winner's `place`. Without top-p, the first winner stands."""
        is_cut, limit = top_p < ir.f32(1), floats.variable("limit", 0)
        with ir.when(is_cut):
            ir.assign(limit, floats.multiply(top_p, self._mass()))
        is_open = ir.variable("is_open", 1)
        with ir.count_while("attempt", is_open > 0):
            winner = self._winner().token
            ir.assign_all([place, is_open], [winner.place, ir.i32(0)])
            with ir.when(is_cut):
                ir.assign(self._floor, winner.standing + ir.u64(1))
                ahead = self._mass()
                with ir.when(ir.all_of(ahead >= limit, ahead > ir.f32(0))):
                    ir.assign(is_open, ir.i32(1))

    def _lead(self, chunk: Value) -> Value:
        """What turns an exponent against the chunk's top into one against the row's."""
        return self._logits.exponent(floats.value_of(self._logits.load_top(chunk).key), self._top)

    def _mass(self) -> Value:
        """The chances of the tokens at the floor or above, where the likeliest has 1."""
        logits, mass = self._logits, floats.variable("mass", 0)

        def of_all() -> None:
            for chunk in self._own_chunks():
                _, own = logits.load_draw(chunk)
                ir.assign(mass, floats.fma(own, floats.exp2(self._lead(chunk)), mass))

        def of_some() -> None:
            for chunk in self._shared_chunks(self._reaches_floor):
                values = logits.load(chunk)
                for value, token in zip(values, logits.tokens(chunk, values), strict=True):
                    chance = floats.exp2(logits.exponent(value, self._top))
                    kept = ir.select(token.standing >= self._floor, chance, ir.f32(0))
                    ir.assign(mass, floats.add(mass, kept))

        ir.either(self._floor > ir.u64(0), of_some, of_all)
        return self._team.sum(mass)

    def _in_row(self, chunk: Value, draw: Draw) -> Draw:
        score = floats.add(floats.value_of(draw.score), self._lead(chunk))
        return draw._replace(score=floats.key_of(score))

    def _winner(self) -> Draw:
        """A chunk is drawn again only if its own winner is below the floor, but would have won."""
        logits, best = self._logits, Draw.none()
        for chunk in self._own_chunks():
            draw = self._in_row(chunk, logits.load_draw(chunk)[0])
            best.take_if_better(draw, draw.token.standing >= self._floor)
        best = Draw(*self._team.largest(best))

        def may_beat(chunk: Value) -> Value:
            draw = self._in_row(chunk, logits.load_draw(chunk)[0])
            is_lost = draw.token.standing < self._floor
            return ir.all_of(is_lost, draw.score >= best.score, self._reaches_floor(chunk))

        with ir.when(self._floor > ir.u64(0)):
            for chunk in self._shared_chunks(may_beat):
                top = floats.value_of(logits.load_top(chunk).key)
                draw = logits.draw(chunk, logits.load(chunk), top, self._floor)
                best.take_if_better(self._in_row(chunk, draw), ir.boolean(True))
            ir.assign_all(best, self._team.largest(best))
        return best
