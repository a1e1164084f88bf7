"""A product's request, and the search over its three sources."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from precast_build.core.launch import Launch
from precast_build.core.program import Program
from precast_build.operators.case import Case
from precast_build.operators.interface import Borrowing, Failures, Search
from precast_build.operators.products import cutlass, templates
from precast_build.operators.products.copying import Copying
from precast_build.operators.products.dlight import variants as dlight
from precast_build.operators.products.problem import ProductIdentity
from precast_build.operators.routines.request import Routine, RoutineSearch, Source
from precast_build.operators.variant import Variant
from precast_build.spec import copies
from precast_build.spec.epilogues import CASE_CODES
from precast_build.spec.routines import CONV_PAIRS, KERNELS_OPERAND, OPERAND_ADDRESS, SIZES
from precast_build.spec.signature import Signature
from precast_build.targets.cuda.architectures import Architecture

SOURCES: dict[str, Source] = {"template": templates, "cutlass": cutlass, "dlight": dlight}
# The templates' model is fitted to measurements, so fewer of them need to be compiled and tried.
_MOST_CANDIDATES = {"template": 4}


class Product(Routine[ProductIdentity]):
    def written_case(self, case: Case) -> dict[str, Any]:
        order = (*SIZES[self.operator], *CONV_PAIRS, *CASE_CODES)
        return {name: case[name] for name in order if name in case}

    def as_called(self, launch: Launch) -> Launch:
        arguments = [
            replace(item, value=OPERAND_ADDRESS) if item.value == KERNELS_OPERAND else item
            for item in launch.arguments
        ]
        return replace(launch, arguments=arguments)

    def search(self, architecture: Architecture, failures: Failures) -> Search:
        return _Search(self, architecture, failures)


class _Search(RoutineSearch):
    sources = SOURCES
    most_candidates = _MOST_CANDIDATES

    def general(self, case: Case, chosen: Sequence[Variant]) -> list[Variant]:
        return super().general(case, chosen) + self._without_copy(case, chosen)

    def helpers(self, is_shipped: bool) -> Sequence[Program]:
        """The tuner has no use for the kernels that copy weights."""
        return [Copying()] if is_shipped else []

    def helper_signature(self, launch: Launch) -> Signature:
        return {"copy_one": copies.ONE, "copy_many": copies.MANY}[launch.symbol]

    def borrowed(self, variant: Variant) -> Sequence[Borrowing]:
        return [variant.matmul] if isinstance(variant, templates.TemplateVariant) else []

    def _without_copy(self, case: Case, chosen: Sequence[Variant]) -> list[Variant]:
        """A variant that reads the weight where it lies, if copying it for a winner is dear."""
        if not any(
            copies.is_dear(self.evaluate(winner.copy_cost, case), self.evaluate(winner.cost, case))
            for winner in chosen
        ):
            return []
        return [variant for variant in self.ranked(case) if variant.source == "cutlass"][:1]
