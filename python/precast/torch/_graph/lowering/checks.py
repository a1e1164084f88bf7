"""What torch would raise for, such as an id beyond its table, becomes a check among the calls.

A kernel still reads and writes only within its arrays, since a graph's replay cannot be left early.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Node

from precast.torch._graph.lowering import terms
from precast.torch._graph.lowering.calls import Calls
from precast.torch._graph.lowering.sizes import Dimensions, Size, tidy
from precast.torch._graph.lowering.tensors import Tensor, computed
from precast.torch._graph.lowering.terms import BOOL, FLOAT, INDEX, Term

aten = torch.ops.aten

ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg, aten._assert_scalar.default)
_ANY_INTEGER = (-(2**63), 2**63 - 1)
_LONGEST_MESSAGE = 200
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": int.__add__,
    "minimum": min,
    "maximum": max,
}


def require_places(calls: Calls, places: Tensor, extent: Size, may_be_negative: bool) -> None:
    """That each is an index of an axis with this extent."""
    first, last = tidy(-extent if may_be_negative else 0), tidy(extent - 1)
    least, most = _bounds(places.term, calls.dimensions)
    slacks = (sympy.sympify(slack) for slack in (least - first, last - most))
    if any(calls.dimensions.bounds(slack).lower < 0 for slack in slacks):
        calls.check(
            places.mapped(lambda place: (place < first) | (place > last), torch.bool),
            f"an id or an index is out of range: pass inputs that keep it from {first} to {last}",
        )


def require_divisor(calls: Calls, divisor: Any) -> None:
    """That no element of the tensor, or no number, is 0."""
    divisor = _as_tensor(divisor)
    least, most = _bounds(divisor.term, calls.dimensions)
    if least <= 0 <= most:
        is_zero = divisor.mapped(lambda term: terms.apply("equal", term, 0), torch.bool)
        calls.check(is_zero, "it divides by 0: pass inputs that avoid that")


def require_probabilities(calls: Calls, values: Tensor) -> None:
    is_outside = values.mapped(lambda term: ~((term >= 0.0) & (term <= 1.0)), torch.bool)
    calls.check(is_outside, "a probability is out of range: pass inputs that keep it from 0 to 1")


def require_assertion(calls: Calls, node: Node, condition: Any) -> None:
    """The condition is a tensor of one element, or a relation between sizes."""
    if isinstance(condition, sympy.Basic) and calls.dimensions.bounds(condition).lower:
        return
    if isinstance(condition, sympy.logic.boolalg.BooleanAtom):
        condition = bool(condition)
    words = "".join(f", {text[:_LONGEST_MESSAGE]!r}," for text in node.args[1:2])
    fails = _as_tensor(condition).mapped(lambda term: ~terms.to(BOOL, term), torch.bool)
    calls.check(fails, f"the program's assertion{words} fails: pass inputs that meet it")


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else computed((), torch.int64, lambda: value)


def _bounds(term: Term, dimensions: Dimensions) -> tuple[int, int]:
    """Whole numbers that the term is sure to lie between. They spare most checks of positions."""
    found: dict[Term, tuple[int, int]] = {}
    for part in terms.parts_of(term):
        least, most = _bounds_of_part(part, [found[item] for item in part.arguments], dimensions)
        may_wrap = least < _ANY_INTEGER[0] or most > _ANY_INTEGER[1]
        found[part] = _ANY_INTEGER if may_wrap else (least, most)
    return found[term]


def _bounds_of_part(
    part: Term, of_arguments: list[tuple[int, int]], dimensions: Dimensions
) -> tuple[int, int]:
    if part.type == FLOAT:
        return _ANY_INTEGER
    if (known := terms.known_value(part)) is not None:
        return known, known
    if part.type == BOOL:
        return 0, 1
    if part.type == INDEX and None not in (span := terms.span(part)):
        lowest, highest = (dimensions.bounds(sympy.sympify(size)) for size in span)
        return int(lowest.lower), int(highest.upper)
    if part.operation == "load":
        if (data := part.word.data) is not None:
            return int(data.min()), int(data.max())
        return torch.iinfo(part.word.dtype).min, torch.iinfo(part.word.dtype).max
    if part.operation == "to" and part.type != INDEX:
        return of_arguments[0]
    if part.operation == "where":
        leasts, mosts = zip(*of_arguments[1:], strict=True)
        return min(leasts), max(mosts)
    if join := _MONOTONIC.get(part.operation):
        leasts, mosts = zip(*of_arguments, strict=True)
        return join(*leasts), join(*mosts)
    return _ANY_INTEGER
