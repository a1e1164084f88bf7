"""Experts in each format and variant, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

import precast
from precast import _driver
from precast._bench.moe.layer import RandomLayer
from precast._bench.moe.trial import Trial
from precast._operators.moe.function import Function
from support.experts import USUAL, Twins, assert_same_bits, matrices, routing, rows
from support.gpu import torch

BLOCKS = "fp8_e4m3_block_fp8_e4m3_g128"


@pytest.mark.parametrize("format", rows())
def test_every_format(format):
    Twins.of(format).assert_right()
    Twins.of(format, experts=3, hidden=75, inner=331, halves=1).assert_right((5,))


@pytest.mark.parametrize("format", rows())
def test_every_variant_at_every_width_of_tile(format):
    row, sizes = rows()[format], {"experts": 5, "top_k": 2, "hidden": 904, "inner": 264, "gated": 1}
    layer = RandomLayer(row, _driver.device(0), sizes, Function(), has_biases=True)
    for tokens in (1, 40, 110, 170, 290, 777):
        trial = Trial(layer, tokens)
        assert {item.name: f for item in row.row.variants if (f := trial.fault(item))} == {}


@pytest.mark.parametrize("halves", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        *({"function": name} for name in ("silu", "gelu", "gelu_tanh", "relu", "relu2")),
        {"limit": 0.75},
        {"function": "swiglustep", "limit": 0.75},
        {"function": "situ", "slope": 2.0},
        {"function": "situ", "slope": 30.0, "limit": 1.5},
    ],
    ids=str,
)
def test_functions(options, halves):
    Twins.of(halves=halves, **options).assert_right((1, 150))


@pytest.mark.parametrize("format", ["mxfp4_g32_bfloat16", BLOCKS])
def test_the_layer_of_gpt_oss(format):
    random, changes = np.random.default_rng(0), {"block_rows": 128} if format == BLOCKS else {}
    layer = Twins(
        format,
        matrices(format, 4, 2 * 2880, 2880, **changes),
        matrices(format, 4, 2880, 2880, **changes),
        gate_up_bias=random.standard_normal((4, 2 * 2880)),
        down_bias=random.standard_normal((4, 2880)),
        interleaved=True,
        limit=2.0,
        slope=1.702,
        offset=1.0,
    )
    layer.assert_right((1, 70), top_k=4)


@pytest.mark.parametrize("format", [USUAL, BLOCKS])
def test_weights_on_the_input(format):
    Twins.of(format, weights_on_input=True).assert_right()


@pytest.mark.parametrize("format", ["uint4_g128_float16", USUAL, BLOCKS])
@pytest.mark.parametrize(("rank", "world"), [(1, 4), (2, 4), (3, 8), (5, 48)])
def test_tensor_parallel_cuts_inside_groups_and_blocks(format, rank, world):
    changes = {"block_rows": 128} if format == BLOCKS else {}
    gates, ups = (matrices(format, 4, 768, 256, seed, **changes) for seed in range(2))
    pairs = [tuple(m.shard(0, rank, world) for m in pair) for pair in zip(gates, ups, strict=True)]
    down = [m.shard(1, rank, world) for m in matrices(format, 4, 256, 768, **changes)]
    Twins(format, pairs, down).assert_right((1, 70))


@pytest.mark.parametrize("format", ["uint4_g128_float16", USUAL])
@pytest.mark.parametrize("world", [1, 4])
def test_each_expert_has_its_own_act_order(format, world):
    def shuffled(weights):
        random = np.random.default_rng(0)
        for parts in (weight._parts for weight in weights):
            groups = random.permutation(parts.column_groups()).astype(np.int32)
            yield precast.QuantizedWeight._of(replace(parts, group_index=groups))

    gate_up = list(shuffled(matrices(format, 5, 2 * 512 // world, 384)))
    down = [m.shard(1, world - 1, world) for m in shuffled(matrices(format, 5, 384, 512))]
    Twins(format, gate_up, down).assert_right()


@pytest.mark.parametrize(
    ("format", "changes"),
    [
        ("uint4_g128_float16", {"dtype": "int4"}),
        ("uint4_g128_float16", {"dtype": "int4", "group_size": None}),
        ("uint4_g32_bfloat16", {"dtype": "int4", "group_size": 96}),
        ("uint2_g128_bfloat16", {"dtype": "ternary"}),
        ("table4_g64_bfloat16", {"dtype": "nf4"}),
        (USUAL, {"group_size": 100}),
        (USUAL, {"block_rows": 3}),
        (BLOCKS, {"group_size": None, "block_rows": 400}),
    ],
    ids=str,
)
def test_formats_that_borrow_kernels(format, changes):
    gate_up, down = (matrices(format, 3, *shape, **changes) for shape in ((256, 384), (384, 128)))
    Twins(format, gate_up, down).assert_right((1, 70))


def test_a_stack_gives_the_bits_of_its_list():
    random = np.random.default_rng(0)
    gate_up, down = (
        precast.quantize(random.standard_normal(shape, np.float32) / 16, "int4")
        for shape in ((5, 256, 384), (5, 384, 128))
    )
    matrices(USUAL, 1, 1, 1)
    stacked, listed = Twins(USUAL, gate_up, down), Twins(USUAL, list(gate_up), list(down))
    stacked.assert_right()
    x, routed = stacked.x(40), routing(40, 2, 5)
    assert_same_bits(precast.moe(x, stacked.gpu, *routed), precast.moe(x, listed.gpu, *routed))


@pytest.mark.parametrize("format", [USUAL, BLOCKS])
@pytest.mark.parametrize("tokens", [2, 90])
def test_any_layout_and_type_of_operand_gives_the_same_bits(format, tokens):
    layer = Twins.of(format)
    x, (ids, weights) = layer.x(tokens), routing(tokens, 3, 6)
    weights = weights.to(x.dtype)
    expected = precast.moe(x, layer.gpu, ids.int(), weights.float())
    wider = torch.cat([x, x], 1).new_zeros(tokens, layer.hidden + 3)
    wider[:, 1:-2] = x
    for view in (wider[:, 1:-2], x.T.contiguous().T, torch.cat([x, x], 1)[:, layer.hidden :]):
        assert_same_bits(precast.moe(view, layer.gpu, ids.T.contiguous().T, weights), expected)
    out = x.new_empty(x.numel() + 1)[1:].view_as(x)
    assert precast.moe(x, layer.gpu, ids, weights, out) is out
    assert_same_bits(out, expected)


@pytest.mark.parametrize("library", ["cupy", "jax"])
def test_other_libraries(library):
    module = pytest.importorskip("cupy" if library == "cupy" else "jax.numpy")
    layer = Twins.of("uint4_g128_float16")
    x, (ids, weights) = layer.x(9), routing(9, 2, 6)
    given = [module.asarray(array.cpu().numpy()) for array in (x, ids.int(), weights)]
    y = precast.moe(given[0], layer.gpu, *given[1:])
    assert_same_bits(torch.from_dlpack(y), precast.moe(x, layer.gpu, ids, weights))
