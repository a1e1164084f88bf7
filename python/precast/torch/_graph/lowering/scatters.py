"""The rules for operators that write at places which a tensor gives.

A formula cannot do that, so they become one flat `index_put`, the form that TVM's importer takes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from precast.torch._graph.lowering import checks, movement, terms
from precast.torch._graph.lowering.imports import imported
from precast.torch._graph.lowering.rules import Declined, Result, Site, rule
from precast.torch._graph.lowering.sizes import Shape, Unsupported, dense_strides, product
from precast.torch._graph.lowering.tensors import Tensor, computed
from precast.torch._graph.lowering.terms import Term

Indices = Sequence[Tensor | None]


def _with_result(site: Site, shape: Shape, dtype: torch.dtype) -> Site:
    return replace(site, results=(Result(shape, dtype),))


def _flat_places(x: Tensor) -> Tensor:
    """They count from 1, since an index that is out of range finds 0."""
    strides = dense_strides(x.shape)
    return computed(x.shape, torch.int64, lambda *at: sum(map(Term.__mul__, at, strides), 1))


def _put(site: Site, x: Tensor, places: Tensor, values: Tensor, accumulates: bool) -> Tensor:
    calls = site.calls
    values = calls.broadcast(values.cast(x.dtype), places.shape)
    x, places, values = (calls.reshaped(t, (product(t.shape),)) for t in (x, places, values))
    count = x.shape[0]
    x = x.padded(0, 1, count + 1, 0)  # with a spare element for the place 0
    flat = _with_result(site, x.shape, x.dtype)
    (y,) = imported(flat, torch.ops.aten.index_put.default, (x, [places], values, accumulates), {})
    assert y is not None
    return calls.reshaped(y.sliced(0, 1, count), site.shape)


@rule("index_put")
def _index_put(site: Site, x: Tensor, given: Indices, values: Tensor, accumulates: bool) -> Tensor:
    if any(item.dtype.itemsize == 1 for item in given if item):
        return _put_where(site, x, given, values, accumulates)
    shape = _indexed_shape(x, given)
    places = movement.index(_with_result(site, shape, torch.int64), _flat_places(x), given)
    values = site.calls.reshaped(values, values.shape[max(values.rank - len(shape), 0) :])
    return _put(site, x, places, values, accumulates)


def _indexed_shape(x: Tensor, given: Indices) -> Shape:
    """That of `x[given]`."""
    indexed = {axis: item for axis, item in enumerate(given) if item}
    rank = max(item.rank for item in indexed.values())
    shapes = ((1,) * (rank - item.rank) + item.shape for item in indexed.values())
    own = [next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True)]
    others = [size for axis, size in enumerate(x.shape) if axis not in indexed]
    first = movement.first_of(indexed)
    return (*others[:first], *own, *others[first:])


def _put_where(site: Site, x: Tensor, given: Indices, value: Tensor, accumulates: bool) -> Tensor:
    """`x[mask] = value` needs no scattering, if every chosen place gets the same."""
    *skipped, mask = given
    kept = x.rank - len(skipped) - (mask.rank if mask else 0)  # axes after the mask's
    if not mask or any(skipped) or set(value.shape[: -kept or None]) - {1}:
        raise Unsupported("it has a mask beside other indices or several values: use `where`")
    mask = site.calls.reshaped(mask, (*mask.shape, *[1] * kept))
    value = site.calls.reshaped(value.cast(x.dtype), value.shape[-kept:] if kept else ())

    def element(flag: Term, old: Term, new: Term) -> Term:
        return terms.where(flag, terms.rounded(x.dtype, old + new) if accumulates else new, old)

    return site.elementwise(element, mask, x, value)


@rule("index_add index_copy")
def _by_index_put(site: Site, x: Tensor, axis: int, places: Tensor, *_: Any) -> Tensor:
    """torch defines these by `index_put`, which would count a negative index from the end."""
    extent = x.shape[axis] if x.rank else 1
    checks.require_places(site.calls, site.calls.reusable(places), extent, may_be_negative=False)
    raise Declined


@rule("max_unpool2d max_unpool3d")
def _unpool(site: Site, x: Tensor, places: Tensor, image: Shape, *_: Any) -> Tensor:
    """torch's definition would let an index reach into another channel."""
    places = site.calls.reusable(places)
    checks.require_places(site.calls, places, product(image), may_be_negative=False)
    raise Declined


@rule("index_fill")
def _index_fill(site: Site, x: Tensor, axis: int, places: Tensor, value: Tensor | float) -> Any:
    """torch defines it by `index_copy`, which takes no negative index."""
    if not x.rank:
        raise Declined
    return _index_put(site, x, [*[None] * (axis % x.rank), places], _as_source(x, value), False)


def _as_source(x: Tensor, value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return computed((), x.dtype, lambda: terms.rounded(x.dtype, value))


@rule("scatter.src scatter.value scatter_add")
def _scatter(site: Site, x: Tensor, axis: int, indices: Tensor, source: Tensor | float) -> Tensor:
    gathering = replace(_with_result(site, indices.shape, torch.int64), name="gather")
    places = movement.gather(gathering, _flat_places(x), axis, indices)
    source = _as_source(x, source)
    for own, size in enumerate(indices.shape[: source.rank]):  # It may be larger than they are.
        source = source.sliced(own, 0, size)
    source = site.calls.reshaped(source, source.shape if indices.rank else ())
    return _put(site, x, places, source, accumulates=site.name == "scatter_add")
