"""The portable template against Marlin, which uses the same instructions."""

from __future__ import annotations

from collections.abc import Sequence

from records import Case

FORMATS = ("w4a16", "w8a16")
OURS = "precast_portable"


def heats(shapes: Sequence[tuple[int, int]], batches: Sequence[int]) -> list[list[Case]]:
    return [
        [Case(name, format, m, n, k) for m in batches for name in (OURS, "marlin")]
        for format in FORMATS
        for n, k in shapes
    ]
