"""The table of the operators that are checked and measured, in the order in which they run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from precast import _driver
from precast._bench.cpu.functions import CpuFunctionExaminer
from precast._bench.cpu.matmul import CpuMatmulExaminer
from precast._bench.custom.examiner import CustomExaminer
from precast._bench.decoder.checker import DecoderChecker
from precast._bench.examiner import Checker, Examiner
from precast._bench.matmul.examiner import MatmulExaminer
from precast._bench.model_kernels.checker import ModelKernelChecker
from precast._bench.moe.examiner import ExpertsExaminer
from precast._bench.routines.examiner import RoutineExaminer
from precast._packs.pack import Pack

CHECKERS: tuple[type[Checker[Any]], ...] = (
    MatmulExaminer,
    ExpertsExaminer,
    DecoderChecker,
    RoutineExaminer,
    ModelKernelChecker,
    CustomExaminer,
)
EXAMINERS = tuple(kind for kind in CHECKERS if issubclass(kind, Examiner))
_CPU_EXAMINERS = (CpuMatmulExaminer, CpuFunctionExaminer)


def checkers_of(pack: Pack, device: _driver.Device) -> list[Checker[Any]]:
    return [kind(pack, device) for kind in CHECKERS]


def examiners_of(pack: Pack, device: _driver.Device | None) -> list[Examiner[Any]]:
    """None stands for the CPU."""
    if device is None:
        return [kind(pack) for kind in _CPU_EXAMINERS]
    return [kind(pack, device) for kind in EXAMINERS]


def arguments_of(checker: Checker[Any]) -> list[str]:
    """The words of a worker's command from which `checker_from` makes the same one."""
    return [checker.name, str(checker.pack.path or ""), checker.device_word]


def checker_from(name: str, pack_path: str, ordinal: str) -> Checker[Any]:
    pack = Pack(Path(pack_path) if pack_path else None)
    if ordinal == "cpu":
        return next(item for item in examiners_of(pack, None) if item.name == name)
    (kind,) = (kind for kind in CHECKERS if kind.name == name)
    return kind(pack, _driver.device(int(ordinal)))


def examiner_from(name: str, pack_path: str, ordinal: str) -> Examiner[Any]:
    examiner = checker_from(name, pack_path, ordinal)
    assert isinstance(examiner, Examiner)  # No other has candidates.
    return examiner
