"""What both kernels of sampling know of a row: its settings, its tokens, and their summaries."""

from __future__ import annotations

import functools
from typing import NamedTuple

from precast_build.operators.decoder.sizes import CHUNK, DRAW_BYTES, RUN, TOP_BYTES, WARP
from precast_build.operators.decoder.templates import floats
from precast_build.operators.decoder.templates.noise import Noise
from precast_build.operators.decoder.templates.rows import Row
from precast_build.operators.decoder.templates.teams import warp_largest
from precast_build.spec.dtypes import DTYPE_CODES, FLOAT_RESULTS, OPERAND_BYTES
from precast_build.spec.expression import ceil_div
from precast_build.targets.cuda import ir, numbers
from precast_build.targets.cuda.ir import Value

_FLOAT_SETTINGS = ("temperature", "top_p", "repetition_penalty")
_INTEGER_SETTINGS = ("top_k", "seed", "counter")
_COLDEST = 2.0**-126  # whose reciprocal is finite


def joined(high: Value, low: Value) -> Value:
    return ir.cast("uint64", high) << ir.u64(32) | ir.cast("uint64", low)


def _first_largest(values: list[Value]) -> tuple[Value, Value]:
    """The value and its index."""
    largest, index = functools.reduce(floats.larger, values), ir.i32(len(values) - 1)
    for at in reversed(range(len(values) - 1)):
        index = ir.select(values[at] >= largest, at, index)
    return largest, ir.variable("index", index)


class Token(NamedTuple):
    key: Value  # of its logit
    place: Value  # the complement of its id, so that the lower id is ahead

    @property
    def standing(self) -> Value:
        """No two tokens have the same, and the likeliest has the highest."""
        return joined(self.key, self.place)


class Draw(NamedTuple):
    """A token with its noisy score. The largest wins, and one of all zeros is no token."""

    score: Value  # as a key
    place: Value
    key: Value

    @classmethod
    def none(cls) -> Draw:
        return cls(*(ir.variable("draw", ir.u32(0), "uint32") for _ in cls._fields))

    @property
    def token(self) -> Token:
        return Token(self.key, self.place)

    def take_if_better(self, other: Draw, may_win: Value) -> None:
        is_better = joined(other.score, other.place) > joined(self.score, self.place)
        with ir.when(ir.all_of(may_win, is_better)):
            ir.assign_all(self, other)


class Arguments:
    def __init__(self, kernel: ir.Function) -> None:
        self.vocabulary = kernel.parameter("vocabulary", "int32")
        self.dtype = kernel.parameter("dtype", "int32")
        self.logits, self.seen = (
            [kernel.parameter(name + part) for part in ("", "_row_stride", "_column_stride")]
            for name in ("logits", "seen")
        )
        self.tops, self.draws = kernel.parameter("tops"), kernel.parameter("draws")
        self.numbers = {name: kernel.parameter(name, "float32") for name in _FLOAT_SETTINGS}
        self.numbers |= {name: kernel.parameter(name) for name in _INTEGER_SETTINGS}
        self.arrays = {name: kernel.parameter(f"row_{name}") for name in self.numbers}
        self.wide_arrays = {n: kernel.parameter(f"wide_row_{n}") for n in ("top_k", "counter")}
        self.chunks = ceil_div(self.vocabulary, CHUNK)


