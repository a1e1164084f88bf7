"""The CPU's programs, as plain data. TVM is imported only to emit one."""

from __future__ import annotations

from dataclasses import dataclass

from precast_build.core.program import Module, Program
from precast_build.operators.cpu.formats import Format, Staging
from precast_build.operators.cpu.schedules import Schedule
from precast_build.spec import cpu
from precast_build.targets.cpu.architectures import InstructionSet


@dataclass(frozen=True)
class StagingProgram(Program):
    instructions: InstructionSet
    staging: Staging

    @property
    def name(self) -> str:
        return f"{self.instructions.name}_stage_{self.staging.arithmetic}_parts{self.staging.parts}"

    def emit(self) -> Module:
        from precast_build.operators.cpu import staging
        from precast_build.targets.cpu import ir

        return ir.build(self.name, self.instructions, lambda k: staging.write(k, self.staging))


@dataclass(frozen=True)
class ProductProgram(Program):
    format: Format
    schedule: Schedule

    @property
    def name(self) -> str:
        format = self.format
        words = format.instructions.name, "matmul", format.coding, format.inputs, self.schedule.name
        return "_".join(words)

    def emit(self) -> Module:
        from precast_build.operators.cpu import product
        from precast_build.targets.cpu import ir

        return ir.build(
            self.name,
            self.format.instructions,
            lambda k: product.write(k, self.format, self.schedule),
        )


@dataclass(frozen=True)
class PlainProgram(Program):
    """The one kernel of an operator that has no attributes."""

    instructions: InstructionSet
    operator: str

    @property
    def name(self) -> str:
        return self.instructions.name + self.operator.removeprefix("_cpu")

    def emit(self) -> Module:
        from precast_build.operators.cpu import attention, experts, norms
        from precast_build.targets.cpu import ir

        writers = {
            cpu.SORT: experts.sort,
            cpu.ACTIVATE: experts.activate,
            cpu.COMBINE: experts.combine,
            cpu.NORM: norms.rms_norm,
            cpu.ROPE: norms.rope,
            cpu.PLACE: attention.place_queries,
            cpu.ATTEND: attention.attend,
        }
        return ir.build(self.name, self.instructions, writers[self.operator])
