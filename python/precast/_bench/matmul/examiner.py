"""How the quantised matmul is checked, measured, and timed for `precast bench`."""

from __future__ import annotations

import itertools
import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from precast import _native
from precast._bench.examiner import Attempt, Candidate, Examiner, Problem, Timer, step
from precast._bench.matmul.trial import Trial
from precast._bench.supervisor import Channel
from precast._driver import Device
from precast._operators.matmul import cases
from precast._operators.matmul.cases import Runnable
from precast._packs.pack import Family, Pack, WeightKind
from precast._spec.errors import PrecastError, UnsupportedError

# Large products hit the power limit, which rests keep away.
POWER_HUNGRY_M = 128
REST_RATIO = 1.5
BENCH_ROUNDS = 5


class MatmulExaminer(Examiner[Runnable]):
    name = "matmuls"
    merges_faults = False
    resumes_subjects = False
    problems_key = "problems"
    kernel_keys = ("format", "schedule")
    most_copies = sys.maxsize  # of a weight that is timed

    def subjects(self, formats: Sequence[str]) -> list[tuple[str, Runnable]]:
        runnable = cases.runnable_formats(self.pack, self.device)
        return [(item.format, item) for item in runnable if not formats or item.format in formats]

    def check(self, subject: Runnable, left_out: Sequence[str], channel: Channel) -> None:
        check = _FormatCheck(self.pack, self.device, subject.format, channel)
        if subject.leads:
            check.every_schedule(subject.family)
        check.layout()
        check.epilogue()

    def problems(self) -> Iterator[Problem]:
        for problem in self.pack.description.get(self.problems_key, ()):
            common = {key: problem[key] for key in ("format", "n", "k", "m")}
            yield [common | candidate for candidate in problem["candidates"]]

    def describe(self, candidate: Candidate) -> tuple[str, str]:
        kernel = "{format} {schedule}".format(**candidate)
        return kernel, "N={n} K={k} M={m} split={split}".format(**candidate)

    def sharing_operands(self, problems: Iterable[Problem]) -> Iterator[list[Problem]]:
        return (list(group) for _, group in itertools.groupby(problems, self._weight_of))

    def attempt_for(self, problems: list[Problem]) -> Attempt:
        kind, ordinal = self._weight_of(problems[0]), self.device.ordinal
        largest_m = max(problem[0]["m"] for problem in problems)
        trial = Trial(
            self.pack, kind, self.device, largest_m, cold=True, most_copies=self.most_copies
        )

        def attempt(candidate: Candidate) -> Timer | str:
            m = candidate["m"]
            try:
                plan = self.pack.plan(kind, ordinal, candidate["schedule"], candidate["split"])
                if fault := trial.fault(plan, m):
                    return fault
            except UnsupportedError as error:
                return str(error)
            timer = trial.timer(plan, m)
            return _with_rests(timer) if m >= POWER_HUNGRY_M else timer

        return attempt

    def _weight_of(self, problem: Problem) -> WeightKind:
        candidate = problem[0]
        return self.pack.kind(candidate["format"], candidate["n"], candidate["k"])


def _with_rests(timer: Timer) -> Timer:
    def time_and_rest() -> float:
        start = time.perf_counter()
        microseconds = timer()
        time.sleep(REST_RATIO * (time.perf_counter() - start))
        return microseconds

    return time_and_rest


class _FormatCheck:
    def __init__(self, pack: Pack, device: Device, format: str, channel: Channel) -> None:
        self._pack, self._device, self._format, self._channel = pack, device, format, channel

    def layout(self) -> None:
        """One call shows whether the weight was prepared right."""
        n, k, m = cases.SMALL_N, cases.SMALL_K, cases.SMALL_M
        trial = self._trial(self._pack.kind(self._format, n, k), m)
        self._run(trial, trial.plan, m, f"K = {k}")
        self._run_quantizer(trial, m, k)

    def epilogue(self) -> None:
        kind = self._pack.kind(self._format, cases.SMALL_N, cases.SMALL_K)
        trial = self._trial(kind, cases.SMALL_M, cases.EPILOGUE)
        self._run(trial, trial.plan, cases.SMALL_M, f"{cases.EPILOGUE} and a residual")

    def every_schedule(self, family: Family) -> None:
        kind = self._pack.kind(self._format, cases.LARGE_N, cases.LARGE_K)
        trial = self._trial(kind, max(cases.LARGE_M))
        for schedule, split in cases.pinned_schedules(family, cases.SPLIT):
            what = f"{schedule}, split {split}"
            self._channel.announce(step(what, schedule))  # A plan loads its kernel.
            try:
                plan = self._pack.plan(kind, self._device.ordinal, schedule, split)
            except UnsupportedError:
                continue  # too large for this card, so it is never chosen
            for m in cases.LARGE_M:
                self._run(trial, plan, m, what, schedule=schedule)
        self._run_quantizer(trial, max(cases.LARGE_M), cases.LARGE_K)

    def _trial(self, kind: WeightKind, largest_m: int, epilogue: str | None = None) -> Trial:
        self._channel.announce(step("preparing"))
        return Trial(self._pack, kind, self._device, largest_m, cold=False, epilogue=epilogue)

    def _run_quantizer(self, trial: Trial, m: int, k: int) -> None:
        if trial.can_quantize:
            self._run(trial, trial.plan, m, f"quantising x, K = {k}", quantize=True)

    def _run(
        self,
        trial: Trial,
        plan: _native.Plan,
        m: int,
        what: str,
        schedule: str | None = None,
        quantize: bool = False,
    ) -> None:
        work = step(f"{what}, M = {m}", schedule)
        self._channel.announce(work)
        self._channel.report(work, fault=trial.fault(plan, m, quantize=quantize))


def time_layer(
    pack: Pack, device: Device, kind: WeightKind, batches: list[int]
) -> Iterator[tuple[int, float, dict[str, Any]]]:
    """Gives each M with the microseconds of a call, and the choice of kernel."""
    trial = Trial(pack, kind, device, max(batches), cold=True)
    plan = trial.plan
    for m in batches:
        if fault := trial.fault(plan, m):
            raise PrecastError(f"at M = {m}, {fault}: run `precast check`, and report this")
        timer = trial.timer(plan, m)
        yield m, statistics.median(timer() for _ in range(BENCH_ROUNDS)), plan.explain(m)