class Logits:
    """One row. A warp works on a chunk, and each of its lanes on a run."""

    def __init__(self, arguments: Arguments, row: Value, lane: Value) -> None:
        self._arguments, self._row, self._lane = arguments, ir.i64(row), lane
        self._first_chunk = ir.variable(
            "first_chunk", self._row * ir.i64(arguments.chunks), "int64"
        )
        self._temperature = self.float_setting("temperature")
        self._penalty = self.float_setting("repetition_penalty")
        self._seed, self._counter = self.integer_setting("seed"), self.integer_setting("counter")

    def float_setting(self, name: str) -> Value:
        value = floats.variable(name, self._arguments.numbers[name])
        self._read_own(value, self._arguments.arrays[name], "f32")
        return value

    def integer_setting(self, name: str) -> Value:
        arguments = self._arguments
        value = ir.variable(name, arguments.numbers[name], "int64")
        if name in arguments.wide_arrays:
            self._read_own(value, arguments.arrays[name], "s32")
        self._read_own(value, arguments.wide_arrays.get(name, arguments.arrays[name]), "s64")
        return value

    def _read_own(self, value: Value, array: Value, ptx_type: str) -> None:
        with ir.when(array > 0):
            address = array + self._row * (int(ptx_type[1:]) // 8)
            ir.ptx(f"ld.global.{ptx_type}", value, ir.pointer(address))

    def is_random(self) -> Value:
        return floats.larger(self._temperature, 0) > ir.f32(0)

    def prepare_to_draw(self) -> None:
        """The methods that take a `top` need this first."""
        self._sharpness = floats.divide(floats.LOG2_E, floats.larger(self._temperature, _COLDEST))
        stream = ir.select(self._arguments.arrays["seed"] > 0, ir.i64(0), self._row)
        self._noise = Noise(self._seed, stream, self._counter)

    def load(self, chunk: Value) -> list[Value]:
        """The lane's logits after the penalty. NaN and the row's padding are minus infinity."""
        arguments, run = self._arguments, self._run(chunk)
        values, seen = ir.registers("logits", RUN, "float32"), ir.registers("seen", 2)
        ir.assign_all(seen, [ir.u32(0)] * 2)
        with ir.when(arguments.seen[0] > 0):
            ir.assign_all(seen, self._row_of(arguments.seen, 1).load(run))
        for dtype in FLOAT_RESULTS:
            with ir.when(ir.equal(arguments.dtype, DTYPE_CODES[dtype])):
                words = self._row_of(arguments.logits, OPERAND_BYTES[dtype]).load(run)
                ir.assign_all(values, floats.unpacked(dtype, words))
        with ir.when(seen[0] | seen[1] > ir.u32(0)):
            for index, value in enumerate(values):
                with ir.when(seen[index // 4] & ir.u32(0xFF << index % 4 * 8) > ir.u32(0)):
                    self._penalize(value)
        lowest, left = floats.minus_infinity(), arguments.vocabulary - run * RUN
        return [
            floats.larger(ir.select(left > index, value, lowest), lowest)
            for index, value in enumerate(values)
        ]

    def _run(self, chunk: Value) -> Value:
        return ir.variable("run", chunk * WARP + self._lane)

    def _row_of(self, array: list[Value], element_bytes: int) -> Row:
        address, row_stride, column_stride = array
        start = address + self._row * row_stride * element_bytes
        return Row(start, self._arguments.vocabulary, element_bytes, column_stride)

    def _penalize(self, value: Value) -> None:
        ir.either(
            value > ir.f32(0),
            lambda: ir.assign(value, floats.divide(value, self._penalty)),
            lambda: ir.assign(value, floats.multiply(value, self._penalty)),
        )

    def tokens(self, chunk: Value, values: list[Value]) -> list[Token]:
        first = self._run(chunk) * RUN
        return [Token(floats.key_of(value), ~ir.u32(first + at)) for at, value in enumerate(values)]

    def likeliest(self, chunk: Value, values: list[Value]) -> Token:
        """Of the whole chunk."""
        largest, index = _first_largest(values)
        return Token(*warp_largest(Token(floats.key_of(largest), self._place(chunk, index))))

    def _place(self, chunk: Value, index: Value) -> Value:
        return ir.variable("place", ~ir.u32(self._run(chunk) * RUN + index), "uint32")

    def exponent(self, value: Value, top: Value) -> Value:
        """The logarithm, to base 2, of a token's chance over that of one whose logit is `top`."""
        scaled = floats.multiply(floats.subtract(value, top), self._sharpness)
        return floats.larger(scaled, floats.minus_infinity())

    def draw(self, chunk: Value, values: list[Value], top: Value, floor: Value = None) -> Draw:
        """The winner of the chunk's tokens that stand at `floor` or above, scored against `top`."""
        exponents = [self.exponent(value, top) for value in values]
        scores = self._noise.run_scores(self._run(chunk), exponents)
        if floor is not None:
            for score, token in zip(scores, self.tokens(chunk, values), strict=True):
                ir.assign(score, ir.select(token.standing >= floor, score, floats.minus_infinity()))
        score, index = _first_largest(scores)
        key = floats.key_of(ir.choose(index, values))
        return Draw(*warp_largest(Draw(floats.key_of(score), self._place(chunk, index), key)))

    def score(self, token: Token, top: Value) -> Value:
        return self._noise.token_score(~token.place, self.exponent(floats.value_of(token.key), top))

    def _summary(self, plane: Value, chunk: Value, size: int) -> Value:
        return plane + (self._first_chunk + ir.i64(chunk)) * size

    def store_top(self, chunk: Value, top: Token) -> None:
        ir.store("global", self._summary(self._arguments.tops, chunk, TOP_BYTES), top)

    def load_top(self, chunk: Value) -> Token:
        address = self._summary(self._arguments.tops, chunk, TOP_BYTES)
        return Token(*ir.load("global", "top", 2, address))

    def store_draw(self, chunk: Value, draw: Draw, mass: Value) -> None:
        """Both are measured against the chunk's own top."""
        address = self._summary(self._arguments.draws, chunk, DRAW_BYTES)
        ir.store("global", address, [*draw, numbers.as_bits(mass)])

    def load_draw(self, chunk: Value) -> tuple[Draw, Value]:
        address = self._summary(self._arguments.draws, chunk, DRAW_BYTES)
        *draw, mass = ir.load("global", "summary", 4, address)
        return Draw(*draw), numbers.as_float(mass)
