"""Names for everything that can be compiled. A name spells out the format and the schedule."""

from __future__ import annotations

from dataclasses import dataclass

from precast_build.errors import BuildError
from precast_build.kernels.schedule import Schedule
from precast_build.problem import ACTIVATIONS, FORMATS, Format


@dataclass(frozen=True)
class Kernel:
    role: str  # matmul, or one of the helpers below
    format: Format | None = None
    schedule: Schedule | None = None
    activation: str | None = None

    @property
    def name(self) -> str:
        parts = (self.role, self.format and self.format.name, self.activation)
        prefix = "_".join(part for part in parts if part)
        return f"{prefix}_{self.schedule.name}" if self.schedule else prefix

    @property
    def matrix_instruction(self) -> str | None:
        """The machine instruction that the compiled kernel must contain."""
        if self.schedule is None:
            return None
        return "HGMMA" if self.schedule.template == "wgmma" else "HMMA"


GATHER = Kernel("gather")


def matmul(format: Format, schedule: Schedule) -> Kernel:
    return Kernel("matmul", format.kernel_format, schedule)


def preparation(format: Format) -> list[Kernel]:
    """The launches of `prepare`, in order."""
    return [Kernel(role, format.kernel_format) for role in ("prepare_rows", "prepare_blocks")]


def compare(activation: str) -> Kernel:
    return Kernel("compare", activation=activation)


def parse(name: str) -> Kernel:
    helpers = [GATHER, *map(compare, ACTIVATIONS)]
    for format in FORMATS.values():
        helpers += preparation(format)
        if name.startswith(prefix := f"matmul_{format.name}_"):
            return matmul(format, Schedule.parse(name.removeprefix(prefix)))
    for helper in helpers:
        if helper.name == name:
            return helper
    raise BuildError(f"there is no kernel {name!r}; `precast-build emit --list` shows the names")
