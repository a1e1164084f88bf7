"""From a catalog to a pack: the one that a wheel ships, or one of candidates to measure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from precast_build import pack
from precast_build.architectures import Architecture
from precast_build.catalog import Catalog
from precast_build.emit import toolchain
from precast_build.emit.compiler import Compiled, Target, compile_all
from precast_build.errors import BuildError
from precast_build.kernels import kernel as kernels
from precast_build.kernels.schedule import Schedule, why_illegal
from precast_build.problem import FORMATS, Format, Problem
from precast_build.tune import space
from precast_build.tune.database import Record


def searches(catalog: Catalog) -> dict[Problem, str]:
    """Each problem once, with the widest search that any operator asks for."""
    found: dict[Problem, str] = {}
    for operator in sorted(catalog.operators, key=lambda operator: operator.search == "full"):
        found |= dict.fromkeys(operator.problems(), operator.search)
    return dict(sorted(found.items()))


def plan_families(catalog: Catalog, database: Sequence[Record]) -> list[pack.Family]:
    """Each format gets the basic schedules, and for each problem the winner or the model's pick."""
    problems, families = searches(catalog), []
    records = _usable_records(database)
    for architecture in catalog.architectures:
        # Formats that share their kernels may as well share every schedule.
        chosen: dict[Format, set[Schedule]] = {}
        winners: dict[Format, list[Record]] = {}
        for problem, search in problems.items():
            schedules = chosen.setdefault(problem.format.kernel_format, set())
            schedules.update(space.schedules(problem.format, architecture, "basic"))
            found = [
                r
                for r in records.get((architecture.name, problem), [])
                if _is_legal(r, architecture)
            ]
            winners.setdefault(problem.format, []).extend(found)
            if found:
                schedules.update(Schedule.parse(record.schedule) for record in found)
            else:
                schedules.add(space.ranked(problem, architecture, search)[0].schedule)
        families += [
            pack.Family(architecture, format, sorted(chosen[format.kernel_format]), found)
            for format, found in winners.items()
        ]
    return families


def _usable_records(database: Sequence[Record]) -> dict[tuple[str, Problem], list[Record]]:
    """One for each GPU model: this compiler's if there is one."""
    compiler = toolchain.compiler_version()
    by_gpu: dict[tuple[str, Problem], dict[str, Record]] = {}
    for record in sorted(database, key=lambda record: (record.compiler == compiler, record)):
        if record.format in FORMATS:
            problem = Problem(FORMATS[record.format], record.n, record.k, record.m)
            by_gpu.setdefault((record.architecture, problem), {})[record.gpu] = record
    return {key: sorted(found.values()) for key, found in by_gpu.items()}


def _is_legal(record: Record, architecture: Architecture) -> bool:
    """A record from another release may name a schedule that today's templates cannot build."""
    try:
        schedule = Schedule.parse(record.schedule)
    except BuildError:
        return False
    fits = not why_illegal(FORMATS[record.format].kernel_format, schedule, architecture)
    return fits and record.processors > 0 and 1 <= record.split <= schedule.max_split


def build_pack(catalog: Catalog, database: Sequence[Record]) -> bytes:
    families = plan_families(catalog, database)
    compiled = _compile(families)
    problems = len(searches(catalog))
    choices = {
        architecture.name: _count_origins(architecture, families, compiled, problems)
        for architecture in catalog.architectures
    }
    return _serialize(families, compiled, {"choices": choices})


def _count_origins(
    architecture: Architecture,
    families: Iterable[pack.Family],
    compiled: Mapping[Target, Compiled],
    problems: int,
) -> dict[str, int]:
    measured: dict[tuple[str, int, int, int], bool] = {}
    for family in families:
        if family.architecture != architecture:
            continue
        for record in family.records:
            place = (record.format, record.n, record.k, record.m)
            measured[place] = measured.get(place, False) or family.is_current(record, compiled)
    counts = Counter(measured.values())
    return {
        "measured": counts[True],
        "inherited": counts[False],
        "modelled": problems - len(measured),
    }


def build_candidates(
    architecture: Architecture, candidates: Mapping[Problem, Sequence[space.Candidate]]
) -> bytes:
    schedules: dict[Format, set[Schedule]] = {}
    for problem, options in candidates.items():
        schedules.setdefault(problem.format, set()).update(option.schedule for option in options)
    families = [pack.Family(architecture, f, sorted(found)) for f, found in schedules.items()]
    compiled = _compile(families)

    def describe(problem: Problem, option: space.Candidate) -> dict[str, Any]:
        built = compiled[kernels.matmul(problem.format, option.schedule), architecture.name]
        source = built.emitted.source_hash
        return {"schedule": option.schedule.name, "split": option.split, "source": source}

    problems = [
        {"format": problem.format.name, "n": problem.n, "k": problem.k, "m": problem.m}
        | {"candidates": [describe(problem, option) for option in options]}
        for problem, options in candidates.items()
    ]
    return _serialize(families, compiled, {"problems": problems})


def _compile(families: Iterable[pack.Family]) -> dict[Target, Compiled]:
    return compile_all(target for family in families for target in family.targets())


def _serialize(
    families: Sequence[pack.Family], compiled: Mapping[Target, Compiled], extra: dict[str, Any]
) -> bytes:
    description = {
        "cuda": toolchain.compiler_version(),
        "architectures": list(dict.fromkeys(family.architecture.name for family in families)),
        "formats": sorted({family.format.name for family in families}),
        "kernels": len(compiled),
        "families": [
            {
                "architecture": family.architecture.name,
                "format": family.format.name,
                "schedules": {schedule.name: schedule.max_split for schedule in family.schedules},
            }
            for family in families
        ],
    }
    return pack.serialize(families, compiled, description | extra)
