"""The rules for operators that follow the order of a row: its best element, its sums, its ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from precast.torch._graph.lowering import reductions, terms
from precast.torch._graph.lowering.rules import Result, Site, rule
from precast.torch._graph.lowering.sizes import Size, Unsupported, product, quotient
from precast.torch._graph.lowering.tensors import Tensor, computed, replaced
from precast.torch._graph.lowering.terms import INDEX, INTEGER, Term, apply, position, reduced, to

_RADIX = 16  # terms that one pass of a running sum adds
_FACTORS = 4  # that one pass of a running product multiplies
_LONGEST_RANKED = 4096  # In a row up to this length, each element is compared with every other.
_LONGEST_SORTED = 2**24
_PROBES = 8  # parts into which each step of a search cuts its range


def _is_nan(term: Term) -> Term:
    return ~apply("equal", term, term)


def _part(site: Site, place: int) -> Site:
    return Site(site.calls, site.name, (site.results[place],))


@rule("argmax argmin")
def _best_place(site: Site, x: Tensor, axis: int | None, *_: Any) -> Tensor:
    """That of the first among equals. NaN is the best."""

    def place(row: Term, term: Term) -> Term:
        term = term if "max" in site.name else term * -1
        is_best = apply("equal", term, reduced("max", row, term)) | _is_nan(term)
        return (
            reduced("max", row, terms.where(is_best, 0 - position(row), 0 - to(INTEGER, row.word)))
            * -1
        )

    return reductions.reduce(site, site.calls.stored(x), axis, place)


@rule("max.dim min.dim")
def _best(site: Site, x: Tensor, axis: int, _: bool) -> list[Tensor]:
    return [reductions.peak(site, x, axis), _best_place(_part(site, 1), x, axis)]


@rule("cumsum")
def _running_sum(site: Site, x: Tensor, axis: int, _: Any) -> Tensor:
    """After each pass, an element is the sum of _RADIX times as many before it."""
    x, reach = x.cast(site.dtype), 1
    longest = site.calls.dimensions.most(x.shape[axis]) if x.rank else 1
    wide = torch.float32 if site.dtype.is_floating_point else torch.int64
    while reach < longest:
        x = _with_earlier(
            site.calls.reusable(x), axis, reach, min(-(-longest // reach), _RADIX), wide
        )
        reach *= _RADIX
    return x.cast(site.dtype)


def _with_earlier(x: Tensor, axis: int, step: int, count: int, dtype: torch.dtype) -> Tensor:
    def element(*indices: Term) -> Term:
        back = terms.new_axis(count)
        place, is_inside = terms.within(indices[axis] - position(back) * step, x.shape[axis])
        return reduced(
            "sum", back, terms.where(is_inside, x.at(*replaced(indices, axis, place)), 0)
        )

    return computed(x.shape, dtype, element)


@rule("cumprod")
def _running_product(site: Site, x: Tensor, axis: int, *_: Any) -> Tensor:
    x, reach = x.cast(site.dtype), 1
    longest = site.calls.dimensions.most(x.shape[axis]) if x.rank else 1
    wide = torch.float32 if site.dtype.is_floating_point else torch.int64
    while reach < longest:
        x = _times_earlier(site.calls.stored(x), axis, range(0, longest, reach)[:_FACTORS], wide)
        reach *= _FACTORS
    return x.cast(site.dtype)


def _times_earlier(x: Tensor, axis: int, distances: range, dtype: torch.dtype) -> Tensor:
    def factor(indices: tuple[Term, ...], distance: int) -> Term:
        place, is_inside = terms.within(indices[axis] - distance, x.shape[axis])
        return terms.where(is_inside, x.at(*replaced(indices, axis, place)), 1)

    return computed(x.shape, dtype, lambda *at: math.prod(factor(at, n) for n in distances))


@rule("prod.dim_int")
def _product(site: Site, x: Tensor, axis: int, *_: Any) -> Tensor:
    running = _running_product(site, x, axis)
    last = running.sliced(axis, x.shape[axis] - 1, 1) if x.rank else running
    return site.calls.reshaped(last, site.shape)


def _precedes(one: Term, other: Term, is_descending: bool) -> Term:
    """NaN is the largest."""
    low, high = (other, one) if is_descending else (one, other)
    return (low < high) | (_is_nan(high) & ~_is_nan(low))


def _sorted(site: Site, x: Tensor, axis: int, is_descending: bool) -> list[Tensor]:
    """The first elements in order, and their places. Equals keep their order."""
    if not x.rank:
        return [x, computed((), torch.int64, lambda: 0)]
    calls, longest = site.calls, site.calls.dimensions.most(x.shape[axis])
    if longest > _LONGEST_SORTED:
        raise Unsupported(
            f"it sorts rows that may be longer than {_LONGEST_SORTED}: give their Dim a lower max"
        )
    x = calls.stored(x)
    if longest <= _LONGEST_RANKED:
        places = calls.write(_places_by_rank(site, x, axis, is_descending))
    else:
        places = computed(x.shape, torch.int64, lambda *at: at[axis])
        for power in range((longest - 1).bit_length()):
            places = calls.write(_merged(x, places, axis, 2**power, is_descending))
        places = places.sliced(axis, 0, site.shape[axis])
    values = computed(site.shape, x.dtype, lambda *at: x.at(*replaced(at, axis, places.at(*at))))
    return [values, places]


def _places_by_rank(site: Site, x: Tensor, axis: int, is_descending: bool) -> Tensor:
    def rank(*indices: Term) -> Term:
        other = terms.new_axis(x.shape[axis])
        own, theirs = x.at(*indices), x.at(*replaced(indices, axis, position(other)))
        is_level = apply("equal", own, theirs) | (_is_nan(own) & _is_nan(theirs))
        is_earlier = is_level & (position(other) < indices[axis])
        return reduced("sum", other, _precedes(theirs, own, is_descending) | is_earlier)

    ranks = site.calls.write(computed(x.shape, torch.int32, rank))

    def place(*indices: Term) -> Term:
        other = terms.new_axis(x.shape[axis])
        is_it = apply("equal", ranks.at(*replaced(indices, axis, position(other))), indices[axis])
        return reduced("sum", other, terms.where(is_it, position(other), 0))

    return computed(site.shape, torch.int64, place)


def _merged(x: Tensor, places: Tensor, axis: int, run: int, is_descending: bool) -> Tensor:
    """`places` puts each run of x in order. The result does so for each pair of runs."""
    size = x.shape[axis]

    def element(*indices: Term) -> Term:
        def place_at(index: Term) -> Term:
            return places.at(*replaced(indices, axis, terms.within(index, size)[0]))

        def value_at(index: Term) -> Term:
            return x.at(*replaced(indices, axis, place_at(index)))

        start = apply("quotient", indices[axis], 2 * run) * (2 * run)
        earlier = indices[axis] - start  # results of this pair

        def is_among(left: Term, results: Term) -> Any:
            """Whether that element of the left run is among the pair's first results."""
            right = results - 1 - left
            has_rival = (right < run) & (start + run + right < size)
            loses = _precedes(value_at(start + run + right), value_at(start + left), is_descending)
            return (left < run) & (right >= 0) & ~(has_rival & loses)

        taken = _count_of_first(lambda left: is_among(left, earlier), run)
        from_right = earlier - taken + run
        return place_at(start + terms.where(is_among(taken, earlier + 1), taken, from_right))

    return computed(x.shape, torch.int64, element)


