"""What every request for one of the CPU's built-in operators has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from precast_build.core.program import Hardware
from precast_build.operators.case import Case
from precast_build.operators.cpu import key_parts, signatures
from precast_build.operators.cpu.programs import PlainProgram
from precast_build.operators.fixed.kinds import FixedRequest, fixed_variant
from precast_build.operators.interface import AnySearch, Failures
from precast_build.operators.variant import Call, Script, Variant
from precast_build.spec.signature import Signature
from precast_build.targets.cpu.architectures import InstructionSet
from precast_build.targets.cuda.architectures import Architecture


@dataclass(frozen=True)
class CpuRequest(FixedRequest):
    """Unless a subclass says otherwise, it has one kernel and nothing to tune."""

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
        program = PlainProgram(self.architecture, signature.name)
        script = Script((Call(program, launch=0),), dependent="0")
        if signature == signatures.ATTEND:
            script = key_parts.script(program)
        return [fixed_variant(program.name, script)]
