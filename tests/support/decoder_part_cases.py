"""The kernels that only `precast.llm` calls, on a real GPU or a simulated one."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import precast
from precast._operators.decoder import gather, route, soft_cap, transpose
from support.decoder_arrays import bits, floats, indices
from support.own_arrays import far_apart, junk, put


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize("width", [1, 8, 1029, 2048])
@pytest.mark.parametrize("scale", [1, 50.6])
def test_gathered_rows(dtype, width, scale):
    table, rows = floats(9, width, dtype=dtype), indices(8, 0, 8, -1, 9, 3)
    right, out = np.empty((6, width), dtype), junk((6, width), dtype)
    gather(table, rows, right, scale)
    gather(put(table), put(rows), out, scale)
    assert bits(out.get()) == bits(right)


def test_gathered_integers_keep_their_bits():
    table, out = indices(-1, 0x7FC1, 128_255)[:, None], junk((2, 1), np.int32)
    gather(put(table), put(indices(2, 1)), out)
    assert out.get().tolist() == [[128_255], [0x7FC1]]


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (130, 19), (5, 16)])
def test_a_transposed_matrix_among_others(rows, columns):
    x = np.arange(rows * columns, dtype=np.int32).reshape(columns, rows)
    right = np.full((2 * rows, columns + 3), -1, np.int32)
    frame = put(right)
    transpose(put(x), frame[1::2, 1:-2])
    transpose(x, right[1::2, 1:-2])
    assert np.array_equal(frame.get(), right) and np.array_equal(right[1::2, 1:-2], x.T)


def test_a_gathered_row_that_lies_beyond_element_2_to_the_31():
    table, out = floats(3, 16), junk((1, 16), bfloat16)
    gather(far_apart(table, 2**30), put(indices(2)), out)
    assert bits(out.get()) == bits(table[2])


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (8, 2), (32, 32), (128, 8), (385, 6)])
@pytest.mark.parametrize("normalizes", [False, True])
def test_routes(experts, top_k, normalizes):
    logits = floats(5, experts, dtype=np.float32) * 3
    logits[1], logits[2], logits[3, -1], logits[4, 1::2] = 7, np.round(logits[2]), np.nan, -np.inf
    right = np.empty((5, top_k), np.int32), np.empty((5, top_k), np.float32)
    ids, weights = (junk(array.shape, array.dtype) for array in right)
    route(logits, *right, normalizes)
    route(put(logits), ids, weights, normalizes)
    np.testing.assert_array_equal(ids.get(), right[0])
    np.testing.assert_allclose(weights.get(), right[1], rtol=4e-6, equal_nan=True)


def test_a_route_of_more_slots_than_a_warp_holds_is_refused():
    logits = put(floats(1, 64, dtype=np.float32))
    with pytest.raises(precast.InputError, match=r"top_k <= min\(experts, 32\)"):
        route(logits, junk((1, 33), np.int32), junk((1, 33), np.float32), True)


@pytest.mark.parametrize("width", [5, 1032])
def test_soft_caps(width):
    logits = floats(3, width, dtype=np.float32) * np.float32([[0.01], [5], [100]])
    logits[0, :5] = np.inf, -np.inf, np.nan, 1e4, -1e4
    capped = put(logits)
    soft_cap(capped, 30.0)
    right = np.tanh(logits.astype(np.float64) / 30) * 30
    np.testing.assert_allclose(capped.get(), right, rtol=4e-6, equal_nan=True)
