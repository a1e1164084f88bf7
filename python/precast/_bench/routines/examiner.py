"""How routines are checked and measured. Only a worker imports their trials, which need torch."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from precast._bench.examiner import Timer, step
from precast._bench.rows import RowExaminer, VariantAttempt
from precast._bench.supervisor import Channel
from precast._operators.routines.binding import bind
from precast._operators.routines.cases import runs
from precast._operators.routines.operands import Case, case_text, operands_of, routine_text
from precast._packs.operators import Decision, PackedOperator
from precast._spec.errors import InputError, PrecastError, UnsupportedError
from precast._spec.operator_table import Variant
from precast._spec.routines import KINDS
from precast._spec.signature import LARGEST_INT32

if TYPE_CHECKING:
    from precast._bench.routines.trial import RoutineTrial

_BIAS_PERIOD = 4  # The last case of every this many has no bias.


class RoutineExaminer(RowExaminer):
    name = "routines"
    contender_ratio = 1.25

    @contextmanager
    def on_gpu(self) -> Iterator[None]:
        from precast._bench.routines.trial import bench_on

        with bench_on(self.device) as self._bench:
            yield

    def _trial(self, routine: PackedOperator, case: Case, with_bias: bool = True) -> RoutineTrial:
        from precast._bench.routines.trial import RoutineTrial

        return RoutineTrial(self._bench, routine, case, with_bias)

    def examines(self, operator: PackedOperator) -> bool:
        return operator.signature.kind in KINDS

    def title(self, operator: PackedOperator) -> str:
        return routine_text(operator.identity)

    def why_unchecked(self) -> str | None:
        return None if importlib.util.find_spec("torch") else "torch is not installed"

    def why_unverifiable(self, subject: PackedOperator, may_run_python: bool) -> str | None:
        from precast._operators.routines.reference import unknown_functions

        if unknown := unknown_functions(subject.identity, subject.signature):
            return f"this release has no reference for {', '.join(unknown)}: upgrade precast"
        return None

    def check(self, subject: PackedOperator, left_out: Sequence[str], channel: Channel) -> None:
        for turn, (case, variants) in enumerate(runs(subject), start=1):
            channel.announce(None)
            trial = self._trial(subject, case, with_bias=turn % _BIAS_PERIOD != 0)
            for variant in variants:
                if variant.name in left_out:
                    continue
                work = step(f"{variant.name}, {case_text(case)}", variant.name)
                channel.announce(work)
                if self._is_usable(subject, variant, case):
                    outcome = trial.attempt(variant)
                    channel.report(work, fault=outcome if isinstance(outcome, str) else None)

    def _is_usable(self, routine: PackedOperator, variant: Variant, case: Case) -> bool:
        try:
            bind(routine, case, self.device, pinned=routine.variant_number(variant.name))
        except UnsupportedError:
            return False  # too large for this card, so it is never chosen
        except PrecastError:
            pass  # the attempt reports it
        return True

    def refuse_unmeasurable(self) -> None:
        super().refuse_unmeasurable()
        if not importlib.util.find_spec("torch"):
            raise UnsupportedError(
                "routines are checked against torch, which is missing: install it"
            )

    def attempt_at(self, operator: PackedOperator, case: Case) -> VariantAttempt:
        try:
            trial = self._trial(operator, case)
        except RuntimeError as error:  # such as running out of memory
            fault = f"torch could not make the reference ({error})"
            return lambda variant: fault

        def attempt(variant: Variant) -> Timer | str:
            outcome = trial.attempt(variant)
            return outcome if isinstance(outcome, str) else trial.timer(outcome)

        return attempt

    def decision_at(self, operator: PackedOperator, case: Case) -> Decision:
        """The weight may be laid out, as the torch.compile backend does."""
        shapes = {name: item.shape for name, item in operands_of(operator.identity, case).items()}
        for name, shape in shapes.items():
            if min(shape) < 1 or math.prod(shape) > LARGEST_INT32:
                raise InputError(
                    f"at {case_text(case)}, {name} would have the shape {list(shape)}: choose "
                    f"sizes that give it 1 to {LARGEST_INT32} elements"
                )
        return bind(operator, case, self.device).decision
