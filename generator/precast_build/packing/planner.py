"""Chooses every request's variants, and plans around those that cannot be built."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from precast_build.core.compiler import Compiled, Unit, compile_all
from precast_build.core.errors import BuildError
from precast_build.core.program import Hardware, Program
from precast_build.core.record import Record, RecordIndex, json_text
from precast_build.core.toml_values import unique
from precast_build.operators.case import Case
from precast_build.operators.interface import AnySearch, Request
from precast_build.operators.variant import Variant
from precast_build.packing.catalog import Catalog


class Winner(NamedTuple):
    """A record, with the variant that it names."""

    record: Record
    variant: Variant


@dataclass
class Lineup:
    """All that a pack holds for one request on one architecture."""

    search: AnySearch
    helpers: Sequence[Program]
    variants: dict[str, Variant] = field(default_factory=dict)  # by name
    winners: dict[Case, list[Winner]] = field(default_factory=dict)  # in a pack that ships
    candidates: dict[Case, Sequence[Variant]] = field(default_factory=dict)  # in the tuner's

    @property
    def request(self) -> Request:
        return self.search.request

    @property
    def architecture(self) -> Hardware:
        return self.search.architecture

    @property
    def cases(self) -> list[Case]:
        """Its cases. There are none if it is untuned, or if only other operators need it."""
        return [*self.winners, *self.candidates]

    def add(self, variants: Iterable[Variant]) -> None:
        self.variants |= {variant.name: variant for variant in variants}

    def sorted_variants(self) -> list[Variant]:
        return [self.variants[name] for name in sorted(self.variants)]

    def programs(self, only_required: bool = False) -> tuple[Program, ...]:
        variants = [v for v in self.sorted_variants() if not (only_required and v.is_optional)]
        return unique([*self.helpers, *(item for variant in variants for item in variant.programs)])


Policy = Callable[[AnySearch], Lineup]  # which of a search's variants a pack gets


def for_shipping(database: Iterable[Record]) -> Policy:
    """Each case gets its winners, or else the model's pick, and the general variants."""
    index = RecordIndex(database)

    def line_up(search: AnySearch) -> Lineup:
        lineup = Lineup(search, search.helpers(is_shipped=True))
        lineup.add(search.untuned())
        records = _records_by_case(search, index)
        held: set[Program] = set()
        for case in search.request.cases:
            lineup.winners[case] = [
                Winner(record, variant)
                for record in records.get(json_text(case.to_json()), ())
                if (variant := search.recorded(case, record.variant, held))
            ]
            measured = [winner.variant for winner in lineup.winners[case]]
            chosen = measured or search.modelled(case, held)
            variants = [*chosen, *search.general(case, chosen)]
            new = [variant for variant in variants if variant.name not in lineup.variants]
            lineup.add(new)
            held.update(program for variant in new for program in variant.programs)
        return lineup

    return line_up


def for_tuning(top: int | None) -> Policy:
    """Each case gets the candidates that the model expects most of."""

    def line_up(search: AnySearch) -> Lineup:
        cases, most = search.request.cases, top or search.usual_top
        return _of_candidates(search, {case: search.candidates(case, most) for case in cases})

    return line_up


def for_measuring_again(database: Iterable[Record]) -> Policy:
    """The candidates are the winners that a build would ship, from every model of device."""
    shipping = for_shipping(database)

    def line_up(search: AnySearch) -> Lineup:
        candidates = {
            case: unique(winner.variant for winner in winners)
            for case, winners in shipping(search).winners.items()
            if winners
        }
        return _of_candidates(search, candidates)

    return line_up


def _of_candidates(search: AnySearch, candidates: Mapping[Case, Sequence[Variant]]) -> Lineup:
    lineup = Lineup(search, search.helpers(is_shipped=False), candidates=dict(candidates))
    lineup.add(variant for variants in candidates.values() for variant in variants)
    return lineup


def _records_by_case(search: AnySearch, index: RecordIndex) -> dict[str, list[Record]]:
    """For each case's text, the best fitting record of each model of device."""
    request, architecture = search.request, search.architecture
    compiler = architecture.compiler_version()
    best: dict[str, dict[str, Record]] = defaultdict(dict)
    spellings = request.recorded_attributes()
    for record in index.serving(request.operator, spellings, architecture.name, compiler):
        if record.processors > 0:
            best[record.case][record.device] = record
    return {case: sorted(records.values()) for case, records in best.items()}


def plan(
    catalog: Catalog,
    policy: Policy,
    architectures: Sequence[Hardware],
    failures: Mapping[Unit, BuildError] | None = None,
) -> list[Lineup]:
    """The catalog's lineups, and after them those that only its variants need. Nothing is built."""
    lineups: dict[tuple[Hardware, tuple[str, str]], Lineup] = {}
    for architecture in architectures:
        own_failures = {
            program: error
            for (program, target), error in (failures or {}).items()
            if target == architecture
        }
        for request in catalog.requests_for(architecture):
            lineup = policy(request.search_on(architecture, own_failures))
            if lineup.cases or lineup.variants:
                lineup.add(lineup.search.yardsticks())
                lineups[architecture, request.key] = lineup
    for lineup in list(lineups.values()):
        borrowings = list(lineup.search.companions())
        for variant in lineup.sorted_variants():
            borrowings += lineup.search.borrowed(variant)
        for request, borrowed in borrowings:
            lender = request.search_on(lineup.architecture, lineup.search.failures)
            empty = Lineup(lender, lender.helpers(is_shipped=False))
            lineups.setdefault((lineup.architecture, request.key), empty).add([borrowed])
    return list(lineups.values())


def units_of(lineups: Iterable[Lineup], only_required: bool = False) -> list[Unit]:
    return [
        (program, lineup.architecture)
        for lineup in lineups
        for program in lineup.programs(only_required)
    ]


@dataclass(frozen=True)
class Built:
    """Lineups, and all their programs compiled."""

    lineups: Sequence[Lineup]
    compiled: Mapping[Unit, Compiled]

    def programs_of(self, lineup: Lineup, variant: Variant) -> list[Compiled]:
        return [self.compiled[program, lineup.architecture] for program in variant.programs]

    def source_hash(self, lineup: Lineup, variant: Variant) -> str:
        return variant.source_hash([module for module, _ in self.programs_of(lineup, variant)])

    def is_current(self, lineup: Lineup, winner: Winner) -> bool:
        """Whether the record was measured on the very kernels that are being packed."""
        record, variant = winner
        if record.compiler != lineup.architecture.compiler_version():
            return False
        return record.source == self.source_hash(lineup, variant)


def build(
    catalog: Catalog,
    policy: Policy,
    architectures: Sequence[Hardware],
    left_out: Mapping[Unit, BuildError] | None = None,
) -> Built:
    """The next best takes the place of a variant that fails, until a case has none left."""
    compiled: dict[Unit, Compiled] = {}
    failures = dict(left_out or {})
    while True:
        lineups = plan(catalog, policy, architectures, failures)
        missing = [unit for unit in units_of(lineups) if unit not in compiled]
        for unit in missing:
            if unit in failures:  # Its search has nothing to offer in its place.
                raise failures[unit]
        optional = set(missing) - set(units_of(lineups, only_required=True))
        outcome = compile_all(missing, optional)
        compiled |= outcome.compiled
        if not outcome.failures:
            break
        failures |= outcome.failures
    for architecture in architectures:
        units = units_of(lineup for lineup in lineups if lineup.architecture == architecture)
        architecture.check_images((unit[0].name, compiled[unit].image) for unit in unique(units))
    return Built(lineups, compiled)
