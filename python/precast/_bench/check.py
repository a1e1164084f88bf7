"""`precast check`: supervises a worker that runs every kernel against its reference."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from precast._bench.examiner import Checker
from precast._bench.operators import arguments_of
from precast._bench.supervisor import Work, supervise

# It takes a subject's title, how many of its own kernels ran, and a line for each fault.
Report = Callable[[str, int, list[str]], None]


class _Findings:
    """Gathers the steps of the subject in hand, and reports each subject as it is finished."""

    def __init__(self, titles: list[str], merges_faults: bool, report: Report) -> None:
        self._titles, self._merges_faults, self._report = titles, merges_faults, report
        self._kernels: set[str] = set()
        self._faults: dict[str, dict[str, str]] = {}  # for each line, by the text of the step
        self._last_kernel: str | None = None
        self.finished = 0
        self.left_out: list[str | None] = []
        self.why_skipped: str | None = None
        self.passed_over: dict[str, str] = {}  # the reasons, by title

    def record(self, result: Work) -> None:
        if "skipped" in result:
            self.why_skipped = result["skipped"]
        elif "passed_over" in result:
            self.passed_over[self._titles[self.finished]] = result["passed_over"]
            self.finished += 1
        elif "finished" in result:
            self.finish_subject()
        else:
            self._add_step(result["text"], result["kernel"], result.get("error"))

    def _add_step(self, text: str, kernel: str | None, fault: str | None) -> None:
        self._last_kernel = kernel
        if kernel is not None:
            self._kernels.add(kernel)
        line = self._faults.setdefault(kernel if kernel and self._merges_faults else text, {})
        if fault is not None:
            line[text] = fault

    def leave_out_last_kernel(self) -> None:
        self.left_out.append(self._last_kernel)

    def finish_subject(self) -> None:
        lines = [_first_fault(faults) for faults in self._faults.values() if faults]
        self._report(self._titles[self.finished], len(self._kernels), lines)
        self.finished += 1
        self._kernels, self._faults, self.left_out = set(), {}, []


def check_operator(
    checker: Checker[Any],
    formats: Sequence[str],
    timeout: float,
    report: Report,
    may_run_python: bool = False,
) -> list[str]:
    """Checks and reports each of an operator's subjects. Gives lines on what it had to leave out.

    Unless it `may_run_python`, that includes the subjects whose checks the pack itself carries.
    """
    titles = [title for title, _ in checker.subjects(formats)]
    if titles and (reason := checker.why_unchecked()):
        return [f"{checker.name} were not checked: {reason}"]
    findings = _Findings(titles, checker.merges_faults, report)
    while findings.finished < len(titles) and not findings.why_skipped:
        job = {"formats": list(formats), "first": findings.finished, "left_out": findings.left_out}
        job["may_run_python"] = may_run_python
        arguments = [*arguments_of(checker), json.dumps(job)]
        if supervise("precast._bench.check_worker", arguments, timeout, findings.record):
            continue
        if checker.resumes_subjects:
            findings.leave_out_last_kernel()
        else:
            findings.finish_subject()
    if findings.why_skipped:
        return [f"{checker.name} were not checked: {findings.why_skipped}"]
    return [f"{title} was not checked: {why}" for title, why in findings.passed_over.items()]


def _first_fault(faults: dict[str, str]) -> str:
    text, fault = next(iter(faults.items()))
    others = f" (and {len(faults) - 1} more cases)" if len(faults) > 1 else ""
    return f"{text}{others}: {fault}"
