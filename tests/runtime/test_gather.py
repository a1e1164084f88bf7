"""An x that the kernels cannot read in place is first copied into a workspace."""

import math
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.fake_cupy import ndarray
from support.machine import HOPPER

X, N, K, STREAM = 2**40, 40, 512, 77


def row_addresses(x):
    strides = x.strides or [math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))]
    offsets = [np.dot(index, strides[:-1]) for index in np.ndindex(*x.shape[:-1])]
    return [x.address + 2 * int(offset) for offset in offsets], strides[-1]


def assert_gathers(machine, process, x, weight, group_offset=0):
    """Follows the gather launches row by row, from x to what the matmul reads."""
    machine.calls()
    y = process.matmul(x, weight, stream=STREAM)
    *gathers, product = launches = machine.launches()
    workspace, (rows, column_stride), k = process.allocated()[-1], row_addresses(x), x.shape[-1]
    assert y.shape == (*x.shape[:-1], N)
    assert {launch.role for launch in gathers} == {"gather"}
    assert {launch.stream for launch in launches} == {STREAM}
    width, row_bytes = gathers[0].values("width", "y_stride")
    assert width >= k + group_offset and width % 8 == 0
    assert (workspace.shape, workspace.dtype) == ((len(rows) * row_bytes,), "uint8")
    assert row_bytes == 2 * width
    assert product.values("x", "M", "y") == (workspace.address, len(rows), y.address)

    sources, targets = [], []
    for launch in gathers:
        assert launch.values("K", "group_offset", "column_stride") == (
            k,
            group_offset,
            2 * column_stride,
        )
        source, target, middle, inner = launch.values("x", "y", "middle_rows", "inner_rows")
        strides = launch.values("outer_stride", "middle_stride", "x_stride")
        for row in range(launch.grid[0]):
            index = (row // inner // middle, row // inner % middle, row % inner)
            sources.append(source + int(np.dot(index, strides)))
            targets.append(target + 2 * row * width)
    assert sources == rows
    assert_array_equal(targets, workspace.address + 2 * width * np.arange(len(rows)))


@pytest.mark.parametrize(
    "x",
    [
        ndarray(X, (K,)),
        ndarray(X, (2, 3, K)),
        ndarray(X, (6, K), (576, 1)),
        ndarray(X, (2, 1, 3, K), (3 * 576, 5, 576, 1)),
        ndarray(X, (1, K), (3, 1)),
    ],
    ids=["vector", "batched", "columns", "batched columns", "one row"],
)
def test_aligned_rows_at_one_stride_are_read_in_place(machine, process, x):
    weight = process.prepare(N, K)
    machine.calls()
    y = process.matmul(x, weight)
    (launch,), (rows, _) = machine.launches(), row_addresses(x)
    assert process.allocated() == [y]
    assert y.shape == (*x.shape[:-1], N)
    launch.assert_follows_facts(
        **{
            "M": len(rows),
            "N": N,
            "K": K,
            "split": launch.split,
            "processors": HOPPER.processors,
        },
        **{"x": X, "x_stride": rows[1] - X if rows[1:] else 2 * K},
        **{"y": y.address, "y_stride": 2 * N, "y_dtype": 2, "weight": weight.address},
    )


@pytest.mark.parametrize(
    "x",
    [
        ndarray(X + 2, (6, K), (576, 1)),
        ndarray(X, (6, K), (K + 1, 1)),
        ndarray(X, (6, K), (1, 6)),
        ndarray(X, (6, K), (0, 1)),
        ndarray(X, (6, K), (-K, -1)),
        ndarray(X, (2, 3, K), (K, 2 * K, 1)),
        ndarray(X, (3, K), (2**33, 2)),
    ],
    ids=["unaligned", "odd stride", "transposed", "expanded", "reversed", "permuted", "far apart"],
)
def test_other_rows_are_gathered(machine, process, x):
    assert_gathers(machine, process, x, process.prepare(N, K))


@pytest.mark.parametrize("k", [1, 7, 100, 577])
def test_an_odd_k_is_padded(machine, process, k):
    assert_gathers(machine, process, ndarray(X, (3, k)), process.prepare(N, k))


def test_a_shard_that_starts_inside_a_group_is_shifted(machine, process):
    weight = process.prepare(N, 384, shard=(1, 1, 2))
    assert_gathers(machine, process, ndarray(X, (3, 192)), weight, group_offset=64)


def test_any_strides_on_any_number_of_axes(machine, process):
    generator, weight = random.Random(0), process.prepare(N, K)
    for _ in range(60):
        rows = [generator.randint(1, 4) for _ in range(generator.randint(0, 6))]
        strides = [generator.choice([0, 1, -3, K, 2 * K, 4 * K, -K, 99991]) for _ in rows]
        x = ndarray(X + 2, (*rows, K), (*strides, generator.choice([1, 1, 0, -1, 5])))
        assert_gathers(machine, process, x, weight)
