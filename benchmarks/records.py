"""The result files: one row for each timing, or for the reason why there is none."""

from __future__ import annotations

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_FAILED = "failed: "  # stands, with the reason, in place of the microseconds


class Case(NamedTuple):
    peer: str
    format: str
    m: int
    n: int
    k: int

    @property
    def place(self) -> str:
        return f"{self.m} x {self.n} x {self.k}"


class ExpertsCase(NamedTuple):
    peer: str
    format: str
    layer: str
    tokens: int
    routing: str

    @property
    def place(self) -> str:
        return f"{self.layer} at {self.tokens} tokens, {self.routing}"


class AttentionCase(NamedTuple):
    peer: str
    format: str  # of the cache
    workload: str

    @property
    def place(self) -> str:
        return self.workload


class StepCase(NamedTuple):
    peer: str
    work: str
    tokens: int


AnyCase = Case | ExpertsCase | AttentionCase | StepCase
_CASE_COLUMNS = {
    Case: ("peer", "format", "M", "N", "K"),
    ExpertsCase: ExpertsCase._fields,
    AttentionCase: AttentionCase._fields,
    StepCase: StepCase._fields,
}


class Outcome(NamedTuple):
    case: AnyCase
    microseconds: float | None
    failure: str = ""


def read(path: Path, kind: type = Case) -> list[Outcome]:
    """Where a case has several rows, the last counts."""
    latest = {}
    for row in csv.DictReader(path.read_text().splitlines() if path.exists() else []):
        fields = (row[column] for column in _CASE_COLUMNS[kind])
        case = kind(*(int(field) if field.isdigit() else field for field in fields))
        text = row["microseconds"]
        if text.startswith(_FAILED):
            latest[case] = Outcome(case, None, text.removeprefix(_FAILED))
        else:
            latest[case] = Outcome(case, float(text))
    return list(latest.values())


def _row(outcome: Outcome, card: str) -> list[object]:
    case, time, failure = outcome
    return [*case, _FAILED + failure if time is None else f"{time:.2f}", card]


def _compact(path: Path, card: str, kind: type) -> None:
    header = [*_CASE_COLUMNS[kind], "microseconds", "card"]
    rows, draft = [_row(outcome, card) for outcome in read(path, kind)], path.with_suffix(".new")
    with draft.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
    draft.replace(path)


def merge(path: Path, outcomes: Iterable[Outcome], card: str, kind: type = Case) -> int:
    """Adds each outcome as it comes, in place of its case's earlier one. Counts the failures."""
    failures = 0
    _compact(path, card, kind)
    with path.open("a", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        for outcome in outcomes:
            writer.writerow(_row(outcome, card))
            failures += outcome.microseconds is None
    _compact(path, card, kind)
    return failures
