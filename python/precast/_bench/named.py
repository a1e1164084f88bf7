"""`precast bench --operator`: checks and times what the dispatcher chooses for an operator."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from precast._bench.custom.examiner import is_custom
from precast._bench.matmul.examiner import BENCH_ROUNDS
from precast._bench.operators import examiners_of
from precast._bench.rows import RowExaminer
from precast._driver import Device
from precast._operators import kernels
from precast._operators.named.binding import runnable
from precast._operators.named.finding import Settings, find_candidates, given_sizes
from precast._operators.routines.operands import Case, case_text
from precast._packs.cpu import allowed_instruction_sets
from precast._packs.operators import Decision, PackedOperator
from precast._packs.pack import Pack
from precast._spec.errors import InputError, PrecastError, UnsupportedError


class Timing(NamedTuple):
    case: Case
    microseconds: float
    decision: Decision


class Subject(NamedTuple):
    title: str
    timings: Iterator[Timing]  # Each is measured when it is asked for.


def time_operator(
    name: str, packs: Sequence[Pack], device: Device | None, settings: Settings
) -> Iterator[Subject]:
    """For each operator that has the name, and the attributes among `settings`. None is the CPU."""
    candidates = find_candidates(name, packs, settings)
    for operator in runnable(candidates, device) if device else _for_this_cpu(candidates):
        if operator.signature.kind in kernels.KINDS:
            raise UnsupportedError(
                f"{name} has nothing to tune, and so no cases to time: check it with `precast "
                "check`, and time it with the scripts in the source's benchmarks/ folder"
            )
        (examiner,) = (
            item
            for item in examiners_of(operator.pack, device)
            if isinstance(item, RowExaminer) and item.examines(operator)
        )
        cases = [examiner.timed_case(case) for case in _cases(operator, settings)]
        title = examiner.title(operator)
        if reason := examiner.why_unchecked():
            raise UnsupportedError(f"{title} is checked before it is timed, but {reason}: add it")
        yield Subject(f"{title}, from {operator.pack.name}", _timings(examiner, operator, cases))


def _for_this_cpu(candidates: Sequence[PackedOperator]) -> list[PackedOperator]:
    """Users' functions, for the best instruction set that has any."""
    for name in allowed_instruction_sets():
        if able := [
            item for item in candidates if item.row.architecture == name and is_custom(item)
        ]:
            return able
    raise UnsupportedError(
        f"{candidates[0].signature.name} cannot be timed on this CPU, where only your own "
        'functions can: leave out --device cpu, or build it with "cpu" in `architectures`'
    )


def _cases(operator: PackedOperator, settings: Settings) -> list[Case]:
    """The catalog's, with the sizes in `settings` in place of their own."""
    signature, given = operator.signature, given_sizes(operator.signature, settings)
    names = [size.name for size in signature.sizes]
    listed = [dict(zip(names, case, strict=True)) for case in operator.row.cases]
    try:
        cases = [signature.in_order(sizes | given) for sizes in listed or [{}]]
    except KeyError as error:
        missing = error.args[0].partition(".")[0]
        raise InputError(
            f"{signature.name} has no cases in its pack: add --size {missing}=..."
        ) from None
    return list(map(signature.case_of, dict.fromkeys(cases)))


def _timings(
    examiner: RowExaminer, operator: PackedOperator, cases: list[Case]
) -> Iterator[Timing]:
    with examiner.on_gpu():
        examiner.refuse_unverifiable(operator)
        for case in cases:
            yield _timing(examiner, operator, case)


def _timing(examiner: RowExaminer, operator: PackedOperator, case: Case) -> Timing:
    decision = examiner.decision_at(operator, case)
    outcome = examiner.attempt_at(operator, case)(decision.variant)
    if isinstance(outcome, str):
        raise PrecastError(
            f"{decision.variant.name} failed its check at {case_text(case)}, so it was not timed: "
            f"{outcome}"
        )
    return Timing(case, statistics.median(outcome() for _ in range(BENCH_ROUNDS)), decision)
