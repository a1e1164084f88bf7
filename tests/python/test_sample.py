"""`precast.sample` on the CPU."""

import math

import numpy as np
import pytest

import precast
from precast._operators.sampling.philox import philox
from support.decoder_arrays import floats, indices

CHANCES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])
LOGITS = np.log(CHANCES).astype(np.float32)


def draws(logits, count=200, **settings):
    rows = np.broadcast_to(np.asarray(logits, np.float32), (count, len(logits)))
    return precast.sample(rows, **{"temperature": 1.0, "seed": 0} | settings)


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ([0] * 4, (0, 0), [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, (2**32 - 1,) * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            (0xA4093822, 0x299F31D0),
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_generator_gives_the_known_answers_of_philox(counter, key, words):
    assert philox(np.array([counter], np.uint32), key).tolist() == [words]


def test_a_draw_follows_the_documented_formula():
    logits = floats(20, 11, dtype=np.float32)
    chosen = precast.sample(logits, temperature=2.0, seed=(5 << 32) + 6, counter=(7 << 32) + 8)
    for row, token in enumerate(chosen):
        counters = np.array([[block, row, 8, 7] for block in range(3)], np.uint32)
        words = philox(counters, (6, 5)).flatten()[:11].tolist()
        waits = [-math.log(1 - (word + 0.5) / 2**32) for word in words]
        assert token == np.argmin(waits / np.exp(logits[row].astype(float) / 2))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_k": 3}, CHANCES * [0, 1, 0, 1, 1]),
        ({"top_p": 0.6}, CHANCES * [0, 1, 0, 1, 0]),
        ({"top_k": 3, "top_p": 0.75}, CHANCES * [0, 1, 0, 1, 0]),
        ({"temperature": 0.5, "top_p": 0.55}, CHANCES * [0, 1, 0, 0, 0]),
    ],
)
def test_frequencies(settings, weights):
    chances, count = weights / weights.sum(), 1000
    found = np.bincount(draws(LOGITS, count, **settings), minlength=5)
    assert (abs(found - count * chances) <= 4 * np.sqrt(count * chances * (1 - chances))).all()


@pytest.mark.parametrize("seed", range(20))
def test_top_k_and_top_p_keep_what_a_whole_sort_would(seed):
    random = np.random.default_rng(seed)
    logits = np.round(random.standard_normal(300) * random.choice([0, 1, 4]), 1)  # with ties
    top_k, top_p = int(random.choice([0, 1, 7, 299, 400])), random.random()
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    chances = np.exp(logits[order])
    kept = order[np.cumsum(chances) - chances < top_p * chances.sum()]
    only_kept = np.where(np.isin(np.arange(300), kept), logits, -np.inf)
    assert draws(logits, 50, top_k=top_k, top_p=top_p).tolist() == draws(only_kept, 50).tolist()


def test_greedy_takes_the_first_of_the_largest():
    logits = np.array([[1, 3, 3, np.nan], [-5, -4, -np.inf, -4]], np.float16)
    chosen = precast.sample(logits)
    assert (chosen.tolist(), chosen.dtype) == ([1, 1], np.int32)


@pytest.mark.parametrize(
    ("logits", "settings", "possible"),
    [
        ([np.nan] * 3, {}, {0}),
        ([-np.inf] * 3, {"top_p": 0.5}, {0}),
        ([np.nan, 0, -np.inf, 0], {"top_k": 3}, {1, 3}),
        ([0, np.inf, np.inf], {}, {1}),
        ([1, 1, 1, 1], {}, {0, 1, 2, 3}),
        ([1, 1, 1, 1], {"top_k": 2}, {0, 1}),
        ([1, 1, 1, 1], {"top_p": 0.5}, {0, 1}),
        ([0, 1, 0], {"top_k": 2**40}, {0, 1, 2}),
        ([0, 1, 0], {"top_p": 0}, {1}),
        ([0, 1, 0], {"top_p": 1}, {0, 1, 2}),
        ([-3e38, 3e38, 0], {"temperature": 1e-300}, {1}),
    ],
)
def test_edges(logits, settings, possible):
    assert set(draws(logits, 60, **settings).tolist()) == possible


def test_any_value_in_an_array_gives_a_token():
    odd = np.array([np.nan, -1, 0, np.inf, 1], np.float32)
    temperature, top_p = (grid.flatten() for grid in np.meshgrid(odd, odd))
    top_k = np.resize(indices(-1, 0, 2, 99), 25)
    chosen = draws([0, -np.inf, 1], 25, temperature=temperature, top_p=top_p, top_k=top_k)
    assert set(chosen.tolist()) <= {0, 2}
    assert (chosen[~(temperature > 0) | (top_p <= 0)] == 2).all()


def test_a_row_with_its_own_seed_draws_alike_anywhere_in_a_batch():
    logits, seeds, counters = floats(9, 300), np.arange(9) - 4, np.arange(9) * 3
    chosen = precast.sample(logits, temperature=2, seed=seeds, counter=counters)
    out = np.empty(9, np.int64)
    precast.sample(logits[::-1], out, temperature=2, seed=seeds[::-1], counter=counters[::-1])
    assert out[::-1].tolist() == chosen.tolist()
    later = precast.sample(logits, temperature=2, seed=seeds, counter=counters + 1)
    assert (later != chosen).sum() > 6


def test_a_penalty_lowers_seen_tokens_of_either_sign():
    logits = np.array([[3, 2], [-1, -1.5], [3, 1]], np.float32)
    seen = np.array([[True, False]] * 3)
    assert precast.sample(logits, repetition_penalty=2, seen=seen).tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 1}, "without a seed"),
        ({"temperature": -1, "seed": 0}, "0 or more"),
        ({"top_k": 5}, "pass a temperature too"),
        ({"top_k": 2.5}, "pass an integer"),
        ({"top_p": 95}, "from 0 to 1"),
        ({"seed": -1}, "from 0 to 2"),
        ({"seed": indices(1, 2)}, "convert it to int64"),
        ({"counter": indices(1)}, r"shape \[2\]"),
        ({"repetition_penalty": 1.1}, "go together"),
    ],
)
def test_bad_arguments(settings, message):
    with pytest.raises(precast.InputError, match=message):
        precast.sample(floats(2, 5), **settings)
