"""Operators whose variants follow from their attributes, so that they have no cases or records.

A catalog's table lists values for each of the operator's axes, and asks for every combination.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from precast_build.core.errors import BuildError
from precast_build.core.program import Hardware
from precast_build.core.record import Record
from precast_build.core.toml_values import Vocabulary, read_list, read_table, unique
from precast_build.operators.case import Case
from precast_build.operators.interface import AnySearch, Failures, Operator, Request, Search, Table
from precast_build.operators.variant import Script, Variant
from precast_build.spec.catalog_text import as_toml
from precast_build.spec.dtypes import HALF_TYPES
from precast_build.targets.cuda.architectures import Architecture

_ALIASES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp8": "fp8_e4m3"}


@dataclass(frozen=True)
class Axis:
    """A key of the operator's tables."""

    key: str
    noun: str  # for one of its values
    choices: tuple[Any, ...]  # all words, or all integers
    default: tuple[Any, ...]

    def read(self, value: object, key: str) -> Any:
        if isinstance(self.choices[0], str):
            aliases = {alias: name for alias, name in _ALIASES.items() if name in self.choices}
            return Vocabulary(self.noun, self.choices, aliases).read(value, key)
        if type(value) is not int or value not in self.choices:
            choices = ", ".join(map(str, self.choices))
            raise BuildError(f"{key}: {as_toml(value)} is no {self.noun}; use one of {choices}")
        return value


DTYPES = Axis("dtypes", "dtype", tuple(HALF_TYPES), default=tuple(HALF_TYPES))


class FixedOperator(Operator):
    group = "decoder"
    axes: tuple[Axis, ...] = (DTYPES,)

    @abstractmethod
    def requests_of(self, *values: Any) -> Sequence[FixedRequest]:
        """What a table asks for with one value of each axis."""

    def read_table(self, written: dict[str, object], key: str) -> FixedTable:
        keys = Vocabulary("key", ["kind", *(axis.key for axis in self.axes)])
        table = read_table(written, f"{key}.", keys, required={})
        lists = (
            read_list(table.get(axis.key, list(axis.default)), f"{key}.{axis.key}", axis.read)
            for axis in self.axes
        )
        return FixedTable(self.name, tuple(lists), self)

    def request_for(self, record: Record) -> Request:
        raise BuildError(f"{self.name} has nothing to tune, and so no records")


@dataclass(frozen=True)
class FixedTable(Table):
    kind: str
    lists: tuple[tuple[Any, ...], ...]  # the values of each axis
    reader: FixedOperator = field(compare=False, repr=False)

    @property
    def operator(self) -> str:
        return self.kind

    def requests(self) -> list[FixedRequest]:
        combinations = itertools.product(*self.lists)
        return [request for values in combinations for request in self.reader.requests_of(*values)]

    def written(self) -> dict[str, Any]:
        pairs = zip(self.reader.axes, self.lists, strict=True)
        return {"kind": self.kind} | {axis.key: list(values) for axis, values in pairs}


class FixedRequest(Request):
    """A subclass is a frozen dataclass that has `signature` and `variants`."""

    @abstractmethod
    def variants(self, architecture: Architecture) -> Sequence[Variant]:
        """Each call fits at most one of them."""

    @property
    def operator(self) -> str:
        return self.signature().kind

    @property
    def attributes(self) -> dict[str, Any]:
        return self.signature().attribute_values()

    @property
    def cases(self) -> Sequence[Case]:
        return ()

    def pooled(self, others: Sequence[Any]) -> Request:
        return self

    def search(self, architecture: Architecture, failures: Failures) -> Search:
        return _Search(self, architecture, failures)


class _Search(Search):
    request: FixedRequest

    def offered(self, case: Case) -> Sequence[Variant]:
        return self.untuned()

    def untuned(self) -> Sequence[Variant]:
        return self.request.variants(self.architecture)


class PortableRequest(FixedRequest):
    """One that has kernels for the CPU too."""

    @abstractmethod
    def cpu_variants(self, instructions: Any) -> Sequence[Variant]:
        """Like `variants`, for one of the CPU's instruction sets."""

    @property
    def runs_on_cpu(self) -> bool:
        return True

    def cpu_search(self, instructions: Hardware, failures: Failures) -> AnySearch:
        return _CpuSearch(self, instructions, failures)


class _CpuSearch(AnySearch):
    request: PortableRequest

    def offered(self, case: Case) -> Sequence[Variant]:
        return self.untuned()

    def untuned(self) -> Sequence[Variant]:
        return self.request.cpu_variants(self.architecture)


def fixed_variant(name: str, script: Script, unfit: Any = 0, needs: str = "") -> Variant:
    return Variant(
        name=name,
        source="template",
        unfit=str(unfit),
        needs=needs,
        cost="0",
        programs=unique(call.program for call in script.calls),
        script=script,
        is_optional=False,
    )
