"""Random weights and arrays for the CPU's kernels, in every form that a call may give them."""

from dataclasses import replace

import numpy as np

import precast
from precast._operators.matmul.operands import random_weight
from precast._packs.pack import WeightKind
from precast._weights.slicing import take_columns

GROUPINGS = (None, 16, 32, 64, 128, 256, 48, 24, "act-order", "shard", "blocks")


def pick(random, choices):
    return choices[random.integers(len(choices))]


def reference(function, /, *arguments, **keywords):
    with precast.cpu_kernels("reference"):
        return function(*arguments, **keywords)


def weight_of(random, dtype, activation, n, k, grouping=None):
    """`dtype` is as a catalog names it, such as uint4f or dense."""
    fixed = {"dense": None, "mxfp4": 32, "nvfp4": 16}
    if dtype in fixed:
        size, grouping = fixed[dtype], grouping if grouping == "shard" else None
    else:
        size = pick(random, (32, 128)) if isinstance(grouping, str) else grouping
    cut = int(random.integers(1, 200)) if grouping == "shard" else 0
    kind = WeightKind(
        dtype, size, activation, n, k + cut, block_rows=5 if grouping == "blocks" else 1
    )
    parts = random_weight(kind, random, offsets=bool(random.integers(2)))
    if dtype not in fixed:
        parts = replace(
            parts, scales=parts.scales.astype(pick(random, ("float16", "bfloat16", "f")))
        )
    if dtype == "table4" and random.integers(2):  # levels that bfloat16 does not hold
        parts = replace(parts, table=random.standard_normal(16, np.float32))
    if grouping == "act-order":
        parts = replace(parts, group_index=random.permutation(parts.column_groups()).astype("i"))
    return precast.QuantizedWeight._of(take_columns(parts, slice(cut, cut + k)) if cut else parts)


def scattered(random, array):
    """A copy of the array, perhaps with gaps, in another order of axes, backwards or unaligned."""
    form = pick(random, ("plain", "plain", "gaps", "transposed", "backwards", "unaligned"))
    if form == "gaps":
        copy = np.zeros([2 * size + 1 for size in array.shape], array.dtype)
        copy = copy[(..., *[slice(1, None, 2)] * array.ndim)]
    elif form == "transposed":
        copy = np.zeros(array.shape[::-1], array.dtype).T
    elif form == "backwards" and array.ndim:
        copy = np.zeros(array.shape, array.dtype)[::-1]
    else:
        memory = np.zeros(array.nbytes + 1, np.uint8)
        copy = (memory[1:] if form == "unaligned" else memory[:-1]).view(array.dtype)
        copy = copy.reshape(array.shape)
    copy[...] = array
    return copy


def normal(random, shape, dtype):
    return scattered(random, random.standard_normal(shape).astype(dtype))


def assert_within(result, exact, slack, what=None):
    errors = np.abs(result.astype(np.float64) - exact)
    assert result.shape == exact.shape
    assert (errors <= slack).all(), (what, np.nanmax(errors - slack), np.isnan(errors).sum())
