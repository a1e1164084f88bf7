"""The calls on which `precast check` runs the variants of a user's operator."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from precast._bench.custom.calls import Call, unusual_arrangements
from precast._bench.custom.values import why_impossible
from precast._operators.routines.operands import Case, key_of
from precast._packs.operators import PackedOperator
from precast._spec.checks import Checks
from precast._spec.operator_table import Variant
from precast._spec.signature import Signature

_FACTORS = (1, 2, 8)  # A ragged size is an odd multiple of one, for each width of vector.
_LIMITS = (1100, 300, 80)  # of the largest ragged size, of the next, and of all others
_LEAST_DYNAMIC_LIMIT = 40  # A dynamic size may be this large, even if no case's is.
_FEW_ELEMENTS = 2**23  # No ragged call has more than this, unless a catalog's case has.


def runs(
    operator: PackedOperator, checks: Checks, processors: int
) -> Iterator[tuple[Call, list[Variant]]]:
    """A variant gets each case that it fits, and each raggedness and arrangement once."""
    signature, seen = operator.signature, set[tuple[str, str]]()
    listed = [Call(operator, checks, signature.case_of(case)) for case in operator.row.cases]
    listed.sort(key=_elements, reverse=True)
    most = max([_FEW_ELEMENTS, *map(_elements, listed)])
    ragged = [
        (mark, call)
        for usual in listed
        for mark, case in _ragged_cases(signature, usual.case)
        if _is_possible(call := replace(usual, case=case)) and _elements(call) <= most
    ]

    def fresh(call: Call, mark: str) -> list[Variant]:
        """The variants that fit, and have had neither the mark nor this very call."""
        found = []
        for variant in operator.row.variants:
            marks = {(variant.name, mark), (variant.name, call.text)}
            if not marks & seen and call.fits(variant, processors):
                seen.update(marks)
                found.append(variant)
        return found

    for mark, call in [*ragged, *((key_of(call.case), call) for call in reversed(listed))]:
        if variants := fresh(call, mark):
            yield call, variants
        for arrangement in unusual_arrangements(signature):
            arranged = replace(call, arrangement=arrangement)
            if _is_possible(arranged) and (variants := fresh(arranged, arrangement.text)):
                yield arranged, variants


def _ragged_cases(signature: Signature, case: Case) -> Iterator[tuple[str, Case]]:
    """A kernel may have its other sizes built in, so some change only the dynamic ones."""
    dynamic = [size.name for size in signature.sizes if size.varies]
    room = case | {name: max(case[name], _LEAST_DYNAMIC_LIMIT) for name in dynamic}
    # Of equal sizes the last stays longest, since threads usually run along it.
    largest_first = sorted(reversed(room), key=room.__getitem__, reverse=True)
    limits = {
        name: min(room[name], _LIMITS[min(rank, len(_LIMITS) - 1)])
        for rank, name in enumerate(largest_first)
    }
    for kind, names in (("every size", list(case)), ("dynamic sizes", dynamic)):
        for factor in _FACTORS:
            ragged = {name: _odd_multiple(factor, limits[name]) for name in names}
            yield f"{kind} by {factor}", case | ragged
    yield "dynamic sizes of 1", case | dict.fromkeys(dynamic, 1)


def _odd_multiple(factor: int, limit: int) -> int:
    """The largest up to `limit`, or `limit` if there is none."""
    count = limit // factor
    if count == 0:
        return limit
    return factor * (count if count % 2 else count - 1)


def _elements(call: Call) -> int:
    return sum(math.prod(operand.shape_at(call.sizes)) for operand in call.operands)


def _is_possible(call: Call) -> bool:
    return why_impossible(call) is None
