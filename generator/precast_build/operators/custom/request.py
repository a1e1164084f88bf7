"""A user's operator as a catalog's table, as requests, and as the search over its variants."""

from __future__ import annotations

import functools
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from precast_build.core.cache import digest
from precast_build.core.errors import BuildError
from precast_build.core.program import Hardware, Program
from precast_build.core.record import json_text
from precast_build.operators.case import Case
from precast_build.operators.custom.declaration import KIND, Declaration
from precast_build.operators.custom.expressions import filled
from precast_build.operators.custom.kernel import Kernel
from precast_build.operators.custom.names import described
from precast_build.operators.interface import AnySearch, Failures, Request, Search, Table
from precast_build.operators.variant import HASH_DIGITS, Variant
from precast_build.spec.checks import Checks
from precast_build.spec.signature import Signature
from precast_build.targets.cpu.architectures import InstructionSet
from precast_build.targets.cuda.architectures import Architecture

MOST_SETTINGS = 256  # combinations of knobs


@dataclass(frozen=True, eq=False)
class CustomRequest(Request):
    declared: Declaration
    kernel: Kernel
    fast_math: bool
    how_to_check: Checks

    @property
    def operator(self) -> str:
        return KIND

    @property
    def name(self) -> str:
        return self.declared.signature.name

    @property
    def attributes(self) -> dict[str, Any]:
        """A name does not say what is computed, so a hash of the definition stands beside it."""
        values = dict(self.declared.attributes)
        dtype = {"dtype": values.pop("dtype")} if "dtype" in values else {}
        return {"name": self.name, "definition": self._definition_hash, **dtype, "values": values}

    @property
    def key(self) -> tuple[str, str]:
        """A call knows only the name and the attributes."""
        return KIND, json_text({"name": self.name} | dict(self.declared.attributes))

    @property
    def cases(self) -> list[Case]:
        return list(self.declared.cases)

    @property
    def title(self) -> str:
        attributes = self.declared.attributes
        return f"{self.name} with {described(attributes)}" if attributes else self.name

    def pooled(self, others: Sequence[CustomRequest]) -> CustomRequest:
        if others:
            raise BuildError(
                f"{others[0].declared.key}.name: {self.declared.key} already defines "
                f"{self.title}; give it another name, or put all the cases in one table"
            )
        return self

    def search(self, architecture: Architecture, failures: Failures) -> Search:
        return _Search(self, architecture, failures)

    @property
    def runs_on_cpu(self) -> bool:
        return self.kernel.runs_on_cpu

    def cpu_search(self, instructions: Hardware, failures: Failures) -> AnySearch:
        return _CpuSearch(self, instructions, failures)

    def signature(self) -> Signature:
        return self.declared.signature

    def checks(self) -> dict[str, Any]:
        return self.how_to_check.to_json()

    @functools.cached_property
    def _definition_hash(self) -> str:
        """Databases hold it, so it covers only plain values that no new field will change."""
        signature = self.declared.signature
        operands = [(item.name, item.dtype, item.shape, item.role) for item in signature.operands]
        scalars = [(item.name, item.dtype) for item in signature.scalars]
        facts = [operands, scalars, self.fast_math, self.kernel.code]
        return digest(json.dumps(facts))[:HASH_DIGITS]


@dataclass(frozen=True)
class CustomTable(Table):
    """It makes one request for each combination of its attributes."""

    text: str  # its keys and values as JSON, by which a repeated table is known
    own_requests: tuple[CustomRequest, ...] = field(compare=False)
    own_files: tuple[Path, ...] = field(compare=False)

    @property
    def operator(self) -> str:
        return KIND

    @property
    def called(self) -> str:
        return self.own_requests[0].name

    def requests(self) -> tuple[CustomRequest, ...]:
        return self.own_requests

    def files(self) -> tuple[Path, ...]:
        return self.own_files

    def written(self) -> dict[str, Any]:
        cases = [case.to_json() for case in self.own_requests[0].cases]
        return dict(json.loads(self.text)) | {"kind": KIND, "cases": cases}


class _Search(Search):
    """There is no model of a user's kernel, so the tuner gets every variant that fits."""

    request: CustomRequest
    usual_top = MOST_SETTINGS

    def __init__(
        self, request: CustomRequest, architecture: Architecture, failures: Failures
    ) -> None:
        super().__init__(request, architecture, failures)
        self._general = request.kernel.general(architecture)
        self._offered: dict[Case, list[Variant]] = {}

    def offered(self, case: Case) -> list[Variant]:
        if case not in self._offered:
            variants = self.request.kernel.variants(case, self.architecture) + self._general
            self._offered[case] = list({variant.name: variant for variant in variants}.values())
        return self._offered[case]

    def general(self, case: Case, chosen: Sequence[Variant]) -> list[Variant]:
        """One variant for each set of conditions, so that a pack serves all that its kernel can."""
        by_conditions = {variant.unfit: variant for variant in chosen}
        for variant in filter(self.can_build, self._general or self.offered(case)):
            by_conditions.setdefault(variant.unfit, variant)
        return list(by_conditions.values())

    def yardsticks(self) -> list[Variant]:
        plain = self.request.kernel.plain()
        return [plain] if plain and self.request.how_to_check.plain else []

    def evaluate(self, postfix: str, case: Case) -> int:
        values = self.request.declared.values_at(case)
        values["processors"] = self.architecture.processors
        return int(filled(postfix, values, self.describe(case)))

    def why_nothing_fits(self, case: Case) -> str:
        needs = [variant.needs for variant in self.offered(case)]
        cause = (
            f"its first needs {needs[0]}" if needs else "every launch is beyond the GPU's limits"
        )
        declared = self.request.declared
        return (
            f"{declared.cases.get(case, declared.key)}: no variant of {self.describe(case)} fits "
            f"{self.architecture.name}, since {cause}: change the case, the knobs or the launches"
        )

    def describe(self, case: Case) -> str:
        return f"{self.request.title} at {described(case.entries)}"


class _CpuSearch(AnySearch):
    """Every variant serves every case."""

    request: CustomRequest
    architecture: InstructionSet

    def offered(self, case: Case) -> list[Variant]:
        return self.request.kernel.for_cpu(self.architecture)

    def untuned(self) -> list[Variant]:
        return self.request.kernel.for_cpu(self.architecture)[:1]

    def ranked(self, case: Case) -> list[Variant]:
        return self.offered(case)

    def modelled(self, case: Case, held: Collection[Program]) -> list[Variant]:
        return self.untuned()
