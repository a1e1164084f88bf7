"""Pooling, and the convolutions that are no dense product: each result reduces a window of x."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from precast._spec.signature import LARGEST_INT32
from precast.torch._graph.lowering import reductions, terms
from precast.torch._graph.lowering.calls import Calls
from precast.torch._graph.lowering.rules import Declined, Site, rule
from precast.torch._graph.lowering.sizes import (
    Shape,
    Size,
    dense_strides,
    is_multiple,
    product,
    quotient,
    tidy,
)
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
    if not x.dtype.is_floating_point and operation == "sum":
        raise Declined
    x, taps = site.calls.reusable(x), list(map(terms.new_axis, window.kernel))
    filler = 0.0 if operation == "sum" else -math.inf
    if not x.dtype.is_floating_point:
        filler = torch.iinfo(x.dtype).min
    return site.computed(lambda *at: _over(operation, taps, window.read(x, at, taps, filler)))


def _rank_of(site: Site) -> int:
    return int(site.name.removesuffix("_with_indices")[-2])


@rule("max_pool1d max_pool2d max_pool3d")
@rule("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(site: Site, x: Tensor, kernel: Any, stride: Any, *others: Any) -> Any:
    window = Window.of(_rank_of(site), kernel, stride or kernel, *others[:2])
    peaks = _pooled(site, x, window, "max")
    if not any(result.is_read for result in site.results[1:]):
        return site.only_first(peaks)
    peaks = site.calls.stored(peaks)
    return [peaks, _places_of(peaks, site.calls.reusable(x), window)]


def _places_of(peaks: Tensor, x: Tensor, window: Window) -> Tensor:
    """Within the flattened image: that of a window's first peak, or of its last NaN."""
    taps, image = list(map(terms.new_axis, window.kernel)), x.shape[-len(window.kernel) :]
    strides = (0,) * (x.rank - len(image)) + dense_strides(image)
    # They count from 1, so that 0 can stand for padding.
    places = computed(x.shape, torch.int64, lambda *at: sum(map(Term.__mul__, at, strides), 1))

    def element(*indices: Term) -> Term:
        value, place = (window.read(item, indices, taps, 0) for item in (x, places))
        is_peak = apply("equal", value, peaks.at(*indices)) & (place > 0)
        rank = terms.where(
            apply("equal", value, value), terms.where(is_peak, 0 - place, -LARGEST_INT32), place
        )
        best = _over("max", taps, rank)
        return apply("maximum", best, best * -1) - 1

    return computed(peaks.shape, torch.int64, element)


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


def adaptive_window(size: Size, count: Size) -> Size:
    """No fewer elements than any of `count` parts of an axis has."""
    if isinstance(size, int) and isinstance(count, int):
        return -(-(size + count - math.gcd(size, count)) // count)
    if isinstance(count, int) and is_multiple(size, count):
        return quotient(size, count)
    return tidy(quotient(size, count) + 2)


def _adaptive_part(index: Term, size: Size, count: Size) -> tuple[Term, Term]:
    """Where a part starts, and how many elements it has."""
    wide = terms.to(terms.INTEGER, index) * size
    start, end = (apply("quotient", item, count) for item in (wide, wide + size + count - 1))
    return start, end - start


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_pool(site: Site, x: Tensor, _: Any) -> Any:
    rank = _rank_of(site)
    pairs = list(zip(x.shape[-rank:], site.shape[-rank:], strict=True))
    if product(site.shape[-rank:]) == 1:
        return reductions.mean(site, x, list(range(-rank, 0)))
    kernel = [adaptive_window(size, count) for size, count in pairs]
    if all(isinstance(count, int) and is_multiple(size, count) for size, count in pairs):
        sums = _pooled(site, x, Window.of(rank, kernel, kernel, 0, 1), "sum")
        return sums.mapped(lambda term: term / product(kernel))
    x, taps = site.calls.reusable(x), list(map(terms.new_axis, kernel))

    def element(*indices: Term) -> Term:
        places, is_inside, total = list(indices[:-rank]), terms.as_term(True), terms.as_term(1)
        for index, tap, (size, count) in zip(indices[-rank:], taps, pairs, strict=True):
            start, length = _adaptive_part(index, size, count)
            place = terms.to(terms.INDEX, start) + terms.position(tap)
            places.append(apply("minimum", place, size - 1))
            is_inside &= terms.position(tap) < length
            total *= length
        return _over("sum", taps, terms.where(is_inside, x.at(*places), 0.0)) / total

    return site.computed(element)


def sums_in_groups(
    calls: Calls, x: Tensor, weight: Tensor, window: Window, groups: int, shape: Shape
) -> Tensor:
    """Its axes are the image, those of a pixel, the group, and the group's own filters.

    A vector's lanes are filters, so those come last in a constant weight too.
    """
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

    return computed((shape[0], *shape[2:], groups, each), x.dtype, element)


def convolve_in_groups(
    calls: Calls, x: Tensor, weight: Tensor, window: Window, groups: int, shape: Shape
) -> Tensor:
    """Without the bias."""
    result = sums_in_groups(calls, x, weight, window, groups, shape)
    if 1 not in result.shape[-2:]:
        result = calls.write(result)
    result = calls.reshaped(result, (shape[0], *shape[2:], shape[1]))
    return result.permuted([0, x.rank - 1, *range(1, x.rank - 1)])
