"""The kernels of sampling against its reference, on a real GPU or a simulated one."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import precast
from support.decoder_arrays import floats, indices
from support.own_arrays import far_apart, junk, put, put_all, spoil_scratch

FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 5},
    {"top_k": 300},
    {"top_p": 0.9},
    {"top_p": 0.05},
    {"top_k": 4, "top_p": 0.6},
    {"top_k": 200, "top_p": 0.3},
]


def assert_as_reference(logits, on_gpu=None, **settings):
    spoil_scratch()
    chosen = precast.sample(put(logits) if on_gpu is None else on_gpu, **put_all(settings)).get()
    np.testing.assert_array_equal(chosen, precast.sample(logits, **settings), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
@pytest.mark.parametrize("vocabulary", [1, 7, 255, 256, 257, 2049])
def test_greedy_choices(dtype, vocabulary):
    logits = floats(4, vocabulary, dtype=dtype)
    logits[1], logits[2, -1], logits[3] = -np.abs(logits[1]), 9, np.round(logits[3] / 2)
    assert_as_reference(logits)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize(("dtype", "spread"), [(np.float32, 3), (bfloat16, 0.5), (np.float16, 0)])
def test_draws(dtype, spread, filters):
    logits = (floats(4, 2001, dtype=np.float32) * spread + 5).astype(dtype)
    assert_as_reference(logits, temperature=0.8, seed=2**40 + 1, counter=2**33 + 5, **filters)


@pytest.mark.parametrize("cluster", [40, 512, 513])
@pytest.mark.parametrize("top_p", [0, 0.6, 1])
def test_top_k_when_many_tokens_reach_the_kth_chunks_likeliest(cluster, top_p):
    """Up to 512 of them are shortlisted. Here the last of them is alone in chunk k."""
    logits = np.full((3, 1500), -9, np.float32)
    logits[:, : cluster - 1] = floats(3, cluster - 1, dtype=np.float32)
    logits[:, 1400], top_k = -8, (cluster - 2) // 256 + 2
    assert_as_reference(logits, temperature=3.0, top_k=top_k, top_p=top_p, seed=cluster)


def test_more_chunks_than_a_block_has_threads():
    logits = floats(1, 140_000) * bfloat16(0.1)
    logits[0, [131_100, 139_999, 4]] = 20, 20, 19.5
    assert_as_reference(logits, temperature=1.0, top_k=40, top_p=0.5, seed=0)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ([np.nan] * 3, {}),
        ([-np.inf] * 3, {"top_p": 0.5}),
        ([np.nan, 0, -np.inf, 0], {"top_k": 3}),
        ([0, np.inf, np.inf], {}),
        ([-0.0, 0.0, -0.0], {"top_k": 1}),
        ([1, 1, 1, 1], {"top_k": 2}),
        ([1, 1, 1, 1], {"top_p": 0.5}),
        ([0, 1, 0], {"top_k": 2**40}),
        ([0, 1, 0], {"top_p": 0}),
        ([0, 1, 0], {"top_p": 1}),
        ([-3e38, 3e38, 0, 3e38], {"temperature": 1e-300}),
        ([-np.inf, 0, 50], {"temperature": 1e300}),
    ],
)
def test_draws_at_the_edges(row, settings):
    logits = np.full((6, 800), -np.inf, np.float32)
    logits[:, 60 : 60 + 70 * len(row) : 70] = row  # so that the last lies in another chunk
    assert_as_reference(logits, **{"temperature": 1.0, "seed": 3} | settings)


@pytest.mark.parametrize("integers", [np.int32, np.int64])
def test_any_value_in_an_array_of_settings(integers):
    odd = np.array([np.nan, -1, 0, np.inf, 0.7], np.float32)
    temperature, top_p = (grid.flatten() for grid in np.meshgrid(odd, odd))
    logits = floats(25, 40)
    logits[:, 1] = -np.inf
    assert_as_reference(
        logits,
        temperature=temperature,
        top_p=top_p,
        top_k=np.resize(indices(-1, 0, 9, 99), 25).astype(integers),
        seed=(np.arange(25) - 9) << 30,
        counter=np.arange(25, dtype=integers) - 20,
    )


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1.0, "top_k": 9, "top_p": 0.8, "seed": 1}]
)
@pytest.mark.parametrize(
    "penalty", [1.3, np.array([2, 0.5, 1, 4, -1, np.nan], np.float32)], ids=str
)
def test_penalties(penalty, settings):
    logits, seen = floats(6, 523, dtype=np.float32), floats(6, 523, seed=1) > 0
    logits[::2] -= 4
    assert_as_reference(logits, repetition_penalty=penalty, seen=seen, **settings)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_sampling_with_any_strides(dtype):
    logits, seen, ids = floats(3, 600), floats(3, 600, seed=1) > 0, junk((3, 2), dtype)
    settings = {"temperature": 2.0, "top_k": 50, "seed": 5, "repetition_penalty": 2.0}
    columns = [put(array.T).swapaxes(0, 1) for array in (logits, seen)]
    precast.sample(columns[0], ids[:, 0], seen=columns[1], **settings)
    right = precast.sample(logits, seen=seen, **settings)
    assert ids.get().tolist() == [[token, -1] for token in right]


def test_logits_that_lie_beyond_element_2_to_the_31():
    logits = floats(3, 300)
    assert_as_reference(logits, far_apart(logits, 2**30), temperature=1.0, top_k=9, seed=0)


def test_sampling_no_rows():
    assert_as_reference(floats(0, 9))


def test_a_temperature_needs_a_seed_though_zero_did_not():
    logits = put(floats(1, 9))
    precast.sample(logits, temperature=0)
    with pytest.raises(precast.InputError, match="without a seed"):
        precast.sample(logits, temperature=1)
