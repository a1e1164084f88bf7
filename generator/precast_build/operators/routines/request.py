"""A routine, which is both a catalog's table and a request, and the search over its sources."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

from precast_build.core.errors import BuildError
from precast_build.core.record import json_text
from precast_build.core.toml_values import unique
from precast_build.operators.case import Case
from precast_build.operators.interface import Request, Search, Table
from precast_build.operators.routines.problem import Identity, Options
from precast_build.operators.variant import Variant
from precast_build.spec.catalog_text import as_toml
from precast_build.spec.routines import signature_of
from precast_build.spec.signature import Signature
from precast_build.targets.cuda.architectures import Architecture

# Another tile tells the tuner more than another split of one that it already has.
_REPEAT_PENALTY = 1.15

_Identity = TypeVar("_Identity", bound=Identity)


@dataclass(frozen=True)
class Routine(Table, Request, Generic[_Identity]):
    identity: _Identity
    listed_cases: tuple[Case, ...]
    options: Options
    name: str | None = None  # by which it is called, in place of its kind

    @property
    def operator(self) -> str:
        return self.identity.kind

    @property
    def attributes(self) -> dict[str, Any]:
        identity = {name: v for name, v in self.identity.to_json().items() if name != "kind"}
        return identity | {"float32": self.options.float32, "fast_math": self.options.fast_math}

    @property
    def cases(self) -> tuple[Case, ...]:
        return self.listed_cases

    @property
    def key(self) -> tuple[str, str]:
        """A pack has one entry for each identity, whatever its precision."""
        return self.operator, json_text(self.identity.to_json())

    @property
    def called(self) -> str | None:
        return self.name

    def signature(self) -> Signature:
        return signature_of(self.identity.to_json(), self.attributes, self.name)

    def requests(self) -> list[Request]:
        return [self]

    def pooled(self, others: Sequence[Routine[_Identity]]) -> Routine[_Identity]:
        """The dynamic sizes are pooled like the cases, which they describe."""
        routines = (self, *others)
        dynamic = tuple(sorted({size for routine in routines for size in routine.options.dynamic}))
        options = replace(self.options, dynamic=dynamic)
        for other in others:
            ours, theirs = asdict(options), asdict(replace(other.options, dynamic=dynamic))
            if differing := [name for name in ours if ours[name] != theirs[name]]:
                raise BuildError(
                    f"operator: two tables for {as_toml(self.identity.to_json())} differ in "
                    f"{', '.join(differing)}; give them the same options"
                )
        cases = unique(case for routine in routines for case in routine.cases)
        names = unique(routine.name for routine in routines if routine.name)
        if len(names) > 1:
            raise BuildError(
                f"operator: two tables for {as_toml(self.identity.to_json())} have the names "
                f"{' and '.join(names)}; give them the same"
            )
        return replace(self, listed_cases=cases, options=options, name=next(iter(names), None))

    def written(self) -> dict[str, Any]:
        """Leaves out the options that have their defaults."""
        usual = asdict(Options())
        options = {name: v for name, v in asdict(self.options).items() if v != usual[name]}
        cases = [self.written_case(case) for case in self.cases]
        named = {"name": self.name} if self.name else {}
        return {
            "kind": self.operator,
            **named,
            **self.identity.to_json(),
            **options,
            "cases": cases,
        }

    def written_case(self, case: Case) -> dict[str, Any]:
        """The entries of a case in the order in which a catalog shows them."""
        return dict(case)


class Source(Protocol):
    """A module that offers variants. Both of its functions are cheap."""

    def candidates(self, routine: Any, case: Case, architecture: Architecture) -> Sequence[Variant]:
        """What may serve the case. The search drops the unfit, and ranks the rest by cost."""

    def general(self, routine: Any, architecture: Architecture) -> Sequence[Variant]:
        """The few that ship whatever wins, so that sizes outside the cases work."""


class RoutineSearch(Search):
    request: Routine[Any]
    sources: Mapping[str, Source]  # the operator's own, by their names in a catalog
    most_candidates: Mapping[str, int] = {}  # for sources that need fewer than `--top`

    def offered(self, case: Case) -> list[Variant]:
        found = [
            variant
            for source in self._allowed_sources()
            for variant in source.candidates(self.request, case, self.architecture)
        ]
        return list({variant.name: variant for variant in found + self._general}.values())

    def ranked(self, case: Case) -> Sequence[Variant]:
        ranked = super().ranked(case)
        return ranked[:1] if self.request.options.search == "first" else ranked

    def candidates(self, case: Case, top: int) -> list[Variant]:
        """The best of each source."""
        ranked, seen, weights = self.ranked(case), Counter[str](), {}
        for variant in ranked:
            group = variant.group or variant.name
            cost = self.evaluate(variant.cost, case)
            weights[variant.name] = cost * _REPEAT_PENALTY ** seen[group]
            seen[group] += 1
        varied = sorted(ranked, key=lambda variant: weights[variant.name])
        chosen = []
        for source in self.sources:
            limit = min(top, self.most_candidates.get(source, top))
            chosen += [variant for variant in varied if variant.source == source][:limit]
        return chosen

    def general(self, case: Case, chosen: Sequence[Variant]) -> list[Variant]:
        return [variant for variant in self._general if self.can_build(variant)]

    def why_nothing_fits(self, case: Case) -> str:
        return (
            f"none of the sources {as_toml(self.request.options.sources)} has a kernel for "
            f"{self.describe(case)} on {self.architecture.name}: "
            "remove the operator's `sources`, or the case"
        )

    def describe(self, case: Case) -> str:
        return f"{as_toml(self.request.identity.to_json())} at {as_toml(case.to_json())}"

    def _allowed_sources(self) -> list[Source]:
        names = self.request.options.sources
        return [source for name, source in self.sources.items() if name in names]

    @functools.cached_property
    def _general(self) -> list[Variant]:
        sources = self._allowed_sources()
        return [v for source in sources for v in source.general(self.request, self.architecture)]
