"""Every matmul kernel that the pack holds for this GPU, at the edges of its tiles."""

import functools

import pytest

from support.gpu import bits_that_differ, families, outside, random_x, torch, type_name
from support.layers import Layer, assert_all_zero

SPLITS = (1, 2, 3, 8)
MANY_TILES = (1300, 8200, 320)  # several for each SM, and a short last band
SHORT_LAST_WAVE = (2200, 3848, 320)  # two bands, and a last tile whose second half is past N
MARGIN = 8  # rows and columns around the output, which must stay untouched. They keep it aligned.


def edge_sizes(tokens, rows, step):
    """(M, N, K). The last K has more steps than any ring has slots, and half of one more."""
    return [
        (1, 1, 1),
        (tokens - 1, rows - 1, step),
        (tokens, rows, 4 * step + step // 2),
        (tokens + 1, rows + 1, 200),
        (2 * tokens + 3, rows + 24, 200),
        (2 * tokens + 3, 2 * rows + 18, 67 * step + step // 2),
    ]


def runs(family):
    for name, schedule in family["schedules"].items():
        sizes = edge_sizes(schedule["tokens"], schedule["rows"], family["step_columns"])
        splits = [split for split in SPLITS if split <= schedule["max_split"]]
        yield from ((name, split, *size) for split in splits for size in sizes)
        yield (name, 1, *MANY_TILES)
        if "persistent" in name:
            yield (name, 1, *SHORT_LAST_WAVE)


@pytest.mark.parametrize("format", families())
def test_tile_edges(format):
    layer_of = functools.cache(functools.partial(Layer.of_format, format))

    @functools.cache
    def operands(m, n, k):
        layer = layer_of(n, k)
        x, bias = layer.random_x(m), random_x(n, dtype=layer.float_type, seed=1)
        return layer, x, bias, layer.bounds(x, type_name(bias), bias)

    counts = {}
    for run in runs(families()[format]):
        schedule, split, m, n, k = run
        layer, x, bias, bounds = operands(m, n, k)
        if not layer.pin(schedule, split):
            continue  # this card cannot run the schedule, so it is never chosen
        frame = bias.new_full((m + 2 * MARGIN, n + 2 * MARGIN), torch.nan)
        y = layer.multiply(x, bias, out=frame[MARGIN:-MARGIN, MARGIN:-MARGIN])
        counts["wrong", run] = outside(y, *bounds)
        counts["unrepeatable", run] = bits_that_differ(layer.multiply(x, bias), y)
        counts["stray", run] = (~frame.isnan()).sum() - m * n
    assert_all_zero(counts)
