"""The rule for `interpolate` with `antialias`, which torch does not define by simpler operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from precast.torch._graph.lowering import terms
from precast.torch._graph.lowering.rules import Declined, Site, rule
from precast.torch._graph.lowering.sizes import Size, quotient, tidy
from precast.torch._graph.lowering.tensors import Tensor, computed, replaced
from precast.torch._graph.lowering.terms import FLOAT, INDEX, Term, apply, reduced, to


def _triangle(distance: Term) -> Term:
    return apply("maximum", 1 - distance, 0)


def _cubic(distance: Term) -> Term:
    near = (distance * 1.5 - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return terms.where(distance < 1, near, terms.where(distance < 2, far, 0))


@rule("_upsample_bilinear2d_aa.default _upsample_bicubic2d_aa.default")
def _antialiased(site: Site, x: Tensor, _: Any, aligns_corners: bool, *factors: Any) -> Tensor:
    if not (x.dtype.is_floating_point and all(isinstance(f, float | None) for f in factors)):
        raise Declined
    weight, radius = (_triangle, 1) if "linear" in site.name else (_cubic, 2)
    for axis, factor in ((3, factors[1]), (2, factors[0])):
        size, count = x.shape[axis], site.shape[axis]
        # `step` is the distance between two results, and `most` a whole number that is no less.
        if aligns_corners:
            step = terms.where(terms.as_term(count) > 1, to(FLOAT, size - 1) / (count - 1), 0)
            most = quotient(2 * size, count) + 1
        elif factor:
            step, most = terms.as_term(1 / factor), math.ceil(1 / factor)
        else:
            step, most = to(FLOAT, size) / count, quotient(size, count) + 1
        taps = tidy(2 * radius * most + 1)
        x = _filtered(site.calls.reusable(x), axis, count, step, weight, radius, taps)
    return x.cast(site.dtype)


def _filtered(
    x: Tensor,
    axis: int,
    count: Size,
    step: Term,
    weight: Callable[[Term], Term],
    radius: int,
    taps: Size,
) -> Tensor:
    """Each result is a weighted mean of the pixels around its centre."""
    width = apply("maximum", step, 1)

    def element(*indices: Term) -> Term:
        centre, tap = step * (indices[axis] + 0.5), terms.new_axis(taps)
        first = to(INDEX, apply("maximum", centre - width * radius + 0.5, 0))
        place, is_inside = terms.within(first + terms.position(tap), x.shape[axis])
        share = weight(apply("abs", (place - centre + 0.5) / width))
        is_used = is_inside & (place + 0.5 <= centre + width * radius)
        value = x.at(*replaced(indices, axis, place))
        total = reduced("sum", tap, terms.where(is_used, value * share, 0))
        return total / reduced("sum", tap, terms.where(is_used, share, 0))

    return computed(replaced(x.shape, axis, count), torch.float32, element)
