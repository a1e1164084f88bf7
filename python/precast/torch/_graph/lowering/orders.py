"""The rules for operators that follow the order of a row: its best element, its sums, its ranks."""

from __future__ import annotations

from typing import Any

import torch

from precast.torch._graph.lowering import reductions, terms
from precast.torch._graph.lowering.rules import Declined, Site, rule
from precast.torch._graph.lowering.sizes import Size, Unsupported
from precast.torch._graph.lowering.tensors import Tensor, computed, replaced
from precast.torch._graph.lowering.terms import INTEGER, Term, apply, position, reduced, to

_RADIX = 16  # terms that one pass of a running sum adds
_LONGEST_SORTED = 4096  # Each element of a row is compared with every other.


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


def _sorted(site: Site, x: Tensor, axis: int, is_descending: bool) -> list[Tensor]:
    """The first elements in order, and their places. Equals keep their order, and NaN is last."""
    if not x.rank:
        raise Declined
    calls, size = site.calls, x.shape[axis]
    if calls.dimensions.most(size) > _LONGEST_SORTED:
        raise Unsupported(
            f"it sorts rows that may be longer than {_LONGEST_SORTED}: sort outside the model"
        )
    x = calls.stored(x)

    def rank(*indices: Term) -> Term:
        other = terms.new_axis(size)
        own, theirs = x.at(*indices), x.at(*replaced(indices, axis, position(other)))
        low, high = (own, theirs) if is_descending else (theirs, own)
        is_before = (low < high) | (_is_nan(high) & ~_is_nan(low))
        is_level = apply("equal", own, theirs) | (_is_nan(own) & _is_nan(theirs))
        return reduced("sum", other, is_before | (is_level & (position(other) < indices[axis])))

    ranks = calls.write(computed(x.shape, torch.int32, rank))

    def place(*indices: Term) -> Term:
        other = terms.new_axis(size)
        is_it = apply("equal", ranks.at(*replaced(indices, axis, position(other))), indices[axis])
        return reduced("sum", other, terms.where(is_it, position(other), 0))

    places = calls.write(computed(site.shape, torch.int64, place))
    values = computed(site.shape, x.dtype, lambda *at: x.at(*replaced(at, axis, places.at(*at))))
    return [values, places]


@rule("sort.default")
def _sort(site: Site, x: Tensor, axis: int, is_descending: bool) -> list[Tensor]:
    return _sorted(site, x, axis, is_descending)


@rule("sort.stable")
def _stable_sort(site: Site, x: Tensor, _: Any, axis: int, is_descending: bool) -> list[Tensor]:
    return _sorted(site, x, axis, is_descending)


@rule("topk")
def _top(site: Site, x: Tensor, count: Size, axis: int, is_largest: bool, _: bool) -> list[Tensor]:
    return _sorted(site, x, axis, is_largest)
