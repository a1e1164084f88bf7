"""The Gumbel noise of a run of tokens. docs/attention.md defines its random words."""

from __future__ import annotations

import math

from precast_build.operators.decoder.sizes import RUN
from precast_build.operators.decoder.templates import floats
from precast_build.targets.cuda import ir
from precast_build.targets.cuda.ir import Value

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_WORDS = 4  # of one counter
_SERIES_END, _SERIES_TERMS = 1 / 16, 5


def _halves(number: Value) -> list[Value]:
    return [ir.variable("half", ir.u32(part), "uint32") for part in (number, number >> 32)]


def _philox(counter: list[Value], key: list[Value]) -> list[Value]:
    a, b, c, d = counter
    for turn in range(_ROUNDS):
        keys = [k + ir.u32(turn * step % 2**32) for k, step in zip(key, _KEY_STEPS, strict=True)]
        (first_low, first_high), (second_low, second_high) = (
            _halves(ir.compute("mul.wide.u32", "uint64", word, ir.u32(multiplier)))
            for word, multiplier in zip((a, c), _MULTIPLIERS, strict=True)
        )
        a, b, c, d = second_high ^ b ^ keys[0], second_low, first_high ^ d ^ keys[1], first_low
    return [ir.variable("random", word, "uint32") for word in (a, b, c, d)]


def _fraction(word: Value) -> Value:
    return floats.fma(ir.cast("float32", word), 2.0**-32, 2.0**-33)


def _wait(word: Value) -> Value:
    """-log(1 - u). The GPU's logarithm is too coarse near 1, which is where the winners are."""
    u, series = _fraction(word), 1 / _SERIES_TERMS
    for power in range(_SERIES_TERMS - 1, 0, -1):
        series = floats.fma(series, u, 1 / power)
    far = floats.multiply(floats.log2(_fraction(~word)), -math.log(2))
    return ir.select(u < ir.f32(_SERIES_END), floats.multiply(series, u), far)


def _score(exponent: Value, word: Value) -> Value:
    return floats.subtract(exponent, floats.log2(_wait(word)))


class Noise:
    def __init__(self, seed: Value, stream: Value, counter: Value) -> None:
        self._key, self._rest = _halves(seed), [ir.u32(stream), *_halves(counter)]

    def _words(self, block: Value) -> list[Value]:
        return _philox([ir.u32(block), *self._rest], self._key)

    def run_scores(self, run: Value, exponents: list[Value]) -> list[Value]:
        """Like the exponents, scores are to base 2."""
        blocks = (run * (RUN // _WORDS) + at for at in range(RUN // _WORDS))
        words = [word for block in blocks for word in self._words(block)]
        return list(map(_score, exponents, words))

    def token_score(self, token: Value, exponent: Value) -> Value:
        block, index = ir.divide(ir.i32(token), _WORDS)
        word = ir.variable("word", ir.choose(index, self._words(block)), "uint32")
        return _score(exponent, word)
