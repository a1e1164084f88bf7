"""Round-to-nearest quantisation."""

import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from precast import InputError, quantize

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
each_dtype = pytest.mark.parametrize("dtype", ["int4", "uint4"])
FLOAT32 = np.finfo(np.float32)


def normal(n, k):
    return np.random.default_rng([n, k]).standard_normal((n, k), np.float32)


def assert_within_half_a_step(w, dtype, group_size):
    """Also that the step is hardly wider than the group's range requires."""
    weight = quantize(w, dtype, group_size)
    assert (weight.shape, weight.dtype, weight.group_size) == (w.shape, dtype, group_size)
    assert weight._parts.scales.dtype == bfloat16
    exact = w.astype(np.float64)
    columns, width = np.arange(w.shape[1]), group_size or w.shape[1]
    steps = np.abs(weight._parts.scales.astype(np.float64))
    assert (np.abs(weight.dequantize() - exact) <= steps[:, columns // width] / 2).all()

    above = np.maximum.reduceat(exact, columns[::width], axis=1).clip(min=0)
    below = np.maximum.reduceat(-exact, columns[::width], axis=1).clip(min=0)
    needed = np.maximum(above, below) / 7.5 if dtype == "int4" else (above + below) / 15
    slack = np.where(np.maximum(above, below) > 3e38, 1.08, 1 + 2**-7)
    assert (steps <= needed * slack + 2.0**-133).all()


@each_dtype
@pytest.mark.parametrize("group_size", [32, 64, 128, None])
@pytest.mark.parametrize("w_type", [np.float16, bfloat16, np.float32, np.float64])
def test_error_is_at_most_half_a_step(dtype, group_size, w_type):
    for n, k in [(1, 1), (3, 31), (4, 129), (300, 576)]:
        assert_within_half_a_step(normal(n, k).astype(w_type), dtype, group_size)


@each_dtype
@pytest.mark.parametrize(
    "magnitude", [FLOAT32.smallest_subnormal, 1e-40, FLOAT32.tiny, 1e-7, 1e5, 3.3e38, FLOAT32.max]
)
def test_tiny_and_huge_values(dtype, magnitude):
    unit = np.random.default_rng(0).uniform(-1, 1, (500, 35))
    unit[:, 0] = 1
    for w in (unit, -unit, np.abs(unit), -np.abs(unit), np.sign(unit)):
        assert_within_half_a_step((w * float(magnitude)).astype(np.float32), dtype, 32)


@pytest.mark.parametrize(
    ("dtype", "levels"),
    [("int4", range(-8, 8)), ("int4", range(-7, 9))]
    + [("uint4", range(-zero, 16 - zero)) for zero in (0, 3, 15)],
)
def test_all_sixteen_levels_are_used(dtype, levels):
    w = np.float32([levels]) * 0.375
    assert_array_equal(quantize(w, dtype).dequantize(), w)


def test_known_values():
    w = [[-8.0, 7.5, 0.4, 0.6, 2.5]]
    assert quantize(w, "int4").dequantize().tolist() == [[-8, 7, 0, 1, 2]]
    w = [[30.0, 10.9, 11.1]]
    assert quantize(w, "uint4").dequantize().tolist() == [[30, 10, 12]]


@each_dtype
def test_zero_and_constant_groups(dtype):
    w = np.repeat(np.float32([[0, 3.75, -0.0, -120]]), 32, axis=1)[:, :101]
    assert_array_equal(quantize(w, dtype, 32).dequantize(), w)
    w = np.repeat(normal(100, 1), 40, axis=1)
    np.testing.assert_allclose(quantize(w, dtype, 32).dequantize(), w, rtol=2**-7)


@each_dtype
def test_zero_stays_zero(dtype):
    w = normal(20, 100) + 3
    w[:, ::7] = 0
    assert not quantize(w, dtype, 32).dequantize()[:, ::7].any()


@each_dtype
def test_scales_of_ordinary_weights_are_exact_in_float16(dtype):
    scales = quantize(normal(50, 256) * 0.002, dtype)._parts.scales.astype(np.float32)
    assert_array_equal(scales.astype(np.float16), scales)


@each_dtype
def test_result_depends_only_on_each_rows_values(dtype):
    w = normal(700, 200)
    values = quantize(w, dtype).dequantize()
    assert_array_equal(w, normal(700, 200))
    assert_array_equal(quantize(np.asfortranarray(w), dtype).dequantize(), values)
    assert_array_equal(quantize(w[::-3], dtype).dequantize(), values[::-3])


def test_torch_parameter():
    torch = pytest.importorskip("torch")
    w = normal(8, 200)
    parameter = torch.nn.Parameter(torch.from_numpy(w).bfloat16())
    expected = quantize(w.astype(bfloat16), "int4").dequantize()
    assert_array_equal(quantize(parameter, "int4").dequantize(), expected)


@pytest.mark.parametrize(
    ("value", "w_type", "shown"),
    [(np.nan, bfloat16, "nan"), (-np.inf, np.float16, "-inf"), (1e39, np.float64, r"1e\+39")],
)
def test_value_that_is_not_finite_is_located(value, w_type, shown):
    w = np.zeros((3000, 100), w_type)
    w[2500, 77] = value
    with pytest.raises(InputError, match=rf"w\[2500, 77\] is {shown}:"):
        quantize(w, "int4", 32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(4), "int4"), r"w has shape \[4\]"),
        ((np.ones((0, 4)), "int4"), "N >= 1"),
        ((np.ones((2, 4), np.int8), "int4"), "from_codes"),
        ((np.ones((2, 4)), "q4"), "use one of .*'int4', .*'uint4'"),
        ((np.ones((2, 4)), "int4", 0), "group_size 0"),
    ],
)
def test_quantize_names_the_mistake(arguments, message):
    with pytest.raises(InputError, match=message):
        quantize(*arguments)


