"""The formats that have no peer, and the cost of quantising x inside a call."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from records import Case

# From the narrowest. Each should be no slower than the next.
LADDERS = (
    ("w1a16", "ternary", "w2a16", "w3a16", "w4a16"),
    ("w1a8_int8", "ternary_int8", "w2a8_int8"),
)
# The comparison that BitBLAS leads with.
HEADLINE_SHAPE, HEADLINE_BATCHES = (16384, 16384), (1, 8192)
HEADLINE_ENTRANTS = (("precast", "ternary_int8"), ("cublas", "fp16"))
QUANTIZING_FORMATS = ("int8", "fp8", "fp8_block")
QUANTIZING_SHAPES = ((6144, 4096), (8192, 28672))


def heats(shapes: Sequence[tuple[int, int]], batches: Sequence[int]) -> list[list[Case]]:
    ladders = [
        [
            Case("precast", format, m, *shape)
            for ladder in LADDERS
            for format in ladder
            for m in batches
        ]
        for shape in shapes
    ]
    headline = [
        Case(*who, m, *HEADLINE_SHAPE) for who in HEADLINE_ENTRANTS for m in HEADLINE_BATCHES
    ]
    quantizing = [
        [
            Case(name, format, m, *shape)
            for name in ("precast", "precast_quantizing")
            for m in batches
        ]
        for format, shape in product(QUANTIZING_FORMATS, QUANTIZING_SHAPES)
    ]
    return [*ladders, headline, *quantizing]
