"""Checks and times the CPU's kernels of users' functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from precast._bench.cpu.examiner import CpuExaminer, timer_of
from precast._bench.custom.calls import Call, title_of
from precast._bench.custom.cases import runs
from precast._bench.custom.comparison import Expectation
from precast._bench.custom.examiner import checks_of, is_custom, usual_call, why_unverifiable
from precast._bench.custom.memory import Poisoned
from precast._bench.custom.trial import POISONS
from precast._bench.custom.values import make_inputs, reference_results
from precast._bench.examiner import Timer, step
from precast._bench.rows import VariantAttempt
from precast._bench.supervisor import Channel
from precast._operators.named.binding import open_sizes
from precast._operators.routines.operands import Case
from precast._packs.operators import Binding, Decision, PackedOperator
from precast._spec.errors import PrecastError
from precast._spec.operator_table import Variant
from precast._spec.signature import UPDATED


class CpuFunctionExaminer(CpuExaminer):
    name = "functions on the CPU"

    def examines(self, operator: PackedOperator) -> bool:
        return is_custom(operator)

    def title(self, operator: PackedOperator) -> str:
        return title_of(operator.signature)

    def why_unverifiable(self, subject: PackedOperator, may_run_python: bool) -> str | None:
        return why_unverifiable(subject, may_run_python)

    def check(self, subject: PackedOperator, left_out: Sequence[str], channel: Channel) -> None:
        for call, variants in runs(subject, checks_of(subject), processors=1):
            channel.announce(None)
            trial = _Trial(call)
            for variant in variants:
                if variant.name not in left_out:
                    channel.announce(work := step(f"{variant.name}, {call.text}", variant.name))
                    channel.report(work, trial.fault(variant))

    def attempt_at(self, operator: PackedOperator, case: Case) -> VariantAttempt:
        trial = _Trial(usual_call(operator, case))
        return lambda variant: trial.fault(variant) or trial.timer(variant)

    def decision_at(self, operator: PackedOperator, case: Case) -> Decision:
        """The dynamic sizes are left open, as `precast.operator` leaves them."""
        call, dynamic = usual_call(operator, case), open_sizes(operator.signature, {})
        fixed = {name: size for name, size in call.sizes.items() if name not in dynamic}
        decision = Binding(operator, None, fixed).decision(_Trial(call).values())
        assert decision is not None  # No possible call is empty.
        return decision


class _Trial:
    def __init__(self, call: Call) -> None:
        """Runs the user's Python. Raises SetupError if that fails."""
        assert call.checks.reference is not None
        self._call, (self._inputs, _) = call, make_inputs(call)
        self._overwritten = call.shared_memory()
        self._memory = {item.name: Poisoned(call.layout(item)) for item in call.operands}
        self._memory |= {output: self._memory[name] for output, name in self._overwritten.items()}
        tolerances = {tolerance.operand: tolerance for tolerance in call.checks.tolerances}
        self._expectations = {
            name: Expectation(right, self._memory[name].layout.dtype, tolerances[name])
            for name, right in reference_results(call, call.checks.reference, self._inputs).items()
        }

    def values(self) -> list[Any]:
        arrays = {name: memory.array() for name, memory in self._memory.items()}
        operands = (arrays.get(item.name) for item in self._call.signature.operands)
        return [*operands, *self._call.scalars]

    def fault(self, variant: Variant) -> str | None:
        return next(filter(None, (self._fault(variant, poison) for poison in POISONS)), None)

    def timer(self, variant: Variant) -> Timer:
        """Each call starts from the same operands, and its time includes restoring them."""
        self._fill(POISONS[0])
        run, values = self._bound(variant).run_on_cpu, self.values()
        updated = (item.name for item in self._call.operands if item.role == UPDATED)
        restored = [(self._memory[name].array(), self._inputs[name]) for name in updated]

        def call() -> None:
            for array, first in restored:
                array[...] = first
            run(values, 0)

        return timer_of(call)

    def _bound(self, variant: Variant) -> Binding:
        operator = self._call.operator
        return Binding(
            operator, None, self._call.sizes, pinned=operator.variant_number(variant.name)
        )

    def _fill(self, poison: int) -> None:
        for name in self._memory.keys() - self._overwritten.keys():
            self._memory[name].write(self._inputs.get(name), poison)

    def _fault(self, variant: Variant, poison: int) -> str | None:
        self._fill(poison)
        try:
            self._bound(variant).run_on_cpu(self.values(), 0)
        except PrecastError as error:
            return str(error)
        for name, memory in self._memory.items():
            if name in self._overwritten.values():
                continue
            found, stray = memory.read(poison)
            if stray:
                return f"it wrote {stray} of {name}"
            expectation = self._expectations.get(name)
            if expectation and (fault := expectation.fault(found, poison)):
                return fault
        return None
