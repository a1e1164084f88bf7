"""Every kernel that the pack holds for this GPU, at the edges of its tiles."""

import functools
import re

import pytest

import precast
from precast._plans import WeightKind
from precast._prepared import lay_out
from support.gpu import bounds, dense, families, pack_under_test, random_weight, random_x, torch

SPLITS = (1, 2, 3, 8)
LONG_K = 128 * 67 + 64  # more steps than any ring has slots, and half of one more
MARGIN = 2  # rows and columns around the output, which must stay untouched


def cases(schedule):
    """(M, N, K)"""
    tokens, warp_rows, warps = map(int, re.search(r"_m(\d+)_n(\d+)x(\d+)", schedule).groups())
    rows = warp_rows * warps
    return [
        (1, 1, 1),
        (tokens - 1, rows - 1, 128),
        (tokens, rows, 576),
        (tokens + 1, rows + 1, 200),
        (2 * tokens + 3, 2 * rows + 18, LONG_K),
    ]


@functools.lru_cache(maxsize=256)
def operands(format, m, n, k):
    kind = WeightKind.of_format(format, n, k)
    weight, dtype = (
        random_weight(n, k, kind.dtype, kind.group_size),
        getattr(torch, kind.activation),
    )
    x, bias = random_x(m, k, dtype=dtype), random_x(n, dtype=dtype, seed=1)
    ready = lay_out(weight, kind, 0, pack_under_test().plan(kind, 0))
    return kind, ready, x, bias, bounds(x, dense(weight), bias)


def wrong_outputs(format, schedule, split, m, n, k):
    kind, ready, x, bias, (exact, slack) = operands(format, m, n, k)
    try:
        ready._plan = pack_under_test().plan(kind, 0, schedule, split)
    except precast.UnsupportedError:
        pytest.skip("this card cannot run the schedule, so it is never chosen")
    frame = torch.full((m + 2 * MARGIN, n + 2 * MARGIN), torch.nan, dtype=x.dtype, device="cuda")
    y = precast.matmul(x, ready, bias, out=frame[MARGIN:-MARGIN, MARGIN:-MARGIN])
    wrong = ~((y.double() - exact).abs() <= slack)
    unrepeatable = precast.matmul(x, ready, bias) != y
    return wrong.sum() + unrepeatable.sum() + ((~frame.isnan()).sum() - m * n).abs()


@pytest.mark.parametrize(
    ("format", "schedule", "max_split"),
    [(family["format"], *item) for family in families() for item in family["schedules"].items()],
)
def test_tile_edges(format, schedule, max_split):
    sizes = cases(schedule)
    if schedule.endswith("persistent"):  # several tiles for each SM, and a short last band
        sizes.append((1300, 8200, 320))
    runs = [(split, *size) for split in SPLITS if split <= max_split for size in sizes]
    counts = torch.stack([wrong_outputs(format, schedule, *run) for run in runs]).tolist()
    assert {run: count for run, count in zip(runs, counts, strict=True) if count} == {}
