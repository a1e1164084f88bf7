"""The tuning database: `<gpu>/<format>.jsonl`, one line for each winner, sorted."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from precast_build.errors import BuildError
from precast_build.files import write_atomically

FORMAT_VERSION = 1
DEFAULT_DATABASE = Path(__file__).parent.parent / "tuning"


@dataclass(frozen=True, order=True)
class Record:
    gpu: str
    architecture: str
    compiler: str
    format: str
    n: int
    k: int
    m: int
    processors: int
    schedule: str
    split: int
    microseconds: float
    source: str  # the hash of the CUDA source and launch facts that were measured

    @property
    def place(self) -> tuple[str, str, str, str, int, int, int]:
        """A database holds one record for each."""
        return self.gpu, self.architecture, self.compiler, self.format, self.n, self.k, self.m


_JSON_TYPES = {"str": (str,), "int": (int,), "float": (int, float)}


def read_database(folder: Path) -> list[Record]:
    return [record for path in sorted(folder.glob("*/*.jsonl")) for record in _read_file(path)]


def _read_file(path: Path) -> list[Record]:
    records = []
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    for number, line in enumerate(text.splitlines(), 1):
        try:
            records += [parse_record(json.loads(line))] if line.strip() else []
        except ValueError as error:
            raise BuildError(f"{path}, line {number}: {error}; restore or delete it") from None
    return records


def parse_record(values: object) -> Record:
    if not isinstance(values, dict):
        raise ValueError("this is not a JSON object")
    if (version := values.get("version")) != FORMAT_VERSION:
        raise ValueError(
            f"the record has version {version!r}, and this release reads version {FORMAT_VERSION} "
            "(a later precast-build may read it)"
        )
    for item in fields(Record):
        if type(values.get(item.name)) not in _JSON_TYPES[str(item.type)]:
            raise ValueError(f"`{item.name}` must be of type {item.type}")
    return Record(**{item.name: values[item.name] for item in fields(Record)})


def update_database(folder: Path, winners: Iterable[Record]) -> None:
    """Replaces the winners' places and keeps every other record."""
    by_file: dict[Path, list[Record]] = defaultdict(list)
    for record in winners:
        gpu = re.sub(r"[^a-z0-9]+", "-", record.gpu.lower()).strip("-") or "unnamed"
        by_file[folder / gpu / f"{record.format}.jsonl"].append(record)
    for path, new in by_file.items():
        old = _read_file(path) if path.exists() else []
        merged = sorted({record.place: record for record in old + new}.values())
        lines = (json.dumps({"version": FORMAT_VERSION} | asdict(record)) for record in merged)
        write_atomically(path, "".join(f"{line}\n" for line in lines).encode())
