"""The result files: one row for each timing, or for the reason why there is none."""

from __future__ import annotations

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

COLUMNS = ["peer", "format", "M", "N", "K", "microseconds", "card"]
_FAILED = "failed: "  # stands, with the reason, in place of the microseconds


class Case(NamedTuple):
    peer: str
    format: str
    m: int
    n: int
    k: int


class Outcome(NamedTuple):
    case: Case
    microseconds: float | None
    failure: str = ""


def read(path: Path) -> list[Outcome]:
    """Where a case has several rows, the last counts."""
    latest = {}
    for row in csv.DictReader(path.read_text().splitlines() if path.exists() else []):
        case = Case(row["peer"], row["format"], *(int(row[size]) for size in "MNK"))
        text = row["microseconds"]
        if text.startswith(_FAILED):
            latest[case] = Outcome(case, None, text.removeprefix(_FAILED))
        else:
            latest[case] = Outcome(case, float(text))
    return list(latest.values())


def _row(outcome: Outcome, card: str) -> list[object]:
    case, time, failure = outcome
    return [*case, _FAILED + failure if time is None else f"{time:.2f}", card]


def _compact(path: Path, card: str) -> None:
    rows, draft = [_row(outcome, card) for outcome in read(path)], path.with_suffix(".new")
    with draft.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])
    draft.replace(path)


def merge(path: Path, outcomes: Iterable[Outcome], card: str) -> int:
    """Adds each outcome as it comes, in place of its case's earlier one. Counts the failures."""
    failures = 0
    _compact(path, card)
    with path.open("a", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        for outcome in outcomes:
            writer.writerow(_row(outcome, card))
            failures += outcome.microseconds is None
    _compact(path, card)
    return failures
