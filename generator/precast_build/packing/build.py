"""From a catalog to a pack: the one that a wheel ships, or one of candidates to measure."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from precast_build.core.errors import BuildError
from precast_build.core.program import Hardware
from precast_build.core.record import Record
from precast_build.packing import description, own_kernels, planner
from precast_build.packing.catalog import Catalog
from precast_build.targets.cuda.architectures import Architecture


def build_pack(
    catalog: Catalog, database: Iterable[Record], rejected: Iterable[Record] = ()
) -> bytes:
    """`rejected` are the variants of users' kernels that failed their checks."""
    left_out = own_kernels.rejected_units(catalog, rejected)
    built = planner.build(catalog, planner.for_shipping(database), catalog.targets, left_out)
    own_kernels.report_slow_schedules(built)
    own_kernels.report_untuned(built.lineups)
    return description.shipped_pack(built, catalog)


def build_candidates(catalog: Catalog, architecture: Hardware, top: int | None) -> bytes:
    """Has only what a build has on this architecture, since a build ignores other records."""
    built = planner.build(catalog, planner.for_tuning(top), [architecture])
    own_kernels.report_slow_schedules(built)
    return description.candidates_pack(built)


def build_winners(catalog: Catalog, architecture: Hardware, database: Iterable[Record]) -> bytes:
    """The database's winners as candidates, to measure with another compiler or source."""
    if isinstance(architecture, Architecture):
        catalog = replace(catalog, architectures=(architecture,))
    built = planner.build(catalog, planner.for_measuring_again(database), [architecture])
    if not built.lineups:
        raise BuildError(
            f"the database has no winner for this catalog on {architecture.name}: "
            "check --database and --architecture, or leave out --winners"
        )
    return description.candidates_pack(built)
