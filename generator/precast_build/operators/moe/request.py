"""What a catalog asks of one format's experts, and how their variants are chosen."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from precast_build.core.program import Program
from precast_build.core.toml_values import unique
from precast_build.operators.case import Case
from precast_build.operators.interface import Borrowing, Failures, Request, Search
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.request import SEARCHES, MatmulRequest
from precast_build.operators.matmul.support import is_refused
from precast_build.operators.matmul.variants import unsplit_variants
from precast_build.operators.moe import space
from precast_build.operators.moe.model import modelled_nanoseconds
from precast_build.operators.moe.script import is_set, script_of
from precast_build.operators.moe.signature import (
    EXPERTS,
    MOST_GATHERED,
    PAIRS,
    SIZES,
    signature_of,
    stacks_of,
)
from precast_build.operators.variant import Variant
from precast_build.spec.experts import FUNCTION_CODES, KIND, MOST_EXPERTS
from precast_build.spec.expression import Expression, combine, evaluate, round_up
from precast_build.spec.signature import Signature
from precast_build.targets.cuda.architectures import Architecture

_SLOWEST_CANDIDATE = 2  # times the fastest, by the model
_FLAGS = ("gated", "invariant", "hidden_ordered", "inner_ordered", "weights_on_input")
_NEEDS = (
    "one of ids and wide_ids, one of weights and narrow_weights, "
    f"1 <= function <= {len(FUNCTION_CODES)}, experts <= {MOST_EXPERTS}, "
    "tokens * top_k * max(hidden, inner) < 2**34, "
    f"and 0 or 1 for each of {', '.join(_FLAGS)}"
)
# With these, a case is a whole call.
_USUAL_CALL = {size.name: size.default for size in SIZES if size.default is not None}
_USUAL_CALL |= {"ids": 1, "wide_ids": 0, "weights": 1, "narrow_weights": 0}
_USUAL_CALL |= {"function": 1, "weights_on_input": 0}


@dataclass(frozen=True)
class ExpertsRequest(Request):
    format: Format  # one that has kernels of its own
    dtype: str  # of x and y
    searched: tuple[tuple[Case, str], ...]  # each case with a search

    @property
    def operator(self) -> str:
        return KIND

    @property
    def attributes(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "format": self.format.name}

    @functools.cached_property
    def searches(self) -> dict[Case, str]:
        """Each case once, with the widest search that any table asks for."""
        widest_last = sorted(self.searched, key=lambda item: SEARCHES.index(item[1]))
        return dict(sorted(dict(widest_last).items()))

    @property
    def cases(self) -> Sequence[Case]:
        return list(self.searches)

    def pooled(self, others: Sequence[ExpertsRequest]) -> ExpertsRequest:
        searched = (item for request in (self, *others) for item in request.searched)
        return replace(self, searched=tuple(searched))

    def signature(self) -> Signature:
        return signature_of(self.format, self.dtype)

    def runs_on(self, architecture: Architecture) -> bool:
        return not is_refused(self.format, architecture)

    @property
    def requirement(self) -> str:
        return f"{self.format.activation_name} activations"

    def search(self, architecture: Architecture, failures: Failures) -> Search:
        return _Search(self, architecture, failures)


class _Search(Search):
    """Every variant of a minimal or basic search ships. On Hopper, a full one adds the winners."""

    request: ExpertsRequest
    usual_top = 20

    def offered(self, case: Case) -> list[Variant]:
        return self._variants(self.request.searches[case])

    def candidates(self, case: Case, top: int) -> Sequence[Variant]:
        """A tile that is far too small can take a hundred times as long, so it is not tried."""
        ranked = self.ranked(case)
        limit = _SLOWEST_CANDIDATE * self.evaluate(ranked[0].cost, case)
        return [item for item in ranked[:top] if self.evaluate(item.cost, case) <= limit]

    def recorded(self, case: Case, name: str, held: Collection[Program]) -> Variant | None:
        buildable = filter(self.can_build, self.offered(case))
        return next((variant for variant in buildable if variant.name == name), None)

    def modelled(self, case: Case, held: Collection[Program]) -> list[Variant]:
        """The dispatcher runs the model itself, over all that the pack has."""
        return []

    def general(self, case: Case, chosen: Sequence[Variant]) -> list[Variant]:
        search = self.request.searches[case]
        if search == "full" and "wgmma" in self.architecture.templates:
            search = "basic"
        return list(filter(self.can_build, self._variants(search)))

    def companions(self) -> list[Borrowing]:
        """The matmul lays out each matrix, and is not left with too few kernels of its own."""
        format = self.request.format
        variants = unsplit_variants(format, self.architecture, "minimal")
        return [Borrowing(MatmulRequest(format), variant) for variant in variants]

    def can_build(self, variant: Variant) -> bool:
        return not variant.is_optional or super().can_build(variant)

    def evaluate(self, postfix: str, case: Case) -> int:
        processors = {"processors": self.architecture.processors}
        return evaluate(postfix, _USUAL_CALL | case.variables() | processors)

    def _variants(self, search: str) -> list[Variant]:
        format, dtype = self.request.format, self.request.dtype
        tilings = space.tilings(format, self.architecture, search)
        return [_variant(format, dtype, tiling, self.architecture) for tiling in tilings]


@functools.cache
def _variant(format: Format, dtype: str, tiling: space.Tiling, target: Architecture) -> Variant:
    script, unfit = script_of(format, dtype, tiling), _bad_call(format)
    if not space.is_invariant(format, target, tiling):
        unfit += Expression("invariant")
    return Variant(
        name=tiling.name,
        source="template",
        unfit=str(unfit),
        needs=_NEEDS,
        cost=str(modelled_nanoseconds(format, tiling, target)),
        programs=unique(call.program for call in script.calls),
        script=script,
        is_optional=not space.is_required(format, target, tiling),
    )


def _bad_call(format: Format) -> Any:
    """Positive unless a call is as `_NEEDS` says."""

    def outside(value: Any, least: int, most: int) -> Any:
        return combine("max", combine("max", least - value, value - most), 0)

    total = outside(Expression("function"), 1, len(FUNCTION_CODES))
    total += outside(EXPERTS, 1, MOST_EXPERTS)
    for stack in stacks_of(format):
        total += PAIRS * round_up(stack.width, 128) // MOST_GATHERED
    for one, other in (("ids", "wide_ids"), ("weights", "narrow_weights")):
        total += outside(is_set(Expression(one)) + is_set(Expression(other)), 1, 1)
    for name in _FLAGS:
        total += outside(Expression(name), 0, 1)
    return total
