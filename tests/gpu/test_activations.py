"""8- and 4-bit activations: their scales, their strides, and quantising them inside the call."""

import pytest

import precast
from support.gpu import assert_same, random_x, torch
from support.layers import Layer, X, assert_all_zero, one_format_for_each_narrow_activation

pytestmark = pytest.mark.parametrize("format", one_format_for_each_narrow_activation())

# Each takes an x [12, 3 * columns] of any type.
VIEWS = {
    "columns": lambda x, columns: x[:, :columns],
    "unaligned": lambda x, columns: x[:, 1 : columns + 1],
    "every other column": lambda x, columns: x[:, : 2 * columns : 2],
    "expanded rows": lambda x, columns: x[:1, :columns].expand(12, columns),
    "vector": lambda x, columns: x[3, :columns],
    "permuted": lambda x, columns: x[:, :columns].unflatten(0, (3, 4)).transpose(0, 1),
    "four permuted axes": lambda x, columns: (
        x[:, : 3 * columns]
        .unflatten(1, (3, columns))
        .unflatten(0, (2, 3, 2))
        .permute(3, 2, 1, 0, 4)
    ),
}


def assert_quantises_like_the_reference(layer, x, x_scale=None):
    """The same codes and scales reach the same kernel, so the results have the same bits."""
    y = precast.matmul(x, layer.ready, x_scale=x_scale, out_dtype="float32")
    assert_same(y, layer.multiply(layer.quantized(x, x_scale), out_dtype="float32"))
    return y


def random_scales(*shape):
    return random_x(*shape, dtype=torch.float32, seed=7).abs() / 16 + 0.01


@pytest.mark.parametrize("k", [1, 100, 331, 1024, 9000])
def test_dynamic_scales(format, k):
    layer = Layer.of_format(format, 40, k)
    for m, dtype in ((1, torch.float16), (70, torch.bfloat16), (9, torch.float16)):
        assert_quantises_like_the_reference(layer, random_x(m, k, dtype=dtype) * 3)


@pytest.mark.parametrize("k", [331, 512])
def test_static_scales(format, k):
    layer, x = Layer.of_format(format, 40, k), random_x(2, 3, k)
    for shape in ((), (1,), (2, 3), (2, 3, 1), (2, 3, layer.x_groups)):
        assert_quantises_like_the_reference(layer, x, random_scales(1, *shape)[0])


def test_ties_go_to_even_and_large_values_saturate(format):
    layer, one = Layer.of_format(format, 40, 1024), random_scales(1) * 0 + 1
    halves = (torch.arange(1024).to(one) - 512) / 2
    x = torch.stack([halves, halves / 16, halves * 250]).half()
    assert assert_quantises_like_the_reference(layer, x, one).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_nan_zeros_and_extremes_stay_in_their_own_rows(format, dtype):
    layer, buffer = Layer.of_format(format, 40, 331), random_x(6, 400, dtype=dtype)
    buffer[:, 331:] = buffer[1, 200] = torch.nan
    buffer[2], buffer[3, 5], buffer[4] = 0, torch.inf, torch.finfo(dtype).smallest_normal
    y = assert_quantises_like_the_reference(layer, buffer[:, :331])
    assert y[1].isnan().all() and not y[2].any() and y[[0, 4, 5]].isfinite().all()
    assert_quantises_like_the_reference(layer, buffer[:, :331], random_scales(1))


@pytest.mark.parametrize("view", VIEWS)
def test_a_strided_x_is_quantised(format, view):
    layer, x = Layer.of_format(format, 40, 512), VIEWS[view](random_x(12, 1536), 512)
    assert_quantises_like_the_reference(layer, x)
    assert_quantises_like_the_reference(layer, x, random_scales(*x.shape[:-1], layer.x_groups))


@pytest.mark.parametrize("k", [331, 512])
def test_a_strided_x_that_is_already_quantised(format, k):
    layer = Layer.of_format(format, 40, k)
    codes = layer.random_x(36).array
    for view in VIEWS.values():
        x = view(codes.reshape(12, -1), codes.shape[1])
        scale = random_scales(*x.shape[:-1], layer.x_groups)
        copy = x.view(torch.uint8).contiguous().clone().view(x.dtype)
        assert_same(*(layer.multiply(X(array, scale, None)) for array in (x, copy)))


@pytest.mark.parametrize("m", [1, 5, 70, 300])
def test_every_form_of_x_scale(format, m):
    layer, counts = Layer.of_format(format, 72, 576), {}
    x, groups = layer.random_x(m), layer.x_groups
    of_column = torch.arange(576).to(x.scale.device) // (128 if groups > 1 else 576)
    codes = x.values / x.scale[:, of_column]
    forms = {
        "one": random_scales(1)[0],
        "tokens": random_scales(m),
        "strided tokens": random_scales(m, 3)[:, 1:2],
        "column-major": random_scales(groups, m + 1).T[1:],
        "expanded": random_scales(1, groups).expand(m, groups),
    }
    if groups == 1:
        forms["none"] = None
    for name, scale in forms.items():
        factors = 1 if scale is None else scale.reshape(-1, 1) if scale.ndim < 2 else scale
        full = (torch.ones_like(x.scale) * factors)[:, of_column]
        scaled = X(x.array, scale, codes * full)
        counts[name] = layer.wrong(layer.multiply(scaled), scaled)
    assert_all_zero(counts)


def test_no_tokens(format):
    layer = Layer.of_format(format, 40, 256)
    assert precast.matmul(random_x(2, 0, 256), layer.ready).shape == (2, 0, 40)
    assert layer.multiply(layer.random_x(3).first(0)).shape == (0, 40)


def test_more_tokens_than_one_launch_takes(format):
    layer, m = Layer.of_format(format, 24, 256), 2**18 + 70
    x, rows = random_x(m, 256) * (random_scales(m, 1) * 16).bfloat16(), [0, 2**18 - 1, 2**18, m - 1]
    assert int(layer.wrong(precast.matmul(x, layer.ready)[rows], layer.quantized(x[rows]))) == 0
