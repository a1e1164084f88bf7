"""Puts built lineups into a pack: matmuls as families, and the rest as operators."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from precast_build.operators.matmul.catalog import MatmulTable
from precast_build.operators.matmul.request import MatmulRequest
from precast_build.operators.moe.catalog import Layer
from precast_build.packing import pack
from precast_build.packing.catalog import Catalog
from precast_build.packing.families import Family
from precast_build.packing.operator_rows import OperatorRows
from precast_build.packing.planner import Built, Lineup
from precast_build.spec import experts
from precast_build.targets.cpu.architectures import INSTRUCTION_SETS
from precast_build.targets.cuda import toolchain
from precast_build.targets.cuda.architectures import Architecture

_PROBLEM_LISTS = ("problems", "routine_problems")


def shipped_pack(built: Built, catalog: Catalog) -> bytes:
    choices = {item.name: _count_origins(built, item) for item in catalog.architectures}
    matmuls = [
        {"formats": [format.name for format in table.formats], "shapes": table.shapes}
        for table in catalog.tables
        if isinstance(table, MatmulTable)
    ]
    return _serialize(built, {"choices": choices, "matmuls": matmuls})


def candidates_pack(built: Built) -> bytes:
    problems = [problem for family in _families(built) for problem in family.problems()]
    routine_problems = [
        {
            "routine": index,  # a row of the table of operators
            "kind": lineup.request.operator,
            "case": case.to_json(),
            "candidates": [variant.name for variant in variants],
        }
        for index, lineup in enumerate(_routines(built))
        for case, variants in lineup.candidates.items()
    ]
    return _serialize(built, {"problems": problems, "routine_problems": routine_problems})


def divide_problems(description: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A pack of candidates in named parts, each of one weight, layer of experts or routine.

    A part is the entries to replace in the description.
    """
    parts: dict[str, dict[str, Any]] = defaultdict(lambda: {name: [] for name in _PROBLEM_LISTS})
    for problem in description["problems"]:
        parts["{format} at N={n} K={k}".format(**problem)]["problems"].append(problem)
    for problem in description["routine_problems"]:
        name = "routine {routine} ({kind})".format(**problem)
        if problem["kind"] == experts.KIND:
            name += f" at {Layer.of(problem['case']).text}"
        parts[name]["routine_problems"].append(problem)
    return parts


def _families(built: Built) -> list[Family]:
    """The catalog's own by architecture and format, and then those that only routines need."""
    families = [
        Family(lineup, lineup.request, built)
        for lineup in built.lineups
        if isinstance(lineup.request, MatmulRequest)
    ]
    architectures = [lineup.architecture for lineup in built.lineups]
    own = [family for family in families if family.lineup.cases]
    own.sort(key=lambda family: (architectures.index(family.architecture), family.format))
    return own + [family for family in families if not family.lineup.cases]


def _routines(built: Built) -> list[Lineup]:
    return [lineup for lineup in built.lineups if not isinstance(lineup.request, MatmulRequest)]


def _count_origins(built: Built, architecture: Architecture) -> dict[str, int]:
    counts = {"measured": 0, "inherited": 0, "modelled": 0}
    for lineup in built.lineups:
        if lineup.architecture != architecture:
            continue
        for winners in lineup.winners.values():
            if any(built.is_current(lineup, winner) for winner in winners):
                counts["measured"] += 1
            else:
                counts["inherited" if winners else "modelled"] += 1
    return counts


def _serialize(built: Built, extra: Mapping[str, Any]) -> bytes:
    families, routines = _families(built), _routines(built)
    rows = {place: row for family in families for place, row in family.rows().items()}
    numbers = {place: number for number, place in enumerate(sorted(rows))}
    others = OperatorRows(built, routines, first_kernel=len(rows))
    lineups: Sequence[Lineup] = [*(family.lineup for family in families), *routines]
    targets = dict.fromkeys(lineup.architecture for lineup in lineups)
    description = {
        "cuda": toolchain.compiler_version(),
        "architectures": [item.name for item in targets if isinstance(item, Architecture)],
        "formats": {format.name: asdict(format) for family in families for format in family.served},
        "kernels": len(rows) + len(others.kernels),
        "families": [family.describe() for family in families],
    }
    if instruction_sets := [item.name for item in targets if not isinstance(item, Architecture)]:
        description["instruction_sets"] = instruction_sets
        description["tvm"] = INSTRUCTION_SETS[instruction_sets[0]].compiler_version()
    return pack.serialize(
        description={**description, **extra},
        rows=[*(rows[place] for place in numbers), *others.kernels],
        families=[family.encode(numbers) for family in families],
        operators=others.operators,
    )
