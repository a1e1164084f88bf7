"""Tuning records as the page shows them, each with the reason why it is stale, if it is."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from precast_build.commands.report.contents import Contents
from precast_build.core import compiler
from precast_build.core.errors import BuildError
from precast_build.core.program import Module
from precast_build.core.record import Record, RecordIndex, json_text, parse_record
from precast_build.core.toml_values import read_size
from precast_build.operators.interface import Caption
from precast_build.operators.moe.catalog import Layer
from precast_build.operators.variant import Variant
from precast_build.packing.operator_table import OPERATORS
from precast_build.spec import cpu, experts
from precast_build.spec.operator_table import Operator
from precast_build.targets.cpu.architectures import INSTRUCTION_SETS
from precast_build.targets.cuda import toolchain
from precast_build.targets.cuda.architectures import ARCHITECTURES

_GONE = "this release has no such kernel"
_CHANGED = "the kernel's source has changed"
_NOT_THE_PACKS = "its source or compiler is not the pack's"


class Entry(NamedTuple):
    gpu: str
    architecture: str
    compiler: str
    operator: str  # a format, or a routine's kind and dtype
    problem: str
    kernel: str
    sizes: tuple[int, int, int] | None  # a matmul's N, K and M
    microseconds: float | None  # a pack holds no times, and the database may lack them
    stale: str
    experts: tuple[Layer, int] | None  # a layer of experts, and its tokens


def operator_name(row: Operator) -> str:
    """As the captions of its records have it."""
    case = row.cases[0] if row.cases else (1,) * len(row.signature.sizes)
    return _caption(_record_of(row, case)).operator


def _record_of(
    row: Operator, sizes: tuple[int, ...], device: str = "", variant: str = ""
) -> Record:
    """Without what only a database has."""
    case = row.signature.case_of(sizes)
    if row.signature.kind == experts.KIND:  # whose records leave out the sizes that are usually 0
        case = {name: case[name] for name in (*Layer._fields, "tokens") if name in case}
    elif row.signature.kind == cpu.KIND:
        case = {"rows": case.get("rows")}
    return Record(
        device=device,
        architecture=row.architecture,
        compiler="",
        operator=row.signature.kind,
        attributes=json_text(json.loads(row.recorded_as)),
        case=json_text(case),
        processors=0,
        variant=variant,
        microseconds=0,
        source="",
    )


def _caption(record: Record) -> Caption:
    operator = OPERATORS.get(record.operator)
    return operator.caption(record) if operator else Caption.of(record)


def _entry(record: Record, stale: str, timed: bool = True) -> Entry:
    caption = _caption(record)
    return Entry(
        gpu=record.device,
        architecture=record.architecture,
        compiler=record.compiler,
        operator=caption.operator,
        problem=caption.case,
        kernel=caption.variant,
        sizes=caption.sizes,
        microseconds=record.microseconds if timed else None,
        stale=stale,
        experts=_experts_of(record),
    )


def _experts_of(record: Record) -> tuple[Layer, int] | None:
    if record.operator != experts.KIND:
        return None
    case = json.loads(record.case)
    try:
        return Layer.of(case), read_size(case.get("tokens"), "tokens")
    except BuildError:  # It is then listed like any other operator's.
        return None


def of_build(contents: Contents, database: Sequence[Record]) -> list[Entry]:
    """The pack says what is stale. The database gives times, from the pack's compiler if it can."""
    index, description = RecordIndex(database), contents.description

    @functools.cache
    def known(operator: str, attributes: str, architecture: str) -> dict[tuple[str, ...], Record]:
        own = description.get("tvm" if architecture in INSTRUCTION_SETS else "cuda", "")
        records = index.serving(operator, [json.loads(attributes)], architecture, own)
        return {(record.device, record.case, record.variant): record for record in records}

    entries = []
    for packed, is_current in _packed_records(contents):
        records = known(packed.operator, packed.attributes, packed.architecture)
        timed = records.get((packed.device, packed.case, packed.variant))
        stale = "" if is_current else _NOT_THE_PACKS
        entries.append(_entry(timed or packed, stale, timed=timed is not None))
    return entries


def _packed_records(contents: Contents) -> Iterator[tuple[Record, bool]]:
    """Each with whether it is current. A family holds the lines of version 1, less `blank`."""
    blank = {"version": 1, "compiler": "", "processors": 0, "microseconds": 0, "source": ""}
    for family in contents.families:
        shared = blank | {"architecture": family.architecture, "format": family.format}
        for row in family.records:
            yield parse_record(shared | row._asdict()), row.current
    for operator in contents.operators:
        for item in operator.records:
            variant = operator.variants[item.variant].name
            yield _record_of(operator, item.sizes, item.device, variant), item.is_current


def of_database(database: Sequence[Record]) -> list[Entry]:
    """Compares the records with today's kernels, which are emitted unless the cache has them."""
    cuda, hashes = toolchain.compiler_version(), _source_hashes(database)
    places = {record.place for record in database}

    def why_stale(record: Record) -> str:
        if not needs_its_catalog(record):
            if record not in hashes:
                return _GONE
            if hashes[record] != record.source:
                return _CHANGED
        # Beside one of this compiler's, another's record serves that compiler's builds.
        instructions = INSTRUCTION_SETS.get(record.architecture)
        ours = instructions.compiler_version() if instructions else cuda
        if replace(record, compiler=ours).place not in places:
            return f"measured only with {compiler_name(record.architecture)} {record.compiler}"
        return ""

    return [_entry(record, why_stale(record)) for record in database]


def compiler_name(architecture: str) -> str:
    return "TVM" if architecture in INSTRUCTION_SETS else "nvcc"


def needs_its_catalog(record: Record) -> bool:
    """Whether it is of a user's own kernel, whose source a database does not have."""
    return record.operator in OPERATORS and OPERATORS[record.operator].is_defined_by_catalogs


def _source_hashes(records: Sequence[Record]) -> dict[Record, str]:
    """Today's hash of each record's variant, where this release has it."""
    variants = {record: variant for record in records if (variant := _variant(record))}
    programs = dict.fromkeys(item for variant in variants.values() for item in variant.programs)
    emitted = compiler.emit_all(programs, optional=programs)

    @functools.cache
    def source_hash(variant: Variant) -> str | None:
        modules = [item for p in variant.programs if isinstance(item := emitted[p], Module)]
        return variant.source_hash(modules) if len(modules) == len(variant.programs) else None

    return {record: text for record, variant in variants.items() if (text := source_hash(variant))}


def _variant(record: Record) -> Variant | None:
    operator, gpu = OPERATORS.get(record.operator), ARCHITECTURES.get(record.architecture)
    architecture = gpu or INSTRUCTION_SETS.get(record.architecture)
    if operator is None or architecture is None:
        return None
    try:
        request = operator.request_for(record)
        if not (request.runs_on(gpu) if gpu else request.runs_on_cpu):
            return None
        (case,) = request.cases
        return request.search_on(architecture, failures={}).recorded(case, record.variant, held=())
    except BuildError:
        return None
