"""What a database says about users' own kernels, which nobody but the tuner has checked."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from precast_build.core.compiler import Unit
from precast_build.core.database import REJECTED
from precast_build.core.errors import BuildError
from precast_build.core.record import Record, RecordIndex
from precast_build.core.workers import report
from precast_build.operators.case import Case
from precast_build.operators.custom.tvm.program import slowness_of
from precast_build.operators.interface import Request
from precast_build.packing.catalog import Catalog
from precast_build.packing.operator_table import OPERATORS
from precast_build.packing.planner import Built, Lineup, units_of
from precast_build.spec.catalog_text import as_toml
from precast_build.targets.cpu.architectures import INSTRUCTION_SETS
from precast_build.targets.cuda.architectures import ARCHITECTURES


def rejected_units(catalog: Catalog, rejected: Iterable[Record]) -> dict[Unit, BuildError]:
    """A variant that failed on one case and GPU is left out on all, since a call may take it."""
    index = RecordIndex(rejected)
    units: dict[Unit, BuildError] = {}
    for request in filter(_is_users_own, catalog.requests):
        failed = {record.variant: record for record in _records_of(request, index)}
        errors = {}
        for architecture in catalog.targets if failed else ():
            if architecture.name in INSTRUCTION_SETS and not request.runs_on_cpu:
                continue
            search = request.search_on(architecture, failures={})
            for variant in (item for case in request.cases for item in search.offered(case)):
                if record := failed.get(variant.name):
                    error = errors[variant.name] = _rejection(record)
                    units |= {(program, architecture): error for program in variant.programs}
        for error in errors.values():
            report(f"left out of {request.title}: {error}")
    return units


def report_untuned(lineups: Sequence[Lineup]) -> None:
    """No model ranks a user's variants, and an edit to a kernel leaves its records behind."""
    on_gpus = (lineup for lineup in lineups if lineup.architecture.name in ARCHITECTURES)
    own = [lineup for lineup in on_gpus if _is_users_own(lineup.request)]
    tuned: dict[Request, set[Case]] = defaultdict(set)
    for lineup in own:
        tuned[lineup.request] |= {case for case, winners in lineup.winners.items() if winners}
    counts = [
        f"{len(request.cases) - len(cases)} of {len(request.cases)} cases of {request.title}"
        for request, cases in tuned.items()
        if len(cases) < len(request.cases)
    ]
    if counts:
        report(
            f"the database has no record, for today's source, of {'; '.join(counts)}. They get "
            "the first variant that fits: `precast-build tune` checks and times them all"
        )


def report_slow_schedules(built: Built) -> None:
    warnings = (
        slowness_of(unit[0], built.compiled[unit].module) for unit in units_of(built.lineups)
    )
    for warning in dict.fromkeys(filter(None, warnings)):
        report(warning)


def _is_users_own(request: Request) -> bool:
    return OPERATORS[request.operator].is_defined_by_catalogs


def _records_of(request: Request, index: RecordIndex) -> Iterator[Record]:
    for architecture in (*ARCHITECTURES, *INSTRUCTION_SETS):
        yield from index.serving(request.operator, [request.attributes], architecture, compiler="")


def _rejection(record: Record) -> BuildError:
    return BuildError(
        f"{record.variant} failed the tuner's check at {as_toml(json.loads(record.case))} on "
        f"{record.device}; correct it and tune again, or delete its lines from the database's "
        f"{REJECTED}"
    )
