"""The entry of formulas in the table of operators. Precast itself writes their tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from precast_build.core.errors import BuildError
from precast_build.core.program import Module, Program
from precast_build.core.record import Record
from precast_build.operators.fixed.kinds import PortableRequest, fixed_variant
from precast_build.operators.formula import cuda
from precast_build.operators.formula.formula import KIND, Formula
from precast_build.operators.formula.reading import read_formula
from precast_build.operators.interface import Operator, Request, Table
from precast_build.operators.variant import Call, Script, Variant
from precast_build.spec.dtypes import OPERAND_BYTES
from precast_build.spec.expression import Expression
from precast_build.spec.signature import Signature
from precast_build.targets.cpu.architectures import InstructionSet
from precast_build.targets.cuda.architectures import Architecture


@dataclass(frozen=True)
class CudaProgram(Program):
    formula: Formula

    # A formula has no other schedule, so a slow kernel is better than none.
    spill_allowance = 2**16

    @property
    def name(self) -> str:
        return f"formula_{self.formula.name}"

    def recipe(self) -> str:
        return self.formula.text

    def emit(self) -> Module:
        return cuda.emit(self.name, self.formula)


@dataclass(frozen=True)
class CpuProgram(Program):
    formula: Formula
    instructions: InstructionSet

    @property
    def name(self) -> str:
        return f"{self.instructions.name}_formula_{self.formula.name}"

    def recipe(self) -> str:
        return f"{self.instructions} {self.formula.text}"

    def emit(self) -> Module:
        from precast_build.operators.formula import cpu
        from precast_build.targets.cpu import ir

        return ir.build(
            self.name, self.instructions, lambda kernel: cpu.write(kernel, self.formula)
        )


@dataclass(frozen=True)
class FormulaTable(Table, PortableRequest):
    formula: Formula
    keys: dict[str, Any] = field(compare=False, repr=False)

    @property
    def operator(self) -> str:
        return KIND

    @property
    def attributes(self) -> dict[str, Any]:
        return {"name": self.formula.name}

    def requests(self) -> list[Request]:
        return [self]

    def written(self) -> dict[str, Any]:
        return self.keys

    def checks(self) -> dict[str, Any]:
        """Only the backend's formulas list cases. A model's may need other kernels' results."""
        if "cases" not in self.keys:
            return {}
        return {key: self.keys[key] for key in ("axes", "windows", "steps")}

    def pooled(self, others: Sequence[Any]) -> Request:
        if others:
            raise BuildError(f"operator: two formulas are named {self.formula.name}; rename one")
        return self

    def signature(self) -> Signature:
        return self.formula.signature()

    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        run, misalignment = cuda.shares_of(self.formula).run, Expression("0")
        for operand in self.signature().operands:
            alignment = min(run * OPERAND_BYTES[operand.dtype], cuda.WIDEST_BYTES)
            misalignment += Expression(operand.name) % alignment
        script = Script((Call(CudaProgram(self.formula), launch=0),))
        needs = f"arrays that start at multiples of {cuda.WIDEST_BYTES} bytes"
        return [fixed_variant(KIND, script, misalignment, needs)]

    def cpu_variants(self, instructions: InstructionSet) -> Sequence[Variant]:
        call = Call(CpuProgram(self.formula, instructions), launch=0)
        return [fixed_variant(KIND, Script((call,), dependent="0"))]


class FormulaOperator(Operator):
    name, group = KIND, "routines"

    def read_table(self, written: dict[str, object], key: str) -> FormulaTable:
        return FormulaTable(read_formula(written, key), written)

    def request_for(self, record: Record) -> Request:
        raise BuildError("a formula has nothing to tune, and so no records")


OPERATORS = (FormulaOperator(),)
