"""The arrays that a format's kernels are given stand for exactly the experts' values."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from precast import UnsupportedError
from precast._operators.matmul.operands import code_type_of, random_weight
from precast._operators.moe.stacks import Stack, Traits, can_hold
from precast._packs.pack import WeightKind
from precast._spec.weight_types import KERNEL_WEIGHT_TYPES
from precast._weights.formats import field_values, unpack_bits
from precast._weights.slicing import take_columns, take_rows
from precast_build.operators.matmul.problem import FORMATS

ROWS, COLUMNS = 160, 420


def kind_of(format):
    size = format.group_size or None
    return WeightKind(format.weight, size, "bfloat16", 1, 1, block_rows=format.block_rows)


KERNELS = list(dict.fromkeys(kind_of(format.kernel_format) for format in FORMATS.values()))


def values_of(arrays, kind):
    """What precast.h says that `precast_prepare` makes of these arrays."""
    code_type = code_type_of(kind)
    order = arrays.get("column_order", np.arange(kind.k))
    assert ("column_order" in arrays) * len(order) == kind.ordered_columns
    assert sorted(order[order >= 0]) == list(range(kind.k))
    position_groups = (np.arange(len(order)) + kind.group_offset) // (kind.group_size or 2**40)
    groups = np.empty(kind.k, int)
    groups[order[order >= 0]] = position_groups[order >= 0]
    blocks = np.arange(kind.n) // kind.block_rows

    def term(name):
        if name not in arrays:
            return np.float32(0)
        assert arrays[name].shape == (blocks[-1] + 1, position_groups[-1] + 1)
        return arrays[name].astype(np.float32)[np.ix_(blocks, groups)]

    zero_kinds = {"zeros": 1, "float_zeros": 2, "offsets": 2}
    assert sum(zero_kinds.get(name, 0) for name in arrays) == KERNEL_WEIGHT_TYPES[kind.dtype].zeros
    table = arrays["table"] if code_type.codes == "table" else field_values(code_type)
    levels = table[unpack_bits(arrays["codes"], code_type.bits, kind.k)].astype(np.float32)
    scaled = (levels - term("zeros") - term("float_zeros")) * term("scales")
    return (scaled - term("offsets")) * arrays["global_scale"]


def random_experts(dtype, random):
    """Three matrices in any groups, blocks and column orders, and cut anywhere."""
    fixed = KERNEL_WEIGHT_TYPES[dtype].group_size
    is_free = fixed is None
    group_size = random.choice([0, 16, 32, 48, 64, 100, 128, 256]) if is_free else fixed
    block_rows = random.choice([1, 1, 3, 64, 128, 400]) if is_free else 1
    kind = WeightKind(dtype, int(group_size) or None, "bfloat16", ROWS, COLUMNS)
    kind = replace(kind, block_rows=int(block_rows))
    is_shuffled, is_cut_alike, has_offsets = random.random(3) < (0.25, 0.7, 0.5)
    row, column, k = (
        random.choice([0, 64, 5]),
        random.choice([0, 128, 96, 7]),
        random.integers(1, 290),
    )
    matrices = []
    for expert in range(3):
        parts = random_weight(kind, random, has_offsets)
        if matrices:
            parts = replace(parts, table=matrices[0].table)
        if is_shuffled and is_free and group_size:
            groups = random.permutation(parts.column_groups())
            parts = replace(parts, group_index=groups.astype(np.int32))
        first = int(column) + expert * (not is_cut_alike)
        parts = take_columns(parts, slice(first, first + int(k)))
        matrices.append(take_rows(parts, slice(int(row), int(row) + 90)))
    return matrices


@pytest.mark.parametrize("dtype", KERNEL_WEIGHT_TYPES)
def test_every_format_that_can_hold_the_experts_holds_their_values(dtype):
    random = np.random.default_rng(list(dtype.encode()))
    for _ in range(12):
        matrices = random_experts(dtype, random)
        able = [k for k in KERNELS if all(can_hold(k, Traits.of(parts)) for parts in matrices)]
        assert able
        for kernels in able:
            stack = Stack(kernels, [(parts,) for parts in matrices])
            for parts in matrices:
                found = values_of(stack.arrays_of(parts), stack.kind)
                assert_array_equal(found, parts.dequantize_rows(slice(None)), str(stack.kind))


def test_the_kernels_that_a_catalog_builds_for_a_format_can_hold_it():
    random = np.random.default_rng(0)
    for format in FORMATS.values():
        parts = random_weight(replace(kind_of(format), n=128, k=256), random)
        assert can_hold(kind_of(format.kernel_format), Traits.of(parts)), format.name


def test_experts_that_no_one_stack_can_hold():
    random, kernels = np.random.default_rng(0), WeightKind("table4", 64, "bfloat16", 4, 256)
    one, other = (random_weight(kernels, random) for _ in range(2))
    with pytest.raises(UnsupportedError, match="different tables of levels"):
        Stack(kernels, [(one,), (other,)])
    shuffled = replace(one, group_index=random.permutation(one.column_groups()).astype(np.int32))
    with pytest.raises(UnsupportedError, match="expert 1's gate and up projection group their"):
        Stack(kernels, [(shuffled, shuffled), (one, shuffled)])
