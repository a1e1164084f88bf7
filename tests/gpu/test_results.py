"""The types of results and biases."""

import numpy as np
import pytest

import precast
from support.gpu import assert_same, families, formats, on_gpu, random_x, torch
from support.layers import Layer, as_weight, assert_all_zero, random_parts

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTEGER_FORMATS = [
    format
    for activation in ("int8", "int4")
    for format in formats(activation=activation, group_size=0, activation_group_size=0)
]


@pytest.mark.parametrize("format", families())
def test_every_float_result(format):
    counts = {}
    for n in (200, 77):  # rows of y that are aligned, and rows that are not
        layer = Layer.of_format(format, n, 1056)
        for m in (3, 40, 300):
            x = layer.random_x(300).first(m)
            for result in FLOATS:
                bias = random_x(n, dtype=result if layer.is_narrow or m == 40 else layer.float_type)
                y = layer.multiply(x, bias, out_dtype=result)
                assert y.dtype == result
                counts[n, m, result] = layer.wrong(y, x, bias)
    assert_all_zero(counts)


def unscaled_layer(format, n, k):
    parts = random_parts(format, n, k)
    return Layer(as_weight(parts, scales=np.ones_like(parts.scales), global_scale=None), format)


@pytest.mark.parametrize("format", INTEGER_FORMATS)
@pytest.mark.parametrize(("n", "k"), [(200, 8256), (77, 331), (40, 2)])
def test_integer_results_are_exact(format, n, k):
    layer, counts = unscaled_layer(format, n, k), {}
    # Beyond float32's 24 bits in even columns, so that no sum may pass through a float.
    bias = np.random.default_rng(0).integers(-50, 50, n) + (np.arange(n) % 2 == 0) * (2**29 + 1)
    bias = on_gpu(bias.astype(np.int32))
    for m in (1, 17, 70, 300):
        x = layer.random_x(300).first(m)
        sums = (x.values / x.scale).round() @ layer.values.T
        for name, given, exact in (("bare", None, sums), ("bias", bias, sums + bias)):
            wide = precast.matmul(x.array, layer.ready, given, out_dtype="int32")
            narrow = torch.empty_like(wide, dtype=torch.int8)
            precast.matmul(x.array, layer.ready, given, narrow)
            assert wide.dtype == torch.int32
            counts[m, name, "int32"] = (wide.double() != exact).sum()
            counts[m, name, "int8"] = (narrow.double() != exact.clamp(-128, 127)).sum()
    assert_all_zero(counts)


@pytest.mark.parametrize("m", [1, 300])
def test_the_largest_sums_fit(m):
    k = 2**17 - 128
    weight = precast.QuantizedWeight.from_codes(np.full((16, k), -128, np.int8), dtype="int8")
    x = on_gpu(np.full((m, k), -128, np.int8))
    y = precast.matmul(x, Layer(weight, "int8_channel_int8").ready, out_dtype=torch.int32)
    assert_same(y, torch.full_like(y, k * 128 * 128))


def test_the_usual_result_type():
    layer = Layer.of_format("int8_channel_int8", 40, 256)
    x = layer.random_x(3)
    assert layer.multiply(x).dtype == torch.bfloat16
    for dtype in FLOATS:
        assert layer.multiply(x, random_x(40, dtype=dtype)).dtype == dtype
    for dtype in FLOATS[:2]:
        assert precast.matmul(random_x(3, 256, dtype=dtype), layer.ready).dtype == dtype
