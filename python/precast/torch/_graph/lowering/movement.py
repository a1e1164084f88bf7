"""The rules for operators that only choose and arrange elements. Most cost no kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import sympy

from precast.torch._graph.layouts import dense_strides, traced_order
from precast.torch._graph.lowering import checks, terms
from precast.torch._graph.lowering.rules import Declined, Result, Site, rule
from precast.torch._graph.lowering.sizes import Shape, Size, Unsupported, is_natural, product, tidy
from precast.torch._graph.lowering.tensors import Tensor, computed, replaced
from precast.torch._graph.lowering.terms import Term
from precast.torch._graph.lowering.updates import source_of
from precast.torch._graph.operators import read_operator
from precast.torch._graph.values import as_traced, example

_MOST_JOINED = 4  # at once, since each element of the result loads one of every part


@rule("alias detach contiguous clone lift_fresh lift_fresh_copy")
def _same(site: Site, x: Tensor, *_: Any) -> Tensor:
    return x


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(site: Site, x: Tensor, chance: float, is_training: bool) -> Tensor:
    if is_training and chance:
        raise Unsupported("it is in training mode: call model.eval() before exporting")
    return x


@rule("view.default _unsafe_view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
def _reshape(site: Site, x: Tensor, *_: Any) -> Tensor:
    return site.calls.reshaped(x, site.shape)


@rule("expand expand_as broadcast_to")
def _expand(site: Site, x: Tensor, *_: Any) -> Tensor:
    return site.calls.broadcast(x, site.shape)


@rule("permute")
def _permute(site: Site, x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permuted(order)


@rule("transpose.int t mT")
def _transpose(site: Site, x: Tensor, one: int = -2, other: int = -1) -> Tensor:
    return x if x.rank < 2 else x.transposed(one, other)


def _from_start(place: Size, extent: Size) -> Size:
    """Python counts a negative place from the end."""
    if is_natural(place):
        return place
    if is_natural(-place - 1):
        return tidy(place + extent)
    raise Unsupported(f"the sign of the index {place} depends on a dynamic size")


def _slice_start(start: Size | None, extent: Size) -> Size:
    start = _from_start(start or 0, extent)
    return start if is_natural(start) else tidy(sympy.Max(start, 0))


def _cut(site: Site, x: Tensor, axis: int, start: Size, size: Size, step: Size = 1) -> Tensor:
    site.calls.dimensions.require_natural(start)
    site.calls.dimensions.require_natural(x.shape[axis] - start - (size - 1) * step - 1)
    return x.sliced(axis, start, size, step)


@rule("slice.Tensor")
def _slice(site: Site, x: Tensor, axis: int, start: Size | None, _: Any, step: Size) -> Tensor:
    return _cut(site, x, axis, _slice_start(start, x.shape[axis]), site.shape[axis], step)


@rule("select.int")
def _select(site: Site, x: Tensor, axis: int, place: Size) -> Tensor:
    return site.calls.reshaped(
        _cut(site, x, axis, _from_start(place, x.shape[axis]), 1), site.shape
    )


@rule("split split_with_sizes chunk unsafe_split unsafe_chunk unsafe_split_with_sizes")
def _split(site: Site, x: Tensor, length: Any, axis: int) -> list[Tensor]:
    is_fixed = "split" in site.name and isinstance(length, int)
    if is_fixed and site.calls.dimensions.most(site.results[-1].shape[axis]) > length:
        raise Unsupported("its number of parts depends on a dynamic size: use slices, or unflatten")
    parts, start = [], 0
    for result in site.results:
        parts.append(_cut(site, x, axis, start, result.shape[axis]))
        start += result.shape[axis]
    return parts


@rule("unbind.int")
def _unbind(site: Site, x: Tensor, axis: int) -> list[Tensor]:
    return [_select(site, x, axis, place) for place in range(len(site.results))]


@rule("unfold")
def _unfold(site: Site, x: Tensor, axis: int, _: int, step: int) -> Tensor:
    x = site.calls.reusable(x)
    return site.computed(lambda *at: x.at(*replaced(at[:-1], axis, at[:-1][axis] * step + at[-1])))


@rule("diagonal.default")
def _diagonal(site: Site, x: Tensor, offset: int, one: int, other: int) -> Tensor:
    def element(*indices: Term) -> Term:
        last, others = indices[-1], iter(indices)
        own = {one % x.rank: last + max(-offset, 0), other % x.rank: last + max(offset, 0)}
        return x.at(*(own[axis] if axis in own else next(others) for axis in range(x.rank)))

    return site.computed(element)


@rule("as_strided as_strided_copy")
def _as_strided(site: Site, x: Tensor, _: Any, strides: Shape, offset: Size | None) -> Tensor:
    """x's elements lie as they did when it was traced. A saved program forgets its offset."""
    source, dimensions = site.node.args[0], site.calls.dimensions
    traced, count = example(source), product(x.shape)
    order, shape = traced_order(traced), tuple(map(as_traced, traced.shape))
    steps = zip(shape, map(as_traced, traced.stride()), dense_strides(shape, order), strict=True)
    is_dense = all(size == 1 or stride == wanted for size, stride, wanted in steps)
    has_start = offset is None or not source_of(source, read_operator(source))
    reach = sum((size - 1) * stride for size, stride in zip(site.shape, strides, strict=True))
    room = sympy.sympify(tidy(count - 1 - (offset or 0) - reach))
    if not (is_dense and has_start and dimensions.bounds(room, least=2).lower >= 0):
        raise Unsupported("it may read memory that lies between or beyond its operand's elements")
    dimensions.require_natural(room)
    flat = site.calls.reshaped(site.calls.reusable(x).permuted(order), (count,))
    return site.computed(
        lambda *at: flat.at(sum(map(Term.__mul__, at, strides), terms.as_term(offset or 0)))
    )


