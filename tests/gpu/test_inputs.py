"""Shapes, strides and values that have broken other libraries, through the public calls."""

import numpy as np
import pytest

import precast
from support.gpu import assert_product, bounds, dense, random_weight, random_x, require, torch

pytestmark = pytest.mark.usefixtures("plain_format")

VIEWS = {
    "columns": lambda: random_x(9, 576)[:, :512],
    "unaligned": lambda: random_x(9, 576)[:, 1:513],
    "odd stride": lambda: random_x(9, 515)[:, :512],
    "transposed": lambda: random_x(512, 9).T,
    "every other column": lambda: random_x(9, 1024)[:, ::2],
    "expanded rows": lambda: random_x(1, 512).expand(9, 512),
    "expanded columns": lambda: random_x(9, 1).expand(9, 512),
    "lazily negated": lambda: torch._neg_view(random_x(9, 512)),
    "vector": lambda: random_x(512),
    "batched": lambda: random_x(2, 3, 512),
    "batched slice": lambda: random_x(4, 7, 512)[:, 2:5],
    "five permuted axes": lambda: random_x(2, 3, 4, 3, 2, 512).permute(4, 3, 2, 1, 0, 5),
}


def grouping(group_size):
    return f"g{group_size}" if group_size else "channel"


@pytest.mark.parametrize("view", VIEWS)
def test_strided_inputs(view):
    weight, x, bias = random_weight(200, 512), VIEWS[view](), random_x(200, 3)[:, 1]
    assert_product(precast.matmul(x, precast.prepare(weight), bias), x, weight, bias)


@pytest.mark.parametrize("shape", [(0, 512), (2, 0, 512)])
def test_no_tokens(shape):
    y = precast.matmul(random_x(*shape), precast.prepare(random_weight(200, 512)))
    assert y.shape == (*shape[:-1], 200)


@pytest.mark.parametrize("n", [1, 8, 24, 32, 48])
def test_narrow_layers(n):
    weight = random_weight(n, 5120)
    for x in (random_x(1, 5120), random_x(64, 5120)):
        assert_product(precast.matmul(x, precast.prepare(weight)), x, weight)


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
@pytest.mark.parametrize("group_size", [32, 64, 128, None])
@pytest.mark.parametrize("activation", ["float16", "bfloat16"])
def test_a_shape_in_no_table(dtype, group_size, activation):
    require(f"{dtype}_{grouping(group_size)}_{activation}")
    weight = random_weight(1000, 1056, dtype, group_size)
    ready = precast.prepare(weight, activation=activation)
    for m in (1, 2, 3, 17, 33, 257, 4097):
        x = random_x(m, 1056, dtype=getattr(torch, activation))
        assert_product(precast.matmul(x, ready), x, weight)


@pytest.mark.parametrize("group_size", [32, 128, None])
@pytest.mark.parametrize(("k", "world"), [(384, 2), (29568, 2), (29568, 4), (29568, 8), (381, 3)])
def test_shards_cut_inside_groups(k, world, group_size):
    require(f"uint4_{grouping(group_size)}_bfloat16")
    weight, x = random_weight(72, k, "uint4", group_size), random_x(5, k)
    for rank, (part, values) in enumerate(
        zip(x.chunk(world, 1), dense(weight).chunk(world, 1), strict=True)
    ):
        y = precast.matmul(part, precast.prepare(weight.shard(axis=1, rank=rank, world=world)))
        exact, slack = bounds(part, values)
        assert ((y - exact).abs() <= slack).all()


