"""The random numbers of `sample`: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).

Each is a function of a seed, a counter and a token, so any thread can compute any of them.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_WORD = 0xFFFFFFFF
_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10


def philox(counters: NDArray[np.uint32], key: tuple[int, int]) -> NDArray[np.uint32]:
    """Four random words for each row of `counters` [n, 4]."""
    a, b, c, d = counters.astype(np.uint64).T
    half, low = np.uint64(32), np.uint64(_WORD)
    for turn in range(_ROUNDS):
        keys = [
            np.uint64((k + turn * step) & _WORD) for k, step in zip(key, _KEY_STEPS, strict=True)
        ]
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, c = (second >> half) ^ b ^ keys[0], (first >> half) ^ d ^ keys[1]
        b, d = second & low, first & low
    return np.stack([a, b, c, d], axis=1).astype(np.uint32)


def gumbel_noise(
    tokens: NDArray[np.intp], seed: int, stream: int, counter: int
) -> NDArray[np.float64]:
    """Token t takes word t % 4 of the counter (t // 4, stream, low and high half of `counter`)."""
    fours = tokens // 4
    is_new = np.diff(fours, prepend=-1) != 0  # Neighbouring tokens share their counter's work.
    counters = np.empty((np.count_nonzero(is_new), 4), np.uint32)
    counters[:, 0] = fours[is_new]
    counters[:, 1:] = stream, *_halves(counter)
    words = philox(counters, _halves(seed))[np.cumsum(is_new) - 1, tokens % 4]
    # Small words give the large noise, so that float32 too can resolve the tail.
    noise: NDArray[np.float64] = -np.log(-np.log1p(-(words + 0.5) / 2**32))
    return noise


def _halves(number: int) -> tuple[int, int]:
    return number & _WORD, (number >> 32) & _WORD