@rule("flip")
def _flip(site: Site, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes if x.rank else ():
        x = x.sliced(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@rule("repeat")
def _repeat(site: Site, x: Tensor, counts: Sequence[Size]) -> Tensor:
    x = site.calls.reusable(x)
    sizes = (1,) * (len(counts) - x.rank) + x.shape
    shape = tuple(size for pair in zip(counts, sizes, strict=True) for size in pair)
    copies = computed(shape, x.dtype, lambda *indices: x.at(*indices[1::2][len(counts) - x.rank :]))
    return site.calls.reshaped(copies, site.shape)


@rule("cat concat concatenate")
def _cat(site: Site, parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part.cast(site.dtype) for part in parts if 0 not in part.shape]
    while len(parts) > 1:
        groups = (
            parts[first : first + _MOST_JOINED] for first in range(0, len(parts), _MOST_JOINED)
        )
        parts = [_joined(list(map(site.calls.reusable, group)), axis) for group in groups]
    return parts[0]


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    def element(*indices: Term) -> Term:
        start, value = 0, None
        for part in parts:
            place = indices[axis] - start
            own = part.at(*replaced(indices, axis, terms.within(place, part.shape[axis])[0]))
            value = own if value is None else terms.where(place >= 0, own, value)
            start += part.shape[axis]
        assert value
        return value

    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return computed(shape, parts[0].dtype, element)


@rule("constant_pad_nd")
def _pad(site: Site, x: Tensor, widths: Sequence[Size], filler: Any) -> Tensor:
    for count, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        if (before, after) != (0, 0):
            x = x.padded(x.rank - count, before, site.shape[-count], filler)
    return x


@rule("pad")
def _pad_in_mode(site: Site, x: Tensor, widths: Sequence[Size], mode: str, filler: Any) -> Any:
    if mode == "circular":  # It may wrap around only once.
        for place, width in enumerate(widths):
            site.calls.dimensions.require_natural(x.shape[-1 - place // 2] - width)
    if mode != "constant":
        raise Declined
    return _pad(site, x, widths, filler or 0)


@rule("slice_scatter")
def _put_slice(
    site: Site, x: Tensor, part: Tensor, axis: int, start: Size | None, _: Any, step: int
) -> Tensor:
    if 0 in part.shape:
        return x
    start, size = _slice_start(start, x.shape[axis]), part.shape[axis]
    part = site.calls.reusable(part.cast(x.dtype))

    def element(*indices: Term) -> Term:
        offset = indices[axis] - start
        count = terms.apply("quotient", offset, step)
        place, is_inside = terms.within(count, size)
        if step != 1:
            is_inside &= terms.apply("equal", count * step, offset)
        return terms.where(is_inside, part.at(*replaced(indices, axis, place)), x.at(*indices))

    return site.computed(element)


@rule("select_scatter")
def _put_one(site: Site, x: Tensor, part: Tensor, axis: int, place: Size) -> Any:
    part = site.calls.reshaped(part, replaced(x.shape, axis, 1))
    return _put_slice(site, x, part, axis, place, None, 1)


@rule("diagonal_scatter")
def _put_diagonal(site: Site, x: Tensor, part: Tensor, offset: int, one: int, other: int) -> Tensor:
    part, pair = site.calls.reusable(part.cast(x.dtype)), (one % x.rank, other % x.rank)

    def element(*indices: Term) -> Term:
        kept = (index for axis, index in enumerate(indices) if axis not in pair)
        place = terms.within(indices[one] - max(-offset, 0), part.shape[-1])[0]
        is_on_it = terms.apply("equal", indices[one] + offset, indices[other])
        return terms.where(is_on_it, part.at(*kept, place), x.at(*indices))

    return site.computed(element)


def _looked_up(x: Tensor, places: Sequence[Term]) -> Term:
    """A place that is out of range reads nothing, and gives NaN, or for integers 0."""
    pairs = [terms.within(place, size) for place, size in zip(places, x.shape, strict=True)]
    is_valid = functools.reduce(Term.__and__, (flag for _, flag in pairs), terms.as_term(True))
    missing = math.nan if x.dtype.is_floating_point else False
    return terms.where(is_valid, x.at(*(place for place, _ in pairs)), missing)


@rule("embedding")
def embedding(site: Site, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    table, ids = site.calls.reusable(table), site.calls.reusable(ids)
    checks.require_places(site.calls, ids, table.shape[0], may_be_negative=False)
    return site.computed(lambda *at: _looked_up(table, (ids.at(*at[:-1]), at[-1])))


@rule("index_select gather")
def gather(site: Site, x: Tensor, axis: int, places: Tensor, *_: Any) -> Tensor:
    if not (x.rank and site.shape):  # Either has one element, and torch takes it for a vector.
        x, places = (site.calls.reshaped(item, item.shape or (1,)) for item in (x, places))
        wide = replace(site, results=(Result(site.shape or (1,), site.dtype),))
        return site.calls.reshaped(gather(wide, x, axis, places), site.shape)
    x, places = site.calls.reusable(x), site.calls.reusable(places)
    checks.require_places(site.calls, places, x.shape[axis], may_be_negative=False)

    def element(*indices: Term) -> Term:
        own = indices if site.name == "gather" else [indices[axis]] * places.rank
        return _looked_up(x, replaced(indices, axis, places.at(*own)))

    return site.computed(element)


@rule("take")
def _take(site: Site, x: Tensor, places: Tensor) -> Any:
    return index(site, site.calls.reshaped(x, (product(x.shape),)), [places])


def first_of(indexed: Collection[int]) -> int:
    """The indices' axes take the place of those that they index, if these are neighbours."""
    return min(indexed) if max(indexed) - min(indexed) < len(indexed) else 0


@rule("index.Tensor _unsafe_index")
def index(site: Site, x: Tensor, given: Sequence[Tensor | None]) -> Tensor:
    indexed = {axis: item for axis, item in enumerate(given) if item is not None}
    if any(item.dtype.itemsize == 1 for item in indexed.values()):
        raise Unsupported("it indexes with a mask, so its size depends on values")
    x, rank = site.calls.reusable(x), len(site.shape) - x.rank + len(indexed)
    first = first_of(indexed)
    shape = site.shape[first : first + rank]
    indexed = {axis: site.calls.reusable(item).expanded(shape) for axis, item in indexed.items()}
    if site.name != "_unsafe_index":  # whose caller vouches for them
        for axis, item in indexed.items():
            checks.require_places(site.calls, item, x.shape[axis], may_be_negative=True)

    def element(*indices: Term) -> Term:
        others = iter((*indices[:first], *indices[first + rank :]))
        places = []
        for axis, size in enumerate(x.shape):
            place = (
                indexed[axis].at(*indices[first : first + rank])
                if axis in indexed
                else next(others)
            )
            places.append(terms.where(place < 0, place + size, place))
        return _looked_up(x, places)

    return site.computed(element)


def spread(x: Tensor, axis: int, step: int) -> Tensor:
    """With `step - 1` zeros between each two elements."""
    if step == 1:
        return x

    def element(*indices: Term) -> Term:
        place = terms.apply("quotient", indices[axis], step)
        own = x.at(*replaced(indices, axis, place))
        return terms.where(terms.apply("equal", place * step, indices[axis]), own, 0)

    return computed(replaced(x.shape, axis, (x.shape[axis] - 1) * step + 1), x.dtype, element)
