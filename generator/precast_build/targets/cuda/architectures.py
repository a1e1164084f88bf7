"""Hardware limits and rates, in one table."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from precast_build.core.program import Module, Program
from precast_build.spec import capabilities
from precast_build.targets.cuda import hazards, toolchain

KIB = 1024
MOST_ELEMENTS = 2**31 - 2**16  # of an array, so that a 32-bit index can run past its end
SMALLEST_SHARED_MEMORY = 99 * KIB  # sm_86, sm_89 and sm_120
# A cluster cannot span groups of SMs. These sizes reproduce what an H100 SXM can place.
_H100_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)


@dataclass(frozen=True)
class Architecture:
    """One generation of GPUs. It is also the `Target` that compiles for them."""

    name: str
    capability: int  # 10 * major + minor
    templates: tuple[str, ...]
    shared_memory: int  # the most that one block may ask for
    # The best-known card of the architecture, for ranking schedules where nothing is measured.
    processors: int
    memory_bytes_per_ns: int
    processor_flops_per_ns: int  # dense 16-bit tensor-core rate of one multiprocessor

    @property
    def exact(self) -> bool:
        """Whether its code runs on this capability alone, and not on later minor versions."""
        return self.name.endswith("a")

    def runs_on(self, capability: int) -> bool:
        return capabilities.runs_on(self.capability, self.exact, capability)

    def usable_processors(self, split: int) -> int:
        """What clusters of `split` blocks can fill. At run time the driver is asked."""
        return self.processors if split <= 2 else sum(n - n % split for n in _H100_GROUPS)

    def compiler_version(self) -> str:
        return toolchain.compiler_version()

    def flags(self, module: Module) -> tuple[str, ...]:
        return toolchain.flags_for(module.source) + module.flags

    def compile(self, program: Program, module: Module) -> bytes:
        return toolchain.compile_cubin(
            program.name,
            module.source,
            self.name,
            instruction=program.required_instruction(module, self.name),
            flags=module.flags,
            allows_stack=program.allows_stack,
            spill_allowance=program.spill_allowance,
        )

    def check_images(self, images: Iterable[tuple[str, bytes]]) -> None:
        hazards.require_none(images)


ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture("sm_80", 80, ("mma",), 163 * KIB, 108, 1800, 2700),
        Architecture("sm_89", 89, ("mma",), SMALLEST_SHARED_MEMORY, 142, 800, 2500),
        Architecture("sm_90", 90, ("mma",), 227 * KIB, 132, 3200, 6400),
        Architecture("sm_90a", 90, ("decode", "wgmma", "mma"), 227 * KIB, 132, 3200, 6400),
        Architecture("sm_100", 100, ("mma",), 227 * KIB, 148, 7000, 6400),
        Architecture("sm_120", 120, ("mma",), SMALLEST_SHARED_MEMORY, 170, 1650, 1200),
    )
}
