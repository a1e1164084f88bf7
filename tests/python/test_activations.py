"""8- and 4-bit activations on the CPU: their names, their rounding, and their products."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_array_equal

import precast
from precast import InputError, QuantizedWeight, UnsupportedError
from precast._operators.matmul.activations import (
    activation_name,
    quantize_activations,
    result_type_name,
)
from precast._spec.weight_types import WEIGHT_TYPES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Precast takes its slow")
LARGEST = {"int8": 127, "int4": 7, "fp8_e4m3": 448, "fp8_e5m2": 57344}
STORAGE = {"int8": np.int8, "fp8_e4m3": float8_e4m3fn, "fp8_e5m2": float8_e5m2}
PARTNERS = {
    "int8": {"int8", "int4", "int2", "int1", "ternary", "uint4", "uint2", "uint1"},
    "int4": {"int4"},
    "fp8_e4m3": {"fp8_e4m3", "fp8_e5m2", "int4", "uint4"},
    "fp8_e5m2": {"fp8_e5m2"},
    "float16": set(WEIGHT_TYPES) - {"bfloat16"},
    "bfloat16": set(WEIGHT_TYPES) - {"float16"},
}
M, N, K = 6, 5, 301
RANDOM = np.random.default_rng(0)
X, W = RANDOM.integers(-7, 8, (M, K)), RANDOM.integers(-8, 8, (N, K))
each_activation = pytest.mark.parametrize("activation", LARGEST)


def on_cpu(activation="int8", group_size=None, **options):
    """W, in a type that holds it exactly."""
    dtype, codes = ("int4", W) if activation != "fp8_e5m2" else (activation, W.astype(float8_e5m2))
    weight = QuantizedWeight.from_codes(codes, dtype=dtype, **options)
    return precast.prepare(weight, "cpu", activation, activation_group_size=group_size)


def as_codes(values, activation):
    if activation != "int4":
        return values.astype(STORAGE[activation])
    nibbles = np.append(values & 15, np.zeros((*values.shape[:-1], values.shape[-1] % 2), int), -1)
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).astype(np.uint8)


def test_type_names():
    for name, spellings in {
        "float16": ("FP16", "Half", np.float16, np.dtype("float16"), torch.half),
        "bfloat16": ("BFloat16", "bf16", bfloat16, torch.bfloat16),
        "int8": (np.int8, torch.int8),
        "int4": (ml_dtypes.int4,),
        "fp8_e4m3": ("fp8", float8_e4m3fn, torch.float8_e4m3fn),
        "fp8_e5m2": (float8_e5m2, torch.float8_e5m2),
    }.items():
        assert {activation_name(value) for value in (name, *spellings)} == {name}
    for value in ("float32", "", None, 16, np.uint8, ["fp16"], object(), torch.float8_e4m3fnuz):
        with pytest.raises(InputError, match=r"activation type .* use 'float16', .* or 'int4'"):
            activation_name(value)
    assert [*map(result_type_name, ("fp32", torch.int32, np.int8))] == ["float32", "int32", "int8"]
    with pytest.raises(InputError, match="result type 'fp8'"):
        result_type_name("fp8")


@pytest.mark.parametrize("activation", PARTNERS)
def test_which_pairs_exist(activation):
    for dtype in set(WEIGHT_TYPES) - {"table4"}:
        weight = precast.quantize(np.ones((2, 32)), dtype)
        if dtype in PARTNERS[activation]:
            assert precast.prepare(weight, "cpu", activation).activation == activation
        else:
            with pytest.raises(UnsupportedError, match=f"{dtype} weights .*activation='b?float16'"):
                precast.prepare(weight, "cpu", activation)


def test_what_narrow_activations_rule_out():
    for options, message in [({"zeros": 0.5}, "float zero points"), ({"offsets": 1.0}, "offsets")]:
        weight = QuantizedWeight.from_codes([[1]], dtype="uint4", **options)
        with pytest.raises(UnsupportedError, match=f"need integer zero points.*{message}"):
            precast.prepare(weight, "cpu", "int8")
    with pytest.raises(UnsupportedError, match="act-order"):
        weight = QuantizedWeight.from_codes(
            W, dtype="int4", group_size=128, group_index=np.arange(K) % 3
        )
        precast.prepare(weight, "cpu", "int8", activation_group_size=128)
    for activation, size in [("int8", 64), ("int8", 128.0), ("int4", 128), ("float16", 128)]:
        with pytest.raises(InputError, match="activation_group_size"):
            on_cpu(activation, size)


@pytest.mark.parametrize(
    ("activation", "x", "expected"),
    [
        ("int8", [0.5, 1.5, -2.5, 126.5, 200, -200, np.nan], [0, 2, -2, 126, 127, -128, 0]),
        ("int4", [0.5, 1.5, -2.5, 6.5, np.inf, -np.inf, np.nan], [0, 2, -2, 6, 7, -8, 0]),
        ("fp8_e4m3", [17, 19, 2**-10, 470, -np.inf, np.nan], [16, 20, 0, 448, -448, np.nan]),
        ("fp8_e5m2", [9, 11, 65504, -np.inf, np.nan], [8, 12, 57344, -57344, np.nan]),
    ],
)
def test_codes_round_to_even_and_saturate(activation, x, expected):
    codes, scales = quantize_activations(np.float16(x), activation, None, 0, np.ones((), "f"))
    expected = as_codes(np.array(expected), activation)
    assert (codes.dtype, scales.tolist()) == (expected.dtype, [1])
    assert_array_equal(codes.astype(np.float32), expected.astype(np.float32))


@each_activation
@pytest.mark.parametrize(("size", "offset"), [(None, 5), (128, 0), (128, 100)])
def test_dynamic_scales_match_the_same_steps_in_torch(activation, size, offset):
    x = torch.randn(2, 3, K, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    x[0, 0], largest = 0, LARGEST[activation]
    pieces = x.tensor_split([*range(size - offset, K, size)] if size else [], -1)
    scales = [(p.abs().amax(-1, True) / torch.tensor(largest)).clamp(2.0**-126) for p in pieces]
    scaled = torch.cat([p * (1 / s) for p, s in zip(pieces, scales, strict=True)], -1)
    scaled = scaled.round().long() if "int" in activation else scaled.clamp(-largest, largest)
    found = quantize_activations(x.numpy().astype(bfloat16), activation, size, offset)
    assert found[0].tobytes() == as_codes(scaled.numpy(), activation).tobytes()
    assert_array_equal(found[1], torch.cat(scales, -1).numpy(), strict=True)


@each_activation
@pytest.mark.parametrize("rows", [(M,), (2, 3), (), (0,), (2, 0)], ids=str)
def test_a_float_x_is_quantised_in_the_call(activation, rows):
    x = np.resize(X, (*rows, K))
    x[..., 0] = LARGEST[activation]  # so that the scale is 1, and every code is exact
    y = precast.matmul((x / 4).astype(np.float16), on_cpu(activation), out_dtype="float32")
    assert_array_equal(y, np.float32(x @ W.T / 4), strict=True)


def test_a_static_scale_rounds_and_clips():
    x, scale = X.astype(bfloat16), np.float32([2])
    y = precast.matmul(x, on_cpu(), x_scale=scale, out_dtype="float32")
    assert_array_equal(y, np.rint(X / 2) * 2 @ W.T)
    y = precast.matmul(x, on_cpu("int4"), x_scale=scale / 4, out_dtype="float32")
    assert_array_equal(y, X.clip(-4, 3.5) @ W.T)


@each_activation
def test_nan_and_infinity_stay_in_their_rows(activation):
    x = np.zeros((3, K), np.float16)
    x[0, 7], x[1, 7] = np.nan, np.inf
    y = precast.matmul(x, on_cpu(activation))
    assert np.isnan(y[:2]).all() and not y[2].any()


@each_activation
def test_a_quantised_x_takes_scales_of_every_shape(activation):
    x, weight = X.reshape(2, 3, K), on_cpu(activation)
    tokens = np.float32(2.0 ** np.arange(6)).reshape(2, 3, 1)
    half = np.full((), 0.5, "f")
    for scale, factor in [
        (None, 1),
        (half, half),
        (half.reshape(1, 1), half),
        (tokens, tokens),
        (tokens[..., 0], tokens),
    ]:
        y = precast.matmul(as_codes(x, activation), weight, x_scale=scale, out_dtype="float32")
        assert_array_equal(y, x * factor @ W.T)


def test_groups_of_x_line_up_with_those_of_a_shard():
    whole = QuantizedWeight.from_codes(np.hstack([W, W]), dtype="int4", group_size=128)
    weight = precast.prepare(whole.shard(1, 1, 2), "cpu", "int8", activation_group_size=128)
    scales = np.float32(2.0 ** RANDOM.integers(-2, 3, (3, M))).T
    y = precast.matmul(X.astype(np.int8), weight, x_scale=scales, out_dtype="float32")
    assert_array_equal(y, X * scales[:, (np.arange(K) + K % 128) // 128] @ W.T)


@pytest.mark.parametrize("activation", ["int8", "int4"])
def test_integer_results_are_exact_or_saturated(activation):
    x, weight, bias = as_codes(X, activation), on_cpu(activation), np.int32([2**30 + 1, 0, 1, 2, 3])
    exact = X @ W.T + bias
    y = precast.matmul(x, weight, bias, out_dtype="int32")
    assert_array_equal(y, np.int32(exact), strict=True)
    y = precast.matmul(x, weight, bias, out=np.empty((M, N), np.int8))
    assert_array_equal(y, exact.clip(-128, 127))
    with pytest.raises(UnsupportedError, match="beyond int32's range"):
        precast.matmul(x, weight, np.full(N, 2**31 - 1, np.int32), out_dtype="int32")


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_the_result_type(library):
    module = pytest.importorskip("jax.numpy" if library == "jax" else library)

    def array(values, dtype):
        if library == "torch":
            return torch.tensor(values).to(getattr(torch, dtype))
        return module.asarray(values.astype(dtype))

    x = X.copy()
    x[:, 0] = 127
    for x_type, bias_type, asked, expected in [
        ("float16", None, None, "float16"),
        ("float16", "float16", "float32", "float32"),
        ("bfloat16", "float16", "float16", "float16"),
        ("int8", None, None, "bfloat16"),
        ("int8", "float32", None, "float32"),
        ("int8", "int32", "int32", "int32"),
    ]:
        bias = bias_type and array(np.full(N, 3), bias_type)
        y = precast.matmul(array(x, x_type), on_cpu(), bias, out_dtype=asked)
        exact = array(x @ W.T + 3 * bool(bias_type), expected)
        assert (type(y), y.dtype, y.tolist()) == (type(exact), exact.dtype, exact.tolist())


def test_wrong_arguments():
    x, one, floats = X.astype(np.int8), np.ones(1, "f"), X.astype(np.float16)
    out, integer = np.zeros((M, N), "f"), {"out_dtype": "int32"}
    scaled = [{"scales": 2.0}, {"global_scale": 2.0}]
    for arguments, message in itertools.chain(
        [
            ({"x": x.view(np.uint8)}, "x is uint8, .* convert x to int8 or float16 or bfloat16"),
            ({"weight": on_cpu("int4")}, r"shape \[..., 151\], with two codes in a byte"),
            ({"weight": on_cpu("int8", 128)}, "pass x's scales as x_scale"),
            ({"weight": on_cpu("float16"), "x": floats, "x_scale": one}, "leave x_scale out"),
            ({"x_scale": 1.0}, "x_scale is a float: pass a NumPy array"),
            ({"x_scale": np.ones(1)}, "x_scale is float64: convert it to float32"),
            ({"x_scale": np.ones((M, 3), "f")}, r"one element, or the shape \[6\] or \[6, 1\]$"),
            ({"x_scale": out[:, 0], "out": out}, "out overlaps x_scale"),
            ({"out": out, "out_dtype": "float16"}, "out is float32, but out_dtype is float16"),
            ({"bias": np.zeros(N, np.int32)}, "bias is int32, but the result is bfloat16"),
            ({"bias": out[0]} | integer, "convert bias to int32"),
            ({"x": floats} | integer, "needs an integer x without x_scale"),
            ({"x_scale": one} | integer, "needs an integer x without x_scale"),
            ({"weight": on_cpu("fp8"), "x": X.astype(float8_e4m3fn)} | integer, "integer activ"),
        ],
        (({"weight": on_cpu(**options)} | integer, "scales are all 1") for options in scaled),
    ):
        with pytest.raises(InputError, match=message):
            precast.matmul(**{"x": x, "weight": on_cpu()} | arguments)
