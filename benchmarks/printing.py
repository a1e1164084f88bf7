"""Prints the reports' tables, as Markdown, and their failures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from records import Outcome

MISSING = "-"


def print_table(title: str, header: Iterable[object], rows: dict[str, Sequence[object]]) -> None:
    columns = [title, *map(str, header)]
    print("", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", sep="\n")
    for name, values in rows.items():
        texts = (f"{value:.2f}" if isinstance(value, float) else str(value) for value in values)
        print(f"| {name} | {' | '.join(texts)} |")


def print_failures(outcomes: Iterable[Outcome]) -> None:
    """The first of each contender in each format."""
    reasons = defaultdict(list)
    for case, microseconds, failure in outcomes:
        if microseconds is None:
            reasons[case.peer, case.format].append((case, failure))
    for (peer, format), found in reasons.items():
        first, failure = found[0]
        print(f"FAILED: {peer}, {format}, {len(found)} cases from {first.place}: {failure}")
