"""The instruction sets that kernels are built for, in one table."""

from __future__ import annotations

import importlib.metadata
import os
import platform
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from precast_build.core.cache import digest
from precast_build.core.errors import BuildError
from precast_build.core.program import Module, Program
from precast_build.spec.cpu import CAPABILITIES, MACHINES
from precast_build.targets.cpu import linker

HOST = "cpu"  # stands for every instruction set of the machine that a pack is for
MACHINE_VARIABLE = "PRECAST_MACHINE"


@dataclass(frozen=True)
class InstructionSet:
    """One kind of processor. It is also the `Target` that compiles for them."""

    name: str
    machine: str
    lanes: int  # of 32 bits, in a vector
    model: str  # as LLVM names it
    features: tuple[str, ...] = ()  # beyond the model's

    exact = False
    processors = 1  # No choice of a kernel depends on the number of threads.

    @property
    def capability(self) -> int:
        return CAPABILITIES[self.name]

    def compiler_version(self) -> str:
        return importlib.metadata.version("apache-tvm")

    def flags(self, module: Module) -> tuple[str, ...]:
        return (digest(Path(linker.__file__).read_text(encoding="utf-8")),)

    def compile(self, program: Program, module: Module) -> bytes:
        from precast_build.targets.cpu import lowering

        return linker.link(program.name, lowering.object_code(module.source))

    def check_images(self, images: Iterable[tuple[str, bytes]]) -> None:
        """The linker has refused every image that needs more than the runtime gives it."""


INSTRUCTION_SETS = {
    item.name: item
    for item in (
        InstructionSet("avx512", "x86_64", 16, "x86-64-v4", ("+avx512vnni", "+avx512bf16")),
        InstructionSet("avx2", "x86_64", 8, "x86-64-v3"),
        InstructionSet("neon", "aarch64", 4, "generic", ("+neon", "+dotprod")),
    )
}


def instruction_sets_named(name: str) -> list[InstructionSet]:
    """A machine that has no kernels gets none for `HOST`, and so runs the references."""
    if name != HOST:
        return [INSTRUCTION_SETS[name]]
    machine = os.environ.get(MACHINE_VARIABLE)
    if machine and machine not in MACHINES:
        raise BuildError(f"{MACHINE_VARIABLE} is {machine!r}: use {' or '.join(MACHINES)}")
    return [INSTRUCTION_SETS[item] for item in MACHINES.get(machine or platform.machine(), ())]
