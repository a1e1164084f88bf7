"""How routines are checked and measured. Only a worker imports their trials, which need torch."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from precast._bench.examiner import Attempt, Candidate, Examiner, Problem, Timer, step
from precast._bench.supervisor import Channel
from precast._operators.routines.binding import bind
from precast._operators.routines.cases import runs
from precast._operators.routines.finding import routines_for
from precast._operators.routines.operands import Case, case_text, key_of, routine_text
from precast._packs.operators import PackedOperator, all_operators
from precast._spec.errors import PrecastError, UnsupportedError
from precast._spec.operator_table import Variant
from precast._spec.routines import KINDS, PRECISION

if TYPE_CHECKING:
    from precast._bench.routines.trial import RoutineTrial

_BIAS_PERIOD = 4  # The last case of every this many has no bias.


class RoutineExaminer(Examiner[PackedOperator]):
    name = "routines"
    merges_faults = True
    resumes_subjects = True
    problems_key = "routine_problems"
    kernel_keys = ("routine", "variant")
    contender_ratio = 1.25

    @contextmanager
    def on_gpu(self) -> Iterator[None]:
        from precast._bench.routines.trial import bench_on

        with bench_on(self.device) as self._bench:
            yield

    def _trial(self, routine: PackedOperator, case: Case, with_bias: bool = True) -> RoutineTrial:
        from precast._bench.routines.trial import RoutineTrial

        return RoutineTrial(self._bench, routine, case, with_bias)

    def subjects(self, formats: Sequence[str]) -> list[tuple[str, PackedOperator]]:
        if formats:
            return []
        routines = routines_for(self.pack, self.device)
        return [(routine_text(routine.identity), routine) for routine in routines]

    def why_unchecked(self) -> str | None:
        return None if importlib.util.find_spec("torch") else "torch is not installed"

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

    def problems(self) -> Iterator[Problem]:
        for problem in self.pack.description.get(self.problems_key, ()):
            routine = all_operators(self.pack)[problem["routine"]]
            if routine.signature.kind not in KINDS:
                continue
            hashes = {variant.name: variant.source_hash for variant in routine.row.variants}
            common = {"routine": routine.identity, "case": problem["case"]}
            # A result that names no precision serves all, so only the default may leave it out.
            if routine.precision != PRECISION:
                common |= routine.precision
            yield [
                common | {"variant": name, "source": hashes[name]} for name in problem["candidates"]
            ]

    def refuse_unmeasurable(self) -> None:
        if not routines_for(self.pack, self.device):
            raise UnsupportedError(
                f"the candidates are for {self.pack.description['architectures'][0]}, and "
                f"{self.device.name} is sm_{self.device.capability}: make them for its "
                "architecture, or choose another --device"
            )
        if not importlib.util.find_spec("torch"):
            raise UnsupportedError(
                "routines are checked against torch, which is missing: install it"
            )

    def describe(self, candidate: Candidate) -> tuple[str, str]:
        kernel = f"{routine_text(candidate['routine'])} {candidate['variant']}"
        return kernel, case_text(candidate["case"])

    def origin(self, candidate: Candidate) -> str:
        _, variant = self._look_up(candidate)
        return f"{candidate['routine']['kind']} {variant.source}"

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
        routine, _ = self._look_up(first)
        try:
            trial = self._trial(routine, first["case"])
        except RuntimeError as error:  # such as running out of memory
            fault = f"torch could not make the reference ({error})"
            return lambda candidate: fault

        def attempt(candidate: Candidate) -> Timer | str:
            _, variant = self._look_up(candidate)
            outcome = trial.attempt(variant)
            return outcome if isinstance(outcome, str) else trial.timer(outcome)

        return attempt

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
            (key_of(routine.identity), variant.name, variant.source_hash): (routine, variant)
            for routine in routines_for(self.pack, None)
            for variant in routine.row.variants
        }
