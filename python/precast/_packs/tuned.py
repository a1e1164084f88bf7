"""The files in which `precast tune` keeps its results. docs/tuning.md has the rules.

A file belongs to one build of one pack on one model of GPU. Its lines are those of
`precast measure`, so `precast-build merge` reads it.
"""

from __future__ import annotations

import functools
import json
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from precast._driver import Device
from precast._spec import experts, json_lines
from precast._spec.capabilities import runs_on
from precast._spec.files import write_atomically
from precast._spec.operator_table import Operator

if TYPE_CHECKING:
    from precast._packs.pack import Pack

FOLDER_VARIABLE = "PRECAST_TUNING_DIR"
FORMAT_VERSION = 1
LAYER_SIZES = ("hidden", "inner", "experts", "top_k", "gated")  # of experts
_FILE_NAME = re.compile(r"(?P<owner>[a-z0-9-]*-\d+sm\.[a-z0-9-]*)\.[0-9a-f]{8}\.jsonl")
_MOST_BYTES = 2**26  # A model takes about 2**15.

Line = dict[str, Any]


class Subject(NamedTuple):
    """What a set of competing kernels computes."""

    architecture: str
    format: str
    dtype: str | None  # of the experts' x, or None for the matmul


class Problem(NamedTuple):
    subject: Subject
    shape: tuple[int, ...]  # N and K, or the experts' `LAYER_SIZES`
    batch: int  # M, or the experts' tokens

    @classmethod
    def of(cls, line: Line) -> Problem:
        if "routine" not in line:
            subject = Subject(line["architecture"], line["format"], None)
            return cls(subject, (line["n"], line["k"]), line["m"])
        routine, case = line["routine"], line["case"]
        subject = Subject(line["architecture"], routine["format"], routine["dtype"])
        return cls(subject, tuple(case[name] for name in LAYER_SIZES), case["tokens"])


class Kernel(NamedTuple):
    subject: Subject
    name: str  # of a schedule, or of the experts' variant

    @classmethod
    def of(cls, line: Line) -> Kernel:
        return cls(Problem.of(line).subject, line["variant" if "routine" in line else "schedule"])

    @property
    def schedules(self) -> set[str]:
        """A variant of experts is named as in `sorted_FIRST_then_SECOND`."""
        if self.subject.dtype is None:
            return {self.name}
        return set(self.name.partition("_")[2].split("_then_"))


def subject_of(row: Operator) -> Subject:
    """For a row of experts."""
    attributes = json.loads(row.recorded_as)
    return Subject(row.architecture, attributes["format"], attributes["dtype"])


def tuning_folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen).absolute()
    data = Path(os.environ.get("XDG_DATA_HOME", ""))
    if not data.is_absolute():
        # Path.expanduser raises for a user without a home, who then gets one that cannot exist.
        data = Path(os.path.expanduser("~/.local/share"))  # noqa: PTH111
    return (data if data.is_absolute() else Path(os.devnull)) / "precast" / "tuning"


def stored_files(folder: Path) -> dict[Path, str]:
    """Each file of results, with the part of its name that all builds of its pack share."""
    if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises if a parent is closed
        return {}
    names = ((path, _FILE_NAME.fullmatch(path.name)) for path in sorted(folder.iterdir()))
    return {path: name["owner"] for path, name in names if name}


def failures_in(path: Path) -> list[str]:
    return [line for line in _lines_in(path) or () if '"error"' in line]


def _lines_in(path: Path) -> list[str] | None:
    """None if it cannot be a file of results."""
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return None
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    return [line for _, line in json_lines.numbered(text.split("\n"))]


