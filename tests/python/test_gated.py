"""`interleave`, and the CPU's `gated_activation` and `gated_matmul`."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import precast

RANDOM = np.random.default_rng(0)
GATE, UP = RANDOM.normal(0, 0.1, (2, 24, 200))
X = RANDOM.normal(0, 1, (3, 200)).astype(bfloat16)


def swiglu(gate, up):
    gate, up = gate.astype(np.float64), up.astype(np.float64)
    return (gate / (1 + np.exp(-gate)) * up).astype(bfloat16)


def in_blocks(values):
    codes = np.clip(np.rint(values * 20), -8, 7).astype(np.int8)
    scales = RANDOM.uniform(1, 2, (2, 2))
    options = {"dtype": "int4", "group_size": 128, "block_rows": 16, "row_offset": 3}
    return precast.QuantizedWeight.from_codes(codes, scales, **options)


@pytest.mark.parametrize("form", ["int3", "uint4", "mxfp4", "bfloat16", "blocks"])
def test_the_result_is_that_of_two_products(form):
    gate, up = (in_blocks(w) if form == "blocks" else precast.quantize(w, form) for w in (GATE, UP))
    both = precast.interleave(gate, up)
    assert np.array_equal(both.dequantize()[0::2], gate.dequantize())
    assert np.array_equal(both.dequantize()[1::2], up.dequantize())
    bias = RANDOM.normal(0, 1, 48).astype(bfloat16)
    halves = [
        precast.matmul(X, precast.prepare(weight, "cpu"), bias[first::2])
        for first, weight in enumerate((gate, up))
    ]
    out = np.empty((3, 24), bfloat16)
    assert precast.gated_matmul(X, precast.prepare(both, "cpu"), bias, out) is out
    assert np.array_equal(out, swiglu(*halves))
    assert np.array_equal(precast.gated_activation(*halves), out)


def test_quantised_activations_and_another_function():
    both = precast.interleave(*(precast.quantize(w, "int8", None) for w in (GATE, UP)))
    ready, codes = precast.prepare(both, "cpu", "int8"), X.astype(np.int8)
    options = {"x_scale": np.float32([0.5]), "out_dtype": "float16"}
    y = precast.matmul(codes, ready, **options).astype(np.float64)
    right = (np.maximum(y[:, 0::2], 0) * y[:, 1::2]).astype(np.float16)
    assert np.array_equal(precast.gated_matmul(codes, ready, function="relu", **options), right)


@pytest.mark.parametrize(
    ("up", "message"),
    [
        (precast.quantize(UP, "int4", 64), "group_size"),
        (precast.quantize(UP[:8], "int4"), "shape"),
        (UP, "pass a QuantizedWeight"),
    ],
)
def test_weights_that_are_not_alike_are_refused(up, message):
    with pytest.raises(precast.InputError, match=message):
        precast.interleave(precast.quantize(GATE, "int4"), up)


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        (23, {}, "make no pairs"),
        (24, {"x": X[0]}, r"shape \[T, K\]"),
        (24, {"function": "swish"}, "use one of relu"),
        (24, {"out_dtype": "float32"}, "ask for float16 or bfloat16"),
        (24, {"out": np.empty((3, 24), bfloat16)}, r"shape \[3, 12\]"),
    ],
)
def test_a_bad_call_is_refused(rows, arguments, message):
    weight = precast.prepare(precast.quantize(GATE[:rows], "int4"), "cpu")
    with pytest.raises(precast.InputError, match=message):
        precast.gated_matmul(**{"x": X, "weight": weight} | arguments)
