"""The programs of the two operators."""

from __future__ import annotations

from dataclasses import dataclass

from precast_build.core.errors import SlowCodeError
from precast_build.core.program import Module, Program
from precast_build.operators.matmul.problem import Format
from precast_build.operators.matmul.schedule import Schedule
from precast_build.operators.matmul.support import support

RUN = 8  # the results of one thread of the activation
ANYHOW, IN_RUNS, ALTERNATING = range(3)  # how its gate and up lie


@dataclass(frozen=True)
class Activation(Program):
    """It serves both 16-bit types."""

    allows_stack = False

    @property
    def name(self) -> str:
        return "gated_activation"

    def emit(self) -> Module:
        from precast_build.operators.gated.activation import activation
        from precast_build.targets.cuda.lowering import lower

        return lower(self.name, activation())


@dataclass(frozen=True)
class GatedMatmul(Program):
    format: Format
    schedule: Schedule

    excusable_error = SlowCodeError  # Any other is a fault in the template.
    allows_stack = False

    @property
    def name(self) -> str:
        return f"gated_matmul_{self.format.name}_{self.schedule.name}"

    def emit(self) -> Module:
        from precast_build.operators.gated.matmul import gated_matmul
        from precast_build.targets.cuda.lowering import lower

        return lower(self.name, gated_matmul(self.format, self.schedule))

    def required_instruction(self, module: Module, target_name: str) -> str | None:
        return support(self.format, target_name).instructions[self.schedule.instruction]
