"""What an operator's folder gives the catalog reader, the planner and the commands.

An `Operator` reads a catalog's `Table`. Tables make `Request`s, and a request's `Search` offers
variants on one architecture. docs/internals.md has the steps for adding an operator.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from precast_build.core.errors import BuildError, CaseError
from precast_build.core.launch import Launch
from precast_build.core.program import Hardware, Program
from precast_build.core.record import Record, json_text
from precast_build.operators.case import Case
from precast_build.operators.variant import Variant
from precast_build.spec.catalog_text import as_toml
from precast_build.spec.expression import evaluate
from precast_build.spec.signature import Signature
from precast_build.targets.cuda.architectures import Architecture

Failures = Mapping[Program, BuildError]  # the programs that one architecture cannot have


class Caption(NamedTuple):
    """How a report shows a record."""

    operator: str
    case: str
    variant: str
    sizes: tuple[int, int, int] | None = None  # N, K and M, if its time is drawn against M

    @classmethod
    def of(cls, record: Record) -> Caption:
        """The caption for a record of any operator, even one that this release lacks."""
        dtype, case = json.loads(record.attributes).get("dtype"), json.loads(record.case)
        sizes = (f"{k}={v}".replace(" ", "") for k, v in case.items() if v != "none")
        name = f"{record.operator} {dtype}" if dtype else record.operator
        return cls(name, " ".join(sizes), record.variant)


class Operator(ABC):
    """One kind of computation, such as matmul or conv2d."""

    name: str  # a catalog's `kind`, and a record's `operator`
    group: str  # the value of `--only` that selects it
    is_defined_by_catalogs = False  # If so, a record alone does not say what its kernel was.

    def for_catalog_in(self, folder: Path) -> Operator:
        """The operator that reads one catalog's tables, whose paths start from this folder."""
        return self

    @abstractmethod
    def read_table(self, written: dict[str, object], key: str) -> Table:
        """Reads one [[operator]] table. Its errors start with `key`, the table's place."""

    @abstractmethod
    def request_for(self, record: Record) -> Request:
        """The widest request with just the record's case. Raises BuildError if there is none."""

    def check_tables(self, tables: Sequence[Any], architectures: Sequence[Architecture]) -> None:
        """Raises BuildError if its tables in a catalog cannot be built together."""
        return

    def check_result(self, record: Record) -> None:
        """Raises ValueError for a measurement that must not enter a database."""
        return

    def program_named(self, name: str) -> Program | None:
        """The program of this name, if the name alone spells it out."""
        return None

    def caption(self, record: Record) -> Caption:
        return Caption.of(record)


class Table(ABC):
    """One [[operator]] table of a catalog. Subclasses are frozen dataclasses."""

    @property
    @abstractmethod
    def operator(self) -> str:
        """The operator's name."""

    @abstractmethod
    def requests(self) -> Sequence[Request]:
        """What the table asks for."""

    @abstractmethod
    def written(self) -> dict[str, Any]:
        """The keys and values that `Operator.read_table` reads back as this table."""

    @property
    def called(self) -> str | None:
        """The name that it gives its operator, if it gives one."""
        return None

    def files(self) -> Sequence[Path]:
        """The source files that were read with it."""
        return ()

    def narrowed(self, architectures: Sequence[Architecture]) -> Table | None:
        """The part of the table that runs on any of these architectures, if there is one."""
        return self


class Request(ABC):
    """An operator with fixed attributes, the cases to tune it for, and how far to search."""

    @property
    def runs_on_cpu(self) -> bool:
        return False

    @property
    @abstractmethod
    def operator(self) -> str:
        """The operator's name."""

    @property
    @abstractmethod
    def attributes(self) -> dict[str, Any]:
        """All that changes the result, as JSON values."""

    @property
    @abstractmethod
    def cases(self) -> Sequence[Case]:
        """The sizes to tune for, each once."""

    @abstractmethod
    def pooled(self, others: Sequence[Any]) -> Request:
        """One request in place of this one and the later ones that have its key."""

    @abstractmethod
    def search(self, architecture: Architecture, failures: Failures) -> Search:
        """Its variants on one architecture."""

    def cpu_search(self, instructions: Hardware, failures: Failures) -> AnySearch:
        """The same on one of the CPU's instruction sets, if it `runs_on_cpu`."""
        raise NotImplementedError

    def search_on(self, target: Hardware, failures: Failures) -> AnySearch:
        if isinstance(target, Architecture):
            return self.search(target, failures)
        return self.cpu_search(target, failures)

    def signature(self) -> Signature:
        """How it is called. Only the matmul, which has an entry of its own in C, lacks one."""
        raise NotImplementedError

    def as_called(self, launch: Launch) -> Launch:
        """The launch in the names of the signature, if its program uses others."""
        return launch

    def checks(self) -> dict[str, Any]:
        """JSON values that tell the runtime how to find a right result, if it cannot know."""
        return {}

    @property
    def key(self) -> tuple[str, str]:
        """A pack has one entry for each key and architecture."""
        return self.operator, json_text(self.attributes)

    def recorded_attributes(self) -> list[dict[str, Any]]:
        """All the attributes under which a database may have its records."""
        return [self.attributes]

    @property
    def title(self) -> str:
        """How a message names it."""
        return self.operator

    def runs_on(self, architecture: Architecture) -> bool:
        return True

    @property
    def requirement(self) -> str:
        """What a card must be able to run, for the message when `runs_on` is false."""
        return self.operator


