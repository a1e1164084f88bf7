"""Pooling, and the convolutions that are no dense product: each result reduces a window of x."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from precast.torch._graph.lowering import reductions, terms
from precast.torch._graph.lowering.calls import Calls
from precast.torch._graph.lowering.rules import Declined, Site, rule
from precast.torch._graph.lowering.sizes import Shape, Size, is_multiple, product, quotient
from precast.torch._graph.lowering.tensors import Tensor, computed, constant
from precast.torch._graph.lowering.terms import Term, apply


@dataclass(frozen=True)
class Window:
    """Each field has an item for each of an image's axes."""

    kernel: Shape
    stride: Shape
    padding: Shape  # before the image. What lies beyond its end is padding too
    dilation: Shape

    @classmethod
    def of(cls, rank: int, *fields: Any) -> Window:
        """In each field, one size may stand for all."""
        lists = (list(item) if isinstance(item, list | tuple) else [item] for item in fields)
        return cls(*(tuple(item * rank if len(item) == 1 else item) for item in lists))

    def read(self, x: Tensor, indices: Sequence[Term], taps: Sequence[Term], filler: float) -> Term:
        """The element of x that one tap of the result at these indices sees."""
        count, is_inside = len(indices) - len(taps), terms.as_term(True)
        places = list(indices[:count])
        for axis, tap in enumerate(taps):
            place = indices[count + axis] * self.stride[axis] - self.padding[axis]
            place += terms.position(tap) * self.dilation[axis]
            place, is_valid = terms.within(place, x.shape[count + axis])
            places.append(place)
            is_inside &= is_valid
        return terms.where(is_inside, x.at(*places), filler)


def _over(operation: str, axes: Sequence[Term], term: Term) -> Term:
    for axis in reversed(axes):
        term = terms.reduced(operation, axis, term)
    return term


def _pooled(site: Site, x: Tensor, window: Window, operation: str) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Declined
    x, taps = site.calls.reusable(x), list(map(terms.new_axis, window.kernel))
    filler = 0.0 if operation == "sum" else -math.inf
    return site.computed(lambda *at: _over(operation, taps, window.read(x, at, taps, filler)))


def _rank_of(site: Site) -> int:
    return int(site.name.removesuffix("_with_indices")[-2])


@rule("max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(site: Site, x: Tensor, kernel: Any, stride: Any, *others: Any) -> Any:
    window = Window.of(_rank_of(site), kernel, stride or kernel, *others[:2])
    return site.only_first(_pooled(site, x, window, "max"))


@rule("avg_pool1d avg_pool2d avg_pool3d")
def _average_pool(
    site: Site,
    x: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    _: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Tensor:
    rank = _rank_of(site)
    window = Window.of(rank, kernel, stride or kernel, padding, 1)
    sums = _pooled(site, x, window, "sum")
    count = terms.as_term(divisor or 1)
    for axis in range(0 if divisor else rank):
        start = terms.position(sums.axes[axis - rank]) * window.stride[axis] - window.padding[axis]
        margin = window.padding[axis] if counts_padding else 0
        end = apply("minimum", start + window.kernel[axis], x.shape[axis - rank] + margin)
        count *= end - apply("maximum", start, -margin)
    return sums.mapped(lambda term: term / count)


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(site: Site, x: Tensor, _: Any) -> Any:
    rank = _rank_of(site)
    pairs = list(zip(x.shape[-rank:], site.shape[-rank:], strict=True))
    if product(site.shape[-rank:]) == 1:
        return reductions.mean(site, x, list(range(-rank, 0)))
    if not all(isinstance(count, int) and is_multiple(size, count) for size, count in pairs):
        raise Declined
    kernel = [quotient(size, count) for size, count in pairs]
    sums = _pooled(site, x, Window.of(rank, kernel, kernel, 0, 1), "sum")
    return sums.mapped(lambda term: term / product(kernel))


def convolve_in_groups(
    calls: Calls, x: Tensor, weight: Tensor, window: Window, groups: int, shape: Shape
) -> Tensor:
    """Without the bias. A vector's lanes are filters, so those come last in memory."""
    x, rank = calls.reusable(x), x.rank
    filters, channels = weight.shape[:2]
    each: Size = quotient(filters, groups)
    if weight.data is not None:
        weight = constant(weight.data.movedim(0, -1)).permuted([rank - 1, *range(rank - 1)])
    weight = calls.reusable(weight)
    channel, taps = terms.new_axis(channels), list(map(terms.new_axis, window.kernel))

    def element(image: Term, *others: Term) -> Term:
        *pixel, group, own = others
        first = terms.position(channel)
        value = window.read(x, (image, group * channels + first, *pixel), taps, 0.0)
        factor = weight.at(group * each + own, first, *map(terms.position, taps))
        return _over("sum", [*taps, channel], value * factor)

    result = computed((shape[0], *shape[2:], groups, each), x.dtype, element)
    if each != 1 and groups != 1:
        result = calls.write(result)
    result = calls.reshaped(result, (shape[0], *shape[2:], filters))
    return result.permuted([0, rank - 1, *range(1, rank - 1)])