def _count_of_first(holds: Callable[[Term], Term], most: int) -> Term:
    """How many indices a condition holds for, if those are the first, and no more than `most`."""
    count, step = terms.number(INTEGER, 0), 1
    while step * _PROBES <= most:
        step *= _PROBES
    while step:
        probe = terms.new_axis(min(most // step, _PROBES - 1))
        index = to(INDEX, count) + position(probe) * step + (step - 1)
        # The count stands first, so that a kernel works it out before the probes, and only once.
        count, step = count + reduced("sum", probe, holds(index)) * step, step // _PROBES
    return to(INDEX, count)


@rule("median.default")
def _median_of_all(site: Site, x: Tensor) -> Any:
    return _median(site, site.calls.reshaped(x, (product(x.shape),)), 0)[0]


@rule("median.dim")
def _median(site: Site, x: Tensor, axis: int, *_: Any) -> list[Tensor]:
    """The lower of two middle elements, or else a NaN."""
    x = site.calls.reshaped(x, x.shape or (1,))
    whole = Site(site.calls, site.name, (Result(x.shape, x.dtype),))
    values, places = _sorted(whole, x, axis, is_descending=False)
    last = x.shape[axis] - 1

    def chosen(tensor: Tensor, *indices: Term) -> Term:
        has_nan = _is_nan(values.at(*replaced(indices, axis, last)))
        return tensor.at(*replaced(indices, axis, terms.where(has_nan, last, quotient(last, 2))))

    shape = replaced(x.shape, axis, 1)
    return [
        site.calls.reshaped(
            computed(shape, item.dtype, functools.partial(chosen, item)), site.shape
        )
        for item in (values, places)
    ]


@rule("sort.default")
def _sort(site: Site, x: Tensor, axis: int, is_descending: bool) -> list[Tensor]:
    return _sorted(site, x, axis, is_descending)


@rule("sort.stable")
def _stable_sort(site: Site, x: Tensor, _: Any, axis: int, is_descending: bool) -> list[Tensor]:
    return _sorted(site, x, axis, is_descending)


@rule("topk")
def _top(site: Site, x: Tensor, count: Size, axis: int, is_largest: bool, _: bool) -> list[Tensor]:
    return _sorted(site, x, axis, is_largest)