class Results:
    """The winner of each problem, and a failure of each kernel that had one."""

    def __init__(self, pack: Pack, device: Device) -> None:
        self.pack, self.device = pack, device
        self._gpu = f"{_plain(device.name)}-{device.processors}sm."
        self.owner = self._gpu + _plain(pack.name)
        self.path = tuning_folder() / f"{self.owner}.{pack.native.checksum():08x}.jsonl"
        self.winners: dict[Problem, Line] = {}
        self.failures: dict[Kernel, Line] = {}

    @functools.cached_property
    def setting(self) -> Line:
        """The fields that all its lines share."""
        return {
            "version": FORMAT_VERSION,
            "gpu": self.device.name,
            "processors": self.device.processors,
            "compiler": self.pack.description["cuda"],
        }

    def add(self, line: Line) -> None:
        """A kernel that has failed anywhere wins nowhere."""
        kernel = Kernel.of(line)
        if "error" in line:
            self.failures[kernel] = line
            winners = self.winners.items()
            self.winners = {
                key: item for key, item in winners if not self.rules_out(Kernel.of(item))
            }
        elif not self.rules_out(kernel):
            self.winners[Problem.of(line)] = line

    def rules_out(self, kernel: Kernel) -> bool:
        """Either product may be why a variant of experts has failed, so no other may use them."""
        alike = (failed for failed in self.failures if failed.subject == kernel.subject)
        return any(failed.schedules & kernel.schedules for failed in alike)

    def read(self) -> str | None:
        """Adds the file's sound lines. If it leaves anything out, it says what."""
        if (lines := _lines_in(self.path)) is None:
            return f"{self.path} is not a file of results"
        left_out = 0
        for line in lines:
            if (values := self._parse(line)) is None:
                left_out += 1
            else:
                self.add(values)
        if not left_out:
            return None
        return f"{self.path} has damaged lines, or lines of other kernels or GPUs ({left_out})"

    def adopt_failures(self) -> None:
        """A kernel is as wrong in this pack as in another, or in an earlier build of this one."""
        for path, owner in stored_files(self.path.parent).items():
            if path != self.path and owner.startswith(self._gpu):
                for line in failures_in(path):
                    if (values := self._parse(line)) and "error" in values:
                        self.add(values)

    def save(self) -> None:
        lines = (json.dumps(line) for line in (*self.winners.values(), *self.failures.values()))
        write_atomically(self.path, "".join(f"{line}\n" for line in sorted(lines)).encode())

    def _parse(self, text: str) -> Line | None:
        """The line, if it is whole, and is about this very kernel, compiler and GPU."""
        try:
            line: Line = json_lines.parse(text)
            kernel = Kernel.of(line)
            is_current = line["source"] == self._sources(kernel.subject)[kernel.name]
            is_sound = is_current and line.items() >= self.setting.items() and _has_sizes(line)
            has_outcome = "error" in line or 0 < line["microseconds"] < math.inf
        except (ValueError, LookupError, TypeError):
            return None
        return line if is_sound and has_outcome else None

    def _sources(self, subject: Subject) -> dict[str, str]:
        """The hash of each of the subject's kernels. Only a line of experts reads their rows."""
        return (self._matmul_sources if subject.dtype is None else self._expert_sources)[subject]

    @functools.cached_property
    def _matmul_sources(self) -> dict[Subject, dict[str, str]]:
        return {
            Subject(family["architecture"], family["format"], None): family.get("sources", {})
            for family in self.pack.description["families"]
        }

    @functools.cached_property
    def _expert_sources(self) -> dict[Subject, dict[str, str]]:
        return {
            subject_of(row): {variant.name: variant.source_hash for variant in row.variants}
            for row in self.pack.operators
            if row.signature.kind == experts.KIND
            and runs_on(row.capability, row.is_exact, self.device.capability)
        }


def results_in_use(pack: Pack, device: Device) -> Results:
    """Whatever is wrong with the files gets a warning, and stops nothing."""
    results = Results(pack, device)
    try:
        stored = stored_files(results.path.parent)
        if results.path in stored:
            if fault := results.read():
                _warn(f"{fault}: run `precast tune` again, or `precast tune --clear`")
        elif results.owner in stored.values():
            _warn(
                f"{device.name} was tuned with another build of {pack.label}, so those winners "
                "are not used: run `precast tune` again, or `precast tune --clear`"
            )
        results.adopt_failures()
    except OSError as error:
        _warn(f"cannot read what `precast tune` found ({error}): check the permissions")
    return results


def _has_sizes(line: Line) -> bool:
    if "routine" not in line:
        sizes = [line[name] for name in ("n", "k", "m", "split")]
    elif line["case"].keys() == {"tokens", *LAYER_SIZES} and line["routine"]["dtype"] is not None:
        sizes = list(line["case"].values())
    else:
        return False
    return all(type(size) is int and 0 < size < 2**31 for size in sizes)


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:100]


def _warn(message: str) -> None:
    import logging  # here, to keep `import precast` quick

    logging.getLogger("precast").warning("%s", message)
