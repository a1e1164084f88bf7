"""Groups that do not line up with the kernels': shards, act-order and odd sizes."""

import numpy as np
import pytest

from support.gpu import families, require
from support.layers import Layer, as_weight, random_parts

BATCHES = (3, 70)
REORDERED_FORMATS = [
    *("int4_g128_bfloat16", "uint4_g128_float16", "uint4_g32_float16", "uint4f_g64_float16"),
    *("int2_g128_bfloat16", "uint3_g128_float16", "int8_g128_bfloat16", "nf4_g64_bfloat16"),
    *("int4_g128_int8", "int4_g128_fp8_e4m3", "int4_g128_int4"),
]


@pytest.mark.parametrize("format", families())
def test_shards_that_are_cut_inside_groups(format):
    weight = as_weight(random_parts(format, 40, 3 * 203))
    for rank in (1, 2):  # an odd first column, and an even one
        Layer(weight.shard(1, rank, 3), format).assert_right(BATCHES)


@pytest.mark.parametrize("activation", ["bfloat16", "fp8_e4m3_g128"])
@pytest.mark.parametrize(("rank", "world"), [(0, 1), (1, 2), (2, 8), (5, 16), (1, 16)])
def test_shards_that_are_cut_inside_blocks(activation, rank, world):
    format = f"fp8_e4m3_block_{activation}"
    if (rank, world) == (5, 16):  # rows 120 to 144: no tile of 16 has one scale
        require(f"fp8_e4m3_g128_{activation}")
    weight = as_weight(random_parts(format, 384, 640, block_rows=128)).shard(0, rank, world)
    Layer(weight, format).assert_right(BATCHES)
    Layer(weight.shard(1, 1, 2), format).assert_right(BATCHES)


@pytest.mark.parametrize("format", ["int4_g128_bfloat16", "fp8_e4m3_channel_fp8_e4m3"])
@pytest.mark.parametrize("block_rows", [3, 75])
def test_scales_that_any_number_of_rows_share(format, block_rows):
    weight = as_weight(random_parts(format, 75, 331, block_rows=block_rows))
    Layer(weight, format).assert_right(BATCHES)


def with_act_order(parts):
    groups = np.random.default_rng(0).permutation(parts.column_groups())
    return as_weight(parts, group_index=groups.astype(np.int32))


@pytest.mark.parametrize("format", REORDERED_FORMATS)
def test_act_order(format):
    parts = random_parts(format, 75, 1024)
    layer, in_order = Layer(with_act_order(parts), format), Layer(as_weight(parts), format)
    layer.assert_right()
    assert layer.ready.nbytes < in_order.ready.nbytes + 4 * 1024 + 16, "full groups need no padding"
    Layer(with_act_order(random_parts(format, 75, 331)), format).assert_right(BATCHES)


@pytest.mark.parametrize("format", REORDERED_FORMATS)
@pytest.mark.parametrize("world", [2, 32])  # the smaller shards miss some groups
def test_shards_of_act_order(format, world):
    weight = with_act_order(random_parts(format, 40, 2016))
    Layer(weight.shard(1, world - 1, world), format).assert_right(BATCHES)


@pytest.mark.parametrize("format", ["uint4_g32_float16", "int4_g128_bfloat16", "int4_g128_int8"])
@pytest.mark.parametrize("group_size", [1, 24, 100, 200, 256, 384, 1001])
def test_odd_group_sizes(format, group_size):
    weight = as_weight(random_parts(format, 40, 903, group_size=group_size))
    Layer(weight, format).assert_right(BATCHES)
    Layer(weight.shard(1, 1, 3), format).assert_right(BATCHES)


@pytest.mark.parametrize("group_size", [48, 96])
def test_groups_that_only_small_ones_divide(group_size):
    format = f"uint4_g{np.gcd(group_size, 128)}_float16"
    Layer(as_weight(random_parts(format, 40, 903, group_size=group_size)), format).assert_right()


def test_xs_groups_line_up_with_larger_ones_of_a_shard():
    format = "fp8_e4m3_g128_fp8_e4m3_g128"
    weight = as_weight(random_parts(format, 40, 800, group_size=256))
    Layer(weight.shard(1, 1, 2), format).assert_right(BATCHES)