@pytest.mark.parametrize("m", [1, 64])
@pytest.mark.parametrize(("scale", "x_scale"), [(2.0**-20, 2.0**12), (2.0**24, 2.0**-20)])
def test_scales_beyond_float16s_range(m, scale, x_scale):
    require("int4_g128_float16")
    random = np.random.default_rng(0)
    codes = random.integers(-8, 8, (64, 512))
    scales = (random.integers(128, 256, (64, 4)) * 2.0**-10 * scale).astype(np.float32)
    weight = precast.QuantizedWeight.from_codes(codes, scales, dtype="int4", group_size=128)
    x = (random_x(m, 512).float() * x_scale).half()
    assert_product(precast.matmul(x, precast.prepare(weight, activation="float16")), x, weight)


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("group_size", [64, None])
def test_every_scale_type(scale_dtype, group_size):
    require(f"int4_{grouping(group_size)}_bfloat16")
    random = np.random.default_rng(0)
    scales = torch.tensor(random.integers(1, 99, (40, 256 // (group_size or 256))) / 64)
    weight = precast.QuantizedWeight.from_codes(
        random.integers(-8, 8, (40, 256)),
        scales.to(scale_dtype),
        dtype="int4",
        group_size=group_size,
    )
    x = random_x(3, 256)
    assert_product(precast.matmul(x, precast.prepare(weight)), x, weight)


@pytest.mark.parametrize("m", [3, 70])
def test_nan_stays_in_its_own_row_and_beyond_k(m):
    weight, buffer = random_weight(100, 576), random_x(m, 640)
    buffer[:, 576:] = buffer[1] = torch.nan
    y = precast.matmul(buffer[:, :576], precast.prepare(weight))
    assert y[1].isnan().all()
    assert_product(y[2:], buffer[2:, :576], weight)


def test_a_weight_of_more_than_two_to_the_31_elements():
    period = random_weight(4099, 8192)
    packed, scales = (
        np.tile(part, (64, 1)) for part in (period._parts.packed, period._parts.scales)
    )
    weight = precast.QuantizedWeight._from_packed(
        packed, scales, None, dtype="int4", k=8192, group_size=128
    )
    assert weight.shape[0] * weight.shape[1] > 2**31
    ready = precast.prepare(weight)
    for x in (random_x(1, 8192), random_x(40, 8192), random_x(300, 8192)):
        y = precast.matmul(x, ready)
        assert_product(y[:, :4099], x, period)
        assert_product(y[:, -4099:], x, period)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(131072, 16400, 128), (270000, 24, 8192), (270000, 24, 8191)]
)
def test_activations_or_outputs_of_more_than_two_to_the_31_elements(m, n, k):
    weight, x = random_weight(n, k), random_x(m, k)
    y = precast.matmul(x, precast.prepare(weight))
    rows = [*range(0, m, 1009), m - 1]
    assert_product(y[rows], x[rows], weight)


def without_storage(x):
    view = x[1:]
    x.untyped_storage().resize_(0)
    return view


def test_autograd_notices_a_write_to_out():
    parameter, out = torch.nn.Parameter(random_x(4, 64)), random_x(4, 64)
    loss = (parameter * out).sum()
    precast.matmul(random_x(4, 256), precast.prepare(random_weight(64, 256)), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode():
    weight = random_weight(64, 256)
    with torch.inference_mode():
        x, ready = random_x(4, 256), precast.prepare(weight)
        assert_product(precast.matmul(x, ready, out=precast.matmul(x, ready)), x, weight)


def test_parameters_and_out():
    weight, x = random_weight(64, 256), torch.nn.Parameter(random_x(4, 256))
    bias, out = torch.nn.Parameter(random_x(64)), random_x(4, 64)
    assert precast.matmul(x, precast.prepare(weight), bias, out) is out
    assert_product(out, x.detach(), weight, bias.detach())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: {"x": x.half()}, "x is float16, but the weight was prepared for bfloat16"),
        (lambda x: {"x": x.float()}, "x is float32"),
        (lambda x: {"x": x.cpu()}, "x is not on a GPU"),
        (lambda x: {"x": x.to("meta")}, "x (cannot be read|is not on a GPU)"),
        (lambda x: {"x": x.to_sparse()}, "x cannot be read"),
        (lambda x: {"x": without_storage(x)}, "x has no storage"),
        (lambda x: {"x": x, "out": torch._neg_view(x.clone())}, "out is a lazily negated"),
        (lambda x: {"x": x[:, :128]}, "last axis must have size 256"),
        (lambda x: {"x": x[0, 0]}, "x has 0 axes"),
        (lambda x: {"x": x, "bias": x[0].cpu()}, "bias is not on a GPU"),
        (lambda x: {"x": x, "bias": np.zeros(256)}, "bias is a"),
        (lambda x: {"x": x, "bias": x}, "bias has shape"),
        (lambda x: {"x": x, "out": x}, "out overlaps x"),
        (lambda x: {"x": x, "out": x.new_empty(3, 256)}, "out has shape"),
        (lambda x: {"x": x, "out": x.new_empty(256, 4).T}, "out must have contiguous rows"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(precast.InputError, match=message):
        precast.matmul(
            weight=precast.prepare(random_weight(256, 256)), **arguments(random_x(4, 256))
        )
