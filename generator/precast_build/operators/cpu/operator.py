"""The entry of the CPU's kernels in the table of operators. Its table has only a `kind`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from precast_build.core.program import Hardware
from precast_build.core.record import Record
from precast_build.operators.case import Case
from precast_build.operators.cpu import signatures
from precast_build.operators.cpu.formats import Format, formats_of
from precast_build.operators.cpu.programs import PlainProgram, ProductProgram, StagingProgram
from precast_build.operators.fixed.kinds import FixedOperator, FixedRequest, fixed_variant
from precast_build.operators.interface import AnySearch, Caption, Failures
from precast_build.operators.variant import Call, Script, Variant
from precast_build.spec import cpu
from precast_build.spec.expression import Expression
from precast_build.spec.signature import Signature
from precast_build.targets.cpu.architectures import INSTRUCTION_SETS, InstructionSet
from precast_build.targets.cuda.architectures import Architecture


@dataclass(frozen=True)
class CpuRequest(FixedRequest):
    own_signature: Signature

    @property
    def runs_on_cpu(self) -> bool:
        return True

    def signature(self) -> Signature:
        return self.own_signature

    @property
    def attributes(self) -> dict[str, Any]:
        return {"name": self.own_signature.name} | super().attributes

    def runs_on(self, architecture: Architecture) -> bool:
        return False

    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        return ()

    def cpu_search(self, instructions: Hardware, failures: Failures) -> AnySearch:
        return _Search(self, instructions, failures)


class _Search(AnySearch):
    request: CpuRequest
    architecture: InstructionSet

    def offered(self, case: Case) -> Sequence[Variant]:
        return self.untuned()

    def untuned(self) -> Sequence[Variant]:
        signature = self.request.signature()
        if signature.name != cpu.MATMUL:
            call = Call(PlainProgram(self.architecture, signature.name), launch=0)
            return [fixed_variant(call.program.name, Script((call,), dependent="0"))]
        attributes = signature.attribute_values()
        format = Format(self.architecture, attributes["coding"], attributes["inputs"])
        return [_matmul(format)] if format in formats_of(self.architecture) else []


def _matmul(format: Format) -> Variant:
    product = ProductProgram(format)
    calls = Call(StagingProgram(format.instructions, format.staging), 0), Call(product, 0)
    # The last tile of tokens may read entries beyond the last row's.
    entries = Expression("runs") * Expression("rows") + format.tile[0]
    scratch = entries * format.staging.entry_bytes(Expression("run"))
    return fixed_variant(product.name, Script(calls, str(scratch), dependent="0"))


class CpuOperator(FixedOperator):
    name = cpu.KIND
    axes = ()

    def caption(self, record: Record) -> Caption:
        name = str(json.loads(record.attributes).get("name")).removeprefix("_cpu_")
        return Caption(f"{name} on the CPU", "", record.variant)

    def requests_of(self, *values: Any) -> Sequence[FixedRequest]:
        formats = (format for item in INSTRUCTION_SETS.values() for format in formats_of(item))
        matmuls = (signatures.matmul(format.coding, format.inputs) for format in formats)
        return [CpuRequest(item) for item in (*dict.fromkeys(matmuls), *signatures.OTHERS)]


OPERATORS = (CpuOperator(),)
