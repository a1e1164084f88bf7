"""A term is the expression for one element of a tensor. Equal terms are one object.

Terms become the steps of a *formula*, which generator/precast_build/operators/formula describes.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from precast.torch._graph.lowering.sizes import Size, Unsupported, is_natural, postfix, tidy

BOOL, INDEX, INTEGER, FLOAT = _RANKS = ("bool", "index", "integer", "float")
TYPES = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), FLOAT),
    **dict.fromkeys((torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64), INTEGER),
    torch.bool: BOOL,
}
REDUCTIONS = ("sum", "max")
_COMPARISONS = ("equal", "less", "at_most")
_LARGEST_SMALL = 2**24  # A number that is added to an index cannot take that beyond 32 bits.
_SERIALS = itertools.count()


@dataclass(eq=False)
class Memory:
    """A flat buffer."""

    dtype: torch.dtype
    count: Size
    data: torch.Tensor | None = None  # of a constant


class Term:
    """An `index` has as its `word` an offset and a factor for each argument. An `axis` has its
    extent, a `load` its memory, and a reduction its axis."""

    def __init__(self, operation: str, type: str, arguments: tuple[Term, ...], word: Any) -> None:
        self.operation, self.type, self.arguments, self.word = operation, type, arguments, word
        self.serial = next(_SERIALS)
        self.axes: frozenset[Term] = frozenset().union(*(item.axes for item in arguments))
        if operation == "axis":
            self.axes = frozenset([self])
        elif operation in REDUCTIONS:
            self.axes -= {word}

    def __add__(self, other: Any) -> Term:
        return apply("add", self, other)

    def __sub__(self, other: Any) -> Term:
        return apply("sub", self, other)

    def __rsub__(self, other: Any) -> Term:
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> Term:
        return apply("mul", self, other)

    def __truediv__(self, other: Any) -> Term:
        return apply("div", to(FLOAT, self), other)

    def __rtruediv__(self, other: Any) -> Term:
        return apply("div", other, to(FLOAT, self))

    def __and__(self, other: Any) -> Term:
        return apply("and", self, other)

    def __or__(self, other: Any) -> Term:
        return apply("or", self, other)

    def __invert__(self) -> Term:
        return apply("xor", self, True if self.type == BOOL else number(INTEGER, -1))

    def __lt__(self, other: Any) -> Term:
        return apply("less", self, other)

    def __le__(self, other: Any) -> Term:
        return apply("at_most", self, other)

    def __gt__(self, other: Any) -> Term:
        return apply("less", other, self)

    def __ge__(self, other: Any) -> Term:
        return apply("at_most", other, self)

    __radd__, __rmul__ = __add__, __mul__


_RELATIONS: dict[str, Callable[[Term, Term], Term]] = {
    **{"<": Term.__lt__, "<=": Term.__le__, ">": Term.__gt__, ">=": Term.__ge__},
    "==": lambda left, right: apply("equal", left, right),
    "!=": lambda left, right: ~apply("equal", left, right),
}
_KNOWN: weakref.WeakValueDictionary[Any, Term] = weakref.WeakValueDictionary()


def _term(operation: str, type: str, arguments: tuple[Term, ...] = (), word: Any = None) -> Term:
    key = (operation, type, arguments, word)
    return _KNOWN.get(key) or _KNOWN.setdefault(key, Term(*key))


def new_axis(extent: Size) -> Term:
    return Term("axis", INDEX, (), extent)


def position(axis: Term) -> Term:
    """The index along an axis."""
    return index(0, {} if axis.word == 1 else {axis: 1})


def index(offset: Size, factors: Mapping[Term, Size]) -> Term:
    """The offset plus multiples of axes and of other indices."""
    flat: dict[Term, Size] = {}
    for part, factor in factors.items():
        own_offset, own_factors = linear_parts(part)
        offset += factor * own_offset
        for atom, own in own_factors.items():
            flat[atom] = tidy(flat.get(atom, 0) + factor * own)
    atoms = sorted((atom for atom in flat if flat[atom] != 0), key=lambda atom: atom.serial)
    return _term("index", INDEX, tuple(atoms), (tidy(offset), *(flat[atom] for atom in atoms)))


def linear_parts(term: Term) -> tuple[Size, dict[Term, Size]]:
    if term.operation != "index":
        return 0, {term: 1}
    return term.word[0], dict(zip(term.arguments, term.word[1:], strict=True))


def number(type: str, value: Any) -> Term:
    if type == INDEX:
        return index(int(value), {})
    value = float(value) if type == FLOAT else int(bool(value) if type == BOOL else value)
    return _term("number", type, word=repr(value))


def as_term(value: Any) -> Term:
    """Of a term, a Python number or a size."""
    if isinstance(value, Term):
        return value
    if isinstance(value, bool | float):
        return number(BOOL if isinstance(value, bool) else FLOAT, value)
    if isinstance(value, int):
        return number(INDEX if abs(value) <= _LARGEST_SMALL else INTEGER, value)
    if getattr(value, "is_integer", None):
        postfix(value)  # which refuses what a kernel cannot work out
        return index(value, {})
    if getattr(value, "is_Relational", False):
        return _RELATIONS[value.rel_op](*(as_term(tidy(side)) for side in value.args))
    if (name := type(value).__name__.lower()) in ("and", "or"):
        return functools.reduce(functools.partial(apply, name), map(as_term, value.args))
    return _real_of_sizes(value)


def _real_of_sizes(value: Any) -> Term:
    """Such as the ratio of two sizes, or the root of one."""
    name = type(value).__name__
    if getattr(value, "is_Number", False):
        return number(FLOAT, value)
    operations = {"Add": "add", "Mul": "mul", "IntTrueDiv": "div", "FloatTrueDiv": "div"}
    operations |= {"Pow": "pow", "FloatPow": "pow", "Min": "minimum", "Max": "maximum"}
    if name not in (*operations, "ToFloat", "OpaqueUnaryFn_sqrt"):
        raise Unsupported(f"a kernel cannot work out the number {value}")
    parts = [to(FLOAT, as_term(tidy(item) if item.is_integer else item)) for item in value.args]
    if name in operations:
        return functools.reduce(functools.partial(apply, operations[name]), parts)
    return parts[0] if name == "ToFloat" else apply("sqrt", parts[0])


def known_value(term: Term) -> Any:
    """The number that it always is, or None."""
    if term.operation == "number":
        return float(term.word) if term.type == FLOAT else int(term.word)
    is_fixed = term.operation == "index" and not term.arguments and isinstance(term.word[0], int)
    return term.word[0] if is_fixed else None


def load(memory: Memory, place: Term) -> Term:
    return _term("load", TYPES[memory.dtype], (place,), memory)


def to(type: str, value: Any) -> Term:
    term = as_term(value)
    if term.type == type:
        return term
    if (known := known_value(term)) is not None and (term.type != FLOAT or abs(known) < 2**62):
        return number(type, known)
    if term.operation == "to" and term.type == INTEGER and term.arguments[0].type != FLOAT:
        return to(type, term.arguments[0])
    return _term("to", type, (term,))


def rounded(dtype: torch.dtype, value: Any) -> Term:
    """As a tensor of this type would hold it. An index stays one."""
    term = as_term(value)
    if term.type == INDEX and dtype in (torch.int32, torch.int64):
        return term
    term = to(TYPES[dtype], term)
    is_held = term.operation == "load" and term.word.dtype == dtype
    if is_held or dtype in (torch.float32, torch.int64, torch.bool):
        return term
    return _term("round", term.type, (term,), dtype)


def _in_common_type(values: Any) -> tuple[Term, ...]:
    terms = list(map(as_term, values))
    type = max((term.type for term in terms), key=_RANKS.index)
    return tuple(to(type, term) for term in terms)


def apply(operation: str, *values: Any) -> Term:
    terms = _in_common_type(values)
    type = terms[0].type
    if type == BOOL and operation not in ("and", "or", "xor"):
        return apply(operation, *(to(INTEGER, term) for term in terms))
    if type == INDEX and operation in ("and", "or", "xor"):
        return apply(operation, *(to(INTEGER, term) for term in terms))
    if type in _SIMPLIFIERS and (simple := _SIMPLIFIERS[type](operation, *terms)):
        return simple
    return _term(operation, BOOL if operation in _COMPARISONS else type, terms)


def _simpler_index(operation: str, left: Term, right: Term) -> Term | None:
    if operation in ("add", "sub"):
        sign = 1 if operation == "add" else -1
        return index(0, {left: 1 + sign} if left is right else {left: 1, right: sign})
    if operation == "mul":
        for one, other in ((left, right), (right, left)):
            if other.operation == "index" and not other.arguments:
                return index(0, {one: other.word[0]})
        return None
    if operation == "quotient":
        return left if known_value(right) == 1 else None
    least, most = span(right - left)
    gap = int(operation == "less")
    is_true = least is not None and is_natural(least - gap)
    is_false = most is not None and is_natural(gap - 1 - most)
    if operation in ("less", "at_most") and (is_true or is_false):
        return number(BOOL, is_true)
    if operation in ("minimum", "maximum") and (is_true or is_false):
        return left if is_true == (operation == "minimum") else right
    return None


def _simpler_bool(operation: str, left: Term, right: Term) -> Term | None:
    for one, other in ((left, right), (right, left)):
        if (known := known_value(one)) is None:
            continue
        if operation != "xor":
            return other if known == (operation == "and") else one
        if (both := known_value(other)) is not None:
            return number(BOOL, known != both)
    return None


def _simpler_float(operation: str, *terms: Term) -> Term | None:
    """TVM refuses a divisor that is always 0."""
    if operation == "div" and known_value(terms[1]) == 0:
        return terms[0] * math.copysign(math.inf, known_value(terms[1]))
    return None


_SIMPLIFIERS: dict[str, Callable[..., Term | None]] = {
    INDEX: _simpler_index,
    BOOL: _simpler_bool,
    FLOAT: _simpler_float,
}


def span(term: Term) -> tuple[Size | None, Size | None]:
    """Sizes that an index is sure to lie between."""
    offset, factors = linear_parts(term)
    least, most = offset, offset
    for atom, factor in factors.items():
        if atom.operation != "axis" or not (is_natural(factor) or is_natural(-factor)):
            return None, None
        reach = factor * (atom.word - 1)
        least, most = (least, most + reach) if is_natural(factor) else (least + reach, most)
    return least, most


def where(condition: Term, then: Any, otherwise: Any) -> Term:
    condition, (first, second) = to(BOOL, condition), _in_common_type((then, otherwise))
    if (known := known_value(condition)) is not None:
        return first if known else second
    return _term("where", first.type, (condition, first, second))


def within(place: Term, extent: Size) -> tuple[Term, Term]:
    """The nearest index along an axis of this extent, and whether that is `place` itself."""
    last = tidy(extent - 1)
    is_after_start, is_before_end = place >= 0, place <= last
    if not known_value(is_after_start):
        place = apply("maximum", place, 0)
    if not known_value(is_before_end):
        place = apply("minimum", place, last)
    return to(INDEX, place), is_after_start & is_before_end


def reduced(operation: str, axis: Term, term: Term) -> Term:
    term = term if term.type == FLOAT else to(INTEGER, term)
    return term if axis.word == 1 else _term(operation, term.type, (term,), axis)


def parts_of(term: Term) -> Iterator[Term]:
    """Each term within it, after those that it reads."""
    seen: set[Term] = set()

    def visit(item: Term) -> Iterator[Term]:
        if item not in seen:
            seen.add(item)
            for argument in item.arguments:
                yield from visit(argument)
            yield item

    return visit(term)


def substitute(term: Term, places: Mapping[Term, Term]) -> Term:
    """With an index in place of each of some axes."""
    new = dict(places)
    for part in parts_of(term):
        arguments = tuple(new.get(item, item) for item in part.arguments)
        if arguments != part.arguments:
            new[part] = _rebuilt(part, arguments)
    return new.get(term, term)


def _rebuilt(term: Term, arguments: tuple[Term, ...]) -> Term:
    if term.operation == "index":
        factors: dict[Term, Size] = {}
        for argument, factor in zip(arguments, term.word[1:], strict=True):
            factors[argument] = factors.get(argument, 0) + factor
        return index(term.word[0], factors)
    if term.operation == "where":
        return where(*arguments)
    if term.operation == "to":
        return to(term.type, *arguments)
    if term.word is None:
        return apply(term.operation, *arguments)
    return _term(term.operation, term.type, arguments, term.word)


def can_merge(term: Term, outer: Term, inner: Term) -> bool:
    """Whether the term sees two axes only as one, along which `inner` is the faster."""
    indices = (linear_parts(part)[1] for part in parts_of(term) if part.operation == "index")
    return all(f.get(outer, 0) == tidy(f.get(inner, 0) * inner.word) for f in indices)
