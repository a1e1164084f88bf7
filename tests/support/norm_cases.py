"""The norm's kernels, on a real GPU or a simulated one."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

import precast
from precast._operators.matmul.activations import quantize_activations
from support.decoder_arrays import assert_rounded, bits, exact_norm, floats
from support.own_arrays import by_rows, far_apart, junk, put, with_strides

DTYPES = [bfloat16, np.float16]
EIGHT_BITS = ["int8", "fp8_e4m3", "fp8_e5m2"]
# On both sides of each change in how many threads share a row, and of what they can hold.
WIDTHS = [1, 7, 8, 128, 256, 264, 512, 520, 1001, 4096, 4104, 16384, 16392]


def assert_norm(y, x, weight, eps=1e-6):
    """float32 may move a result by 2**-20 of itself before it is rounded."""
    exact = exact_norm(x, weight, eps)
    assert_rounded(y, exact, slack=np.abs(exact) * 2.0**-20)


def assert_quantized(codes, scales, y, name, group_size=None, static_scale=None):
    right_codes, right_scales = quantize_activations(y, name, group_size, 0, static_scale)
    assert codes.dtype == right_codes.dtype
    np.testing.assert_array_equal(codes.get().view(np.uint8), right_codes.view(np.uint8))
    if static_scale is None:
        np.testing.assert_array_equal(scales.get(), right_scales, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", WIDTHS)
def test_a_norm_with_and_without_a_residual(dtype, width):
    x, before = floats(2, 11 if width < 1000 else 2, width, dtype=dtype)
    weight = floats(width, dtype=dtype)
    assert_norm(precast.rms_norm(put(x), put(weight), eps=0.01).get(), x, weight, 0.01)

    weight, residual = floats(width, dtype=np.float32), put(before)
    y = precast.rms_norm(put(x), put(weight), junk(x.shape, dtype), residual=residual)
    total = (x.astype(np.float32) + before).astype(dtype)
    assert bits(residual.get()) == bits(total)
    assert_norm(y.get(), total, weight)


@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.parametrize("name", EIGHT_BITS)
@pytest.mark.parametrize(
    ("dtype", "width"),
    [(bfloat16, 48), (np.float16, 400), (bfloat16, 1680), (np.float16, 131), (bfloat16, 1001)],
)
def test_8_bit_results_are_those_of_the_16_bit_ones(dtype, width, name, group_size):
    x, before = floats(2, 5, width, dtype=dtype)
    weight = put(np.exp(3 * floats(width, dtype=np.float32)).clip(max=1e3))
    x[1], before[1], x[2, -1], x[3, 0] = 0, 0, np.nan, np.inf
    residuals = put(before), put(before)
    y = precast.rms_norm(put(x), weight, residual=residuals[0]).get()
    codes, scales = precast.rms_norm(
        put(x), weight, residual=residuals[1], out_dtype=name, group_size=group_size
    )
    assert_quantized(codes, scales, y, name, group_size)
    assert bits(residuals[0].get()) == bits(residuals[1].get())


@pytest.mark.parametrize("group_size", [None, 128])
def test_8_bit_results_of_a_row_that_registers_cannot_hold(group_size):
    x, weight = put(floats(1, 18432)), put(floats(18432))
    codes, scales = precast.rms_norm(x, weight, out_dtype="int8", group_size=group_size)
    assert_quantized(codes, scales, precast.rms_norm(x, weight).get(), "int8", group_size)


@pytest.mark.parametrize("name", EIGHT_BITS)
@pytest.mark.parametrize(("scale", "shape"), [(1, ()), (0.37, (1,))])
def test_a_static_scale_rounds_every_float16_as_the_matmul_does(name, scale, shape):
    weight = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x, scale = put(np.ones(2**16, np.float16)), np.full(shape, scale, np.float32)
    given = put(scale)
    codes, returned = precast.rms_norm(x, put(weight), eps=0, out_dtype=name, static_scale=given)
    assert returned is given
    assert_quantized(codes, None, weight, name, static_scale=scale)


def test_a_norm_of_squares_beyond_float16():
    x = np.full((1, 8), finfo(np.float16).max)
    assert precast.rms_norm(put(x), put(np.ones(8, np.float16))).get().tolist() == [[1] * 8]


@pytest.mark.parametrize("eps", [0, 1e-36, 1e-6])
@pytest.mark.parametrize("width", [8, 128, 131, 1024])
def test_a_norm_of_squares_beyond_float32(width, eps):
    sizes = np.array([[1], [1e19], [3e37], [1e-18], [1e-25], [1e-38], [1]], np.float32)
    x = (floats(len(sizes), width, dtype=np.float32) * sizes).astype(bfloat16)
    weight = floats(width, dtype=np.float32) * 100
    zeros = put(np.zeros_like(x))
    for given, residual in ((put(x), None), (zeros, put(x))):
        y = precast.rms_norm(given, put(weight), eps=eps, residual=residual).get()
        assert_norm(y, x, weight, eps)
        assert bits(y[:1]) == bits(precast.rms_norm(put(x[:1]), put(weight), eps=eps).get())


@pytest.mark.parametrize("width", [128, 1024])
def test_a_normed_row_has_the_same_bits_in_any_batch_and_layout(width):
    x, weight = floats(257, width), put(floats(width))
    whole = precast.rms_norm(put(x), weight).get()
    batches = (
        put(x[:1]),
        put(x[:255]),
        put(x[:9].T).swapaxes(0, 1),
        put(np.pad(x[:9], 1))[1:-1, 1:-1],
    )
    for batch in batches:
        assert bits(precast.rms_norm(batch, weight).get()) == bits(whole[: len(batch)])
    assert bits(precast.rms_norm(put(x[-1]), weight).get()) == bits(whole[-1])


@pytest.mark.parametrize("first", [64, 3])
def test_a_norm_of_heads_in_place_writes_nothing_else(first):
    fused, weight = floats(5, 512), floats(64)
    whole = put(fused)
    heads = whole[:, first : first + 192].reshape(5, 3, 64)
    assert precast.rms_norm(heads, put(weight), heads) is heads
    assert_norm(heads.get(), fused[:, first : first + 192].reshape(5, 3, 64), weight)
    fused[:, first : first + 192] = heads.get().reshape(5, 192)
    assert bits(whole.get()) == bits(fused)


def test_codes_and_scales_with_any_strides():
    x, weight = put(floats(2, 3, 200)), put(floats(200))
    codes, scales = junk((3, 2, 400), np.int8), junk((2, 3, 4), np.float32)
    out, out_scale = codes.swapaxes(0, 1)[..., ::2], scales.swapaxes(0, 2)[:2]
    precast.rms_norm(x, weight, out, group_size=128, out_scale=out_scale)
    assert_quantized(out, out_scale, precast.rms_norm(x, weight).get(), "int8", 128)
    assert (codes.get()[..., 1::2] == -1).all() and np.isnan(scales.get()[..., 2:]).all()


@pytest.mark.parametrize("shape", [(24,), (2, 3, 2, 24), (0, 24), (3, 0, 24), (0, 2, 2, 24)])
def test_a_norm_of_any_number_of_axes(shape):
    x, weight = floats(*shape), floats(24)
    y = precast.rms_norm(put(x), put(weight)).get()
    assert_norm(y, x, weight)
    assert_quantized(*precast.rms_norm(put(x), put(weight), out_dtype="int8"), y, "int8")


def test_a_norm_over_an_axis_of_one_with_an_odd_stride():
    x, weight = floats(3, 1, 16), floats(16)
    out = put(x)
    precast.rms_norm(with_strides(out, 16, 7, 1), put(weight), out)
    assert_norm(out.get(), x, weight)


@pytest.mark.parametrize("distance", [2**30, 2**30 + 1])
def test_normed_rows_that_lie_beyond_element_2_to_the_31(distance):
    x, weight = floats(3, 16), floats(16)
    rows = far_apart(x, distance)
    assert_norm(by_rows(precast.rms_norm(rows, put(weight), rows)), x, weight)


def test_a_norm_refuses_overlaps():
    x, weight = put(floats(8, 8)), put(floats(8))
    for source, out in ((x[:3], x[1:4]), (x, x.swapaxes(0, 1))):
        with pytest.raises(precast.InputError, match="out overlaps x"):
            precast.rms_norm(source, weight, out)
    with pytest.raises(precast.InputError, match="residual overlaps x"):
        precast.rms_norm(x, weight, residual=x)


@pytest.mark.parametrize("eps", [-1, [1], True])
def test_a_norm_refuses_a_bad_eps_after_a_good_one(eps):
    x, weight = put(floats(1, 8)), put(floats(8))
    precast.rms_norm(x, weight, eps=1)
    with pytest.raises(precast.InputError, match="eps is"):
        precast.rms_norm(x, weight, eps=eps)