class Borrowing(NamedTuple):
    """A variant of another operator, which must be in the pack for a variant that runs it."""

    request: Request
    variant: Variant


class AnySearch(ABC):
    """A request's variants on one architecture. Only `offered` has no default.

    Nothing here emits or compiles. `held` is the programs that earlier cases have put in the pack.
    """

    usual_top = 6  # how many candidates a case gets, unless `--top` says

    def __init__(self, request: Request, architecture: Hardware, failures: Failures) -> None:
        self.request, self.architecture, self.failures = request, architecture, failures

    @abstractmethod
    def offered(self, case: Case) -> Sequence[Variant]:
        """All that may serve the case, whether or not they fit it."""

    def ranked(self, case: Case) -> Sequence[Variant]:
        """The variants that fit the case and can be built, from the cheapest. Never empty."""
        fit = [variant for variant in self.offered(case) if not self.evaluate(variant.unfit, case)]
        if not fit:
            raise CaseError(self.why_nothing_fits(case))
        if sound := list(filter(self.can_build, fit)):
            return sorted(sound, key=lambda variant: self.evaluate(variant.cost, case))
        error = next(self.failures[item] for item in fit[0].programs if item in self.failures)
        raise BuildError(f"no kernel for {self.describe(case)} can be built: {error}")

    def candidates(self, case: Case, top: int) -> Sequence[Variant]:
        """The variants that the tuner should measure."""
        return self.ranked(case)[:top]

    def recorded(self, case: Case, name: str, held: Collection[Program]) -> Variant | None:
        """The variant that a record names, if a pack may have it for this case."""
        return next((variant for variant in self.ranked(case) if variant.name == name), None)

    def modelled(self, case: Case, held: Collection[Program]) -> Sequence[Variant]:
        """The variants that a pack needs for a case that has no record."""
        return self.ranked(case)[:1]

    def general(self, case: Case, chosen: Sequence[Variant]) -> Sequence[Variant]:
        """The variants that ship beside those chosen for the case, so that other sizes work."""
        return ()

    def untuned(self) -> Sequence[Variant]:
        """The variants that ship whatever the cases are, and that the tuner never measures."""
        return ()

    def yardsticks(self) -> Sequence[Variant]:
        """The variants whose results the others' are compared with. Every pack holds them."""
        return ()

    def helpers(self, is_shipped: bool) -> Sequence[Program]:
        """The programs that belong to no variant. A pack for the tuner is not shipped."""
        return ()

    def helper_signature(self, launch: Launch) -> Signature:
        """The operator as which the runtime finds one of the helpers' launches."""
        raise NotImplementedError

    def borrowed(self, variant: Variant) -> Sequence[Borrowing]:
        """The variants of other operators that this one runs."""
        return ()

    def companions(self) -> Sequence[Borrowing]:
        """The variants of other operators that callers need, as to prepare this one's weights."""
        return ()

    def why_nothing_fits(self, case: Case) -> str:
        return f"there is no kernel for {self.describe(case)} on {self.architecture.name}"

    def can_build(self, variant: Variant) -> bool:
        return not any(program in self.failures for program in variant.programs)

    def evaluate(self, postfix: str, case: Case) -> int:
        """The value of a variant's expression on the architecture's best-known card."""
        return evaluate(postfix, case.variables() | {"processors": self.architecture.processors})

    def describe(self, case: Case) -> str:
        what = {"kind": self.request.operator} | self.request.attributes
        return f"{as_toml(what)} at {as_toml(case.to_json())}"


class Search(AnySearch):
    """One on a GPU's architecture."""

    architecture: Architecture
