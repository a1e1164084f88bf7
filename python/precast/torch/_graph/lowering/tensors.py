"""A tensor is a term over its axes. It takes no memory and no kernel until it is stored."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from precast.torch._graph.lowering import terms
from precast.torch._graph.lowering.sizes import (
    Shape,
    Size,
    Unsupported,
    dense_strides,
    is_natural,
    product,
    tidy,
)
from precast.torch._graph.lowering.terms import Memory, Term

# A term that has only a few of these is worked out again by each of its readers.
_CHEAP = {"load", "to", "round", "where", "add", "sub", "mul", "maximum", "minimum", "relu"}
_CHEAP |= {"less", "at_most", "equal", "and", "or", "xor"}
_MOST_CHEAP_STEPS, _MOST_CHEAP_PARTS = 6, 36


class Strided(NamedTuple):
    memory: Memory
    offset: Size
    strides: Shape


@dataclass(frozen=True, eq=False)
class Tensor:
    dtype: torch.dtype
    axes: tuple[Term, ...]
    term: Term

    @property
    def shape(self) -> Shape:
        return tuple(axis.word for axis in self.axes)

    @property
    def rank(self) -> int:
        return len(self.axes)

    def at(self, *indices: Any) -> Term:
        """Each index must lie within its axis."""
        places = (terms.to(terms.INDEX, index) for index in indices)
        return terms.substitute(self.term, dict(zip(self.axes, places, strict=True)))

    def mapped(self, function: Callable[[Term], Any], dtype: torch.dtype | None = None) -> Tensor:
        return Tensor(dtype or self.dtype, self.axes, terms.as_term(function(self.term)))

    def cast(self, dtype: torch.dtype) -> Tensor:
        if dtype == self.dtype:
            return self
        return self.mapped(functools.partial(terms.rounded, dtype), dtype)

    def permuted(self, order: Sequence[int]) -> Tensor:
        return Tensor(self.dtype, tuple(self.axes[axis] for axis in order), self.term)

    def transposed(self, one: int = -2, other: int = -1) -> Tensor:
        order = list(range(self.rank))
        if order:
            order[one], order[other] = order[other], order[one]
        return self.permuted(order)

    def expanded(self, shape: Shape) -> Tensor:
        def element(*indices: Term) -> Term:
            pairs = zip(indices[len(shape) - self.rank :], self.shape, strict=True)
            return self.at(*(0 if size == 1 else index for index, size in pairs))

        for own, size in zip(reversed(self.shape), reversed(shape), strict=False):
            if own not in (1, size):
                raise Unsupported(
                    f"it takes the sizes {own} and {size} to be equal: export them as one Dim"
                )
        return computed(shape, self.dtype, element)

    def along(self, axis: int, size: Size, place: Callable[[Term], Any]) -> Tensor:
        """With another extent on one axis. `place` gives the old index for a new one."""
        new = terms.new_axis(size)
        old = terms.to(terms.INDEX, place(terms.position(new)))
        axes = tuple(new if item is self.axes[axis] else item for item in self.axes)
        return Tensor(self.dtype, axes, terms.substitute(self.term, {self.axes[axis]: old}))

    def sliced(self, axis: int, start: Size, size: Size, step: Size = 1) -> Tensor:
        return self.along(axis, size, lambda index: terms.index(start, {index: step}))

    def padded(self, axis: int, before: Size, size: Size, filler: Any) -> Tensor:
        """`filler` is a number, or a function that gives the element at some indices."""

        def element(*indices: Term) -> Term:
            place, is_inside = terms.within(indices[axis] - before, self.shape[axis])
            own = self.at(*replaced(indices, axis, place))
            other = filler(*indices) if callable(filler) else terms.rounded(self.dtype, filler)
            return terms.where(is_inside, own, other)

        return computed(replaced(self.shape, axis, size), self.dtype, element)

    def reshaped(self, shape: Shape) -> Tensor | None:
        """None if it must be stored first, since its term tells apart axes that would merge."""
        axes = tuple(map(terms.new_axis, shape))
        places: dict[Term, Term] = {}
        for old, new in _groups(self.axes, axes):
            if not all(terms.can_merge(self.term, *pair) for pair in itertools.pairwise(old)):
                return None
            strides = dense_strides(tuple(axis.word for axis in new))
            places |= dict.fromkeys(old, terms.index(0, {}))
            places[old[-1]] = terms.index(0, dict(zip(new, strides, strict=True)))
        return Tensor(self.dtype, axes, terms.substitute(self.term, places))

    @functools.cached_property
    def strided(self) -> Strided | None:
        """Where its elements lie, if it only shows some memory."""
        term = self.term
        if term.operation != "load" or term.word.dtype != self.dtype:
            return None
        offset, factors = terms.linear_parts(term.arguments[0])
        if any(atom.operation != "axis" for atom in factors):
            return None
        # The formula of an extent may hide that it is never negative.
        doubtful = [factor for factor in factors.values() if not is_natural(factor)]
        if not all(tidy(factor) in dense_strides(self.shape) for factor in doubtful):
            return None
        return Strided(term.word, offset, tuple(factors.get(axis, 0) for axis in self.axes))

    @property
    def is_dense(self) -> bool:
        if self.strided is None:
            return False
        rows = zip(self.shape, self.strided.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in rows)

    @property
    def is_cheap(self) -> bool:
        parts = list(terms.parts_of(self.term))
        steps = [
            part.operation
            for part in parts
            if part.operation != "number"
            and not all(item.type in (terms.INDEX, terms.BOOL) for item in (part, *part.arguments))
        ]
        is_short = len(steps) <= _MOST_CHEAP_STEPS and len(parts) <= _MOST_CHEAP_PARTS
        return is_short and _CHEAP.issuperset(steps)

    @property
    def data(self) -> torch.Tensor | None:
        """Its values, if it only shows a constant in the same way in every call."""
        if self.strided is None or self.strided.memory.data is None:
            return None
        memory, offset, strides = self.strided
        if not all(isinstance(size, int) for size in (offset, *self.shape, *strides)):
            return None
        assert memory.data is not None
        return memory.data.as_strided(self.shape, strides, memory.data.storage_offset() + offset)


def replaced(items: Sequence[Any], place: int, item: Any) -> tuple[Any, ...]:
    changed = list(items)
    changed[place] = item
    return tuple(changed)


def computed(shape: Shape, dtype: torch.dtype, element: Callable[..., Any]) -> Tensor:
    axes = tuple(terms.new_axis(tidy(size)) for size in shape)
    return Tensor(dtype, axes, terms.as_term(element(*map(terms.position, axes))))


def in_memory(memory: Memory, shape: Shape, strides: Shape | None = None) -> Tensor:
    """It is dense unless it has `strides`."""

    def element(*indices: Term) -> Term:
        factors = dict(zip(indices, strides or dense_strides(shape), strict=True))
        return terms.load(memory, terms.index(0, factors))

    return computed(shape, memory.dtype, element)


def constant(data: torch.Tensor) -> Tensor:
    """A mask or some indices whose elements are all alike become a number."""
    if data.dtype not in terms.TYPES:
        raise Unsupported(f"it works on {data.dtype}")
    shape = tuple(data.shape)
    distinct = data[tuple(slice(None if stride else 1) for stride in data.stride())]
    if not data.is_floating_point() and bool((distinct == distinct.flatten()[0]).all()):
        number = terms.rounded(data.dtype, distinct.flatten()[0].item())
        return computed(shape, data.dtype, lambda *_: number)
    # A lone element counts as contiguous with any stride.
    flat = distinct.contiguous().as_strided((distinct.numel(),), (1,))
    memory = Memory(data.dtype, distinct.numel(), flat)
    return in_memory(memory, tuple(distinct.shape)).expanded(shape)


def _groups(old: Sequence[Term], new: Sequence[Term]) -> list[tuple[list[Term], list[Term]]]:
    """The shortest runs of old and of new axes that have as many elements as each other."""
    old, new = ([axis for axis in axes if axis.word != 1] for axes in (old, new))
    if not old and not new:
        return []
    for ours, theirs in itertools.product(range(1, len(old) + 1), range(1, len(new) + 1)):
        if product(a.word for a in old[:ours]) == product(a.word for a in new[:theirs]):
            return [(old[:ours], new[:theirs]), *_groups(old[ours:], new[theirs:])]
    raise Unsupported(
        "it holds only for some values of a dynamic size: export that as a multiple, as in "
        '2 * Dim("half")'
    )
