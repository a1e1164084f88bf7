"""The tuning database: a folder for each model of device, with its winners as sorted lines."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from precast_build.core.errors import BuildError
from precast_build.core.outputs import locked
from precast_build.core.record import Record, as_line, parse_record, sort_key
from precast_build.spec import json_lines
from precast_build.spec.files import write_atomically

DEFAULT_DATABASE = Path(__file__).parent.parent / "tuning"
_WITHDRAWN = "withdrawn.txt"  # the shipped records that failed where this database was measured
REJECTED = "rejected.txt"  # the variants of users' own kernels that failed their last check


def database_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/*.jsonl"))


def all_files(folder: Path) -> list[Path]:
    """Every file that reading the folder's records may open."""
    return [*database_files(folder), folder / _WITHDRAWN, folder / REJECTED]


def read_database(folder: Path) -> list[Record]:
    return [record for path in database_files(folder) for record in _read_file(path)]


def read_withdrawn(folder: Path) -> list[Record]:
    """The shipped records that do not count beneath this database's."""
    return _read_file(folder / _WITHDRAWN)


def read_rejected(folder: Path) -> list[Record]:
    return _read_file(folder / REJECTED)


def _read_file(path: Path) -> list[Record]:
    records, place = [], str(path)
    try:
        lines = json_lines.read_lines(path) if path.exists() else []
        for number, line in json_lines.numbered(lines):
            place = f"{path}, line {number}"
            records.append(parse_record(json_lines.parse(line)))
    except ValueError as error:
        raise BuildError(f"{place}: {error}; restore or delete it") from None
    return records


def update_database(
    folder: Path, winners: Iterable[Record], failed: Collection[Record] = ()
) -> int:
    """Replaces the winners' places, removes the records that failed, and keeps every other record.

    Gives the number of records that it removed.
    """
    failed_verdicts, removed = {record.verdict for record in failed}, 0
    new: dict[Path, list[Record]] = defaultdict(list)
    for record in winners:
        new[folder / _file_of(record)].append(record)
    suspects = {folder / name for name in map(_file_of, failed)}
    if not new and not any(path.exists() for path in suspects):
        return 0
    with locked(folder):
        # All are read first, so that a damaged file stops the merge before anything changes.
        stored = {path: _read_file(path) for path in sorted({*new, *suspects})}
        for path, old in stored.items():
            kept = [record for record in old if record.verdict not in failed_verdicts]
            removed += len(old) - len(kept)
            if new[path] or kept != old:
                _write_file(path, {record.place: record for record in kept + new[path]}.values())
    return removed


def withdraw_shipped(folder: Path, failed: Collection[Record]) -> int:
    """Notes in `folder` the shipped records whose variants failed, and gives their number."""
    failed_verdicts = {record.verdict for record in failed}
    names = set(map(_file_of, failed))
    shipped = (record for name in names for record in _read_file(DEFAULT_DATABASE / name))
    withdrawn = {record for record in shipped if record.verdict in failed_verdicts}
    if withdrawn:
        with locked(folder):
            _write_file(folder / _WITHDRAWN, withdrawn.union(read_withdrawn(folder)))
    return len(withdrawn)


def update_rejected(folder: Path, failed: Collection[Record], passed: Iterable[Record]) -> None:
    """Notes the variants that failed, and forgets the failures of those that have now passed."""
    if not failed and not (folder / REJECTED).exists():
        return
    cleared = {_trial(record) for record in passed}
    with locked(folder):
        kept = [record for record in read_rejected(folder) if _trial(record) not in cleared]
        if latest := {_trial(record): record for record in (*kept, *failed)}:
            _write_file(folder / REJECTED, latest.values())
        else:
            (folder / REJECTED).unlink(missing_ok=True)


def _trial(record: Record) -> tuple[str, ...]:
    return record.architecture, record.operator, record.attributes, record.case, record.variant


def _file_of(record: Record) -> Path:
    """Records with a format are many, so each format has a file. The others share one."""
    device = re.sub(r"[^a-z0-9]+", "-", record.device.lower()).strip("-") or "unnamed"
    format = json.loads(record.attributes).get("format", "routines")
    return Path(device, re.sub(r"\W", "-", str(format)) + ".jsonl")


def _write_file(path: Path, records: Iterable[Record]) -> None:
    write_atomically(path, "".join(map(as_line, sorted(records, key=sort_key))).encode())
