"""The prepared layout holds every code exactly once, where the matrix instructions expect it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from precast_build.kernels import layout
from precast_build.kernels.layout import STEP_COLUMNS, TILE_ROWS, Layout, ceil_div
from precast_build.problem import FORMATS

KERNEL_FORMATS = {format.kernel_format.name: format.kernel_format for format in FORMATS.values()}
SHIFTS = np.arange(8, dtype=np.uint32) * layout.CODE_BITS


def sources(tiles, steps):
    """The row and the column of each nibble, by [step][tile][half][lane][fragment][nibble]."""
    halves = STEP_COLUMNS // layout.HALF_COLUMNS
    step, tile, half, lane, fragment, nibble = np.indices(
        (steps, tiles, halves, 32, layout.FRAGMENTS_PER_HALF, 8)
    )
    row, column = layout.nibble_source(lane, nibble)
    first = step * STEP_COLUMNS + half * layout.HALF_COLUMNS + fragment * layout.FRAGMENT_COLUMNS
    return tile * TILE_ROWS + row, first + column


def pack(codes):
    tiles, steps = ceil_div(codes.shape[0], TILE_ROWS), ceil_div(codes.shape[1], STEP_COLUMNS)
    padded = np.zeros((tiles * TILE_ROWS, steps * STEP_COLUMNS), np.uint32)
    padded[: codes.shape[0], : codes.shape[1]] = codes
    return (padded[sources(tiles, steps)] << SHIFTS).sum(-1, np.uint32)


def unpack(words):
    steps, tiles = words.shape[:2]
    codes = np.full((tiles * TILE_ROWS, steps * STEP_COLUMNS), -1)
    codes[sources(tiles, steps)] = words[..., None] >> SHIFTS & 0xF
    return codes


@pytest.mark.parametrize("seed", range(10))
def test_packing_is_a_bijection(seed):
    random = np.random.default_rng(seed)
    n, k = random.integers(1, 70), random.integers(1, 600)
    codes = random.integers(0, 16, (n, k))
    words = pack(codes)
    assert words[0, 0].nbytes == layout.CODE_BYTES
    assert_array_equal(unpack(words), np.pad(codes, ((0, -n % TILE_ROWS), (0, -k % STEP_COLUMNS))))
    any_words = random.integers(0, 2**32, words.shape, np.uint32)
    assert_array_equal(pack(unpack(any_words)), any_words)


def test_a_word_is_a_lanes_share_of_the_a_operand():
    """PTX's m16n8k16 fragment, in which the layout renames rows r and r + 8 to 2r and 2r + 1."""
    for lane in range(32):
        for register, (row, column) in enumerate([(0, 0), (8, 0), (0, 8), (8, 8)]):
            row, column = row + lane // 4, column + lane % 4 * 2
            halves = [layout.nibble_source(lane, nibble) for nibble in (register, register + 4)]
            assert halves == [(row % 8 * 2 + row // 8, column + half) for half in (0, 1)]


@pytest.mark.parametrize("format", KERNEL_FORMATS.values(), ids=KERNEL_FORMATS)
def test_blocks_are_full_and_aligned_for_bulk_copies(format):
    blocks, groups = Layout(format), TILE_ROWS * STEP_COLUMNS // format.group_size
    assert blocks.block_bytes == layout.CODE_BYTES + groups * (2 + format.has_zero_points)
    assert blocks.block_bytes % 16 == 0
    total = blocks.total_bytes(TILE_ROWS + 1, 2 * STEP_COLUMNS + 1)
    assert total == 2 * 3 * blocks.block_bytes + 2 * TILE_ROWS * 4
