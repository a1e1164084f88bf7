"""What the examiners of the CPU's kernels share."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from precast._bench.examiner import Candidate, Timer
from precast._bench.rows import RowExaminer
from precast._packs.cpu import allowed_instruction_sets, processor_name, supported_instruction_sets
from precast._packs.operators import PackedOperator, all_operators
from precast._packs.pack import Pack
from precast._spec.errors import UnsupportedError

_LEAST_CALLS, _LEAST_SECONDS = 3, 0.02  # in one turn of a timer


class CpuExaminer(RowExaminer):
    def __init__(self, pack: Pack) -> None:
        self.pack = pack

    @property
    def device_word(self) -> str:
        return "cpu"

    def setting(self) -> Candidate:
        (instructions,) = self.pack.description["instruction_sets"]
        compiler = self.pack.description["tvm"]
        own = {"gpu": processor_name(), "processors": 1}
        return own | {"architecture": instructions, "compiler": compiler}

    def subjects(self, formats: Sequence[str]) -> list[tuple[str, PackedOperator]]:
        own = filter(self.examines, all_operators(self.pack))
        rows = (item for item in own if item.row.architecture in allowed_instruction_sets())
        return [(f"{self.title(item)} for {item.row.architecture}", item) for item in rows]

    def refuse_unmeasurable(self) -> None:
        supported = supported_instruction_sets()
        if (instructions := self.setting()["architecture"]) not in supported:
            raise UnsupportedError(
                f"the candidates are for {instructions}, and this processor runs "
                f"{', '.join(supported) or 'no kernels'}: measure them on one that has it"
            )


def timer_of(run: Callable[[], object]) -> Timer:
    """The fastest call of a turn counts, since other programs may share the cores."""

    def microseconds() -> float:
        times, total = list[float](), 0.0
        while len(times) < _LEAST_CALLS or total < _LEAST_SECONDS:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
            total += times[-1]
        return min(times) * 1e6

    return microseconds
