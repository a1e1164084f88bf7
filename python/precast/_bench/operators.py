"""The table of the operators that are checked and measured, in the order in which they run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from precast import _driver
from precast._bench.custom.examiner import CustomExaminer
from precast._bench.examiner import Examiner
from precast._bench.matmul.examiner import MatmulExaminer
from precast._bench.moe.examiner import ExpertsExaminer
from precast._bench.routines.examiner import RoutineExaminer
from precast._packs.pack import Pack

EXAMINERS: tuple[type[Examiner[Any]], ...] = (
    MatmulExaminer,
    ExpertsExaminer,
    RoutineExaminer,
    CustomExaminer,
)


def examiners_of(pack: Pack, device: _driver.Device) -> list[Examiner[Any]]:
    return [kind(pack, device) for kind in EXAMINERS]


def arguments_of(examiner: Examiner[Any]) -> list[str]:
    """The words of a worker's command from which `examiner_from` makes the same examiner."""
    return [examiner.name, str(examiner.pack.path or ""), str(examiner.device.ordinal)]


def examiner_from(name: str, pack_path: str, ordinal: str) -> Examiner[Any]:
    (kind,) = (kind for kind in EXAMINERS if kind.name == name)
    return kind(Pack(Path(pack_path) if pack_path else None), _driver.device(int(ordinal)))
