"""One way to run a user's TVM function, as plain data. TVM is imported only to emit it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from precast_build.core.program import Module, Program
from precast_build.operators.custom.tvm.definition import Definition
from precast_build.targets.cpu.architectures import InstructionSet

Method = Literal[
    "default",  # the first of the next four that suits the function
    "fused",  # one kernel, which holds a row in registers if its width is built in
    "loops",  # one kernel, which loads a row again for each pass, and so takes any width
    "dlight",  # dlight's default rules, and as few kernels as they allow
    "plain",  # a kernel for each stage, and a thread for each of its elements
    "scheduled",  # as the user wrote it
]

_SLOW = "// This has a simple schedule, because: "

TASK_TURNS = "task.turns"  # the constant that says how much of a function one CPU task takes


@dataclass(frozen=True)
class FunctionProgram(Program):
    definition: Definition
    method: Method
    fixed: tuple[tuple[str, int], ...] = ()  # the sizes that are built in
    threads: int = 0  # for each row, or without reductions for each block
    vector: int = 1  # the most elements that one load or store takes
    multiple: str | None = None  # a run-time size that `vector` divides
    knobs: tuple[tuple[str, Any], ...] = ()

    @property
    def variant_name(self) -> str:
        parts: list[str] = [] if self.knobs else [self.method]
        parts += [f"{name}{value}" for name, value in (*self.knobs, *self.fixed)]
        if self.threads:
            parts.append(f"t{self.threads}")
        if self.vector > 1:
            parts.append(f"v{self.vector}{self.multiple or ''}")
        return _identifier("_".join(parts))

    @property
    def name(self) -> str:
        definition = self.definition
        operator = _identifier(definition.signature.name)
        return f"{operator}_{self.variant_name}_{definition.fingerprint}"

    def emit(self) -> Module:
        from precast_build.operators.custom.tvm import emitting

        return emitting.emit(self)


@dataclass(frozen=True)
class CpuProgram(Program):
    definition: Definition
    instructions: InstructionSet

    @property
    def name(self) -> str:
        operator = _identifier(self.definition.signature.name)
        return f"{operator}_{self.instructions.name}_{self.definition.fingerprint}"

    def emit(self) -> Module:
        from precast_build.operators.custom.tvm import cpu_schedule

        return cpu_schedule.emit(self.name, self.definition, self.instructions)


def marked_as_slow(module: Module, reason: str) -> Module:
    """The reason heads the source, so that it also comes out of the cache or from a worker."""
    return replace(module, source=f"{_SLOW}{json.dumps(reason)}\n{module.source}")


def slowness_of(program: Program, module: Module) -> str | None:
    """A warning, if a user's function got a simple schedule for want of a better one."""
    if not isinstance(program, FunctionProgram) or not module.source.startswith(_SLOW):
        return None
    reason = json.loads(module.source.partition("\n")[0].removeprefix(_SLOW))
    return (
        f"{program.definition.place}: {program.definition.function} gets a simple schedule, "
        f"which may be slow, because {reason}. A `template` or `cuda` kernel can have "
        "any schedule"
    )


def _identifier(text: str) -> str:
    """The text with only the characters of a C name. Signs and points stay distinct."""
    return re.sub(r"\W", "_", text.replace("-", "m").replace(".", "p"), flags=re.ASCII)
