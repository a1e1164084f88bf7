"""The variants of the CPU's matmul, and the cases that the tuner measures them on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from precast_build.core.program import Hardware
from precast_build.core.toml_values import unique
from precast_build.operators.case import Case
from precast_build.operators.cpu import signatures
from precast_build.operators.cpu.formats import Format, formats_of
from precast_build.operators.cpu.programs import ProductProgram, StagingProgram
from precast_build.operators.cpu.request import CpuRequest
from precast_build.operators.cpu.schedules import Schedule, schedules_for, usual_schedule
from precast_build.operators.fixed.kinds import fixed_variant
from precast_build.operators.interface import AnySearch, Failures, Request
from precast_build.operators.variant import Call, Script, Variant
from precast_build.spec.cpu import LONGEST_RUN
from precast_build.spec.expression import Expression, ceil_div
from precast_build.targets.cpu.architectures import InstructionSet

# The best schedule follows the processor and the tokens. A weight's shape hardly changes it.
CASES = tuple(Case.of({"rows": rows}) for rows in (1, 16, 256))
_PREFETCHING = {"prefetch": "1", "noprefetch": "0"}  # in place of the call's own `prefetches`


@dataclass(frozen=True)
class MatmulRequest(CpuRequest):
    tuned_cases: tuple[Case, ...] = ()

    @classmethod
    def of(cls, coding: str, inputs: str, cases: tuple[Case, ...]) -> MatmulRequest:
        return cls(signatures.matmul(coding, inputs), cases)

    @property
    def cases(self) -> Sequence[Case]:
        return self.tuned_cases

    def pooled(self, others: Sequence[MatmulRequest]) -> Request:
        cases = unique(case for request in (self, *others) for case in request.cases)
        return replace(self, tuned_cases=cases)

    def cpu_search(self, instructions: Hardware, failures: Failures) -> AnySearch:
        assert isinstance(instructions, InstructionSet)
        format = Format(instructions, self.attributes["coding"], self.attributes["inputs"])
        if format in formats_of(instructions):
            return _Search(self, format, failures)
        return _Absent(replace(self, tuned_cases=()), instructions, failures)


class _Search(AnySearch):
    """There is no model. The usual schedule serves wherever no record names another."""

    def __init__(self, request: Request, format: Format, failures: Failures) -> None:
        super().__init__(request, format.instructions, failures)
        self._format = format

    def offered(self, case: Case) -> Sequence[Variant]:
        schedules = schedules_for(self._format, case["rows"])
        if case["rows"] > schedules[0].most_lone_tokens:
            return [_variant(self._format, schedule) for schedule in schedules]
        others = (_variant(self._format, item, way) for item in schedules for way in _PREFETCHING)
        return [*self.untuned(), *others]

    def untuned(self) -> Sequence[Variant]:
        return [_variant(self._format, usual_schedule(self._format))]


class _Absent(AnySearch):
    """For a format that the instruction set lacks."""

    def offered(self, case: Case) -> Sequence[Variant]:
        return ()


def _variant(format: Format, schedule: Schedule, prefetching: str = "") -> Variant:
    product = ProductProgram(format, schedule)
    values = (("prefetches", _PREFETCHING[prefetching]),) if prefetching else ()
    calls = Call(StagingProgram(format.instructions, format.staging), 0), Call(product, 0, values)
    spans = ceil_div(Expression("runs") * Expression("run"), LONGEST_RUN)
    # The last tile of tokens may read entries beyond the last row's.
    entries = spans * Expression("rows") + schedule.small.tokens
    script = Script(calls, str(entries * format.staging.entry_bytes), dependent="0")
    variant = fixed_variant(f"{product.name}_{prefetching}".rstrip("_"), script)
    is_usual = schedule == usual_schedule(format) and not prefetching
    return variant if is_usual else replace(variant, cost="1", is_optional=True)
