"""How users' operators are checked and measured. It needs no torch."""

from __future__ import annotations

from collections.abc import Sequence

from precast._bench.custom.calls import ALIGNMENT, Call, title_of
from precast._bench.custom.cases import runs
from precast._bench.custom.timing import Stopwatch
from precast._bench.custom.trial import Trial, plain_variant
from precast._bench.custom.values import why_impossible
from precast._bench.examiner import Timer, step
from precast._bench.rows import RowExaminer, VariantAttempt
from precast._bench.supervisor import Channel, SetupError
from precast._operators import kernels
from precast._operators.named.binding import open_sizes
from precast._operators.named.cpu import is_for_cpu
from precast._operators.routines.operands import Case
from precast._packs.operators import Binding, Decision, PackedOperator
from precast._spec import experts
from precast._spec.checks import Checks, read_checks
from precast._spec.operator_table import Variant
from precast._spec.routines import KINDS

_BUILT_IN_KINDS = (*KINDS, experts.KIND, *kernels.KINDS)


class CustomExaminer(RowExaminer):
    name = "operators"

    def examines(self, operator: PackedOperator) -> bool:
        return is_custom(operator)

    def title(self, operator: PackedOperator) -> str:
        return title_of(operator.signature)

    def why_unverifiable(self, subject: PackedOperator, may_run_python: bool) -> str | None:
        return why_unverifiable(subject, may_run_python)

    def check(self, subject: PackedOperator, left_out: Sequence[str], channel: Channel) -> None:
        processors = self.device.processors
        for call, variants in runs(subject, checks_of(subject), processors):
            variants = [variant for variant in variants if variant.name not in left_out]
            if variants and (call.checks.reference or call.fits(plain_variant(call), processors)):
                self._check_call(call, variants, channel)

    def _check_call(self, call: Call, variants: list[Variant], channel: Channel) -> None:
        channel.announce(None)
        trial = Trial(self.device, call)
        for variant in variants:
            work = step(f"{variant.name}, {call.text}", variant.name)
            channel.announce(work)
            if trial.can_run(variant):
                outcome = trial.attempt(variant)
                channel.report(work, fault=outcome if isinstance(outcome, str) else None)
        channel.announce(None)

    def attempt_at(self, operator: PackedOperator, case: Case) -> VariantAttempt:
        call = usual_call(operator, case)
        try:
            trial = Trial(self.device, call)
        except MemoryError:
            raise SetupError(
                f"this machine lacks the memory to check {call.occasion}: choose smaller sizes"
            ) from None
        stopwatch = Stopwatch(trial)

        def attempt(variant: Variant) -> Timer | str:
            outcome = trial.attempt(variant)
            return outcome if isinstance(outcome, str) else stopwatch.timer(outcome)

        return attempt

    def decision_at(self, operator: PackedOperator, case: Case) -> Decision:
        """The dynamic sizes are left open, as `precast.operator` leaves them."""
        call, dynamic = usual_call(operator, case), open_sizes(operator.signature, {})
        fixed = {name: size for name, size in call.sizes.items() if name not in dynamic}
        arrays = [call.layout(o).described(ALIGNMENT, self.device.ordinal) for o in call.operands]
        values = [*arrays, *call.scalars]
        decision = Binding(operator, self.device, fixed).decision(values)
        assert decision is not None  # No possible call is empty.
        return decision


def is_custom(operator: PackedOperator) -> bool:
    return operator.signature.is_public and operator.signature.kind not in _BUILT_IN_KINDS


def why_unverifiable(subject: PackedOperator, may_run_python: bool) -> str | None:
    try:
        checks = read_checks(subject.row.checks)
    except ValueError as error:
        return str(error)
    if checks is None:
        return f"this release does not know the kind {subject.signature.kind}: upgrade precast"
    if checks.plain and checks.plain not in (item.name for item in subject.row.variants):
        return "its pack lacks the schedule that it is compared with: give it a `reference`"
    if not may_run_python and (function := checks.reference or checks.make_inputs):
        device = " --device cpu" if is_for_cpu(subject) else ""
        return (
            f"that would run the pack's {function.file}. If you trust the pack, name it: "
            f"`precast check --pack {subject.pack.name}{device}`"
        )
    return None


def checks_of(operator: PackedOperator) -> Checks:
    checks = read_checks(operator.row.checks)
    assert checks is not None  # `why_unverifiable` has seen to that.
    return checks


def usual_call(operator: PackedOperator, case: Case) -> Call:
    call = Call(operator, checks_of(operator), case)
    if reason := why_impossible(call):
        raise SetupError(f"{call.occasion} cannot be checked, since {reason}: choose other sizes")
    return call
