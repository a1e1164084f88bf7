"""From the results of `precast measure` to one winner for each problem."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from precast_build.errors import BuildError
from precast_build.problem import FORMATS
from precast_build.tune.database import AnyRecord, Record, parse_record, sort_key

# Every kernel costs build time, so one that wins elsewhere is preferred when it is this close.
TIE = 1.015


def read_results(paths: Iterable[Path]) -> tuple[list[AnyRecord], int]:
    """The candidates that were right and timed, and the number that were rejected."""
    timed, rejected = [], set()
    for path in paths:
        *lines, _unfinished = path.read_text(errors="replace").split("\n")
        for number, line in enumerate(lines, 1):
            try:
                values = json.loads(line)
                failed = isinstance(values, dict) and "error" in values
                record = parse_record(values | {"microseconds": 0} if failed else values)
                if isinstance(record, Record) and record.format not in FORMATS:
                    raise ValueError(f"the format {record.format!r} is unknown")
            except ValueError as error:
                raise BuildError(
                    f"{path}, line {number}: {error}; pass files from `precast measure`"
                ) from None
            if failed:
                rejected.add(_candidate(record))
            else:
                timed.append(record)
    # One failure anywhere outweighs a good run elsewhere.
    return [record for record in timed if _candidate(record) not in rejected], len(rejected)


def _candidate(record: AnyRecord) -> tuple[object, ...]:
    return (*record.place, *record.candidate)


def pick_winners(timed: Sequence[AnyRecord]) -> list[AnyRecord]:
    """Covers the problems with few kernels. The order of the results does not matter."""
    by_place = defaultdict(list)
    for record in timed:
        by_place[record.place].append(record)
    contenders = []
    for records in by_place.values():
        records.sort(key=lambda record: (record.microseconds, record))
        contenders.append([r for r in records if r.microseconds <= records[0].microseconds * TIE])

    def kernel(record: AnyRecord) -> tuple[str, str]:
        return record.architecture, record.source

    kept = {kernel(close[0]) for close in contenders if len(set(map(kernel, close))) == 1}
    while uncovered := [close for close in contenders if kept.isdisjoint(map(kernel, close))]:
        votes = Counter(name for close in uncovered for name in set(map(kernel, close)))
        kept.add(max(sorted(votes), key=votes.__getitem__))
    return sorted(
        (next(r for r in close if kernel(r) in kept) for close in contenders), key=sort_key
    )
