"""From a catalog to a pack: the one that a wheel ships, or one of candidates to measure."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from precast_build.core.errors import BuildError
from precast_build.core.record import Record
from precast_build.core.toml_values import unique
from precast_build.core.workers import report
from precast_build.packing import description, planner
from precast_build.packing.catalog import Catalog
from precast_build.packing.operator_table import OPERATORS
from precast_build.targets.cuda.architectures import Architecture


def build_pack(catalog: Catalog, database: Iterable[Record]) -> bytes:
    built = planner.build(catalog, planner.for_shipping(database), catalog.architectures)
    _report_untuned(built)
    return description.shipped_pack(built, catalog)


def build_candidates(catalog: Catalog, architecture: Architecture, top: int | None) -> bytes:
    """Has only what a build has on this architecture, since a build ignores other records."""
    built = planner.build(catalog, planner.for_tuning(top), [architecture])
    return description.candidates_pack(built)


def build_winners(
    catalog: Catalog, architecture: Architecture, database: Iterable[Record]
) -> bytes:
    """The database's winners as candidates, to measure with another compiler or source."""
    catalog = replace(catalog, architectures=(architecture,))
    built = planner.build(catalog, planner.for_measuring_again(database), [architecture])
    if not built.lineups:
        raise BuildError(
            f"the database has no winner for this catalog on {architecture.name}: "
            "check --database and --architecture, or leave out --winners"
        )
    return description.candidates_pack(built)


def _report_untuned(built: planner.Built) -> None:
    """No model ranks a user's variants, and an edit to the kernel leaves its records behind."""
    own = [
        item for item in built.lineups if OPERATORS[item.request.operator].is_defined_by_catalogs
    ]
    tuned = {lineup.request.key for lineup in own if any(lineup.winners.values())}
    if titles := unique(item.request.title for item in own if item.request.key not in tuned):
        report(
            f"the database has no records for today's source of {'; '.join(titles)}, so the first "
            "variant that fits is packed: `precast-build tune` checks and times them all"
        )
