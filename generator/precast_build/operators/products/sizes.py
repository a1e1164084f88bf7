"""Every kind of product as a batch of matrix products, in expressions over its case."""

from __future__ import annotations

from typing import Any, NamedTuple

from precast_build.spec.expression import Expression
from precast_build.spec.routines import CONV_PAIRS, result_size


class Axis(NamedTuple):
    size: Any
    results: Any
    kernel: Any
    stride: Any
    padding: Any
    dilation: Any


class Sizes(NamedTuple):
    batch: Any
    m: Any
    n: Any
    k: Any


def image_axes() -> list[Axis]:
    axes = []
    for number, name in enumerate(("height", "width")):
        size = Expression(name)
        pairs = [Expression(f"{pair}.{number}") for pair in CONV_PAIRS]
        axes.append(Axis(size, result_size(size, *pairs), *pairs))
    return axes


def sizes_of(kind: str) -> Sizes:
    if kind != "conv2d":
        batch = Expression("batch") if kind == "batch_matmul" else 1
        return Sizes(batch, *map(Expression, "mnk"))
    height, width = image_axes()
    pixels = Expression("batch") * height.results * width.results
    return Sizes(
        1, pixels, Expression("filters"), height.kernel * width.kernel * Expression("channels")
    )
