"""The layers and loads that are timed, and who races Precast in each cell."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import records
from records import ExpertsCase


class Shape(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int
    is_oss: bool = False  # It has biases, and a clamped SwiGLU whose gate and up rows alternate.


class Load(NamedTuple):
    tokens: int
    routing: str = "uniform"  # or "skewed"

    def __str__(self) -> str:
        return str(self.tokens) if self.routing == "uniform" else f"{self.tokens}, {self.routing}"


LAYERS = {
    "qwen3": Shape(2048, 768, 128, 8),  # Qwen3-30B-A3B
    "gpt_oss": Shape(2880, 2880, 32, 4, is_oss=True),  # gpt-oss-20B
    "mixtral": Shape(4096, 14336, 8, 2),  # Mixtral 8x7B
    "deepseek": Shape(7168, 256, 256, 8),  # one of DeepSeek-V3's eight tensor-parallel ranks
}
LOADS = [*map(Load, (1, 16, 64, 256, 1024, 4096)), Load(256, "skewed")]
PEERS = {
    "w4a16": ("humming", "humming_grouped", "marlin"),
    "mxfp4": ("humming", "humming_grouped", "triton_kernels", "marlin"),
    "fp8_block": ("humming", "humming_grouped", "triton", "deepgemm"),
    "bf16": ("triton", "triton_kernels"),
}
# Marlin is the fastest in no cell, and the driver takes a minute to compile its PTX.
USUAL_CONTENDERS = ["precast", "humming", "humming_grouped", "triton", "triton_kernels", "deepgemm"]
FLOOR = "floor"  # stands in the results like a contender

# The peers' times on an H100. They only say who is worth waiting for.
SURVEY = Path(__file__).with_name("survey.csv")


def load_of(case: ExpertsCase) -> Load:
    return Load(case.tokens, case.routing)


@functools.cache
def _surveyed() -> dict[ExpertsCase, float]:
    return {case: time for case, time, _ in records.read(SURVEY, ExpertsCase)}


def surveyed_winner(format: str, layer: str, load: Load) -> str:
    cases = (ExpertsCase(peer, format, layer, *load) for peer in PEERS[format])
    return min(cases, key=lambda case: _surveyed().get(case, math.inf)).peer


def percent_behind(case: ExpertsCase) -> float:
    """How much longer the case's peer took in the survey than the fastest peer did.

    If the survey lacks the case, the one with uniform routing counts. Without that it is infinite.
    """
    times = _surveyed()
    if case not in times:
        case = case._replace(routing="uniform")
    best = times[case._replace(peer=surveyed_winner(case.format, case.layer, load_of(case)))]
    return 100 * (times.get(case, math.inf) / best - 1)


def _enters(case: ExpertsCase, within: float) -> bool:
    if case.peer == "precast":
        return True
    if case.peer == "deepgemm" and LAYERS[case.layer].is_oss:  # It has no biases.
        return False
    return percent_behind(case) <= within


def heats(
    contenders: Collection[str], formats: Collection[str], layers: Sequence[str], within: float
) -> list[list[ExpertsCase]]:
    """The cases of each format and layer. A peer skips those where it was further behind."""
    found = []
    for format in (format for format in PEERS if format in formats):
        names = [name for name in ("precast", *PEERS[format]) if name in contenders]
        for layer in layers:
            cases = (ExpertsCase(name, format, layer, *load) for load in LOADS for name in names)
            found.append([case for case in cases if _enters(case, within)])
    return [heat for heat in found if heat]
