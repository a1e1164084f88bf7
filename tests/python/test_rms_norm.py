"""`precast.rms_norm` on the CPU."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import as_strided

import precast
from precast._arrays.host import untouched_zeros
from support.decoder_arrays import assert_rounded, bits, exact_norm, floats

pytestmark = pytest.mark.usefixtures("cpu_reference")


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize("shape", [(7,), (3, 200), (2, 3, 5), (0, 8), (40, 4100)])
def test_values(dtype, shape):
    x, weight = floats(*shape, dtype=dtype), floats(shape[-1], dtype=np.float32, seed=1)
    assert_rounded(precast.rms_norm(x, weight, eps=0.01), exact_norm(x, weight, 0.01))


def test_the_residual_holds_the_rounded_sum_and_out_may_be_x():
    (x, residual), weight = floats(2, 3, 40), floats(40)
    total = x.astype(float) + residual.astype(float)
    assert precast.rms_norm(x, weight, x, residual=residual) is x
    assert_rounded(residual, total)
    assert_rounded(x, exact_norm(residual, weight))


def test_squares_beyond_the_range_of_x():
    x = np.full((1, 8), 60_000, np.float16)
    assert precast.rms_norm(x, np.ones(8, np.float16)).tolist() == [[1] * 8]


def test_a_row_has_the_same_bits_in_any_batch_and_layout():
    x, weight = floats(257, 1024), floats(1024)
    batches = x[:1], x[:255], x, np.asfortranarray(x)
    assert len({bits(precast.rms_norm(batch, weight)[0]) for batch in batches}) == 1


def test_an_axis_of_one_with_an_odd_stride():
    x, weight = floats(3, 1, 16), floats(16)
    odd = as_strided(x, strides=(32, 14, 2))
    right = exact_norm(x, weight)
    assert_rounded(precast.rms_norm(odd, weight, x), right)


def test_rows_that_lie_beyond_element_2_to_the_31():
    x, weight = untouched_zeros((3, 2**31 + 2)).view(bfloat16)[:, :16], floats(16)
    x[...] = floats(3, 16)
    precast.rms_norm(x, weight, x)
    assert_rounded(x, exact_norm(floats(3, 16), weight))


@pytest.mark.parametrize(("name", "largest"), [("int8", 127), ("fp8_e4m3", 448)])
@pytest.mark.parametrize("group_size", [None, 128])
def test_an_8_bit_result_is_what_the_matmul_would_make(name, largest, group_size):
    x, weight = floats(3, 200), floats(200)
    y = precast.rms_norm(x, weight)
    codes, scales = precast.rms_norm(x, weight, out_dtype=name, group_size=group_size)
    groups = np.split(np.abs(y.astype(float)), [128] if group_size else [], axis=1)
    assert_rounded(scales, np.stack([group.max(axis=1) for group in groups], axis=1) / largest)

    matrix = precast.quantize(floats(8, 200), name)
    ready = precast.prepare(matrix, "cpu", name, activation_group_size=group_size)
    assert bits(precast.matmul(codes, ready, x_scale=scales)) == bits(precast.matmul(y, ready))


def test_a_static_scale():
    x, weight, scale = floats(3, 40), floats(40), np.array(2.0**-7, np.float32)
    codes, returned = precast.rms_norm(x, weight, out_dtype="int8", static_scale=scale)
    right = np.clip(np.rint(precast.rms_norm(x, weight).astype(float) * 128), -128, 127)
    assert returned is scale
    assert codes.tolist() == right.tolist()


def test_nan_and_zeros_in_padding_spoil_no_other_scale():
    x, weight = floats(3, 40), floats(40)
    right = precast.rms_norm(x[:1], weight, out_dtype="int8")
    x[1], x[2] = np.nan, 0
    codes, scales = np.ones(x.shape, np.int8), np.full((3, 1), np.nan, np.float32)
    precast.rms_norm(x, weight, codes, out_scale=scales)
    assert (bits(codes[0]), bits(scales[0])) == tuple(map(bits, right))
    assert not codes[2].any() and 0 < scales[2, 0] < np.inf


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": floats(3, 8, dtype=np.float32)}, "float16 or bfloat16"),
        ({"x": floats(3, 0)}, "H of 1 or more"),
        ({"weight": None}, "weight is a NoneType"),
        ({"weight": floats(4)}, r"shape \[8\]"),
        ({"eps": -1}, "0 or more"),
        ({"out_dtype": "float32"}, "use one of bfloat16, int8"),
        ({"out_dtype": "int8", "out": floats(3, 8)}, "convert it to int8"),
        ({"group_size": 128}, "for an 8-bit result"),
        ({"out_dtype": "int8", "group_size": 64}, "use 128"),
        ({"out_dtype": "int8", "group_size": 128, "static_scale": floats(1)}, "leave group_size"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(precast.InputError, match=message):
        precast.rms_norm(**{"x": floats(3, 8), "weight": floats(8)} | changes)


def test_overlaps_are_refused():
    x, weight = floats(4, 8), floats(8)
    with pytest.raises(precast.InputError, match="out overlaps x"):
        precast.rms_norm(x[:3], weight, x[1:])
    with pytest.raises(precast.InputError, match="residual overlaps x"):
        precast.rms_norm(x, weight, residual=x)
