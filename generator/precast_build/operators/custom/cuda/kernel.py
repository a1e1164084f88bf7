"""A catalog's `cuda`: a CUDA file, with a variant for each combination of its knobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from precast_build.core.errors import BuildError
from precast_build.core.toml_values import read_flag
from precast_build.operators.case import Case
from precast_build.operators.custom.cuda.includes import read_sources
from precast_build.operators.custom.cuda.launches import WrittenLaunch, check_at_case, read_launches
from precast_build.operators.custom.cuda.program import CudaProgram
from precast_build.operators.custom.declaration import Declaration
from precast_build.operators.custom.files import Folder, without_comments
from precast_build.operators.custom.kernel import (
    Kernel,
    Setting,
    knob_scope,
    open_conditions,
    restricted,
)
from precast_build.operators.custom.names import described, integers_of
from precast_build.operators.variant import Variant
from precast_build.targets.cuda import toolchain
from precast_build.targets.cuda.architectures import ARCHITECTURES, Architecture

_PROCESSORS = min(item.processors for item in ARCHITECTURES.values())


@dataclass(frozen=True)
class CudaKernel(Kernel):
    programs: tuple[tuple[CudaProgram, Setting], ...]
    uses_cutlass: bool  # whose licence its wheel then needs

    @property
    def code(self) -> list[str]:
        program, _ = self.programs[0]
        texts = [program.sources.text, *(text for _, text in program.sources.headers)]
        kernels = [launch.kernel for launch in program.launches]
        return [*kernels, *(without_comments(text, "//") for text in texts)]

    def variants(self, case: Case, architecture: Architecture) -> list[Variant]:
        found = []
        for rank, (program, setting) in enumerate(self.programs):
            limits = (item for launch in program.launches for item in launch.limits(architecture))
            conditions = open_conditions(dict.fromkeys([*setting.conditions, *limits]))
            if conditions is None:
                continue
            variant = Variant(
                name=program.variant_name,
                source="cutlass" if self.uses_cutlass else "cuda",
                unfit="0",
                cost=str(rank),
                programs=(program,),
                has_model=False,
            )
            found.append(restricted(variant, replace(setting, conditions=conditions)))
        return found


def read_cuda_kernel(
    table: Mapping[str, object],
    declared: Declaration,
    settings: Sequence[Setting],
    folder: Folder,
    fast_math: bool,
) -> CudaKernel:
    key = declared.key
    sources = read_sources(folder.named(table["cuda"], f"{key}.cuda"), folder)
    launches = read_launches(table, declared, knob_scope([item.knobs for item in settings]))
    _check_macros(declared, settings[0])
    _check_cases(launches, declared, settings)
    _check_limits(launches, settings)
    texts = [sources.text, *(text for _, text in sources.headers)]
    uses_cutlass = any(map(toolchain.includes_cutlass, texts))
    flags = ["--use_fast_math"] if fast_math else []
    flags += ["--expt-relaxed-constexpr"] if uses_cutlass else []

    programs = []
    for setting in settings:
        values = integers_of(setting.knobs)
        required = {word for item in setting.conditions for word in item.unfit.split()}
        program = CudaProgram(
            operator=declared.signature.name,
            sources=sources,
            attributes=declared.attributes,
            knobs=setting.knobs,
            launches=tuple(item.with_values(values, place) for place, item in launches.items()),
            scratch=setting.scratch,
            aligned=tuple(o.name for o in declared.signature.operands if o.name in required),
            flags=tuple(flags),
            allows_spills=read_flag(table.get("allow_spills", False), f"{key}.allow_spills"),
        )
        programs.append((program, setting))
    return CudaKernel(tuple(programs), uses_cutlass)


def _check_macros(declared: Declaration, setting: Setting) -> None:
    seen: dict[str, str] = {}
    for word, values in (("attributes", declared.attributes), ("knobs", setting.knobs)):
        for name, _ in values:
            if (first := seen.setdefault(name.upper(), name)) != name:
                raise BuildError(
                    f"{declared.key}.{word}.{name}: `{first}` already makes the macro "
                    f"{name.upper()}; choose another name"
                )


def _check_limits(launches: Mapping[str, WrittenLaunch], settings: Sequence[Setting]) -> None:
    """Refuses a launch that no GPU can make, whatever the knobs and the sizes."""
    roomiest = max(ARCHITECTURES.values(), key=lambda item: item.shared_memory)
    for place, launch in launches.items():
        filled = (launch.with_values(integers_of(item.knobs), place) for item in settings)
        limits = [item.limits(roomiest) for item in filled]
        if all(open_conditions(conditions) is None for conditions in limits):
            broken = next(item for item in limits[0] if open_conditions([item]) is None)
            raise BuildError(
                f"{place}: it is beyond CUDA's limits, which would need {broken.words}; "
                "make its block, grid or shared_bytes smaller"
            )


def _check_cases(
    launches: Mapping[str, WrittenLaunch], declared: Declaration, settings: Sequence[Setting]
) -> None:
    """Every setting that may serve a case must make launches of it."""
    for case in declared.cases:
        sizes = declared.values_at(case) | {"processors": _PROCESSORS, "scratch": 0}
        for setting in settings:
            if setting.fits(sizes, declared.key):
                values, where = sizes | integers_of(setting.knobs), case.entries + setting.knobs
                for place, launch in launches.items():
                    check_at_case(launch.with_values(values, place), place, described(where))
