"""What the examiners of a pack's table of operators share: routines', and users' operators'."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

from precast._bench.examiner import Attempt, Candidate, Examiner, Problem, Timer
from precast._bench.supervisor import SetupError
from precast._operators.routines.operands import Case, case_text, key_of
from precast._packs.operators import Decision, PackedOperator, all_operators, operators_for
from precast._spec.errors import UnsupportedError
from precast._spec.operator_table import Variant
from precast._spec.routines import PRECISION

VariantAttempt = Callable[[Variant], Timer | str]  # a timer if the result is right, or the fault


class RowExaminer(Examiner[PackedOperator]):
    merges_faults = True
    resumes_subjects = True
    problems_key = "routine_problems"
    kernel_keys = ("routine", "variant")

    @abstractmethod
    def examines(self, operator: PackedOperator) -> bool:
        """Whether the row is this examiner's."""

    @abstractmethod
    def title(self, operator: PackedOperator) -> str: ...

    @abstractmethod
    def attempt_at(self, operator: PackedOperator, case: Case) -> VariantAttempt:
        """Makes the operands and the right results. They live as long as what it returns."""

    @abstractmethod
    def decision_at(self, operator: PackedOperator, case: Case) -> Decision:
        """The dispatcher's own choice."""

    def timed_case(self, case: Case) -> Case:
        """A value for every size, as results would name the case. Raises if it cannot be timed."""
        return case

    def subjects(self, formats: Sequence[str]) -> list[tuple[str, PackedOperator]]:
        if formats:
            return []
        own = filter(self.examines, operators_for(self.pack, self.device))
        return [(self.title(operator), operator) for operator in own]

    def problems(self) -> Iterator[Problem]:
        for problem in self.pack.description.get(self.problems_key, ()):
            operator = all_operators(self.pack)[problem["routine"]]
            if not self.examines(operator):
                continue
            hashes = {variant.name: variant.source_hash for variant in operator.row.variants}
            common = {"routine": operator.identity, "case": problem["case"]}
            # A result that names no precision serves all, so only the default may leave it out.
            if operator.precision != PRECISION:
                common |= operator.precision
            yield [
                common | {"variant": name, "source": hashes[name]} for name in problem["candidates"]
            ]

    def refuse_unmeasurable(self) -> None:
        if not self.subjects(()):
            raise UnsupportedError(
                f"the candidates are for {self.pack.description['architectures'][0]}, and "
                f"{self.device.name} is sm_{self.device.capability}: make them for its "
                "architecture, or choose another --device"
            )

    def describe(self, candidate: Candidate) -> tuple[str, str]:
        operator, variant = self._look_up(candidate)
        return f"{self.title(operator)} {variant.name}", case_text(candidate["case"])

    def origin(self, candidate: Candidate) -> str:
        operator, variant = self._look_up(candidate)
        return f"{operator.signature.kind} {variant.source}"

    def doomed_by(
        self, stopped: Candidate, pending: Iterable[Candidate]
    ) -> Iterator[tuple[Candidate, str]]:
        """Whatever needs all of the same kernels would likely cost another restart."""
        reason = (
            f"not run, since {stopped['variant']} stopped the worker at "
            f"{case_text(stopped['case'])} ({stopped['error']})"
        )
        culprits = self._kernels_of(stopped)
        return ((item, reason) for item in pending if self._kernels_of(item) >= culprits)

    def attempt_for(self, problems: list[Problem]) -> Attempt:
        first = problems[0][0]
        operator, _ = self._look_up(first)
        self.refuse_unverifiable(operator)
        attempt = self.attempt_at(operator, first["case"])
        return lambda candidate: attempt(self._look_up(candidate)[1])

    def refuse_unverifiable(self, operator: PackedOperator) -> None:
        if reason := self.why_unverifiable(operator, may_run_python=True):
            raise SetupError(f"{self.title(operator)} cannot be checked: {reason}")

    def _kernels_of(self, candidate: Candidate) -> set[object]:
        _, variant = self._look_up(candidate)
        if (pin := variant.steps[0].matmul) is None:
            return {step.kernel for step in variant.steps}
        return {pin._replace(split=1)} | ({"split"} if pin.split > 1 else set())

    def _look_up(self, candidate: Candidate) -> tuple[PackedOperator, Variant]:
        key = key_of(candidate["routine"]), candidate["variant"], candidate["source"]
        return self._variants[key]

    @functools.cached_property
    def _variants(self) -> dict[tuple[str, str, str], tuple[PackedOperator, Variant]]:
        return {
            (key_of(operator.identity), variant.name, variant.source_hash): (operator, variant)
            for operator in filter(self.examines, all_operators(self.pack))
            for variant in operator.row.variants
        }