def test_temporaries_stay_small():
    w = np.broadcast_to(normal(1, 4096), (2048, 4096))
    tracemalloc.start()
    try:
        weight = quantize(w, "uint4")
        assert tracemalloc.get_traced_memory()[1] < weight.nbytes + 2**22
        values = weight.dequantize()
        assert tracemalloc.get_traced_memory()[1] < weight.nbytes + values.nbytes + 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    n, k = 2**18 + 1, 8192
    # Overlapping windows give every row its own values without storing them.
    w = np.lib.stride_tricks.sliding_window_view(normal(1, n + k - 1)[0], k)
    last_row = quantize(w, "int4").shard(0, n - 1, n)
    assert_array_equal(last_row.dequantize(), quantize(w[-1:], "int4").dequantize())


@pytest.mark.parametrize("dtype", ["int3", "uint4", "nf4", "mxfp4", "nvfp4", "fp8_e4m3", "float16"])
def test_a_stack_is_quantised_as_each_of_its_matrices_is(dtype):
    w = np.stack([normal(5, 200) * size for size in (1, -30, 1e-3)])
    stack = quantize(w, dtype)
    assert (stack.shape, stack.dtype) == (w.shape, dtype)
    assert_array_equal(stack.dequantize(), [quantize(matrix, dtype).dequantize() for matrix in w])


def test_a_bad_stack_is_refused_with_the_place():
    w = np.ones((3, 4, 5))
    w[2, 1, 3] = np.nan
    with pytest.raises(InputError, match=r"in expert 2, w\[1, 3\] is nan"):
        quantize(w, "int4")
    with pytest.raises(InputError, match=r"w\[2, 1, 3\] is nan"):
        quantize(w, "bfloat16")
    for shape in ((0, 4, 5), (2, 3, 4, 5)):
        with pytest.raises(InputError, match=r"or a stack of experts \[E, N, K\]"):
            quantize(np.ones(shape), "int4")
